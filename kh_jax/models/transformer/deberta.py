"""DeBERTa-v3 (He et al., 2021) with a head that says whether one text follows from another.

Its attention adds two terms for relative positions to each score: the query's content against the key's
position, and the key's content against the query's position. They depend on the example, which the fused
kernels do not allow, so this encoder uses plain attention. It only checks headlines, and is never trained.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from kh_jax.layers.blocks import ACTIVATIONS, Attention, BlockConfig, FeedForward, Norm
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.embeddings import Embeddings
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import einsum
from kh_jax.models.transformer.entailment import Entailment


def position_buckets(length: int, buckets: int, distance: int) -> np.ndarray:
    """[query, key]: the row of the position table. Distances are exact up to half of `buckets`, and
    logarithmic from there to `distance`."""
    offsets, exact = np.arange(length)[:, None] - np.arange(length), buckets // 2
    far = np.log(np.maximum(abs(offsets), exact) / exact) / math.log((distance - 1) / exact)
    signed = np.where(abs(offsets) <= exact, offsets, np.sign(offsets) * (np.ceil(far * (exact - 1)) + exact))
    return np.clip(signed.astype(int) + buckets, 0, 2 * buckets - 1)


class Positions(NamedTuple):
    """The table of relative positions, under one block's projections. Each is [row, width]."""

    queries: jax.Array
    keys: jax.Array


class DisentangledBlock(nnx.Module):
    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.attention, self.attention_norm = Attention(config, rngs), Norm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config, rngs), Norm(config)

    def __call__(
        self, x: jax.Array, padding_mask: jax.Array, positions: Positions, rows: np.ndarray
    ) -> jax.Array:
        """x is [pair, token, width], and `rows` [query, key] index the `positions`. The result has only as
        many of the first tokens as there are queries."""
        config, attention = self.config, self.attention

        def heads(projected: jax.Array) -> jax.Array:
            return projected.reshape(*projected.shape[:-1], config.heads, -1)

        def product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
            return einsum(spec, a, b, config.execution, wide=True)

        keys, values, x = heads(attention.key(x)), heads(attention.value(x)), x[:, : len(rows)]
        queries = heads(attention.query(x))
        to_position = product("bqhd,rhd->bhqr", queries, heads(positions.keys))
        from_position = product("bkhd,rhd->bhkr", keys, heads(positions.queries))
        tokens = np.arange(rows.shape[1])
        scores = product("bqhd,bkhd->bhqk", queries, keys)
        scores += to_position[..., tokens[: len(rows), None], rows] + from_position[..., tokens, rows]
        scores = jnp.where(padding_mask[:, None, None], scores / math.sqrt(3 * config.head_width), -1e30)
        mixed = product("bhqk,bkhd->bqhd", jax.nn.softmax(scores), values)
        x = self.attention_norm(x + attention.output(mixed.reshape(x.shape).astype(x.dtype)))
        return self.feed_forward_norm(x + self.feed_forward(x, Dropout()))


class DebertaClassifier(nnx.Module):
    def __init__(self, config: Entailment, execution: Execution, rngs: nnx.Rngs) -> None:
        backbone = config.backbone
        self.backbone, self.execution = backbone, execution
        blocks = backbone.encoder_blocks(execution)
        self.embeddings = Embeddings(backbone.vocabulary_size, backbone.width, 0.02, execution, rngs)
        self.positions = nnx.Param(jnp.zeros((2 * backbone.relative_buckets, backbone.width)))
        self.input_norm, self.position_norm = Norm(blocks), Norm(blocks)
        self.blocks = nnx.List([DisentangledBlock(blocks, rngs) for _ in range(backbone.encoder_layers)])
        self.pool = nnx.Linear(backbone.width, backbone.width, rngs=rngs)
        self.classify = nnx.Linear(backbone.width, config.labels, rngs=rngs)

    def constants(self) -> list[Positions]:
        """What every call needs and no input changes. It would be a quarter of the work for one pair."""
        table = self.position_norm(self.positions[...]).astype(self.execution.dtype)
        return [Positions(block.attention.query(table), block.attention.key(table)) for block in self.blocks]

    def __call__(self, ids: jax.Array, constants: list[Positions]) -> jax.Array:
        """The labels' probabilities [pair, label], for both texts' ids [pair, position]."""
        rows = position_buckets(ids.shape[1], self.backbone.relative_buckets, self.backbone.relative_distance)
        x = self.input_norm(self.embeddings(ids, None))
        for block, positions in zip(self.blocks, constants, strict=True):
            in_reach = Positions(*(table[rows.min() : rows.max() + 1] for table in positions))
            # The head reads only the first token, so the last block computes no other.
            queries = 1 if block is self.blocks[-1] else None
            x = block(x, ids >= 0, in_reach, rows[:queries] - rows.min())
        return jax.nn.softmax(self.classify(ACTIVATIONS["gelu"](self.pool(x[:, 0].astype(jnp.float32)))))
