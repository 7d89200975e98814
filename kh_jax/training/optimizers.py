"""Builds the Optax optimiser that a config describes.

The learning rate is an argument of the train step, and not an Optax schedule. So the optimiser is built
inside the step, from the traced rate.
"""

import dataclasses
import fnmatch
import logging
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kh_jax.backbones.weights import pretrained_name
from kh_jax.config.sections import Config
from kh_jax.config.sections import Optimizer as OptimizerConfig
from kh_jax.errors import UserError, did_you_mean
from kh_jax.models.parameters import Weights

# The settings that each optimiser uses, besides `weight_decay`. RMSProp uses all of them, so its entry also
# serves as the full list.
_SETTINGS_USED = {
    "adamw": "beta1 beta2 epsilon",
    "bert_adam": "beta1 beta2 epsilon",
    "adafactor": "",
    "adagrad": "initial_accumulator epsilon",
    "adadelta": "beta2 epsilon",
    "rmsprop": "beta1 beta2 epsilon initial_accumulator centered",
    "sgd": "beta1",
}

log = logging.getLogger(__name__)


class Optimizer:
    """Applies gradients to the weights. `scales` holds each weight's multiplier of the learning rate."""

    def __init__(self, config: OptimizerConfig, scales: dict[str, float]) -> None:
        self._config, self._scales = config, scales
        if factory := config.factory:
            if "learning_rate" in dict(factory.bindings):
                raise UserError(f"{factory.name}.learning_rate is bound, but the rate is the Schedule's.")
            factory.require("Optimizer.factory", learning_rate=1.0)
            if not isinstance(factory(learning_rate=1.0), optax.GradientTransformation):
                raise UserError(f"Optimizer.factory: {factory!r} must return an Optax optimiser.")

    def init(self, weights: Weights) -> Any:
        factory = self._config.factory
        return (factory(learning_rate=1.0) if factory else update_direction(self._config)).init(weights)

    def apply(self, gradients: Weights, state: Any, weights: Weights, rate: jax.Array) -> tuple[Weights, Any]:
        """Returns the updated weights and the new optimiser state."""
        if factory := self._config.factory:
            updates, state = factory(learning_rate=rate).update(gradients, state, weights)
            return jax.tree.map(lambda w, u, scale: w + scale * u, weights, updates, self._scales), state
        updates, state = update_direction(self._config).update(gradients, state, weights)
        return jax.tree.map(lambda w, u, scale: w - rate * scale * u, weights, updates, self._scales), state


def warn_of_unused_settings(config: Config) -> None:
    """Warns about settings that the chosen optimiser or schedule ignores. They are not errors, because a
    gin file's settings stay bound when a later binding chooses another optimiser."""
    optimizer, schedule = config.optimizer, config.schedule
    all_settings = {"name", "weight_decay", *_SETTINGS_USED["rmsprop"].split()}
    if factory := optimizer.factory:
        _warn_if_set(optimizer, all_settings, f"{factory!r}. Bind its own parameters, as {factory.name}.NAME")
    else:
        advice = (
            f"{optimizer.name}. Optimizer.factory takes any of Optax's optimisers, with all its parameters"
        )
        _warn_if_set(
            optimizer,
            all_settings - {"name", "weight_decay", *_SETTINGS_USED[optimizer.name].split()},
            advice,
        )
    if schedule.function:
        schedule_settings = {"learning_rate", "warmup_steps", "warmup_share", "decay"}
        _warn_if_set(schedule, schedule_settings, f"{schedule.function!r}, which gives the rate itself")


def _warn_if_set(section: Any, unused: set[str], reason: str) -> None:
    if bound := [
        f"{type(section).__name__}.{field.name}"
        for field in dataclasses.fields(section)
        if field.name in unused and getattr(section, field.name) != field.default
    ]:
        log.warning("%s: no effect with %s.", ", ".join(bound), reason)


def update_direction(config: OptimizerConfig) -> optax.GradientTransformation:
    """Returns the optimiser with its weight decay, but without the final scaling by the negative learning
    rate. Weight decay skips vectors, such as biases and the scales of norms."""
    b1, b2, epsilon = config.beta1, config.beta2, config.epsilon
    momentum = optax.trace(b1) if b1 else optax.identity()
    rms = optax.scale_by_stddev if config.centered else optax.scale_by_rms
    transformations = {
        "adamw": lambda: optax.scale_by_adam(b1, b2, epsilon),
        "bert_adam": lambda: _bert_adam(b1, b2, epsilon),
        "adafactor": lambda: optax.chain(
            optax.scale_by_factored_rms(), optax.clip_by_block_rms(1.0), optax.scale_by_param_block_rms()
        ),
        "adagrad": lambda: optax.scale_by_rss(config.initial_accumulator, epsilon),
        "adadelta": lambda: optax.scale_by_adadelta(b2, epsilon),
        "rmsprop": lambda: optax.chain(rms(b2, epsilon, config.initial_accumulator), momentum),
        "sgd": lambda: momentum,
    }
    decay = optax.add_decayed_weights(
        config.weight_decay, lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)
    )
    return optax.chain(transformations[config.name](), decay)


def _bert_adam(b1: float, b2: float, epsilon: float) -> optax.GradientTransformation:
    """Adam as in the original BERT code, which has no bias correction."""

    def init(weights: Any) -> dict[str, Any]:
        return {name: jax.tree.map(jnp.zeros_like, weights) for name in ("mu", "nu")}

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        mu = optax.tree.update_moment(gradients, state["mu"], b1, 1)
        nu = optax.tree.update_moment(gradients, state["nu"], b2, 2)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + epsilon), mu, nu), {"mu": mu, "nu": nu}

    return optax.GradientTransformation(init, update)


def frozen_names(config: OptimizerConfig, names: Collection[str]) -> frozenset[str]:
    """Returns the names of the weights that match a pattern of `Optimizer.frozen`."""
    frozen: set[str] = set()
    for pattern in config.frozen:
        if not (matches := fnmatch.filter(names, pattern)):
            raise UserError(f"Optimizer.frozen: no weight matches {pattern!r}.{did_you_mean(pattern, names)}")
        frozen.update(matches)
    if len(frozen) == len(names):
        raise UserError("Optimizer.frozen matches every weight, which leaves nothing to train.")
    return frozenset(frozen)


def rate_scales(config: Config, names: Collection[str]) -> dict[str, float]:
    """Returns each weight's multiplier of the learning rate: `Schedule.pretrained_scale` for a pretrained
    weight, and otherwise 1. Word vectors count as pretrained if they come from GloVe."""
    backbone, scale = config.backbone, config.schedule.pretrained_scale
    if backbone:
        pretrained = {name for name in names if backbone.pretrained and pretrained_name(backbone, name)}
    else:
        pretrained = {
            name for name in names if name.endswith("/embedding") and config.words and config.words.glove
        }
    if scale != 1 and not pretrained:
        raise UserError("Schedule.pretrained_scale is bound, but no weight that is trained is pretrained.")
    return {name: scale if name in pretrained else 1.0 for name in names}
