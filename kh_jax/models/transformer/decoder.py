"""The multi-source decoder: its blocks are either new or the backbone's."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.attention_kernels import MASKED, AttentionMask
from kh_jax.layers.blocks import Attention, BlockConfig, FeedForward, KeysValues, Norm
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import Projection
from kh_jax.models.interface import Shared
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.models.transformer.fusion import CrossAttention, Fusion, Memory


class Prepared(NamedTuple):
    """What one block reads at every step of decoding: its self-attention's projections as one, with the
    kernel as [outputs, inputs], and its keys and values for each memory."""

    joined: Projection
    memories: dict[str, KeysValues]


class Cache(NamedTuple):
    """Keys and values stay where they were written: each block's are [batch * group, head, position * beam,
    head width]. `ancestors` [batch, group, beam, position] says which of them a beam attends to. Reordering
    that is far cheaper than reordering them."""

    written: Shared
    ancestors: jax.Array


class DecoderBlock(nnx.Module):
    def __init__(self, fusion: Fusion, backbone: Backbone, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.attention, self.attention_norm = Attention(config, rngs), Norm(config)
        self.cross = CrossAttention(fusion, backbone, config, rngs)
        self.feed_forward, self.feed_forward_norm = FeedForward(config, rngs), Norm(config)

    def project(self, x: jax.Array, joined: Projection | None = None) -> tuple[jax.Array, KeysValues]:
        return self.attention.project(self.attention_norm.before(x), joined)

    def __call__(
        self,
        x: jax.Array,
        queries: jax.Array,
        own: KeysValues,
        mask: AttentionMask,
        memories: Mapping[str, jax.Array | KeysValues],
        ids: Mapping[str, jax.Array],
        dropout: Dropout,
        return_weights: bool,
    ) -> tuple[jax.Array, Any]:
        """`queries` and `own` come from `project`. In decoding, `own` holds the earlier positions too."""
        rate = self.config.dropout
        y = self.attention.mix(queries, own, mask, dropout.fold("weights"))
        x = self.attention_norm.after(x + dropout.fold("attention")(y, rate))
        x, weights = self.cross(x, memories, ids, dropout, return_weights)
        y = self.feed_forward(self.feed_forward_norm.before(x), dropout.fold("hidden"))
        return self.feed_forward_norm.after(x + dropout.fold("feed_forward")(y, rate)), weights


class Decoder(nnx.Module):
    def __init__(self, fusion: Fusion, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> None:
        self.config, self.execution = backbone.decoder_blocks(execution), execution
        self.blocks = nnx.List(
            [DecoderBlock(fusion, backbone, self.config, rngs) for _ in range(backbone.decoder_layers)]
        )
        if self.config.norm_first:
            self.norm = Norm(self.config)
        self.relative = backbone.resolved_family.score_bias(backbone, True, rngs)

    def _closed(self, x: jax.Array) -> jax.Array:
        return self.norm(x) if self.config.norm_first else x

    def __call__(
        self, x: jax.Array, memories: Mapping[str, Memory], dropout: Dropout, copies: bool
    ) -> tuple[jax.Array, Any]:
        """From embeddings [batch, target, width] to states, and if the model `copies` its copy weights
        [batch, target, source]."""
        mask = AttentionMask(bias=self.relative(x.shape[1]) if self.relative else None, causal=True)
        states = {name: memory.states for name, memory in memories.items()}
        ids = {name: memory.ids for name, memory in memories.items()}

        def apply(block: DecoderBlock, index: Any, x: jax.Array, return_weights: bool = False) -> tuple:
            read = states | block.cross.prepare_own(memories, len(x))
            return block(x, *block.project(x), mask, read, ids, dropout.fold(index), return_weights)

        # Only the last block gives weights, since a fused kernel has none to give.
        blocks, weights = list(self.blocks), None
        before = len(blocks) - copies
        x = dropout.fold("input")(x, self.config.dropout)
        x = self.execution.run_layers(blocks[:before], lambda *arguments: apply(*arguments)[0], x)
        if copies:
            x, weights = self.execution.run_layers(
                blocks[-1:], lambda last, _, x: apply(last, before, x, True), x
            )
        x = self._closed(x)
        return (dropout.fold("output")(x, self.config.dropout) if self.config.output_dropout else x), weights

    def prepare(self, memories: Mapping[str, Memory]) -> list[Prepared]:
        return [
            Prepared(block.attention.joined(transposed=True), block.cross.keys_values(memories))
            for block in self.blocks
        ]

    def empty_cache(self, leading: tuple[int, int, int], length: int) -> Cache:
        batch, groups, beams = leading
        shape = (batch * groups, self.config.heads, length * beams, self.config.head_width)
        empty = jnp.zeros(shape, self.execution.dtype)
        return Cache(
            Shared([KeysValues(empty, empty) for _ in self.blocks]), jnp.zeros((*leading, length), int)
        )

    def step(
        self,
        x: jax.Array,
        position: jax.Array,
        cache: Cache,
        prepared: Sequence[Prepared],
        ids: Mapping[str, jax.Array],
    ) -> tuple[jax.Array, jax.Array, Cache]:
        """`__call__` at one position, for x [batch * group, beam, width]."""
        beams, length = cache.ancestors.shape[2:]
        ancestors = cache.ancestors.at[..., position].set(jnp.arange(beams))
        inherited = (ancestors[..., None] == jnp.arange(beams)).reshape(len(x), 1, beams, -1)
        bias = jnp.zeros((1, 1, length))
        if self.relative:
            bias = jax.lax.dynamic_slice_in_dim(self.relative(length), position, 1, axis=1)
        bias = jnp.repeat(jnp.where(jnp.arange(length) <= position, bias, MASKED), beams, -1)
        mask = AttentionMask(bias=jnp.where(inherited, bias, MASKED))
        written = []
        for block, past, (joined, memories) in zip(self.blocks, cache.written.tree, prepared, strict=True):
            queries, new = block.project(x, jax.tree.map(jnp.transpose, joined))
            own = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, position * beams, axis=2),
                past,
                new,
            )
            written.append(own)
            x, weights = block(x, queries, own, mask, memories, ids, Dropout(), len(written) == len(prepared))
        return self._closed(x), weights, Cache(Shared(written), ancestors)
