"""How a decoder block reads the article and the keyphrase: Figure 2 of Liu et al. (2020).

There are four memories:

    article     the encoder's states
    keyphrase   the keyphrase's embeddings
    filtered    the article after it has attended to the keyphrase
    sum         article + filtered

A variant lists the stages between a block's self-attention and its feed-forward layer. Stages run one after
another. The memories of one stage are read side by side, and their results are added.

    base            [article]
    filter          [filtered]
    add_fuse        [sum]
    stack_fuse      [filtered], [article]
    parallel_fuse   [filtered, article]
    key, *_key      [keyphrase], then as above

The last memory of the last stage is the main one. The copy distribution is the last block's attention to it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.errors import UserError
from kh_jax.layers.attention_kernels import Visible
from kh_jax.layers.blocks import Attention, KeysValues, Norm, Style
from kh_jax.layers.dropout import Noise
from kh_jax.layers.linear import add_to_each, lookup, table
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.models.transformer.encoder import Embeddings

MemoryName = Literal["article", "keyphrase", "filtered", "sum"]
_KEYPHRASE_POSITIONS = 32


@dataclass(frozen=True)
class Fusion:
    """`deferred` memories are read in their stage but added after the last one, as in the authors' code for
    ParallelFuse+KEY. `printed_filter` follows Eq. 2 as printed: the keyphrase attends to the article, which
    leaves one state per keyphrase token, so that the result can be neither added nor copied from."""

    stages: tuple[tuple[MemoryName, ...], ...] = (("article",),)
    deferred: tuple[MemoryName, ...] = ()
    printed_filter: bool = False
    keyphrase_positions: bool = True

    def __post_init__(self) -> None:
        if not self.stages or not all(self.stages) or len(set(self.memories)) < len(self.memories):
            raise UserError("Fusion.stages needs at least one memory in each stage, and no memory twice.")
        if self.main == "keyphrase":
            raise UserError("The last memory of Fusion.stages is copied from, so it cannot be the keyphrase.")
        if not set(self.deferred) <= set(self.memories):
            raise UserError("Fusion.deferred names a memory that is not in Fusion.stages.")
        if self.printed_filter and (self.main != "article" or "filtered" not in self.memories):
            raise UserError("Fusion.printed_filter works only with the stack_fuse and parallel_fuse models.")

    @property
    def memories(self) -> tuple[MemoryName, ...]:
        return tuple(name for stage in self.stages for name in stage)

    @property
    def main(self) -> MemoryName:
        return self.stages[-1][-1]

    @property
    def filters(self) -> bool:
        return "filtered" in self.memories or "sum" in self.memories


class Memory(NamedTuple):
    """`states` [batch, position, width] and the `ids` [batch, position] that they stand for."""

    states: jax.Array
    ids: jax.Array


class KeyphraseMemories(nnx.Module):
    """Makes the memories that depend on the keyphrase, once, outside the decoder."""

    def __init__(self, fusion: Fusion, backbone: Backbone, style: Style, rngs: nnx.Rngs) -> None:
        self.fusion, self.style = fusion, style
        if backbone.is_t5:  # T5's embeddings come with neither a norm nor positions.
            self.keyphrase_norm = Norm(style)
            if fusion.keyphrase_positions:
                self.positions = table(jnp.zeros((_KEYPHRASE_POSITIONS, style.width)), None)
        if fusion.filters:
            # Under a pretrained decoder, the sum must start as the article.
            silent = backbone.is_t5 and backbone.pretrained and "sum" in fusion.memories
            self.filter, self.filter_norm = Attention(style, rngs, silent), Norm(style)
            if not backbone.is_t5:
                self.filter.start_as_lookup(0.5)

    def __call__(
        self, embeddings: Embeddings, article: Memory, ids: jax.Array, noise: Noise
    ) -> dict[str, Memory]:
        """Keyphrase `ids` are [batch * group, phrase]: each article may have several."""
        positions = jnp.arange(ids.shape[1]) if self.fusion.keyphrase_positions else None
        states = embeddings(ids, positions)
        if self.style.t5:
            states = self.keyphrase_norm(states)
            if positions is not None:
                execution = self.style.execution
                states = add_to_each(states, lookup(self.positions, positions, execution), execution)
        keyphrase = Memory(noise.fold("keyphrase").dropout(states, self.style.dropout), ids)
        if not self.fusion.filters:
            return {"keyphrase": keyphrase}

        reader, read = (keyphrase, article) if self.fusion.printed_filter else (article, keyphrase)
        filtered, _ = self.filter(
            self.filter_norm(reader.states), read.states, Visible(read.ids >= 0), noise.fold("filter")
        )
        reader_ids = jnp.repeat(reader.ids, len(ids) // len(reader.ids), axis=0)
        memories = {"keyphrase": keyphrase, "filtered": Memory(filtered, reader_ids)}
        if "sum" in self.fusion.memories:
            by_article = filtered.reshape(len(article.states), -1, *filtered.shape[1:])
            summed = (article.states[:, None] + by_article).reshape(filtered.shape)
            memories["sum"] = Memory(summed, reader_ids)
        return memories


class CrossAttention(nnx.Module):
    """One block's stages. The main memory's sub-layer is named `main`; it takes a T5's pretrained weights,
    and the others then start silent."""

    def __init__(self, fusion: Fusion, style: Style, pretrained: bool, rngs: nnx.Rngs) -> None:
        self.fusion, self.style = fusion, style
        names = [self._layer(memory) for memory in fusion.memories]
        self.norms = nnx.Dict({name: Norm(style) for name in names})
        self.reads = nnx.Dict({name: Attention(style, rngs, pretrained and name != "main") for name in names})

        if "keyphrase" in names and not style.t5:
            self.reads["keyphrase"].start_as_lookup(style.output_scale)

    def _layer(self, memory: str) -> str:
        return "main" if memory == self.fusion.main else memory

    def keys_values(self, memories: Mapping[str, Memory]) -> dict[str, KeysValues]:
        return {
            name: self.reads[self._layer(name)].keys_values(memories[name].states)
            for name in self.fusion.memories
        }

    def __call__(
        self,
        x: jax.Array,
        memories: Mapping[str, jax.Array | KeysValues],
        ids: Mapping[str, jax.Array],
        noise: Noise,
        return_weights: bool,
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns the new x [..., width], and if `return_weights` the main memory's weights [..., source]."""
        late = []
        for stage in self.fusion.stages:
            results = []
            for name in stage:
                layer = self._layer(name)
                y, weights = self.reads[layer](
                    self.norms[layer].before(x),
                    memories[name],
                    Visible(ids[name] >= 0),
                    noise.fold(name),
                    return_weights and layer == "main",
                )
                y = noise.fold(f"{name} output").dropout(y, self.style.dropout)
                if name in self.fusion.deferred:
                    late.append(y)
                else:
                    results.append(y)
            x = self.norms[layer].after(sum(results, x))
        return sum(late, x), weights
