"""The train step and the validation pass, as pure functions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kh_jax.config.sections import Config
from kh_jax.data.batch import Batch
from kh_jax.layers.dropout import Dropout
from kh_jax.models.parameters import AbstractModel, Weights
from kh_jax.training import optimizers
from kh_jax.training.bound_objective import BoundObjective, Sums, mean
from kh_jax.training.partition import FrozenWeights, Partition

# A batch's features by name, each [microbatch, row, ...].
Microbatches = dict[str, Any]


class State(NamedTuple):
    """Checkpoints hold the first two. partition.py describes `frozen`."""

    weights: Weights
    optimizer: Any
    frozen: FrozenWeights = {}  # noqa: RUF012


class Controls(NamedTuple):
    """What changes from step to step besides the batch. As arguments, they leave the compiled step the same
    for every seed and schedule."""

    learning_rate: Any
    dropout_seed: Any

    @classmethod
    def at(cls, seed: int, step: int, learning_rate: float) -> "Controls":
        return cls(np.float32(learning_rate), np.random.SeedSequence([seed, step]).generate_state(1)[0])


class StepMetrics(NamedTuple):
    """`loss` and the objective's `metrics` are means. `tokens` counts each feature's non-padding tokens. An
    update that was not `finite` was not applied."""

    loss: Any
    metrics: dict[str, Any]
    gradient_norm: Any
    examples: Any
    tokens: Any
    finite: Any


class TrainStep:
    """`axis` names the devices' axis under pmap. Under jit the compiler adds the sums across devices."""

    def __init__(
        self,
        abstract_model: AbstractModel,
        config: Config,
        teacher: Config | None = None,
        axis: str | None = None,
    ) -> None:
        self.abstract_model, self.config, self.teacher, self.axis = abstract_model, config, teacher, axis
        self.objective = BoundObjective(config)
        self.partition = Partition(abstract_model, config, self.objective.requirements.frozen, teacher)
        scales = optimizers.rate_scales(config, self.partition.trained(self.partition.shapes))
        self._optimizer = optimizers.Optimizer(config.optimizer, scales)

    def initial_optimizer(self, weights: Weights) -> Any:
        return self._optimizer.init(self.partition.trained(weights))

    def abstract_state(self) -> State:
        weights = self.partition.shapes
        frozen = jax.eval_shape(self.partition.in_compute_dtype, self.partition.frozen_shapes)
        return State(weights, jax.eval_shape(self.initial_optimizer, weights), frozen)

    def __call__(self, state: State, batch: Microbatches, controls: Controls) -> tuple[State, StepMetrics]:
        trained = self.partition.trained(state.weights)
        gradients, sums = self.gradients(state, batch, Dropout(controls.dropout_seed))
        if l2 := self.config.optimizer.l2:
            gradients |= {
                name: gradients[name] + l2 * w for name, w in trained.items() if not name.endswith("/bias")
            }
        norm = optax.tree.norm(gradients)
        stepped, optimizer = self._optimizer.apply(
            self._clipped(gradients, norm), state.optimizer, trained, controls.learning_rate
        )

        means = {name: mean(*pair) for name, pair in sums.items()}
        loss = means.pop("loss")
        finite = jnp.isfinite(norm) & jnp.isfinite(loss)
        stepped, optimizer = optax.tree.where(finite, (stepped, optimizer), (trained, state.optimizer))
        examples = self._total((batch["targets"][..., 0] >= 0).sum())
        whole = Batch.of(batch)
        tokens = self._total({name: whole.mask(name).sum() for name in whole.tokens})
        return State(state.weights | stepped, optimizer), StepMetrics(
            loss, means, norm, examples, tokens, finite
        )

    def validate(self, state: State, batch: Microbatches) -> Sums:
        """`batch` is one microbatch."""
        rows = jax.tree.map(lambda x: x[0], batch)
        return self._total(self.sums({}, state, rows, Dropout(), training=False))

    def sums(
        self, trained: Weights, state: State, rows: dict[str, Any], dropout: Dropout, training: bool = True
    ) -> Sums:
        """The objective on one microbatch. `trained` stands in for those of the state's weights, and the
        gradient is taken with respect to it, so none reaches a frozen model."""
        model = self.partition.model(state.weights | trained, state.frozen)
        frozen = self.partition.frozen_models(state.weights, state.frozen)
        return self.objective(model, frozen, Batch.of(rows), dropout, training)

    def _total(self, tree: Any) -> Any:
        return jax.lax.psum(tree, self.axis) if self.axis else tree

    def _clipped(self, gradients: Weights, norm: jax.Array) -> Weights:
        limit = self.config.optimizer.clip_norm
        return gradients if limit is None else optax.tree.scale(limit / jnp.maximum(norm, limit), gradients)

    def gradients(self, state: State, batch: Microbatches, dropout: Dropout) -> tuple[Weights, Sums]:
        """The gradient of the whole batch's loss sum over its weight, however microbatches divide the two."""
        microbatches, trained = len(batch["targets"]), self.partition.trained(state.weights)
        clip_each = self.config.optimizer.clip_each_microbatch and microbatches > 1
        # Otherwise the batch's weight is known only after its last microbatch.
        divide_each = clip_each or microbatches == 1
        if self.axis:
            dropout = dropout.fold(jax.lax.axis_index(self.axis))

        def one(index: Any) -> tuple[Weights, Sums]:
            rows = jax.tree.map(lambda x: x[index], batch)

            def loss_fn(trained: Weights) -> tuple[jax.Array, Sums]:
                sums = self.sums(trained, state, rows, dropout.fold(index))
                total, weight = sums["loss"]
                return mean(total, self._total(weight)) if divide_each else total, sums

            gradients, sums = self._total(jax.grad(loss_fn, has_aux=True)(trained))
            return self._clipped(gradients, optax.tree.norm(gradients)) if clip_each else gradients, sums

        if microbatches == 1:
            return one(0)

        def accumulate(total: Weights, index: jax.Array) -> tuple[Weights, Sums]:
            gradients, sums = one(index)
            return optax.tree.add(total, gradients), sums

        gradients, each = jax.lax.scan(accumulate, optax.tree.zeros_like(trained), jnp.arange(microbatches))
        sums = jax.tree.map(jnp.sum, each)
        return optax.tree.scale(mean(1.0, microbatches if clip_each else sums["loss"][1]), gradients), sums
