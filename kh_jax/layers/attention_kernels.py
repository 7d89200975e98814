"""Dot-product attention, either in plain JAX or by a fused kernel: cuDNN on GPUs, and Pallas on TPUs.

Queries, keys and values are [batch, head, position, head width].
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from kh_jax.devices import sharding
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution, replaceable
from kh_jax.layers.linear import add_broadcast, einsum, pad_axis

MASKED = -1e9
AXES = ("batch", "heads", None, None)
# The TPU kernel tiles the scores. A tile's side is a multiple of _TPU_LANES, and ideally _TPU_BLOCK.
_TPU_LANES, _TPU_BLOCK = 128, 512


class AttentionMask(NamedTuple):
    """Which keys each query may attend to.

    Args:
        padding_mask: [batch, key], true for tokens and false for padding. Padding must come last.
        bias: Added to the attention logits. It is [head, query, key], or in decoding
            [batch, head or 1, query, key].
        causal: Whether the keys after a query's position are hidden from it.
    """

    padding_mask: jax.Array | None = None
    bias: jax.Array | None = None
    causal: bool = False


class AttentionConfig(NamedTuple):
    """`scale` multiplies the attention logits, and `dropout` is the dropout rate of the attention weights."""

    scale: float
    dropout: float
    execution: Execution


@replaceable
def attend(
    config: AttentionConfig,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: AttentionMask,
    dropout: Dropout,
    return_weights: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the attention output [batch, head, query, head width] and the attention weights.

    The weights are None unless `return_weights`. They are float32 [batch, head, query, key], from before
    dropout. A fused kernel cannot return them, so asking for them selects plain attention.
    """
    if not return_weights and _can_fuse(config.execution, queries, keys, mask):
        return _fused(queries, keys, values, mask, dropout, config), None
    logits = config.scale * einsum("bhqd,bhkd->bhqk", queries, keys, config.execution, float32_output=True)
    if mask.bias is not None:
        logits = add_broadcast(logits, mask.bias, config.execution)
    if mask.causal:
        logits += _causal_bias(queries.shape[2])
    if mask.padding_mask is not None:
        logits += jnp.where(mask.padding_mask, 0.0, MASKED)[:, None, None]
    weights = jax.nn.softmax(logits)
    dropped = dropout(weights, config.dropout).astype(values.dtype)
    return einsum("bhqk,bhkd->bhqd", dropped, values, config.execution), weights if return_weights else None


def _causal_bias(length: int) -> jax.Array:
    return jnp.where(jnp.tri(length, dtype=bool), 0.0, MASKED)


def _can_fuse(execution: Execution, queries: jax.Array, keys: jax.Array, mask: AttentionMask) -> bool:
    """Whether the chosen fused kernel supports these shapes and this mask."""
    kernel, lengths, width = execution.attention, (queries.shape[2], keys.shape[2]), queries.shape[3]
    if kernel == "cudnn":
        supports_bias = mask.bias is None or (
            execution.fuses_bias and not any(length % 2 for length in lengths)
        )
        return supports_bias and width % 8 == 0 and width <= 128 and min(lengths) > 1
    # The TPU kernel needs a bias materialised for each example, which is the cost that fusing should avoid.
    return kernel == "pallas" and mask.bias is None and width <= 128 and min(lengths) >= _TPU_LANES


def _fused(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: AttentionMask,
    dropout: Dropout,
    config: AttentionConfig,
) -> jax.Array:
    """Runs the fused kernel.

    The kernel never materialises the attention weights, so dropout drops whole value vectors instead. Each
    query's output has the same distribution as in plain attention, but the queries of a head share one
    dropout mask.
    """
    values = dropout(values, config.dropout, whole_rows=True)
    bias = mask.bias
    if bias is not None and bias.ndim == 3:
        bias = bias[None]
    kernel = _cudnn if config.execution.attention == "cudnn" else _pallas
    run = functools.partial(kernel, causal=mask.causal, scale=config.scale)
    if mesh := config.execution.mesh:
        # Each device runs the kernel on its local examples and heads. cuDNN's partitioning rule could do that
        # too, but it writes a memory address into the program, which then never hits the compilation cache.
        qkv_spec = sharding.activation_spec(AXES, queries.shape, mesh.shape)
        bias_spec = None if bias is None else sharding.activation_spec(AXES, bias.shape, mesh.shape)
        specs = qkv_spec, qkv_spec, qkv_spec, PartitionSpec(qkv_spec[0]), bias_spec
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=qkv_spec, check_vma=False)
    return run(queries, keys, values, mask.padding_mask, bias)


def _cudnn(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    padding_mask: jax.Array | None,
    bias: jax.Array | None,
    causal: bool,
    scale: float,
) -> jax.Array:
    if bias is not None:
        bias = (bias + _causal_bias(bias.shape[2]) if causal else bias).astype(queries.dtype)
    # The kernel skips the keys past each row's length. A length of zero would give NaN.
    lengths = None if padding_mask is None else jnp.maximum(padding_mask.sum(-1, dtype=jnp.int32), 1)
    return jax.nn.dot_product_attention(
        queries.swapaxes(1, 2),
        keys.swapaxes(1, 2),
        values.swapaxes(1, 2),
        bias,
        scale=scale,
        is_causal=causal and bias is None,
        key_value_seq_lengths=lengths,
        implementation="cudnn",
    ).swapaxes(1, 2)


def _tpu_block_size(length: int) -> int:
    """Returns the block size that covers `length` with the fewest equal blocks."""
    blocks = -(-length // _TPU_BLOCK)
    return _TPU_LANES * -(-length // (blocks * _TPU_LANES))


def _pallas(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    padding_mask: jax.Array | None,
    _: None,
    causal: bool,
    scale: float,
) -> jax.Array:
    """Runs the TPU flash attention kernel.

    Sequences are padded to whole blocks here, so that every length bucket can use the kernel and no other
    layer has to process the extra padding.
    """
    from jax.experimental.pallas.ops.tpu import flash_attention as tpu

    def padded(x: jax.Array, axis: int) -> jax.Array:
        return pad_axis(x, axis, -x.shape[axis] % _tpu_block_size(x.shape[axis]))

    length, padding_mask = (
        queries.shape[2],
        jnp.ones(keys.shape[::2], bool) if padding_mask is None else padding_mask,
    )
    block_sizes = {
        name: _tpu_block_size(length if name.startswith("block_q") else keys.shape[2])
        for name in tpu.BlockSizes.__dataclass_fields__
    }
    queries, keys, values = (padded(x, 2) for x in (queries, keys, values))
    segments = tpu.SegmentIds(
        jnp.ones(queries.shape[::2], jnp.int32), padded(padding_mask, 1).astype(jnp.int32)
    )
    blocks = tpu.BlockSizes(**block_sizes | {"block_b": 1})
    return tpu.flash_attention(
        queries, keys, values, segment_ids=segments, causal=causal, sm_scale=scale, block_sizes=blocks
    )[:, :, :length]
