"""softmax(QK)V, written out or as a fused kernel. Arrays are [batch, head, position, width]."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from kh_jax.layers.dropout import Noise
from kh_jax.layers.linear import add_to_each, contract
from kh_jax.layers.placement import current_placement

Kernel = Literal["plain", "cudnn", "pallas"]
MASKED = -1e9
# The TPU kernel works on square blocks of scores. Smaller ones would leave its matrix units waiting.
_TPU_BLOCK = 512


class Visible(NamedTuple):
    """`real` [batch, key] is false for padding, which comes last. `bias` [head or 1, query, key] is added to
    the scores; for `plain` it may have a batch axis too."""

    real: jax.Array | None
    bias: jax.Array | None = None


def plain(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    visible: Visible,
    noise: Noise,
    rate: float,
    dtype: str,
) -> tuple[jax.Array, jax.Array]:
    """The result, and the weights [batch, head, query, key] before dropout."""
    single = queries.shape[2] == 1  # A product with one row is faster as a fused multiply and sum.
    scores = (
        (queries * keys).sum(-1)[:, :, None] if single else contract("bhqd,bhkd->bhqk", queries, keys, dtype)
    )
    if visible.bias is not None:
        scores = add_to_each(scores, visible.bias)
    if visible.real is not None:
        scores += jnp.where(visible.real, 0.0, MASKED)[:, None, None]
    weights = jax.nn.softmax(scores)
    dropped = noise.dropout(weights, rate)
    if single:
        return (dropped.swapaxes(2, 3) * values).sum(2, keepdims=True), weights
    return contract("bhqk,bhkd->bhqd", dropped, values, dtype), weights


def suits(kernel: Kernel, queries: jax.Array, keys: jax.Array, visible: Visible) -> bool:
    """The TPU kernel would need a bias written out for each example, which is what it is meant to spare."""
    lengths, width = (queries.shape[2], keys.shape[2]), queries.shape[3]
    if kernel == "cudnn":
        return width % 8 == 0 and width <= 128 and all(length % 2 == 0 for length in lengths)
    whole_blocks = all(length % _TPU_BLOCK == 0 for length in lengths)
    return kernel == "pallas" and whole_blocks and width <= 128 and visible.bias is None


def fused(
    kernel: Kernel,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    visible: Visible,
    noise: Noise,
    rate: float,
    dtype: str,
) -> jax.Array:
    """Never holds the weights, so dropout masks each head's values in their place. One query's result is
    distributed as in `plain`, but the queries of a head share their mask."""
    values *= noise.dropout(jnp.ones((*values.shape[:3], 1)), rate)
    arrays = (x.astype(dtype) for x in (queries, keys, values))
    return (_cudnn if kernel == "cudnn" else _pallas)(*arrays, visible=visible).astype(jnp.float32)


def _cudnn(*arrays: jax.Array, visible: Visible) -> jax.Array:
    queries, keys, values = (x.swapaxes(1, 2) for x in arrays)
    bias = None if visible.bias is None else visible.bias[None].astype(queries.dtype)
    # A row with no key at all would give NaN.
    lengths = None if visible.real is None else jnp.maximum(visible.real.sum(-1, dtype=jnp.int32), 1)
    return jax.nn.dot_product_attention(
        queries, keys, values, bias, scale=1.0, key_value_seq_lengths=lengths, implementation="cudnn"
    ).swapaxes(1, 2)


def _pallas(*arrays: jax.Array, visible: Visible) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import flash_attention as tpu

    names = [name for name in tpu.BlockSizes.__dataclass_fields__ if name != "block_b"]
    blocks = tpu.BlockSizes(block_b=1, **dict.fromkeys(names, _TPU_BLOCK))

    def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, real: jax.Array) -> jax.Array:
        segments = tpu.SegmentIds(
            jnp.ones((len(queries), queries.shape[2]), jnp.int32), real.astype(jnp.int32)
        )
        return tpu.flash_attention(queries, keys, values, segment_ids=segments, block_sizes=blocks)

    queries, keys, values = arrays
    real = jnp.ones(keys.shape[::2], bool) if visible.real is None else visible.real
    placement = current_placement()
    return (placement.by_example(attend) if placement else attend)(queries, keys, values, real)
