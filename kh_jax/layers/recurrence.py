"""The base class of LSTMs and GRUs. Sequences are time-major, so each step reads contiguous memory."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.linear import Linear
from kh_jax.layers.time_loop import scan

# A cell's state. Each array is float32 [..., width], and the first is the cell's output.
State = tuple[jax.Array, ...]


class Cell(nnx.Module, abc.ABC):
    """One recurrent layer. The `input` projection does not depend on the state, so it runs outside
    the loop.
    """

    input: Linear
    recurrent: Linear
    width: int

    # `rows` is the shape of the state's leading axes, such as (batch,).
    @abc.abstractmethod
    def zeros(self, rows: tuple[int, ...]) -> State: ...

    @abc.abstractmethod
    def advance(self, projected: jax.Array, recurrent: jax.Array, state: State) -> State:
        """Returns the next state, given `self.input(x)`, `self.recurrent(state[0])` and the current state."""

    def __call__(
        self, x: jax.Array, mask: jax.Array, state: State | None = None, reverse: bool = False
    ) -> tuple[jax.Array, State]:
        """Runs over x [time, ..., inputs], and returns the outputs [time, ..., width] and the final state.

        The state is carried over unchanged where `mask` [time, ...] is false.
        """

        def step(old: State, inputs: tuple, recurrent: Callable) -> tuple[State, jax.Array]:
            projected, is_token = inputs
            new = self.advance(projected, recurrent(old[0]), old)
            new = jax.tree.map(lambda a, b: jnp.where(is_token[..., None], a, b), new, old)
            return new, new[0].astype(projected.dtype)

        initial_state = self.zeros(x.shape[1:-1]) if state is None else state
        final_state, outputs = scan(
            step, initial_state, (self.input(x), mask), [self.recurrent], reverse=reverse
        )
        return outputs, final_state


class Bidirectional(nnx.Module):
    def __init__(self, forward: Cell, backward: Cell) -> None:
        self.forward = forward
        self.backward = backward

    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, State, State]:
        """Runs both directions over x [batch, time, inputs].

        Returns:
            The concatenated outputs [batch, time, 2 * width], the forward state at the last token, and the
            backward state at the first token.
        """
        x, mask = x.swapaxes(0, 1), mask.T
        forward_outputs, forward_state = self.forward(x, mask)
        backward_outputs, backward_state = self.backward(x, mask, reverse=True)
        return (
            jnp.concatenate([forward_outputs, backward_outputs], -1).swapaxes(0, 1),
            forward_state,
            backward_state,
        )
