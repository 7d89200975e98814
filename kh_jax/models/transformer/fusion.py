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
In a memory's place a stage may hold a `Stage`, which is a sub-layer of the user's own.
"""

import abc
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.errors import UserError
from kh_jax.layers.attention_kernels import AttentionMask
from kh_jax.layers.blocks import Attention, BlockConfig, KeysValues, Norm
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.embeddings import Embeddings
from kh_jax.layers.linear import add_to_each, lookup, table
from kh_jax.models.custom_code import Reference
from kh_jax.models.transformer.backbone import Backbone

MemoryName = Literal["article", "keyphrase", "filtered", "sum"]
_KEYPHRASE_POSITIONS = 32


@dataclass(frozen=True)
class Fusion:
    """Each decoder block reads the `stages` in turn, and the memories of one stage side by side.

    `deferred` memories are read in their stage but added after the last one, as in the authors' code for
    ParallelFuse+KEY. `printed_filter` follows Eq. 2 as printed: the keyphrase attends to the article, which
    leaves one state per keyphrase token, so that the result can be neither added nor copied from."""

    stages: tuple[tuple[MemoryName | Reference, ...], ...] = (("article",),)
    deferred: tuple[MemoryName, ...] = ()
    printed_filter: bool = False
    keyphrase_positions: bool = True

    def __post_init__(self) -> None:
        if not self.stages or not all(self.stages) or len(set(self.memories)) < len(self.memories):
            raise UserError("Fusion.stages needs at least one memory in each stage, and no memory twice.")
        if self.main == "keyphrase":
            raise UserError("The last memory of Fusion.stages is copied from, so it cannot be the keyphrase.")
        if isinstance(self.main, Reference):
            raise UserError(
                f'Fusion.stages ends with the memory to copy from. Put ["article"] after {self.main}.'
            )
        if len(self.own) + len(self.memories) < sum(map(len, self.stages)):
            raise UserError(
                "Fusion.stages holds two stages of one name, whose weights could not be told apart."
            )
        if not set(self.deferred) <= set(self.memories):
            raise UserError("Fusion.deferred names a memory that is not in Fusion.stages.")
        if self.printed_filter and (self.main != "article" or "filtered" not in self.memories):
            raise UserError("Fusion.printed_filter works only with the stack_fuse and parallel_fuse models.")

    @property
    def memories(self) -> tuple[MemoryName, ...]:
        return tuple(name for stage in self.stages for name in stage if isinstance(name, str))

    @property
    def own(self) -> dict[str, Reference]:
        """The user's stages, by the names of their weights."""
        return {_name(each): each for stage in self.stages for each in stage if isinstance(each, Reference)}

    @property
    def reads_keyphrase(self) -> bool:
        return self.stages != (("article",),)

    @property
    def main(self) -> Any:
        return self.stages[-1][-1]

    @property
    def filters(self) -> bool:
        return "filtered" in self.memories or "sum" in self.memories


def _name(entry: str | Reference) -> str:
    return entry if isinstance(entry, str) else entry.name.rpartition(".")[2]


class Memory(NamedTuple):
    """`states` [batch, position, width] and the `ids` [batch, position] that they stand for."""

    states: jax.Array
    ids: jax.Array


class Stage(nnx.Module, abc.ABC):
    """A sub-layer of your own in every decoder block, made as `Stage(block, rngs, **bindings)`. The block
    puts the norm, the dropout and the residual connection around it."""

    @abc.abstractmethod
    def prepare(self, memories: Mapping[str, Memory]) -> Any:
        """Any arrays that no step changes. Each memory has a row for each pair of article and keyphrase."""

    @abc.abstractmethod
    def __call__(self, x: jax.Array, prepared: Any, dropout: Dropout) -> jax.Array:
        """What to add to x [row, position, width]. Treat each position alone: in decoding, they are beams."""


class KeyphraseMemories(nnx.Module):
    """Makes the memories that depend on the keyphrase, once, outside the decoder."""

    def __init__(
        self, fusion: Fusion, backbone: Backbone, config: BlockConfig, bare: bool, rngs: nnx.Rngs
    ) -> None:
        """`bare` embeddings get a norm and positions here."""
        self.fusion, self.config = fusion, config
        if bare:
            self.keyphrase_norm = Norm(config)
            if fusion.keyphrase_positions:
                self.positions = table(jnp.zeros((_KEYPHRASE_POSITIONS, config.width)), None)
        if fusion.filters:
            # Under a pretrained decoder, the sum must start as the article.
            silent = backbone.has_pretrained_decoder and "sum" in fusion.memories
            self.filter, self.filter_norm = Attention(config, rngs, silent), Norm(config)
            if not backbone.resolved_family.brings_decoder(backbone):
                self.filter.start_as_lookup(0.5)

    def __call__(
        self, embeddings: Embeddings, article: Memory, ids: jax.Array, dropout: Dropout
    ) -> dict[str, Memory]:
        """Keyphrase `ids` are [batch * group, phrase]: each article may have several."""
        positions = jnp.arange(ids.shape[1]) if self.fusion.keyphrase_positions else None
        states = embeddings(ids, positions)
        if embeddings.bare:
            states = self.keyphrase_norm(states)
            if positions is not None:
                execution = self.config.execution
                states = add_to_each(states, lookup(self.positions, positions, execution), execution)
        keyphrase = Memory(dropout.fold("keyphrase")(states, self.config.dropout), ids)
        if not self.fusion.filters:
            return {"keyphrase": keyphrase}

        reader, read = (keyphrase, article) if self.fusion.printed_filter else (article, keyphrase)
        filtered, _ = self.filter(
            self.filter_norm(reader.states), read.states, AttentionMask(read.ids >= 0), dropout.fold("filter")
        )
        reader_ids = jnp.repeat(reader.ids, len(ids) // len(reader.ids), axis=0)
        memories = {"keyphrase": keyphrase, "filtered": Memory(filtered, reader_ids)}
        if "sum" in self.fusion.memories:
            by_article = filtered.reshape(len(article.states), -1, *filtered.shape[1:])
            summed = (article.states[:, None] + by_article).reshape(filtered.shape)
            memories["sum"] = Memory(summed, reader_ids)
        return memories


class CrossAttention(nnx.Module):
    """One block's stages. The main memory's sub-layer is named `main`; it takes a pretrained decoder's
    weights, and the others then start silent."""

    def __init__(self, fusion: Fusion, backbone: Backbone, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.fusion, self.config = fusion, config
        names = [self._layer(memory) for memory in fusion.memories]
        pretrained, brought = (
            backbone.has_pretrained_decoder,
            backbone.resolved_family.brings_decoder(backbone),
        )
        # A new norm after a sub-layer would change a pretrained decoder's states, however silent the layer.
        added = dataclasses.replace(config, norm_first=True) if brought else config
        self.norms = nnx.Dict(
            {name: Norm(config if name == "main" else added) for name in (*names, *fusion.own)}
        )
        self.reads = nnx.Dict(
            {name: Attention(config, rngs, pretrained and name != "main") for name in names}
        )
        self.own = nnx.Dict({name: _own_stage(stage, config, rngs) for name, stage in fusion.own.items()})

        if "keyphrase" in names and not brought:
            self.reads["keyphrase"].start_as_lookup(config.output_scale)

    def _layer(self, memory: str) -> str:
        return "main" if memory == self.fusion.main else memory

    def keys_values(self, memories: Mapping[str, Memory]) -> dict[str, Any]:
        """What each sub-layer reads at every step of decoding."""
        return self.prepare_own(memories) | {
            name: self.reads[self._layer(name)].keys_values(memories[name].states)
            for name in self.fusion.memories
        }

    def prepare_own(self, memories: Mapping[str, Memory], rows: int | None = None) -> dict[str, Any]:
        """`rows` are the decoder's, by default one for each keyphrase."""
        if not self.fusion.own:
            return {}
        rows = rows or len(memories["keyphrase"].ids)
        by_row = jax.tree.map(lambda x: jnp.repeat(x, rows // len(x), axis=0), dict(memories))
        return {name: stage.prepare(by_row) for name, stage in self.own.items()}

    def __call__(
        self,
        x: jax.Array,
        memories: Mapping[str, jax.Array | KeysValues],
        ids: Mapping[str, jax.Array],
        dropout: Dropout,
        return_weights: bool,
    ) -> tuple[jax.Array, jax.Array | None]:
        """Returns the new x [..., width], and if `return_weights` the main memory's weights [..., source]."""
        late = []
        for stage in self.fusion.stages:
            results = []
            for name in map(_name, stage):
                layer = self._layer(name)
                normed = self.norms[layer].before(x)
                if name in self.own:
                    y = self.own[name](normed, memories[name], dropout.fold(name)).astype(x.dtype)
                else:
                    mask, wanted = AttentionMask(ids[name] >= 0), return_weights and layer == "main"
                    y, weights = self.reads[layer](normed, memories[name], mask, dropout.fold(name), wanted)
                y = dropout.fold(f"{name} output")(y, self.config.dropout)
                if name in self.fusion.deferred:
                    late.append(y)
                else:
                    results.append(y)
            x = self.norms[layer].after(sum(results, x))
        return sum(late, x), weights


def _own_stage(reference: Reference, block: BlockConfig, rngs: nnx.Rngs) -> Stage:
    reference.require("A stage in Fusion.stages", "block", "rngs")
    if not isinstance(stage := reference(block, rngs), Stage):
        raise UserError(f"Fusion.stages: {reference!r} must be a class that extends kh_jax.extend.Stage.")
    return stage
