"""Inspects a train step by tracing it on abstract arrays, without running it: which metrics it returns,
whether it uses example weights, and how many FLOPs it takes."""

import math
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval

from kh_jax.data.batch import Batch
from kh_jax.data.batches import max_length_shapes
from kh_jax.devices.mesh import abstract_batch
from kh_jax.errors import UserError
from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Execution, Shapes
from kh_jax.models.parameters import AbstractModel
from kh_jax.reading.record import WEIGHT
from kh_jax.training.step import State, TrainStep

# A step is one forward pass, plus a backward pass that costs as much as two.
_FULL_TRAINING_PASSES = 3.0


def batch_shapes(step: TrainStep) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of a global batch at full length, including the objective's extra features."""
    return max_length_shapes(step.config, step.objective.requirements.features)


def metric_names(step: TrainStep) -> list[str]:
    """Returns the names of the objective's metrics. Tracing runs its Python code, so its errors surface
    here."""
    if step.objective.is_cross_entropy:
        return ["nll"]
    single_device = _on_one_device(step)
    # The batch is traced as 1 microbatch. `validate` maps "loss" and each metric to a (sum, weight) pair.
    sums = jax.eval_shape(
        single_device.validate, single_device.abstract_state(), abstract_batch(batch_shapes(step), 1)
    )
    return [name for name in sums if name != "loss"]


def check_uses_example_weights(step: TrainStep) -> None:
    """Raises if the loss does not depend on the example weights, which would then be silently ignored."""
    if step.objective.is_cross_entropy:
        return
    single_device, shapes = _on_one_device(step), batch_shapes(step)
    batch = abstract_batch(shapes | {WEIGHT: shapes["targets"][:1]}, 1)

    def loss(weights: jax.Array, state: State, batch: Any) -> jax.Array:
        return single_device.validate(state, batch | {WEIGHT: weights})["loss"][0]

    jaxpr = jax.make_jaxpr(loss)(batch.pop(WEIGHT), single_device.abstract_state(), batch).jaxpr
    _, inputs_used = partial_eval.dce_jaxpr(jaxpr, [True])
    if not inputs_used[0]:
        raise UserError(
            f"The data has example weights, and the loss of {step.config.training.objective!r} does not read "
            "them. Multiply each row's loss by `batch.weights`, or train on data without weights."
        )


def forward_passes(step: TrainStep, shapes: Shapes) -> float:
    """Returns a step's matrix FLOPs, as a multiple of one forward pass of the model on the same batch.

    This includes any teacher or reference model that the objective runs, and a preference pair's second
    headline. It excludes the gradients that are not needed because weights are frozen.
    """
    weight_split = step.weight_split
    # Plain cross-entropy training of all the model's weights needs no tracing.
    if (
        step.objective.is_cross_entropy
        and weight_split.trained(weight_split.shapes) == step.abstract_model.shapes
    ):
        return _FULL_TRAINING_PASSES
    single_device, batch = _on_one_device(step), abstract_batch(shapes, step.config.training.microbatches)

    def forward(weights: Any, batch: Any) -> jax.Array:
        rows = Batch.of(jax.tree.map(lambda x: x[0], batch))
        return single_device.abstract_model.bind(weights).loss(rows, Dropout()).objective

    def train(state: State, batch: Any) -> Any:
        return single_device.gradients(state, batch, Dropout(np.uint32(0)))  # type: ignore[arg-type]

    forward_flops = _live_flops(forward, single_device.abstract_model.shapes, abstract_batch(shapes, 1))
    return (
        _live_flops(train, single_device.abstract_state(), batch) / forward_flops
        if forward_flops
        else math.nan
    )


def _on_one_device(step: TrainStep) -> TrainStep:
    """Returns the same step without a mesh, fused attention or rematerialisation, so that its jaxpr shows
    each matrix multiplication exactly once."""
    abstract_model = AbstractModel(step.config.model, step.abstract_model.vocabulary, Execution())
    return TrainStep(abstract_model, step.config, step.teacher)


def _live_flops(function: Any, *arguments: Any) -> float:
    """Returns a function's matrix FLOPs after dead code elimination, which the compiler also does."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    return matrix_flops(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def matrix_flops(jaxpr: Any) -> float:
    """Counts the FLOPs of a jaxpr's matrix multiplications, at two for each multiply-add."""
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            contracted_size = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
            total += 2 * contracted_size * equation.outvars[0].aval.size
        for inner in equation.params.values():
            if hasattr(inner, "eqns"):
                total += equation.params.get("length", 1) * matrix_flops(inner)
    return total
