"""Stacked LSTMs, run as a wavefront (Appleyard et al., 2016).

One recurrent step is too small to saturate an accelerator, so its time goes into launching kernels. In a
wavefront, layer l processes position n - l at step n of a single loop. All layers then share one batched
product and one kernel for their gates, so three layers launch a third as many kernels as they would one after
another.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution, replaceable
from kh_jax.layers.linear import lookup, pad_axis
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
    """Runs stacked LSTMs over x [time, ..., inputs], where `states` holds each layer's initial state.

    A state is (output, cell). The states are carried over unchanged where `mask` [time, ...] is false.
    Dropout at `rate` is applied to each layer's input.

    Returns:
        The top layer's outputs [time, ..., width], and each layer's final state.
    """
    # Layers idle while the wavefront fills and drains, which would dominate a single decoding step.
    run = _run_wavefront if 1 < len(cells) < len(x) else _run_sequentially
    return run(cells, x, jnp.ones(x.shape[:-1], bool) if mask is None else mask, states, dropout, rate)


def _run_sequentially(
    cells: Sequence[LSTM],
    x: jax.Array,
    mask: jax.Array,
    states: Sequence[State],
    dropout: Dropout,
    rate: float,
) -> tuple[jax.Array, list[State]]:
    final_states = list(states)
    for index, cell in enumerate(cells):
        x, final_states[index] = cell(dropout.fold(index)(x, rate), mask, states[index])
    return x, final_states


def _run_wavefront(
    cells: Sequence[LSTM],
    x: jax.Array,
    mask: jax.Array,
    states: Sequence[State],
    dropout: Dropout,
    rate: float,
) -> tuple[jax.Array, list[State]]:
    (time, *rows, _), width, lag = x.shape, cells[0].width, len(cells) - 1

    def pad_to_common_width(array: jax.Array, axis: int) -> jax.Array:
        """Pads embeddings and hidden states to one width, so that the layers' kernels can be stacked."""
        return pad_axis(array, axis, max(width, x.shape[-1]) - array.shape[axis])

    def weights(cell: LSTM) -> tuple:
        kernel, bias = cell.input.arrays()
        return (
            jnp.concatenate([pad_to_common_width(kernel, 0), cell.recurrent.kernel[...]]),
            bias,
            cell.peephole_weights(),
        )

    kernel, bias, peepholes = jax.tree.map(lambda *each: jnp.stack(each), *map(weights, cells))
    layer = StackedLinear(kernel, bias, (None, *cells[0].input.axes), cells[0].input.execution)
    words = jnp.pad(x.reshape(time, 1, -1, x.shape[-1]), ((0, lag), (0, 0), (0, 0), (0, 0)))
    masks = jnp.stack([jnp.pad(mask.reshape(time, -1), ((n, lag - n), (0, 0))) for n in range(len(cells))], 1)

    def step(old: State, inputs: tuple, project: Callable) -> tuple[State, jax.Array]:
        word, is_token, index = inputs
        outputs = old[0].astype(x.dtype)
        layer_inputs = dropout.fold(index)(
            jnp.concatenate([pad_to_common_width(word, 2), pad_to_common_width(outputs[:-1], 2)]), rate
        )
        projected = project(jnp.concatenate([layer_inputs, outputs], -1))
        # `projected` already includes the recurrent projection, so `gates` gets zeros in its place.
        new = jax.vmap(gates)(projected, jnp.zeros(len(cells)), old[1], peepholes)
        new = jax.tree.map(lambda a, b: jnp.where(is_token[..., None], a, b), new, old)
        return new, new[0][-1].astype(x.dtype)

    initial_states = jax.tree.map(lambda *parts: jnp.stack(parts).reshape(len(cells), -1, width), *states)
    final_states, outputs = scan(step, initial_states, (words, masks, jnp.arange(time + lag)), [layer])
    by_layer = [tuple(part[n].reshape(*rows, width) for part in final_states) for n in range(len(cells))]
    return outputs[lag:].reshape(time, *rows, width), by_layer


@replaceable
def encode_sequences(
    execution: Execution,
    cells: Sequence[LSTM],
    words: nnx.Param,
    ids: jax.Array,
    dropout: Dropout,
    rate: float,
) -> tuple[jax.Array, State]:
    """Embeds `ids` [..., word] with the table `words`, and runs stacked LSTMs over them.

    Returns:
        The top layer's outputs [..., word, width], and its final state.
    """
    ids = jnp.moveaxis(ids, -1, 0)
    zeros = [cell.zeros(ids.shape[1:]) for cell in cells]
    outputs, final_states = run_stack(cells, lookup(words, ids, execution), ids >= 0, zeros, dropout, rate)
    return jnp.moveaxis(outputs, 0, -2), final_states[-1]
