"""The multi-source Transformer decoder. Its cross-attention sub-layers are in fusion.py.

A memory is a sequence that the decoder attends to, such as the encoded article or the keyphrase. The main
memory is the one that the copy head copies from. In decoding, an article has one group of beams for each of
its keyphrases.

The blocks are pretrained if the backbone has a decoder, as T5 and BART do, and are otherwise new.
"""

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


class BlockConstants(NamedTuple):
    """The arrays that one block reads at every decoding step, computed once before the loop.

    `fused_qkv` is the self-attention's projection, with its kernel as [outputs, inputs]. `memories` holds the
    cross-attention keys and values for each memory.
    """

    fused_qkv: Projection
    memories: dict[str, KeysValues]


class Cache(NamedTuple):
    """The self-attention cache, which the beams of a group share.

    Keys and values stay in the slot of the beam that wrote them. Beam search reorders only `ancestors`, which
    is far cheaper, and each beam masks out the slots that are not its ancestors'.

    Args:
        self_kv: Each block's keys and values, [batch * group, head, position * beam, head width].
        ancestors: [batch, group, beam, position], the slot that a beam attends to at each position.
    """

    self_kv: Shared
    ancestors: jax.Array


class DecoderBlock(nnx.Module):
    def __init__(self, fusion: Fusion, backbone: Backbone, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.attention, self.attention_norm = Attention(config, rngs), Norm(config)
        self.cross = CrossAttention(fusion, backbone, config, rngs)
        self.feed_forward, self.feed_forward_norm = FeedForward(config, rngs), Norm(config)

    def project(self, x: jax.Array, fused_qkv: Projection | None = None) -> tuple[jax.Array, KeysValues]:
        return self.attention.project(self.attention_norm.pre_norm(x), fused_qkv)

    def __call__(
        self,
        x: jax.Array,
        queries: jax.Array,
        self_kv: KeysValues,
        mask: AttentionMask,
        memories: Mapping[str, jax.Array | KeysValues],
        ids: Mapping[str, jax.Array],
        dropout: Dropout,
        return_weights: bool,
    ) -> tuple[jax.Array, Any]:
        """Applies the block, and returns the new x and the main memory's attention weights or None.

        `queries` and `self_kv` come from `project`. In decoding, `self_kv` holds the earlier positions too.
        """
        rate = self.config.dropout
        y = self.attention.self_attend(queries, self_kv, mask, dropout.fold("weights"))
        x = self.attention_norm.post_norm(x + dropout.fold("attention")(y, rate))
        x, weights = self.cross(x, memories, ids, dropout, return_weights)
        y = self.feed_forward(self.feed_forward_norm.pre_norm(x), dropout.fold("hidden"))
        return self.feed_forward_norm.post_norm(x + dropout.fold("feed_forward")(y, rate)), weights


class Decoder(nnx.Module):
    def __init__(self, fusion: Fusion, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> None:
        self.config, self.execution = backbone.decoder_blocks(execution), execution
        self.blocks = nnx.List(
            [DecoderBlock(fusion, backbone, self.config, rngs) for _ in range(backbone.decoder_layers)]
        )
        if self.config.norm_first:
            self.norm = Norm(self.config)
        # The relative position bias, or None if the family has none. True makes it causal.
        self.relative = backbone.resolved_family.relative_bias(backbone, True, rngs)

    def _final_norm(self, x: jax.Array) -> jax.Array:
        return self.norm(x) if self.config.norm_first else x

    def __call__(
        self, x: jax.Array, memories: Mapping[str, Memory], dropout: Dropout, return_copy_weights: bool
    ) -> tuple[jax.Array, Any]:
        """Decodes embeddings x [batch, target, width] with teacher forcing.

        Returns:
            The final states [batch, target, width], and the last block's attention weights
            [batch, target, source] over the main memory. The weights are None unless `return_copy_weights`.
        """
        mask = AttentionMask(bias=self.relative(x.shape[1]) if self.relative else None, causal=True)
        states = {name: memory.states for name, memory in memories.items()}
        ids = {name: memory.ids for name, memory in memories.items()}

        def apply(block: DecoderBlock, index: Any, x: jax.Array, return_weights: bool = False) -> tuple:
            # A user's own cross-attention sub-layers compute their inputs from the memories.
            block_memories = states | block.cross.prepare_custom(memories, len(x))
            return block(x, *block.project(x), mask, block_memories, ids, dropout.fold(index), return_weights)

        # The copy head needs the last block's attention weights, so that block runs separately. The other
        # blocks can then use a fused kernel, which returns no weights.
        blocks, weights = list(self.blocks), None
        num_without_weights = len(blocks) - 1 if return_copy_weights else len(blocks)
        x = dropout.fold("input")(x, self.config.dropout)
        x = self.execution.run_layers(
            blocks[:num_without_weights], lambda *arguments: apply(*arguments)[0], x
        )
        if return_copy_weights:
            x, weights = self.execution.run_layers(
                blocks[-1:], lambda last, _, x: apply(last, num_without_weights, x, True), x
            )
        x = self._final_norm(x)
        return (dropout.fold("output")(x, self.config.dropout) if self.config.output_dropout else x), weights

    def prepare(self, memories: Mapping[str, Memory]) -> list[BlockConstants]:
        return [
            BlockConstants(block.attention.fused_qkv(transposed=True), block.cross.keys_values(memories))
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
        constants: Sequence[BlockConstants],
        ids: Mapping[str, jax.Array],
    ) -> tuple[jax.Array, jax.Array, Cache]:
        """Runs one decoding step on x [batch * group, beam, width].

        Returns:
            The final states, the last block's attention weights over the main memory, and the updated cache.
        """
        beams, length = cache.ancestors.shape[2:]
        ancestors = cache.ancestors.at[..., position].set(jnp.arange(beams))
        is_ancestor = (ancestors[..., None] == jnp.arange(beams)).reshape(len(x), 1, beams, -1)
        bias = jnp.zeros((1, 1, length))
        if self.relative:
            bias = jax.lax.dynamic_slice_in_dim(self.relative(length), position, 1, axis=1)
        bias = jnp.repeat(jnp.where(jnp.arange(length) <= position, bias, MASKED), beams, -1)
        mask = AttentionMask(bias=jnp.where(is_ancestor, bias, MASKED))
        updated_kv = []
        for block, cached_kv, (fused_qkv, memories) in zip(
            self.blocks, cache.self_kv.tree, constants, strict=True
        ):
            queries, new = block.project(x, jax.tree.map(jnp.transpose, fused_qkv))
            self_kv = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, position * beams, axis=2),
                cached_kv,
                new,
            )
            updated_kv.append(self_kv)
            x, weights = block(x, queries, self_kv, mask, memories, ids, Dropout(), block is self.blocks[-1])
        return self._final_norm(x), weights, Cache(Shared(updated_kv), ancestors)
