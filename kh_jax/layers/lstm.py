"""The LSTM of Graves (2013), with optional peephole connections."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.precision import to_float32
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import Linear
from kh_jax.layers.recurrence import Cell, State


# Recomputing the gates in the backward pass is faster than storing them for every step.
@functools.partial(jax.checkpoint, prevent_cse=False)
def gates(projected: jax.Array, recurrent: jax.Array, cell: jax.Array, peepholes: jax.Array | None) -> State:
    """Returns the next state (output, cell), from the input and recurrent projections [..., 4 * width]."""
    input_gate, forget_gate, candidate, output_gate = jnp.split(to_float32(projected) + recurrent, 4, axis=-1)
    if peepholes is not None:
        input_gate, forget_gate = input_gate + peepholes[0] * cell, forget_gate + peepholes[1] * cell
    cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    if peepholes is not None:
        output_gate = output_gate + peepholes[2] * cell
    return jax.nn.sigmoid(output_gate) * jnp.tanh(cell), cell


class LSTM(Cell):
    """An LSTM layer. Its state is (output, cell).

    The kernels hold the gates in the order input, forget, candidate, output.
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        *,
        init: nnx.Initializer,
        execution: Execution,
        rngs: nnx.Rngs,
        peepholes: bool = False,
        forget_bias: float = 1.0,
    ) -> None:
        self.width = width
        self.input = Linear(inputs, 4 * width, init=init, execution=execution, rngs=rngs)
        self.input.bias = nnx.Param(jnp.zeros(4 * width).at[width : 2 * width].set(forget_bias))
        self.recurrent = Linear(width, 4 * width, init=init, execution=execution, rngs=rngs, bias=False)
        self.peepholes = nnx.Param(init(rngs.params(), (3, width), jnp.float32)) if peepholes else None

    def zeros(self, rows: tuple[int, ...]) -> State:
        return (jnp.zeros((*rows, self.width)),) * 2

    def advance(self, projected: jax.Array, recurrent: jax.Array, state: State) -> State:
        return gates(projected, recurrent, state[1], self.peephole_weights())

    def peephole_weights(self) -> jax.Array | None:
        return None if self.peepholes is None else self.peepholes[...]
