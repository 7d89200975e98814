"""The multi-source decoder: its blocks are either new or T5's."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.attention_kernels import MASKED, Visible
from kh_jax.layers.blocks import Attention, FeedForward, KeysValues, Norm, Style
from kh_jax.layers.dropout import Noise
from kh_jax.layers.execution import Execution, run_layers
from kh_jax.layers.positions import RelativeBias
from kh_jax.models.interface import Shared
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.models.transformer.fusion import CrossAttention, Fusion, Memory


class Cache(NamedTuple):
    """Keys and values stay where they were written: each block's are [batch * group, head, position * beam,
    head width]. `ancestors` [batch, group, beam, position] says which of them a beam attends to. Reordering
    that is far cheaper than reordering them."""

    written: Shared
    ancestors: jax.Array


class DecoderBlock(nnx.Module):
    def __init__(self, fusion: Fusion, style: Style, pretrained: bool, rngs: nnx.Rngs) -> None:
        self.style = style
        self.attention, self.attention_norm = Attention(style, rngs), Norm(style)
        self.cross = CrossAttention(fusion, style, pretrained, rngs)
        self.feed_forward, self.feed_forward_norm = FeedForward(style, rngs), Norm(style)

    def own_keys_values(self, x: jax.Array) -> KeysValues:
        return self.attention.keys_values(self.attention_norm.before(x))

    def __call__(
        self,
        x: jax.Array,
        own: KeysValues,
        bias: jax.Array,
        memories: Mapping[str, jax.Array | KeysValues],
        ids: Mapping[str, jax.Array],
        noise: Noise,
        explicit: bool,
    ) -> tuple[jax.Array, Any]:
        y, _ = self.attention(self.attention_norm.before(x), own, Visible(None, bias), noise.fold("weights"))
        x = self.attention_norm.after(x + noise.fold("attention").dropout(y, self.style.dropout))
        x, weights = self.cross(x, memories, ids, noise, explicit)
        y = self.feed_forward(self.feed_forward_norm.before(x), noise.fold("hidden"))
        return self.feed_forward_norm.after(
            x + noise.fold("feed_forward").dropout(y, self.style.dropout)
        ), weights


class Decoder(nnx.Module):
    def __init__(self, fusion: Fusion, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> None:
        self.style, self.execution, self.main = (
            backbone.decoder_style(execution),
            execution,
            fusion.main,
        )
        pretrained = backbone.is_t5 and backbone.pretrained
        self.blocks = nnx.List(
            [DecoderBlock(fusion, self.style, pretrained, rngs) for _ in range(backbone.decoder_layers)]
        )
        if self.style.norm_first:
            self.norm = Norm(self.style)
        if backbone.is_t5:
            self.relative = RelativeBias(
                backbone.heads, backbone.relative_buckets, backbone.relative_distance, True, rngs
            )

    def _closed(self, x: jax.Array) -> jax.Array:
        return self.norm(x) if self.style.norm_first else x

    def _bias(self, length: int) -> jax.Array:
        """[head or 1, query, key]."""
        causal = jnp.where(jnp.tri(length, dtype=bool), 0.0, MASKED)[None]
        return causal + self.relative(length) if self.style.t5 else causal

    def __call__(
        self, x: jax.Array, memories: Mapping[str, Memory], noise: Noise
    ) -> tuple[jax.Array, jax.Array]:
        """From embeddings [batch, target, width] to states, and copy weights [batch, target, source]."""
        bias = self._bias(x.shape[1])
        states = {name: memory.states for name, memory in memories.items()}
        ids = {name: memory.ids for name, memory in memories.items()}

        def apply(explicit: bool, first: int, block: DecoderBlock, index: int, carry: tuple) -> tuple:
            x = carry[0]
            return block(x, block.own_keys_values(x), bias, states, ids, noise.fold(first + index), explicit)

        x = noise.fold("input").dropout(x, self.style.dropout)
        weights = jnp.zeros((*x.shape[:2], ids[self.main].shape[1]))
        # Copying needs the last block's weights, and a fused kernel gives none. Without one, all blocks run
        # alike, so that a scan compiles only one.
        blocks = list(self.blocks)
        if fused := (len(blocks) - 1) * (self.style.kernel == "cudnn"):
            x, _ = run_layers(blocks[:fused], functools.partial(apply, False, 0), (x, None), self.execution)
        x, weights = run_layers(
            blocks[fused:], functools.partial(apply, True, fused), (x, weights), self.execution
        )
        x = self._closed(x)
        return (noise.fold("output").dropout(x, self.style.dropout) if self.style.t5 else x), weights

    def empty_cache(self, leading: tuple[int, int, int], length: int) -> Cache:
        batch, groups, beams = leading
        shape = (batch * groups, self.style.heads, length * beams, self.style.head_width)
        empty = jnp.zeros(shape, self.style.dtype)
        return Cache(
            Shared([KeysValues(empty, empty) for _ in self.blocks]), jnp.zeros((*leading, length), int)
        )

    def step(
        self,
        x: jax.Array,
        position: jax.Array,
        cache: Cache,
        projected: Sequence[Mapping[str, KeysValues]],
        ids: Mapping[str, jax.Array],
    ) -> tuple[jax.Array, jax.Array, Cache]:
        """`__call__` at one position, for x [batch * group, beam, width]."""
        beams, length = cache.ancestors.shape[2:]
        ancestors = cache.ancestors.at[..., position].set(jnp.arange(beams))
        inherited = (ancestors[..., None] == jnp.arange(beams)).reshape(len(x), 1, beams, -1)
        bias = jnp.repeat(jax.lax.dynamic_slice_in_dim(self._bias(length), position, 1, axis=1), beams, -1)
        bias = jnp.where(inherited, bias, MASKED)
        updated = []
        for block, past, memories in zip(self.blocks, cache.written.tree, projected, strict=True):
            own = jax.tree.map(
                lambda old, new: jax.lax.dynamic_update_slice_in_dim(
                    old, new.astype(old.dtype), position * beams, axis=2
                ),
                past,
                block.own_keys_values(x),
            )
            x, weights = block(x, own, bias, memories, ids, Noise(), True)
            updated.append(own)
        return self._closed(x), weights, Cache(Shared(updated), ancestors)
