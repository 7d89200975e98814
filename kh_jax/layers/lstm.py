"""The LSTM of Graves (2013), whose peepholes can be left out."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.leading_rows import on_leading_rows
from kh_jax.layers.linear import Linear, matmul
from kh_jax.layers.recurrence import Cell, State, scan


# Computing the gates again in the backward pass is quicker than storing them for every step.
@functools.partial(jax.checkpoint, prevent_cse=False)
def _gates(summed: jax.Array, cell: jax.Array, peepholes: jax.Array | None) -> State:
    write, forget, candidate, read = jnp.split(summed, 4, axis=-1)
    if peepholes is not None:
        write, forget = write + peepholes[0] * cell, forget + peepholes[1] * cell
    cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(write) * jnp.tanh(candidate)
    if peepholes is not None:
        read = read + peepholes[2] * cell
    return jax.nn.sigmoid(read) * jnp.tanh(cell), cell


class LSTM(Cell):
    """The state is (output, cell). The gates stand in the order input, forget, candidate, output."""

    def __init__(
        self,
        inputs: int,
        width: int,
        *,
        init: nnx.Initializer,
        dtype: str,
        rngs: nnx.Rngs,
        peepholes: bool = False,
        forget_bias: float = 1.0,
        rematerialize: bool = False,
    ) -> None:
        self.width = width
        self.rematerialize = rematerialize
        self.input = Linear(inputs, 4 * width, init=init, dtype=dtype, rngs=rngs)
        self.input.bias = nnx.Param(jnp.zeros(4 * width).at[width : 2 * width].set(forget_bias))
        self.recurrent = Linear(width, 4 * width, init=init, dtype=dtype, rngs=rngs, bias=False)
        self.peepholes = nnx.Param(init(rngs.params(), (3, width), jnp.float32)) if peepholes else None

    def zeros(self, rows: tuple[int, ...]) -> State:
        return (jnp.zeros((*rows, self.width)),) * 2

    def advance(self, projected: jax.Array, state: State) -> State:
        output, cell = state
        return _gates(projected + self.recurrent(output), cell, self._peepholes())

    def _peepholes(self) -> jax.Array | None:
        return None if self.peepholes is None else self.peepholes[...]

    def read_sorted(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, State]:
        """`__call__` for x [time, row, inputs] whose longest rows come first. It skips ended rows."""
        kernel = jnp.concatenate([self.input.kernel[...], self.recurrent.kernel[...]])
        small = self.input.bias[...], self._peepholes()  # type: ignore[index]
        product = functools.partial(_product, self.input.dtype)

        def step(old: State, inputs: tuple) -> tuple[State, jax.Array]:
            words, real = inputs
            count = jnp.where(real, jnp.arange(1, len(real) + 1), 0).max()
            summed = on_leading_rows(product, kernel, jnp.concatenate([words, old[0]], -1), count)
            new = on_leading_rows(_biased_gates, small, (summed, old[1]), count)
            new = jax.tree.map(lambda a, b: jnp.where(real[:, None], a, b), new, old)
            return new, new[0]

        last, outputs = scan(step, self.zeros(x.shape[1:2]), (x, mask), rematerialize=self.rematerialize)
        return outputs, last


def _product(dtype: str, kernel: jax.Array, x: jax.Array) -> jax.Array:
    return matmul(x, kernel, dtype)


def _biased_gates(weights: tuple, rows: tuple) -> State:
    (bias, peepholes), (summed, cell) = weights, rows
    return _gates(summed + bias, cell, peepholes)
