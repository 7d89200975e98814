"""The attention of the recurrent models. Beams share one memory, which is never copied for them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.precision import to_float32
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import Linear, einsum


class Source(NamedTuple):
    """What attention reads: keys [batch, ..., key], values [batch, ..., value] and mask [batch, ...]."""

    keys: jax.Array
    values: jax.Array
    mask: jax.Array


def masked_softmax(scores: jax.Array, mask: jax.Array) -> jax.Array:
    """Zero where the mask is false, even if it is false everywhere."""
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, scores, -1e30)), 0)


def _product(
    spec: str, x: jax.Array, memory: jax.Array, execution: Execution, wide: bool = False
) -> jax.Array:
    """x [time, batch, beam, ...] times memory [batch, ..., width], as a plain batch of matrices."""
    time, batch, beams = x.shape[:3]
    rows = x.swapaxes(0, 1).reshape(batch, time * beams, -1)
    product = einsum(spec, rows, memory.reshape(batch, -1, memory.shape[-1]), execution, wide=wide)
    return product.reshape(batch, time, beams, -1).swapaxes(0, 1)


def _weights(queries: jax.Array, keys: jax.Array, mask: jax.Array, execution: Execution) -> jax.Array:
    """The softmax of unscaled dot products, over the mask's last axis."""
    scores = _product("bqk,bnk->bqn", queries, keys, execution, wide=True)
    return masked_softmax(scores.reshape(*queries.shape[:3], *mask.shape[1:]), mask[:, None])


def dot_attention(queries: jax.Array, source: Source, execution: Execution) -> tuple[jax.Array, jax.Array]:
    """Eq. 3 of Tan et al. (2017), for queries [time, batch, beam, key]: the context, and the weights."""
    weights = _weights(queries, source.keys, source.mask, execution)
    return _product("bqn,bnv->bqv", weights, source.values, execution), weights


def hierarchical_attention(
    queries: jax.Array, segment_keys: jax.Array, words: Source, execution: Execution
) -> tuple[jax.Array, jax.Array]:
    """Eqs. 4 to 6 of Tan et al. (2017): the context [time, batch, beam, value], and alpha.

    `segment_keys` is [batch, segment, key]; the arrays of `words` begin [batch, segment, word].
    """
    alpha = _weights(queries, segment_keys, words.mask.any(-1), execution)
    beta = _weights(queries, words.keys, words.mask, execution)
    return _product("bqn,bnv->bqv", alpha[..., None] * beta, words.values, execution), alpha


class AdditiveAttention(nnx.Module):
    """e_i = v . tanh(U h_i + W query + b), and with `history` a term in the attention already paid to i."""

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
        self, query: jax.Array, source: Source, paid: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """From `self.query(x)` [batch, beam, width] and paid [batch, beam, source]: the context and the
        weights."""

        # Stored for the backward pass, the tanh would be [target, batch, source, width].
        def scores(projected: jax.Array) -> jax.Array:
            summed = to_float32(source.keys)[:, None] + to_float32(projected)[:, :, None]
            if self.history is not None and paid is not None:
                summed += paid[..., None] * self.history[...]
            return (jnp.tanh(summed) * self.score[...]).sum(-1)

        energies = jax.checkpoint(scores, prevent_cse=False)(query)
        weights = masked_softmax(energies, source.mask[:, None])
        return einsum("bqn,bnv->bqv", weights, source.values, self.execution), weights
