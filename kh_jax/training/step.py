"""One update, and one validation pass, as pure functions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kh_jax.config.sections import Config
from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Batch, Loss
from kh_jax.models.parameters import Blueprint, Weights
from kh_jax.training import optimizers


class State(NamedTuple):
    weights: Weights
    optimizer: Any


class Controls(NamedTuple):
    """What changes from step to step besides the batch. As arguments, they leave the compiled step the same
    for every seed and schedule."""

    learning_rate: Any
    dropout_seed: Any

    @classmethod
    def at(cls, seed: int, step: int, learning_rate: float) -> "Controls":
        return cls(np.float32(learning_rate), np.random.SeedSequence([seed, step]).generate_state(1)[0])


class Report(NamedTuple):
    """`loss` and `nll` are means per target. `tokens` counts each feature's real tokens. An update that was
    not `finite` was not applied."""

    loss: Any
    nll: Any
    gradient_norm: Any
    examples: Any
    tokens: Any
    finite: Any


class Update:
    """`axis` names the devices' axis under pmap. Under jit the compiler adds the sums across devices."""

    def __init__(self, blueprint: Blueprint, config: Config, axis: str | None = None) -> None:
        self.blueprint, self.config, self.axis = blueprint, config, axis
        self._frozen = optimizers.frozen_names(config.optimizer, blueprint.shapes)
        scales = optimizers.rate_scales(config, self.trained(blueprint.shapes))
        self._rule = optimizers.Rule(config.optimizer, scales)

    def trained(self, weights: Weights) -> Weights:
        return {name: weight for name, weight in weights.items() if name not in self._frozen}

    def initial_optimizer(self, weights: Weights) -> Any:
        return self._rule.init(self.trained(weights))

    def __call__(self, state: State, batch: Batch, controls: Controls) -> tuple[State, Report]:
        """`batch` is [microbatch, row, ...]."""
        trained = self.trained(state.weights)
        gradients, loss = self._gradients(state.weights, batch, Dropout(controls.dropout_seed))
        if l2 := self.config.optimizer.l2:
            gradients |= {
                name: gradients[name] + l2 * w for name, w in trained.items() if not name.endswith("/bias")
            }
        norm = optax.tree.norm(gradients)
        stepped, optimizer = self._rule.apply(
            self._clipped(gradients, norm), state.optimizer, trained, controls.learning_rate
        )

        finite = jnp.isfinite(norm) & jnp.isfinite(loss.objective)
        stepped, optimizer = optax.tree.where(finite, (stepped, optimizer), (trained, state.optimizer))
        count = jnp.maximum(loss.count, 1)
        examples = self._total((batch["targets"][..., 0] >= 0).sum())
        tokens = self._total({name: (ids >= 0).sum() for name, ids in batch.items()})
        report = Report(loss.objective / count, loss.nll / count, norm, examples, tokens, finite)
        return State(state.weights | stepped, optimizer), report

    def validate(self, weights: Weights, batch: Batch) -> Loss:
        """`batch` is one microbatch, [1, row, ...]."""
        return self._total(self.blueprint.bind(weights).loss(jax.tree.map(lambda x: x[0], batch), Dropout()))

    def _total(self, tree: Any) -> Any:
        return jax.lax.psum(tree, self.axis) if self.axis else tree

    def _clipped(self, gradients: Weights, norm: jax.Array) -> Weights:
        limit = self.config.optimizer.clip_norm
        return gradients if limit is None else optax.tree.scale(limit / jnp.maximum(norm, limit), gradients)

    def _gradients(self, weights: Weights, batch: Batch, dropout: Dropout) -> tuple[Weights, Loss]:
        """The gradient of the mean loss over all the batch's targets, however microbatches divide them."""
        microbatches = len(batch["targets"])
        clip_each = self.config.optimizer.clip_each_microbatch and microbatches > 1
        if self.axis:
            dropout = dropout.fold(jax.lax.axis_index(self.axis))

        def targets(batch: Batch) -> jax.Array:
            return jnp.maximum(self._total((batch["targets"] >= 0).sum()), 1)

        def one(index: Any) -> tuple[Weights, Loss]:
            rows = jax.tree.map(lambda x: x[index], batch)

            def objective(trained: Weights) -> tuple[jax.Array, Loss]:
                model = self.blueprint.bind(weights | trained)
                loss = model.loss(rows, dropout.fold(index), self.config.training.label_smoothing)
                return loss.objective / targets(rows if clip_each else batch), loss

            gradients, loss = self._total(jax.grad(objective, has_aux=True)(self.trained(weights)))
            if clip_each:
                gradients = self._clipped(gradients, optax.tree.norm(gradients))
                gradients = optax.tree.scale(1 / microbatches, gradients)
            return gradients, loss

        if microbatches == 1:
            return one(0)
        zeros = optax.tree.zeros_like(self.trained(weights)), Loss(*jnp.zeros(3))
        return jax.lax.fori_loop(0, microbatches, lambda i, total: optax.tree.add(total, one(i)), zeros)
