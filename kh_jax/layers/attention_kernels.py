"""softmax(QK)V, written out or as a fused kernel. Arrays are [batch, head, position, head width]."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from kh_jax.devices import sharding
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution, replaceable
from kh_jax.layers.linear import add_to_each, einsum

MASKED = -1e9
AXES = ("batch", "heads", None, None)
# The TPU kernel works on blocks of scores whose sides are multiples of the first, and at best the second.
_TPU_LANES, _TPU_BLOCK = 128, 512


class AttentionMask(NamedTuple):
    """`real` [batch, key] is false for padding, which comes last. `bias` [head, query, key], or in decoding
    [batch, head or 1, query, key], is added to the scores. `causal` hides a query's later keys."""

    real: jax.Array | None = None
    bias: jax.Array | None = None
    causal: bool = False


class Scoring(NamedTuple):
    """`scale` multiplies the scores, and `dropout` is the rate at which weights are dropped."""

    scale: float
    dropout: float
    execution: Execution


@replaceable
def attend(
    scoring: Scoring,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: AttentionMask,
    dropout: Dropout,
    return_weights: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """The result, and if asked for the float32 weights [batch, head, query, key] before dropout."""
    if not return_weights and _suits(scoring.execution, queries, keys, mask):
        return _fused(queries, keys, values, mask, dropout, scoring), None
    scores = scoring.scale * einsum("bhqd,bhkd->bhqk", queries, keys, scoring.execution, wide=True)
    if mask.bias is not None:
        scores = add_to_each(scores, mask.bias, scoring.execution)
    if mask.causal:
        scores += _causal_bias(queries.shape[2])
    if mask.real is not None:
        scores += jnp.where(mask.real, 0.0, MASKED)[:, None, None]
    weights = jax.nn.softmax(scores)
    dropped = dropout(weights, scoring.dropout).astype(values.dtype)
    return einsum("bhqk,bhkd->bhqd", dropped, values, scoring.execution), weights if return_weights else None


def _causal_bias(length: int) -> jax.Array:
    return jnp.where(jnp.tri(length, dtype=bool), 0.0, MASKED)


def _suits(execution: Execution, queries: jax.Array, keys: jax.Array, mask: AttentionMask) -> bool:
    kernel, lengths, width = execution.attention, (queries.shape[2], keys.shape[2]), queries.shape[3]
    if kernel == "cudnn":
        takes_bias = mask.bias is None or (execution.fuses_bias and not any(length % 2 for length in lengths))
        return takes_bias and width % 8 == 0 and width <= 128 and min(lengths) > 1
    # The TPU kernel would need a bias written out for each example, which is what it is meant to spare.
    return kernel == "pallas" and mask.bias is None and width <= 128 and min(lengths) >= _TPU_LANES


def _fused(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: AttentionMask,
    dropout: Dropout,
    scoring: Scoring,
) -> jax.Array:
    """Never holds the weights, so dropout masks each head's values in their place. One query's result is
    distributed as in plain attention, but the queries of a head share their mask."""
    values = dropout(values, scoring.dropout, whole_rows=True)
    bias = mask.bias
    if bias is not None and bias.ndim == 3:
        bias = bias[None]
    kernel = _cudnn if scoring.execution.attention == "cudnn" else _pallas
    run = functools.partial(kernel, causal=mask.causal, scale=scoring.scale)
    if mesh := scoring.execution.mesh:
        # Each device runs the kernel on its own examples and heads. cuDNN's own partitioning rule could do
        # that too, but it writes an address into the program, which then never comes from the compile cache.
        own = sharding.activation(AXES, queries.shape, mesh.shape)
        of_bias = None if bias is None else sharding.activation(AXES, bias.shape, mesh.shape)
        specs = own, own, own, PartitionSpec(own[0]), of_bias
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=own, check_vma=False)
    return run(queries, keys, values, mask.real, bias)


def _cudnn(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    real: jax.Array | None,
    bias: jax.Array | None,
    causal: bool,
    scale: float,
) -> jax.Array:
    if bias is not None:
        bias = (bias + _causal_bias(bias.shape[2]) if causal else bias).astype(queries.dtype)
    # The kernel skips the keys past each length. A row with none at all would give NaN.
    lengths = None if real is None else jnp.maximum(real.sum(-1, dtype=jnp.int32), 1)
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


def _tpu_block(length: int) -> int:
    """The side of the fewest equal blocks that cover this length."""
    blocks = -(-length // _TPU_BLOCK)
    return _TPU_LANES * -(-length // (blocks * _TPU_LANES))


def _pallas(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    real: jax.Array | None,
    _: None,
    causal: bool,
    scale: float,
) -> jax.Array:
    """Pads to whole blocks here, so that every bucket suits the kernel, and no other layer pays for that."""
    from jax.experimental.pallas.ops.tpu import flash_attention as tpu

    def padded(x: jax.Array, axis: int) -> jax.Array:
        more = -x.shape[axis] % _tpu_block(x.shape[axis])
        return jnp.pad(x, [(0, more * (each == axis)) for each in range(x.ndim)])

    length, real = queries.shape[2], jnp.ones(keys.shape[::2], bool) if real is None else real
    sides = {
        name: _tpu_block(length if name.startswith("block_q") else keys.shape[2])
        for name in tpu.BlockSizes.__dataclass_fields__
    }
    queries, keys, values = (padded(x, 2) for x in (queries, keys, values))
    segments = tpu.SegmentIds(jnp.ones(queries.shape[::2], jnp.int32), padded(real, 1).astype(jnp.int32))
    blocks = tpu.BlockSizes(**sides | {"block_b": 1})
    return tpu.flash_attention(
        queries, keys, values, segment_ids=segments, causal=causal, sm_scale=scale, block_sizes=blocks
    )[:, :, :length]
