"""Stacked LSTMs, run as a wavefront (Appleyard et al., 2016).

A recurrent step is too small to fill an accelerator, so its time goes into launching kernels. At step n of
the loop, layer l reads position n - l. All layers then share one batched product and one kernel for their
gates, and three layers launch a third as many kernels as they would in turn.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution, replaceable
from kh_jax.layers.linear import lookup
from kh_jax.layers.lstm import LSTM, gates
from kh_jax.layers.recurrence import State
from kh_jax.layers.time_loop import StackedLinear, scan


def run_stack(
    cells: Sequence[LSTM],
    x: jax.Array,
    mask: jax.Array | None,
    states: Sequence[State],
    dropout: Dropout,
    rate: float,
) -> tuple[jax.Array, list[State]]:
    """Reads x [time, ..., inputs], and returns the top layer's outputs [time, ..., width] and each layer's
    last state. The states pass unchanged over the places where mask [time, ...] is false. Each layer's input
    is dropped out at `rate`."""
    # The wavefront idles while it fills and drains, which would be most of a single step of decoding.
    run = _wavefront if 1 < len(cells) < len(x) else _in_turn
    return run(cells, x, jnp.ones(x.shape[:-1], bool) if mask is None else mask, states, dropout, rate)


def _in_turn(
    cells: Sequence[LSTM],
    x: jax.Array,
    mask: jax.Array,
    states: Sequence[State],
    dropout: Dropout,
    rate: float,
) -> tuple[jax.Array, list[State]]:
    last = list(states)
    for number, cell in enumerate(cells):
        x, last[number] = cell(dropout.fold(number)(x, rate), mask, states[number])
    return x, last


def _wavefront(
    cells: Sequence[LSTM],
    x: jax.Array,
    mask: jax.Array,
    states: Sequence[State],
    dropout: Dropout,
    rate: float,
) -> tuple[jax.Array, list[State]]:
    (time, *rows, _), width, lag = x.shape, cells[0].width, len(cells) - 1

    def widened(array: jax.Array, axis: int) -> jax.Array:
        """Word vectors and hidden states get one width, so that the layers' kernels can be stacked."""
        more = max(width, x.shape[-1]) - array.shape[axis]
        return jnp.pad(array, [(0, more if each == axis else 0) for each in range(array.ndim)])

    def weights(cell: LSTM) -> tuple:
        kernel, bias = cell.input.arrays()
        return (
            jnp.concatenate([widened(kernel, 0), cell.recurrent.kernel[...]]),
            bias,
            cell.peephole_weights(),
        )

    kernel, bias, peepholes = jax.tree.map(lambda *each: jnp.stack(each), *map(weights, cells))
    layer = StackedLinear(kernel, bias, (None, *cells[0].input.axes), cells[0].input.execution)
    words = jnp.pad(x.reshape(time, 1, -1, x.shape[-1]), ((0, lag), (0, 0), (0, 0), (0, 0)))
    masks = jnp.stack([jnp.pad(mask.reshape(time, -1), ((n, lag - n), (0, 0))) for n in range(len(cells))], 1)

    def step(old: State, inputs: tuple, project: Callable) -> tuple[State, jax.Array]:
        word, real, number = inputs
        outputs = old[0].astype(x.dtype)
        below = dropout.fold(number)(jnp.concatenate([widened(word, 2), widened(outputs[:-1], 2)]), rate)
        summed = project(jnp.concatenate([below, outputs], -1))
        new = jax.vmap(gates)(summed, jnp.zeros(len(cells)), old[1], peepholes)
        new = jax.tree.map(lambda a, b: jnp.where(real[..., None], a, b), new, old)
        return new, new[0][-1].astype(x.dtype)

    first = jax.tree.map(lambda *parts: jnp.stack(parts).reshape(len(cells), -1, width), *states)
    last, outputs = scan(step, first, (words, masks, jnp.arange(time + lag)), [layer])
    by_layer = [tuple(part[n].reshape(*rows, width) for part in last) for n in range(len(cells))]
    return outputs[lag:].reshape(time, *rows, width), by_layer


@replaceable
def read_sequences(
    execution: Execution,
    cells: Sequence[LSTM],
    words: nnx.Param,
    ids: jax.Array,
    dropout: Dropout,
    rate: float,
) -> tuple[jax.Array, State]:
    """Stacked LSTMs read ids [..., word]: the top one's outputs [..., word, width], and its last state."""
    ids = jnp.moveaxis(ids, -1, 0)
    zeros = [cell.zeros(ids.shape[1:]) for cell in cells]
    outputs, last = run_stack(cells, lookup(words, ids, execution), ids >= 0, zeros, dropout, rate)
    return jnp.moveaxis(outputs, 0, -2), last[-1]
