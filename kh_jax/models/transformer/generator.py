"""The keyphrase-aware headline generator: an encoder, the multi-source decoder and a copy head.

The decoder attends to named memories, such as the encoded article and the keyphrase; fusion.py lists them.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.precision import to_float32
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import embedding_table
from kh_jax.layers.output import (
    Copy,
    Scores,
    output_log_probs,
    pad_vocabulary,
    vocabulary_logits,
    vocabulary_scores,
)
from kh_jax.models.interface import Generator, ModelConfig, ModelInputs, Shapes, Step, Tree, Vocabulary
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.models.transformer.decoder import BlockConstants, Decoder
from kh_jax.models.transformer.encoder import Encoder
from kh_jax.models.transformer.fusion import Fusion, KeyphraseMemories, Memory

# The copy gate's initial logit with a pretrained decoder. It gives copying 2% of the probability, so that the
# model starts close to the pretrained one.
_PRETRAINED_GATE_BIAS = 4.0


@dataclass(frozen=True)
class Transformer(ModelConfig):
    """The Transformer headline generator: an encoder, a multi-source decoder and a copy head.

    `Backbone` sets its size and pretrained weights, and `Fusion` sets how its decoder attends to the
    keyphrase.
    """

    backbone: Backbone = field(default_factory=Backbone)
    fusion: Fusion = field(default_factory=Fusion)
    #: Whether to add the copy head, which mixes the output distribution with the attention over the article.
    copy: bool = True
    #: Whether to prepend the keyphrase to the article in the encoder's input.
    prompt: bool = False

    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> "TransformerGenerator":
        return TransformerGenerator(self, vocabulary, execution, rngs)

    @property
    def reads_keyphrase(self) -> bool:
        return self.prompt or self.fusion.reads_keyphrase


class DecodingMemory(NamedTuple):
    """Everything that decoding reads and no step changes. It is computed once, before the loop.

    This is the `memory` argument of the `Generator` interface. It covers all the decoder's named memories.

    Args:
        blocks: Each decoder block's self-attention QKV projection, and its cross-attention keys and values.
        ids: The token ids of each named memory.
        output_embeddings: [padded vocabulary, width], the output layer's weight.
        keyphrases: [batch, group, phrase] ids. Each of an article's keyphrases has its own group of beams.
    """

    blocks: list[BlockConstants]
    ids: dict[str, jax.Array]
    output_embeddings: jax.Array
    keyphrases: jax.Array


class TransformerGenerator(Generator):
    def __init__(
        self, config: Transformer, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs
    ) -> None:
        self.config, self.vocabulary, self.execution = config, vocabulary, execution
        backbone = config.backbone
        # The number of end tokens that the decoder reads before the start token.
        self.lead = backbone.resolved_family.decoder_prefix_length
        self.embeddings = backbone.resolved_family.embeddings(backbone, execution, rngs)
        self.encoder = Encoder(backbone, execution, rngs)
        self.decoder = Decoder(config.fusion, backbone, execution, rngs)
        if config.fusion.reads_keyphrase:
            self.keyphrase = KeyphraseMemories(
                config.fusion, backbone, self.decoder.config, self.embeddings.tokens_only, rngs
            )
        if not backbone.tied_output:
            shape = (backbone.vocabulary_size, backbone.width)
            self.output_words = embedding_table(
                jax.random.normal(rngs.params(), shape) * backbone.width**-0.5
            )
        if config.copy:
            self.gate_weights = nnx.Param(jnp.zeros(backbone.width))
            self.gate_bias = nnx.Param(
                jnp.full(1, _PRETRAINED_GATE_BIAS if backbone.has_pretrained_decoder else 0.0)
            )

    def _encode(self, inputs: jax.Array, dropout: Dropout) -> Memory:
        return Memory(self.encoder(self.embeddings, inputs, dropout.fold("encoder")), inputs)

    def _memories(self, encoding: Tree, keyphrases: jax.Array, dropout: Dropout) -> dict[str, Memory]:
        """Returns the decoder's memories by name, for `keyphrases` [row, phrase].

        `encoding` is the encoded article. With `prompt` it is the article's ids instead, because encoding
        needs the keyphrase.
        """
        if self.config.prompt:
            prompted = jnp.concatenate(
                [keyphrases, jnp.repeat(encoding, len(keyphrases) // len(encoding), 0)], 1
            )
            # Moves the keyphrase's padding to the end of the sequence.
            prompted = jnp.take_along_axis(prompted, jnp.argsort(prompted < 0, stable=True), 1)
            encoding = self._encode(prompted, dropout)
        memories = {"article": encoding}
        if self.config.fusion.reads_keyphrase:
            memories |= self.keyphrase(self.embeddings, encoding, keyphrases, dropout.fold("keyphrase"))
        return memories

    def _teacher_forced(self, batch: ModelInputs, dropout: Dropout) -> tuple[jax.Array, Copy | None]:
        """Returns the decoder's states [batch, candidate * target, width], and the copy head's inputs.

        The candidate headlines of an article share its cross-attention keys and values. `fusion.main` names
        the memory that the copy head copies from.
        """
        inputs, targets = batch["inputs"], batch["targets"].reshape(-1, batch["targets"].shape[-1])
        encoding = inputs if self.config.prompt else self._encode(inputs, dropout)
        memories = self._memories(encoding, batch.get("keyphrases", inputs[:, :0]), dropout)
        previous = jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=self.vocabulary.start)
        previous = jnp.pad(previous, ((0, 0), (self.lead, 0)), constant_values=self.vocabulary.end)
        x = self.embeddings.for_decoder(previous, jnp.arange(previous.shape[1]))
        decoded = self.decoder(x, memories, dropout.fold("decoder"), self.config.copy)
        states, weights = jax.tree.map(
            lambda each: each[:, self.lead :].reshape(len(inputs), -1, each.shape[-1]), decoded
        )
        return states, self._copy(states, weights, memories[self.config.fusion.main].ids)

    def _copy(self, states: jax.Array, weights: jax.Array, source: jax.Array) -> Copy | None:
        if not self.config.copy:
            return None
        return Copy((states * self.gate_weights[...]).sum(-1) + self.gate_bias[...], weights, source)

    def _output_embeddings(self) -> jax.Array:
        """Returns the output layer's weight [vocabulary, width]."""
        return (self.embeddings.words if self.config.backbone.tied_output else self.output_words)[...]

    def _scale_for_output(self, states: jax.Array) -> jax.Array:
        scale = self.config.backbone.resolved_family.output_scale(self.config.backbone)
        return states if scale == 1 else to_float32(states) * scale

    def _logits(self, states: jax.Array, output_embeddings: jax.Array) -> jax.Array:
        logits = vocabulary_logits(
            self._scale_for_output(states).reshape(-1, states.shape[-1]),
            output_embeddings,
            True,  # transposed
            self.execution,
        )
        return logits.reshape(*states.shape[:-1], -1)

    def score(
        self,
        batch: ModelInputs,
        dropout: Dropout,
        label_smoothing: float = 0.0,
        full_distribution: bool = False,
    ) -> Scores:
        states, copy = self._teacher_forced(batch, dropout)
        return vocabulary_scores(
            self._scale_for_output(states),
            self._output_embeddings(),
            None,  # bias
            batch["targets"],
            label_smoothing,
            self.execution,
            copy=copy,
            transposed=True,
            full_distribution=full_distribution,
        )

    def encode(self, inputs: jax.Array) -> Tree:
        return inputs if self.config.prompt else self._encode(inputs, Dropout())

    def condition(self, encoding: Tree, keyphrases: jax.Array) -> DecodingMemory:
        rows = keyphrases.reshape(keyphrases.shape[0] * keyphrases.shape[1], keyphrases.shape[2])
        memories = self._memories(encoding, rows, Dropout())
        ids = {name: memory.ids for name, memory in memories.items()}
        return DecodingMemory(
            self.decoder.prepare(memories), ids, pad_vocabulary(self._output_embeddings()), keyphrases
        )

    def start(self, memory: DecodingMemory, groups: int, beams: int, length: int) -> Tree:
        shape = (len(memory.keyphrases), groups, beams)
        cache = self.decoder.empty_cache(shape, self.lead + length)
        for position in range(self.lead):
            *_, cache = self._decoder_step(
                memory, cache, jnp.full(shape, self.vocabulary.end), jnp.int32(position)
            )
        return cache

    def _decoder_step(
        self, memory: DecodingMemory, cache: Tree, tokens: jax.Array, position: jax.Array
    ) -> tuple:
        x = self.embeddings.for_decoder(tokens.reshape(-1, tokens.shape[-1]), position[None])
        return self.decoder.step(x, position, cache, memory.blocks, memory.ids)

    def step(self, memory: DecodingMemory, cache: Tree, tokens: jax.Array, position: jax.Array) -> Step:
        states, weights, cache = self._decoder_step(memory, cache, tokens, position + self.lead)
        source = memory.ids[self.config.fusion.main]
        states = states.reshape(len(source), -1, states.shape[-1])
        copy = self._copy(states, weights.reshape(*states.shape[:2], -1), source)
        log_probs = output_log_probs(
            self._logits(states, memory.output_embeddings),
            copy,
            self.config.backbone.vocabulary_size,
            one_step=True,
        )
        return Step(log_probs.reshape(*tokens.shape, -1), weights.reshape(*tokens.shape, -1), cache)

    @property
    def can_take_rows(self) -> bool:
        """Whether `take_rows` can shrink the batch.

        It cannot if the user has added cross-attention stages to `Fusion`, since their arrays may have any
        axes, nor on a mesh, where rows would have to move between devices.
        """
        return not self.config.fusion.custom_stages and self.execution.mesh is None

    def take_rows(self, memory: DecodingMemory, cache: Tree, rows: jax.Array) -> tuple[DecodingMemory, Tree]:
        def take(tree: Tree) -> Tree:
            """Selects the articles in arrays that have one row for each article, or one for each
            keyphrase.
            """
            batch = len(memory.keyphrases)
            return jax.tree.map(
                lambda x: x.reshape(batch, -1, *x.shape[1:])[rows].reshape(-1, *x.shape[1:]), tree
            )

        blocks = [block._replace(memories=take(block.memories)) for block in memory.blocks]
        return DecodingMemory(
            blocks, take(memory.ids), memory.output_embeddings, take(memory.keyphrases)
        ), take(cache)

    def flops(self, shapes: Shapes) -> float:
        backbone, fusion = self.config.backbone, self.config.fusion
        (batch, source), target = shapes["inputs"], shapes["targets"][1]
        phrase = shapes["keyphrases"][1] if self.config.reads_keyphrase else 0
        if self.config.prompt:
            source += phrase
        # The "filtered" memory is the attention between the article and the keyphrase. `printed_filter` makes
        # the keyphrase its query, as in Eq. 2 of Liu et al. (2020), so it has the keyphrase's length.
        phrase_length_memories = {"keyphrase", "filtered"} if fusion.printed_filter else {"keyphrase"}
        cross = sum(
            backbone.attention_flops(target, phrase if name in phrase_length_memories else source)
            for name in fusion.memories
        )
        return batch * (
            backbone.encoder_layers * backbone.block_flops(source)
            + (backbone.attention_flops(source, phrase) if fusion.needs_filter else 0)
            + backbone.decoder_layers * (backbone.block_flops(target) + cross)
            + 2.0 * target * backbone.width * backbone.vocabulary_size
        )
