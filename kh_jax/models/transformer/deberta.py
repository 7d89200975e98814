"""DeBERTa-v3 (He et al., 2021) with an entailment classification head.

Its disentangled attention adds two relative position terms to each logit: content-to-position and
position-to-content. They differ between examples, which the fused kernels do not support, so this encoder
uses plain attention. It is used only to score whether an article entails a headline, and is never trained.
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


def position_buckets(length: int, num_buckets: int, distance: int) -> np.ndarray:
    """Returns [query, key] indices into the table of relative positions.

    Each distance up to half of `num_buckets` has its own row. From there to `distance`, the buckets grow
    logarithmically.
    """
    offsets, max_exact = np.arange(length)[:, None] - np.arange(length), num_buckets // 2
    log_ratio = np.log(np.maximum(abs(offsets), max_exact) / max_exact) / math.log((distance - 1) / max_exact)
    signed = np.where(
        abs(offsets) <= max_exact,
        offsets,
        np.sign(offsets) * (np.ceil(log_ratio * (max_exact - 1)) + max_exact),
    )
    return np.clip(signed.astype(int) + num_buckets, 0, 2 * num_buckets - 1)


class Positions(NamedTuple):
    """The relative position embeddings after one block's query and key projections.

    Each is [relative position bucket, width].
    """

    queries: jax.Array
    keys: jax.Array


class DisentangledBlock(nnx.Module):
    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.attention, self.attention_norm = Attention(config, rngs), Norm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config, rngs), Norm(config)

    def __call__(
        self, x: jax.Array, padding_mask: jax.Array, positions: Positions, buckets: np.ndarray
    ) -> jax.Array:
        """Applies the block to x [pair, token, width]. `buckets` [query, key] index the `positions`.

        `padding_mask` [pair, token] is false for padding. If `buckets` has fewer queries than x has tokens,
        only that many leading tokens are computed.
        """
        config, attention = self.config, self.attention

        def split_heads(projected: jax.Array) -> jax.Array:
            return projected.reshape(*projected.shape[:-1], config.heads, -1)

        def product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
            return einsum(spec, a, b, config.execution, float32_output=True)

        keys, values, x = split_heads(attention.key(x)), split_heads(attention.value(x)), x[:, : len(buckets)]
        queries = split_heads(attention.query(x))
        content_to_position = product("bqhd,rhd->bhqr", queries, split_heads(positions.keys))
        position_to_content = product("bkhd,rhd->bhkr", keys, split_heads(positions.queries))
        indices = np.arange(buckets.shape[1])
        logits = product("bqhd,bkhd->bhqk", queries, keys)
        logits += (
            content_to_position[..., indices[: len(buckets), None], buckets]
            + position_to_content[..., indices, buckets]
        )
        logits = jnp.where(padding_mask[:, None, None], logits / math.sqrt(3 * config.head_width), -1e30)
        context = product("bhqk,bkhd->bqhd", jax.nn.softmax(logits), values)
        x = self.attention_norm(x + attention.output(context.reshape(x.shape).astype(x.dtype)))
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
        """Returns each block's projected position embeddings, for the caller to compute once and reuse.

        They do not depend on the input, and would be a quarter of the work for a single pair of texts.
        """
        table = self.position_norm(self.positions[...]).astype(self.execution.dtype)
        return [Positions(block.attention.query(table), block.attention.key(table)) for block in self.blocks]

    def __call__(self, ids: jax.Array, constants: list[Positions]) -> jax.Array:
        """Returns the label probabilities [pair, label] for `ids` [pair, position], which hold both texts."""
        buckets = position_buckets(
            ids.shape[1], self.backbone.relative_buckets, self.backbone.relative_distance
        )
        x = self.input_norm(self.embeddings(ids, None))
        for block, positions in zip(self.blocks, constants, strict=True):
            used_positions = Positions(*(table[buckets.min() : buckets.max() + 1] for table in positions))
            # The head reads only the first token, so the last block computes no other.
            num_queries = 1 if block is self.blocks[-1] else None
            x = block(x, ids >= 0, used_positions, buckets[:num_queries] - buckets.min())
        return jax.nn.softmax(self.classify(ACTIVATIONS["gelu"](self.pool(x[:, 0].astype(jnp.float32)))))
