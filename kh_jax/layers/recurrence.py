"""What LSTMs and GRUs share. Sequences are time-major, so that each step reads one block of memory."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.linear import Linear
from kh_jax.layers.time_loop import scan

# Each part is float32 [..., width]. The first is the cell's output.
State = tuple[jax.Array, ...]


class Cell(nnx.Module, abc.ABC):
    """One recurrent layer. `input` does not depend on the state, so it runs once, outside the loop."""

    input: Linear
    recurrent: Linear
    width: int

    @abc.abstractmethod
    def zeros(self, rows: tuple[int, ...]) -> State: ...

    @abc.abstractmethod
    def advance(self, projected: jax.Array, recurrent: jax.Array, state: State) -> State:
        """One step, from `self.input(x)` and `self.recurrent(state[0])`."""

    def __call__(
        self, x: jax.Array, mask: jax.Array | None = None, state: State | None = None, reverse: bool = False
    ) -> tuple[jax.Array, State]:
        """Reads x [time, ..., inputs]; returns the outputs [time, ..., width] and the last state.

        The state passes unchanged over the places where mask [time, ...] is false.
        """

        def step(old: State, inputs: tuple, recurrent: Callable) -> tuple[State, jax.Array]:
            projected, real = inputs
            new = self.advance(projected, recurrent(old[0]), old)
            if real is not None:
                new = jax.tree.map(lambda a, b: jnp.where(real[..., None], a, b), new, old)
            return new, new[0].astype(projected.dtype)

        first = self.zeros(x.shape[1:-1]) if state is None else state
        last, outputs = scan(step, first, (self.input(x), mask), [self.recurrent], reverse=reverse)
        return outputs, last


class Bidirectional(nnx.Module):
    def __init__(self, forward: Cell, backward: Cell) -> None:
        self.forward = forward
        self.backward = backward

    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, State, State]:
        """From x [batch, time, inputs]: both outputs joined [batch, time, 2 * width], the forward state
        at the last word, and the backward state at the first."""
        x, mask = x.swapaxes(0, 1), mask.T
        ahead, at_last = self.forward(x, mask)
        behind, at_first = self.backward(x, mask, reverse=True)
        return jnp.concatenate([ahead, behind], -1).swapaxes(0, 1), at_last, at_first
