"""A GRU that applies its reset gate after the recurrent product, so a step needs one product and not two."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.precision import to_float32
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import Linear
from kh_jax.layers.recurrence import Cell, State


@functools.partial(jax.checkpoint, prevent_cse=False)
def _gates(projected: jax.Array, recurrent: jax.Array, previous_output: jax.Array) -> jax.Array:
    """Returns the next output. `projected` is the input's projection, and `recurrent` that of
    `previous_output`."""
    x_reset, x_update, x_candidate = jnp.split(to_float32(projected), 3, axis=-1)
    h_reset, h_update, h_candidate = jnp.split(to_float32(recurrent), 3, axis=-1)
    candidate = jnp.tanh(x_candidate + jax.nn.sigmoid(x_reset + h_reset) * h_candidate)
    update = jax.nn.sigmoid(x_update + h_update)
    return update * previous_output + (1 - update) * candidate


class GRU(Cell):
    """A GRU layer. Its state is (output,). The kernels hold the gates in the order reset, update,
    candidate.
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        *,
        init: nnx.Initializer,
        execution: Execution,
        rngs: nnx.Rngs,
    ) -> None:
        self.width = width
        self.input = Linear(inputs, 3 * width, init=init, execution=execution, rngs=rngs)
        self.recurrent = Linear(width, 3 * width, init=init, execution=execution, rngs=rngs, bias=False)

    def zeros(self, rows: tuple[int, ...]) -> State:
        return (jnp.zeros((*rows, self.width)),)

    def advance(self, projected: jax.Array, recurrent: jax.Array, state: State) -> State:
        return (_gates(projected, recurrent, state[0]),)
