"""The attention of the recurrent models. Beams share one memory, which is never tiled for them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.precision import to_float32
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import Linear, einsum


class Source(NamedTuple):
    """The inputs of attention: `keys` [batch, ..., key], `values` [batch, ..., value], `mask`
    [batch, ...].
    """

    keys: jax.Array
    values: jax.Array
    mask: jax.Array


class Memory(NamedTuple):
    """An encoded article: what the decoder attends to, and its initial hidden state [batch, width]."""

    source: Source
    initial_hidden: jax.Array


def masked_softmax(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """A softmax that is zero where the mask is false, even in a row that is masked entirely."""
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, scores, -1e30)), 0)


def _product(
    spec: str, x: jax.Array, memory: jax.Array, execution: Execution, float32_output: bool = False
) -> jax.Array:
    """Multiplies x [time, batch, beam, ...] by `memory` [batch, ..., width], as one batched matrix
    product.
    """
    time, batch, beams = x.shape[:3]
    rows = x.swapaxes(0, 1).reshape(batch, time * beams, -1)
    product = einsum(
        spec, rows, memory.reshape(batch, -1, memory.shape[-1]), execution, float32_output=float32_output
    )
    return product.reshape(batch, time, beams, -1).swapaxes(0, 1)


def _attention_weights(
    queries: jax.Array, keys: jax.Array, mask: jax.Array, execution: Execution
) -> jax.Array:
    """Returns the softmax of the unscaled dot products, over the mask's last axis."""
    scores = _product("bqk,bnk->bqn", queries, keys, execution, float32_output=True)
    return masked_softmax(scores.reshape(*queries.shape[:3], *mask.shape[1:]), mask[:, None])


def dot_attention(queries: jax.Array, source: Source, execution: Execution) -> tuple[jax.Array, jax.Array]:
    """Eq. 3 of Tan et al. (2017). Returns the context and the weights for queries
    [time, batch, beam, key].
    """
    weights = _attention_weights(queries, source.keys, source.mask, execution)
    return _product("bqn,bnv->bqv", weights, source.values, execution), weights


def hierarchical_attention(
    queries: jax.Array, segment_keys: jax.Array, words: Source, execution: Execution
) -> tuple[jax.Array, jax.Array]:
    """Eqs. 4 to 6 of Tan et al. (2017): attention over segments (alpha) and over each one's words (beta).

    A segment is a sentence, or an extractive summary of the article. `segment_keys` is [batch, segment, key],
    and the arrays of `words` are [batch, segment, word, ...].

    Returns:
        The context [time, batch, beam, value], and alpha [time, batch, beam, segment].
    """
    alpha = _attention_weights(queries, segment_keys, words.mask.any(-1), execution)
    beta = _attention_weights(queries, words.keys, words.mask, execution)
    return _product("bqn,bnv->bqv", alpha[..., None] * beta, words.values, execution), alpha


class AdditiveAttention(nnx.Module):
    """Bahdanau attention: e_i = v . tanh(U h_i + W query + b).

    Args:
        values: The width of the encoder states h_i.
        query: The width of the query before it is projected.
        width: The width of the projections, inside the tanh.
        history: Whether to use coverage. The tanh then also gets the sum of position i's attention weights at
            earlier steps, times the learned vector `self.history`.
    """

    def __init__(
        self,
        values: int,
        query: int,
        width: int,
        *,
        init: nnx.Initializer,
        execution: Execution,
        rngs: nnx.Rngs,
        history: bool = False,
    ) -> None:
        self.execution = execution
        self.key = Linear(values, width, init=init, execution=execution, rngs=rngs)
        self.query = Linear(query, width, init=init, execution=execution, rngs=rngs, bias=False)
        self.score = nnx.Param(init(rngs.params(), (width, 1), jnp.float32)[:, 0])
        self.history = nnx.Param(init(rngs.params(), (width, 1), jnp.float32)[:, 0]) if history else None

    def prepare(self, values: jax.Array, mask: jax.Array) -> Source:
        return Source(self.key(values), values, mask)

    def __call__(
        self, query: jax.Array, source: Source, coverage: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the context [batch, beam, value] and the attention weights [batch, beam, source].

        `query` [batch, beam, width] must already be projected by `self.query`. `coverage` is
        [batch, beam, source].
        """

        # This is rematerialised, because storing the tanh would take [target, batch, source, width].
        def scores(projected: jax.Array) -> jax.Array:
            summed = to_float32(source.keys)[:, None] + to_float32(projected)[:, :, None]
            if self.history is not None and coverage is not None:
                summed += coverage[..., None] * self.history[...]
            return (jnp.tanh(summed) * self.score[...]).sum(-1)

        energies = jax.checkpoint(scores, prevent_cse=False)(query)
        weights = masked_softmax(energies, source.mask[:, None])
        return einsum("bqn,bnv->bqv", weights, source.values, self.execution), weights


def shifted_copies(x: jax.Array, mask: jax.Array, window: int) -> list[jax.Array]:
    """Returns `window` shifted copies of x [batch, source, width].

    Together they hold the window that is centred on each position, with zeros outside the text. ABS and
    RAS-Elman compute their attention's keys or values from such windows.
    """
    padded = jnp.pad(jnp.where(mask[..., None], x, 0), ((0, 0), ((window - 1) // 2, window // 2), (0, 0)))
    return [padded[:, shift : shift + x.shape[1]] for shift in range(window)]
