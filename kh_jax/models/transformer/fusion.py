"""How a decoder block attends to the article and the keyphrase: Figure 2 of Liu et al. (2020).

The decoder can attend to four memories. `KeyphraseMemories` computes the last three, once for all blocks.

    article     X_enc, the encoder's output
    keyphrase   X_key, the keyphrase's embeddings
    filtered    the keyphrase-filtered article, MultiHead(X_enc, X_key, X_key): see below
    sum         article + filtered

The paper's variants differ only in the cross-attention between a block's self-attention and its feed-forward
layer. Read each column upwards, as in the figure. Each [memory] is one multi-head attention to that memory,
with a residual connection and a norm. The label (d-f) covers the last three columns.

    (a) BASE     (b) KEY       (c) Filter    (d-f) AddFuse    StackFuse     ParallelFuse

    +------------------------------------ feed-forward ------------------------------------+
        ^            ^             ^               ^              ^               ^
        |        [article]         |               |          [article]      +---(+)---+
    [article]        ^         [filtered]        [sum]            ^          |         |
        |       [keyphrase]        |               |          [filtered] [filtered] [article]
        |            ^             |               |              ^          +----+----+
        |            |             |               |              |               |
    +----------------------------------- self-attention -----------------------------------+

`Fusion.stages` describes a column, and `CrossAttention` runs it. Stages run one after another. The memories
within a stage are attended to in parallel, and their outputs are added.

    models/base            [["article"]]
    models/key             [["keyphrase"], ["article"]]     Eq. 1
    models/filter          [["filtered"]]                   Eq. 2
    models/add_fuse        [["sum"]]
    models/stack_fuse      [["filtered"], ["article"]]      Eqs. 3 and 4
    models/parallel_fuse   [["filtered", "article"]]        Eqs. 5 to 7
    models/*_fuse_key      ["keyphrase"], and then the stages of that variant

The paper prints Eq. 2 as MultiHead(X_key, X_enc, X_enc). That has one state for each keyphrase token, so it
cannot be added to the article. By default the article is the query instead, as in the authors' code.
`Fusion.printed_filter` selects the printed form.

The last memory of the last stage is the main memory. The copy distribution is the last block's attention to
it.

An entry of a stage may also be a sub-layer that the user wrote, in place of a memory. "Custom stage" and the
base class `Stage` both mean such an entry, and never a whole stage.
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
from kh_jax.layers.linear import add_broadcast, embedding_table, lookup
from kh_jax.models.custom_code import Reference
from kh_jax.models.transformer.backbone import Backbone

MemoryName = Literal["article", "keyphrase", "filtered", "sum"]
_MAX_KEYPHRASE_POSITIONS = 32


@dataclass(frozen=True)
class Fusion:
    """How each decoder block attends to the article and the keyphrase: Figure 2 of Liu et al. (2020)."""

    #: The cross-attention sub-layers of a decoder block, as a list of stages that run in turn. Each stage
    #: lists memories that are attended to in parallel: "article", "keyphrase", "filtered" (the
    #: keyphrase-filtered article), "sum" (article + filtered), or a reference to a custom `Stage`. The copy
    #: head copies from the last memory.
    stages: tuple[tuple[MemoryName | Reference, ...], ...] = (("article",),)
    #: Memories that are attended to in their stage, but whose output is added only after the last stage, as
    #: in the authors' code for ParallelFuse+KEY. Empty means that none is deferred.
    deferred: tuple[MemoryName, ...] = ()
    #: Whether to follow Eq. 2 as the paper prints it, where the keyphrase attends to the article instead of
    #: the reverse. The result has one state for each keyphrase token, so it can be neither added to the
    #: article nor copied from. It works only with StackFuse and ParallelFuse.
    printed_filter: bool = False
    #: Whether position embeddings are added to the keyphrase's token embeddings.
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
        if len(self.custom_stages) + len(self.memories) < sum(map(len, self.stages)):
            raise UserError(
                "Fusion.stages holds two custom stages of the same name, so their weights' names would clash."
            )
        if not set(self.deferred) <= set(self.memories):
            raise UserError("Fusion.deferred names a memory that is not in Fusion.stages.")
        if self.printed_filter and (self.main != "article" or "filtered" not in self.memories):
            raise UserError("Fusion.printed_filter works only with the stack_fuse and parallel_fuse models.")

    @property
    def memories(self) -> tuple[MemoryName, ...]:
        return tuple(name for stage in self.stages for name in stage if isinstance(name, str))

    @property
    def custom_stages(self) -> dict[str, Reference]:
        """The references to custom `Stage` classes, keyed by the name that their weights are stored under."""
        return {
            _entry_name(each): each for stage in self.stages for each in stage if isinstance(each, Reference)
        }

    @property
    def reads_keyphrase(self) -> bool:
        return self.stages != (("article",),)

    @property
    def main(self) -> Any:
        """The name of the main memory, which the copy head copies from."""
        return self.stages[-1][-1]

    @property
    def needs_filter(self) -> bool:
        return "filtered" in self.memories or "sum" in self.memories


def _entry_name(entry: str | Reference) -> str:
    return entry if isinstance(entry, str) else entry.name.rpartition(".")[2]


class Memory(NamedTuple):
    """A sequence that the decoder can attend to.

    Args:
        states: [batch, position, width], one vector for each token.
        ids: [batch, position], the token ids. Padding is -1, so `ids >= 0` is the padding mask.
    """

    states: jax.Array
    ids: jax.Array


class Stage(nnx.Module, abc.ABC):
    """The base class of a custom sub-layer, which `Fusion.stages` adds to every decoder block.

    The decoder block applies the norm, the dropout and the residual connection around it. A subclass is
    constructed as `MyStage(block, rngs, **bindings)`.

    Args:
        block: The decoder's `BlockConfig`.
        rngs: The source of the initial weights.
        **bindings: The parameters of the subclass that are bound in gin.
    """

    @abc.abstractmethod
    def prepare(self, memories: Mapping[str, Memory]) -> Any:
        """Returns a pytree of whatever `__call__` needs from the memories. It runs once, before decoding.

        Args:
            memories: "article" and "keyphrase", and also "filtered" and "sum" if the model computes them.
                Each has states [row, position, width] and ids [row, position], with a row for each pair of an
                article and a keyphrase.
        """

    @abc.abstractmethod
    def __call__(self, x: jax.Array, prepared: Any, dropout: Dropout) -> jax.Array:
        """Returns the sub-layer's output [row, position, width], which the block adds to the residual stream.

        Args:
            x: [row, position, width], the decoder's states. Treat each position independently, because in
                decoding this axis holds the beams.
            prepared: The result of `prepare`.
            dropout: The source of dropout masks.
        """


class KeyphraseMemories(nnx.Module):
    """Computes the "keyphrase", "filtered" and "sum" memories, once for all decoder blocks."""

    def __init__(
        self, fusion: Fusion, backbone: Backbone, config: BlockConfig, tokens_only: bool, rngs: nnx.Rngs
    ) -> None:
        """If `tokens_only`, the backbone's embeddings are a plain token lookup, so this module adds a norm
        and positions."""
        self.fusion, self.config = fusion, config
        if tokens_only:
            self.keyphrase_norm = Norm(config)
            if fusion.keyphrase_positions:
                self.positions = embedding_table(jnp.zeros((_MAX_KEYPHRASE_POSITIONS, config.width)), None)
        if fusion.needs_filter:
            # A pretrained decoder expects the article's states, so the sum must initially equal them.
            zero_init_output = backbone.has_pretrained_decoder and "sum" in fusion.memories
            self.filter, self.filter_norm = Attention(config, rngs, zero_init_output), Norm(config)
            if not backbone.resolved_family.includes_decoder(backbone):
                # Initialise the filter so that each query attends to the tokens that resemble it, and outputs
                # them scaled by 0.5.
                self.filter.init_as_lookup(0.5)

    def __call__(
        self, embeddings: Embeddings, article: Memory, ids: jax.Array, dropout: Dropout
    ) -> dict[str, Memory]:
        """Returns the memories by name, for keyphrase `ids` [batch * group, phrase].

        Each article has `group` keyphrases, and each memory has a row for each of them.
        """
        positions = jnp.arange(ids.shape[1]) if self.fusion.keyphrase_positions else None
        states = embeddings(ids, positions)
        if embeddings.tokens_only:
            states = self.keyphrase_norm(states)
            if positions is not None:
                execution = self.config.execution
                states = add_broadcast(states, lookup(self.positions, positions, execution), execution)
        keyphrase = Memory(dropout.fold("keyphrase")(states, self.config.dropout), ids)
        if not self.fusion.needs_filter:
            return {"keyphrase": keyphrase}

        # Eq. 2.
        query, context = (keyphrase, article) if self.fusion.printed_filter else (article, keyphrase)
        filtered, _ = self.filter(
            self.filter_norm(query.states),
            context.states,
            AttentionMask(context.ids >= 0),
            dropout.fold("filter"),
        )
        query_ids = jnp.repeat(query.ids, len(ids) // len(query.ids), axis=0)
        memories = {"keyphrase": keyphrase, "filtered": Memory(filtered, query_ids)}
        if "sum" in self.fusion.memories:
            by_article = filtered.reshape(len(article.states), -1, *filtered.shape[1:])
            summed = (article.states[:, None] + by_article).reshape(filtered.shape)
            memories["sum"] = Memory(summed, query_ids)
        return memories


class CrossAttention(nnx.Module):
    """The cross-attention sub-layers of one decoder block: one column of Figure 2.

    `reads` holds the attention layer for each memory, `own` holds the custom stages, and `norms` holds a norm
    for each of those. The main memory's layers are named "main". With a pretrained decoder, they load its
    cross-attention weights, and the other attention layers start with a zero-initialised output.
    """

    def __init__(self, fusion: Fusion, backbone: Backbone, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.fusion, self.config = fusion, config
        names = [self._layer_name(memory) for memory in fusion.memories]
        # This is true of an architecture such as T5 or BART, whether or not its weights are pretrained.
        includes_decoder = backbone.resolved_family.includes_decoder(backbone)
        # New sub-layers in a backbone's decoder are always pre-norm. A new post-norm would change the
        # pretrained states, even if the sub-layer's output were zero.
        new_layer_config = dataclasses.replace(config, norm_first=True) if includes_decoder else config
        self.norms = nnx.Dict(
            {
                name: Norm(config if name == "main" else new_layer_config)
                for name in (*names, *fusion.custom_stages)
            }
        )
        self.reads = nnx.Dict(
            {
                name: Attention(
                    config, rngs, zero_init_output=backbone.has_pretrained_decoder and name != "main"
                )
                for name in names
            }
        )
        self.own = nnx.Dict(
            {name: _build_custom_stage(stage, config, rngs) for name, stage in fusion.custom_stages.items()}
        )

        if "keyphrase" in names and not includes_decoder:
            self.reads["keyphrase"].init_as_lookup(config.output_scale)

    def _layer_name(self, memory: str) -> str:
        return "main" if memory == self.fusion.main else memory

    def keys_values(self, memories: Mapping[str, Memory]) -> dict[str, Any]:
        """Returns what each sub-layer reads in decoding: keys and values, or a custom stage's prepared
        arrays.
        """
        return self.prepare_custom(memories) | {
            name: self.reads[self._layer_name(name)].keys_values(memories[name].states)
            for name in self.fusion.memories
        }

    def prepare_custom(self, memories: Mapping[str, Memory], rows: int | None = None) -> dict[str, Any]:
        """Calls each custom stage's `prepare`, with every memory repeated to the decoder's number of `rows`.

        By default the decoder has one row for each keyphrase.
        """
        if not self.fusion.custom_stages:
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
        """Runs the stages on x [row, position, width].

        Returns:
            The new x, and the attention weights [row, position, source] over the main memory. The weights are
            None unless `return_weights`.
        """
        deferred_outputs = []
        for stage in self.fusion.stages:
            outputs = []
            for name in map(_entry_name, stage):
                layer = self._layer_name(name)
                normed = self.norms[layer].pre_norm(x)
                if name in self.own:
                    y = self.own[name](normed, memories[name], dropout.fold(name)).astype(x.dtype)
                else:
                    mask, needs_weights = AttentionMask(ids[name] >= 0), return_weights and layer == "main"
                    y, weights = self.reads[layer](
                        normed, memories[name], mask, dropout.fold(name), needs_weights
                    )
                y = dropout.fold(f"{name} output")(y, self.config.dropout)
                if name in self.fusion.deferred:
                    deferred_outputs.append(y)
                else:
                    outputs.append(y)
            x = self.norms[layer].post_norm(sum(outputs, x))
        return sum(deferred_outputs, x), weights


def _build_custom_stage(reference: Reference, block: BlockConfig, rngs: nnx.Rngs) -> Stage:
    reference.require("A stage in Fusion.stages", "block", "rngs")
    if not isinstance(stage := reference(block, rngs), Stage):
        raise UserError(f"Fusion.stages: {reference!r} must be a class that extends kh_jax.extend.Stage.")
    return stage
