"""The train step and the validation step, as pure functions. engine.py shards and compiles them.

The objective returns `Sums`: for the loss and for each metric, a total over the rows and the denominator of
its mean, such as the number of target tokens. That denominator is called the total's weight.
"""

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
from kh_jax.training.weight_split import FrozenWeights, WeightSplit

# A batch's features by name, each [microbatch, row, ...].
Microbatches = dict[str, Any]


class State(NamedTuple):
    """The train state. Checkpoints hold `weights` and `optimizer`.

    `frozen` holds weights that never change: LoRA's base, and those of the frozen models that an objective
    may use, which are a teacher and a reference copy of the initial model. See weight_split.py.
    """

    weights: Weights
    optimizer: Any
    frozen: FrozenWeights = {}  # noqa: RUF012


class StepScalars(NamedTuple):
    """The scalars that change from step to step. They are arguments of the step, and not constants in it, so
    that one compiled program serves every seed and schedule."""

    learning_rate: Any
    dropout_seed: Any

    @classmethod
    def at(cls, seed: int, step: int, learning_rate: float) -> "StepScalars":
        """Returns the scalars of one step. Its dropout seed depends only on the run's `seed` and on
        `step`."""
        return cls(np.float32(learning_rate), np.random.SeedSequence([seed, step]).generate_state(1)[0])


class StepMetrics(NamedTuple):
    """The metrics of one step. `loss` and the objective's `metrics` are means over the batch. `tokens` counts
    each feature's non-padding tokens. If `finite` is false, the update was skipped."""

    loss: Any
    metrics: dict[str, Any]
    gradient_norm: Any
    examples: Any
    tokens: Any
    finite: Any


class TrainStep:
    """Computes the gradients of a batch, and applies the optimiser.

    `axis` is the name of pmap's device axis, over which the step then sums explicitly. Under jit it is None,
    and the compiler inserts the sums across devices.
    """

    def __init__(
        self,
        abstract_model: AbstractModel,
        config: Config,
        teacher: Config | None = None,
        axis: str | None = None,
    ) -> None:
        self.abstract_model, self.config, self.teacher, self.axis = abstract_model, config, teacher, axis
        self.objective = BoundObjective(config)
        self.weight_split = WeightSplit(abstract_model, config, self.objective.requirements.frozen, teacher)
        scales = optimizers.rate_scales(config, self.weight_split.trained(self.weight_split.shapes))
        self._optimizer = optimizers.Optimizer(config.optimizer, scales)

    def initial_optimizer(self, weights: Weights) -> Any:
        return self._optimizer.init(self.weight_split.trained(weights))

    def abstract_state(self) -> State:
        weights = self.weight_split.shapes
        frozen = jax.eval_shape(self.weight_split.in_compute_dtype, self.weight_split.frozen_shapes)
        return State(weights, jax.eval_shape(self.initial_optimizer, weights), frozen)

    def __call__(self, state: State, batch: Microbatches, scalars: StepScalars) -> tuple[State, StepMetrics]:
        """Returns the new state, without its frozen weights, and the step's metrics. If the loss or the
        gradient is not finite, the weights and the optimiser state stay unchanged."""
        trained = self.weight_split.trained(state.weights)
        gradients, sums = self.gradients(state, batch, Dropout(scalars.dropout_seed))
        if l2 := self.config.optimizer.l2:
            gradients |= {
                name: gradients[name] + l2 * w for name, w in trained.items() if not name.endswith("/bias")
            }
        norm = optax.tree.norm(gradients)
        updated, optimizer = self._optimizer.apply(
            self._clipped(gradients, norm), state.optimizer, trained, scalars.learning_rate
        )

        means = {name: mean(*pair) for name, pair in sums.items()}
        loss = means.pop("loss")
        finite = jnp.isfinite(norm) & jnp.isfinite(loss)
        updated, optimizer = optax.tree.where(finite, (updated, optimizer), (trained, state.optimizer))
        examples = self._sum_over_devices((batch["targets"][..., 0] >= 0).sum())
        full_batch = Batch.of(batch)
        tokens = self._sum_over_devices({name: full_batch.mask(name).sum() for name in full_batch.tokens})
        return State(state.weights | updated, optimizer), StepMetrics(
            loss, means, norm, examples, tokens, finite
        )

    def validate(self, state: State, batch: Microbatches) -> Sums:
        """Returns the objective's sums without dropout or label smoothing. `batch` has a single
        microbatch."""
        rows = jax.tree.map(lambda x: x[0], batch)
        return self._sum_over_devices(self.sums({}, state, rows, Dropout(), training=False))

    def sums(
        self, trained: Weights, state: State, rows: dict[str, Any], dropout: Dropout, training: bool = True
    ) -> Sums:
        """Runs the objective on one microbatch, whose features `rows` are [row, ...].

        `trained` overrides the state's weights of the same names in the model, but not in the frozen models.
        The gradient is taken with respect to it, so no gradient flows through a frozen model.
        """
        model = self.abstract_model.bind(self.weight_split.merged(state.weights | trained, state.frozen))
        frozen = self.weight_split.frozen_models(state.weights, state.frozen)
        return self.objective(model, frozen, Batch.of(rows), dropout, training)

    def _sum_over_devices(self, tree: Any) -> Any:
        return jax.lax.psum(tree, self.axis) if self.axis else tree

    def _clipped(self, gradients: Weights, norm: jax.Array) -> Weights:
        limit = self.config.optimizer.clip_norm
        return gradients if limit is None else optax.tree.scale(limit / jnp.maximum(norm, limit), gradients)

    def gradients(self, state: State, batch: Microbatches, dropout: Dropout) -> tuple[Weights, Sums]:
        """Returns the gradient of the whole batch's mean loss, and the objective's sums.

        The gradients of the microbatches' loss sums are accumulated and then divided by the total weight, so
        the result does not depend on how the batch is split. With `Optimizer.clip_each_microbatch`, it is
        instead the mean of the microbatches' clipped gradients.
        """
        microbatches, trained = len(batch["targets"]), self.weight_split.trained(state.weights)
        clip_each = self.config.optimizer.clip_each_microbatch and microbatches > 1
        # A microbatch's loss is divided by its own weight only if it is clipped or is the whole batch.
        # Otherwise the division waits until the last microbatch, when the batch's total weight is known.
        divide_each = clip_each or microbatches == 1
        if self.axis:
            dropout = dropout.fold(jax.lax.axis_index(self.axis))

        def microbatch_gradients(index: Any) -> tuple[Weights, Sums]:
            rows = jax.tree.map(lambda x: x[index], batch)

            def loss_fn(trained: Weights) -> tuple[jax.Array, Sums]:
                sums = self.sums(trained, state, rows, dropout.fold(index))
                total, weight = sums["loss"]
                return (mean(total, self._sum_over_devices(weight)) if divide_each else total), sums

            gradients, sums = self._sum_over_devices(jax.grad(loss_fn, has_aux=True)(trained))
            return self._clipped(gradients, optax.tree.norm(gradients)) if clip_each else gradients, sums

        if microbatches == 1:
            return microbatch_gradients(0)

        def accumulate(total: Weights, index: jax.Array) -> tuple[Weights, Sums]:
            gradients, sums = microbatch_gradients(index)
            return optax.tree.add(total, gradients), sums

        gradients, microbatch_sums = jax.lax.scan(
            accumulate, optax.tree.zeros_like(trained), jnp.arange(microbatches)
        )
        sums = jax.tree.map(jnp.sum, microbatch_sums)
        return optax.tree.scale(mean(1.0, microbatches if clip_each else sums["loss"][1]), gradients), sums
