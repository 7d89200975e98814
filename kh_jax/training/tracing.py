"""What tracing a train step on shapes alone tells: its metrics' names, what it reads, and how much arithmetic
it does."""

import math
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval

from kh_jax.data.batch import Batch
from kh_jax.data.batches import full_shapes
from kh_jax.devices.mesh import abstract_batch
from kh_jax.errors import UserError
from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Execution, Shapes
from kh_jax.models.parameters import AbstractModel
from kh_jax.reading.record import WEIGHT
from kh_jax.training.step import State, TrainStep

# The backward pass costs two forward passes.
_FULL_TRAINING_PASSES = 3.0


def batch_shapes(step: TrainStep) -> dict[str, tuple[int, ...]]:
    """Those of a whole batch at full length, with the features that the objective requires."""
    return full_shapes(step.config, step.objective.requirements.features)


def metric_names(step: TrainStep) -> list[str]:
    """This runs an objective's Python code, and so also finds its mistakes."""
    if step.objective.is_cross_entropy:
        return ["nll"]
    plain = _on_one_device(step)
    sums = jax.eval_shape(plain.validate, plain.abstract_state(), abstract_batch(batch_shapes(step), 1))
    return [name for name in sums if name != "loss"]


def check_reads_weights(step: TrainStep) -> None:
    """For data that has example weights: a loss that does not depend on them would be an unweighted run."""
    if step.objective.is_cross_entropy:
        return
    plain, shapes = _on_one_device(step), batch_shapes(step)
    batch = abstract_batch(shapes | {WEIGHT: shapes["targets"][:1]}, 1)

    def loss(weights: jax.Array, state: State, batch: Any) -> jax.Array:
        return plain.validate(state, batch | {WEIGHT: weights})["loss"][0]

    jaxpr = jax.make_jaxpr(loss)(batch.pop(WEIGHT), plain.abstract_state(), batch).jaxpr
    if not partial_eval.dce_jaxpr(jaxpr, [True])[1][0]:
        raise UserError(
            f"The data has example weights, and the loss of {step.config.training.objective!r} does not read "
            "them. Multiply each row's loss by `batch.weights`, or train on data without weights."
        )


def forward_passes(step: TrainStep, shapes: Shapes) -> float:
    """A step's matrix FLOPs, as a multiple of one forward pass of the model on the same batch. It counts the
    frozen models and a second headline, and leaves out gradients that frozen weights make needless."""
    partition = step.partition
    if step.objective.is_cross_entropy and partition.trained(partition.shapes) == step.abstract_model.shapes:
        return _FULL_TRAINING_PASSES
    plain, batch = _on_one_device(step), abstract_batch(shapes, step.config.training.microbatches)

    def forward(weights: Any, batch: Any) -> jax.Array:
        rows = Batch.of(jax.tree.map(lambda x: x[0], batch))
        return plain.abstract_model.bind(weights).loss(rows, Dropout()).objective

    def train(state: State, batch: Any) -> Any:
        return plain.gradients(state, batch, Dropout(np.uint32(0)))  # type: ignore[arg-type]

    one = _live_flops(forward, plain.abstract_model.shapes, abstract_batch(shapes, 1))
    return _live_flops(train, plain.abstract_state(), batch) / one if one else math.nan


def _on_one_device(step: TrainStep) -> TrainStep:
    """With plain attention and no rematerialisation, so that each product is seen, and seen once."""
    abstract_model = AbstractModel(step.config.model, step.abstract_model.vocabulary, Execution())
    return TrainStep(abstract_model, step.config, step.teacher)


def _live_flops(function: Any, *arguments: Any) -> float:
    """Products whose results are never read are left out, as the compiler leaves them out."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    return matrix_flops(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def matrix_flops(jaxpr: Any) -> float:
    """At two for each multiply-add."""
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * equation.outvars[0].aval.size
        for inner in equation.params.values():
            if hasattr(inner, "eqns"):
                total += equation.params.get("length", 1) * matrix_flops(inner)
    return total
