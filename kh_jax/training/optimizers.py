"""Optimisers, as the direction of an update. The step scales it by the learning rate."""

import fnmatch
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from kh_jax.config.sections import Config, Optimizer
from kh_jax.errors import UserError, suggestion
from kh_jax.pretrained.weights import stored_name


def direction(config: Optimizer) -> optax.GradientTransformation:
    b1, b2, epsilon = config.beta1, config.beta2, config.epsilon
    momentum = optax.trace(b1) if b1 else optax.identity()
    rms = optax.scale_by_stddev if config.centered else optax.scale_by_rms
    rules = {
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
    return optax.chain(rules[config.name](), decay)


def _bert_adam(b1: float, b2: float, epsilon: float) -> optax.GradientTransformation:
    """Adam as BERT's code has it, with no bias correction."""

    def init(weights: Any) -> dict[str, Any]:
        return {name: jax.tree.map(jnp.zeros_like, weights) for name in ("mu", "nu")}

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        mu = optax.tree.update_moment(gradients, state["mu"], b1, 1)
        nu = optax.tree.update_moment(gradients, state["nu"], b2, 2)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + epsilon), mu, nu), {"mu": mu, "nu": nu}

    return optax.GradientTransformation(init, update)


def frozen_names(config: Optimizer, names: Collection[str]) -> frozenset[str]:
    frozen: set[str] = set()
    for pattern in config.frozen:
        if not (matches := fnmatch.filter(names, pattern)):
            raise UserError(f"Optimizer.frozen: no weight matches {pattern!r}.{suggestion(pattern, names)}")
        frozen.update(matches)
    if len(frozen) == len(names):
        raise UserError("Optimizer.frozen matches every weight, which leaves nothing to train.")
    return frozenset(frozen)


def rate_scales(config: Config, names: Collection[str]) -> dict[str, float]:
    """Each weight's share of the learning rate. Word vectors count as pretrained if they come from GloVe."""
    backbone, scale = config.backbone, config.schedule.pretrained_scale
    if backbone:
        pretrained = {name for name in names if backbone.pretrained and stored_name(backbone, name)}
    else:
        pretrained = {
            name for name in names if name.endswith("/embedding") and config.words and config.words.glove
        }
    if scale != 1 and not pretrained:
        raise UserError("Schedule.pretrained_scale is bound, but no weight that is trained is pretrained.")
    return {name: scale if name in pretrained else 1.0 for name in names}
