"""The coarse-to-fine model of Tan, Wan and Xiao (2017), and the ablations in their Table 1.

A word-level LSTM encodes each segment (a sentence, or an extractive summary of the article). A control LSTM
runs over the segments' final states, and a decoder LSTM attends to both levels. Each top-layer state is split
as in Lopyrev (2015): its last units compute the attention weights, and the others predict words.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.errors import UserError
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.linear import Linear
from kh_jax.layers.lstm import LSTM
from kh_jax.layers.lstm_stack import encode_sequences, run_stack
from kh_jax.layers.recurrence import State
from kh_jax.models.interface import Execution, Shapes, Tree, Vocabulary
from kh_jax.models.recurrent.attention import Source, dot_attention, hierarchical_attention
from kh_jax.models.recurrent.generator import (
    OUTPUT_AXES,
    Decoded,
    RecurrentConfig,
    RecurrentGenerator,
    WordEmbedding,
    join,
    multiply_adds,
    uniform,
)

ATTENTIONS = ("hierarchical", "segments", "none", "flat")


@dataclass(frozen=True)
class CoarseToFine(RecurrentConfig):
    """The coarse-to-fine model of Tan et al. (2017), and the ablations in their Table 1."""

    #: The architecture, with the model configs that use it in brackets. "hierarchical" attends over segments
    #: and then over the words of each (summ_hieratt, doc_hierenc_hieratt). "segments" attends over the
    #: segments' control states only (doc_hierenc_att). "none" has no attention (doc_hierenc). "flat" attends
    #: over words and has no control layer (lead_flat_att, summ_flat_att). All but "flat" take inputs [batch,
    #: segment, word].
    attention: str = "hierarchical"
    #: The dimension of the word embeddings.
    embedding_width: int = 100
    #: The hidden size of every LSTM layer.
    width: int = 512
    #: The number of units at the end of each state that compute the attention weights. The other units
    #: predict words, so `key_width` must be less than `width`.
    key_width: int = 40
    #: The number of layers in the word-level LSTM.
    encoder_layers: int = 3
    #: The number of layers in the decoder's LSTM.
    decoder_layers: int = 3
    #: Whether the LSTMs have peephole connections, as in Graves (2013).
    peepholes: bool = True
    #: Weights are initialised uniformly between plus and minus this value.
    init_range: float = 0.1
    #: The initial bias of the LSTMs' forget gates.
    forget_bias: float = 0.0
    #: The dropout rate of the input of each encoder and decoder layer, and of the output layer. 0 turns it
    #: off.
    dropout: float = 0.0
    #: Whether the article's encoding is the initial state of each decoder layer. If false, it is the
    #: decoder's first input instead.
    initialize_state: bool = False
    #: Whether the output layer shares the word embeddings. Tan et al. (2017) do not tie them, but tying lets
    #: the model learn to copy from a small corpus.
    tie_embeddings: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention not in ATTENTIONS:
            raise UserError(f"CoarseToFine.attention is {self.attention!r}. Choose one of {ATTENTIONS}.")
        if self.attention != "none" and self.key_width >= self.width:
            raise UserError(
                f"CoarseToFine.key_width ({self.key_width}) leaves none of width ({self.width}) to predict "
                "words. Lower key_width or raise width."
            )

    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> "CoarseToFineModel":
        return CoarseToFineModel(self, vocabulary, execution, rngs)


class Memory(NamedTuple):
    """The encoded words and segments, and in `article` the encoder's final LSTM state (output, cell).

    `segments` is None in a "flat" model.
    """

    words: Source
    segments: Source | None
    article: State


class CoarseToFineModel(RecurrentGenerator):
    def __init__(
        self, config: CoarseToFine, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs
    ) -> None:
        super().__init__(vocabulary, execution)
        self.config = config
        embedding, width, init = config.embedding_width, config.width, uniform(config.init_range)
        linear = functools.partial(Linear, init=init, execution=execution, rngs=rngs)
        lstm = functools.partial(
            LSTM,
            width=width,
            init=init,
            execution=execution,
            rngs=rngs,
            peepholes=config.peepholes,
            forget_bias=config.forget_bias,
        )
        self.words = WordEmbedding(vocabulary.size, embedding, execution, rngs, config.init_range)
        self.encoder = nnx.List([lstm(width if i else embedding) for i in range(config.encoder_layers)])
        self.control = None if config.attention == "flat" else lstm(width)
        self.first_input = None if config.initialize_state else linear(width, embedding)
        self.decoder = nnx.List([lstm(width if i else embedding) for i in range(config.decoder_layers)])
        features = width if config.attention == "none" else 2 * (width - config.key_width)
        self.output = linear(
            features, embedding if config.tie_embeddings else vocabulary.size, axes=OUTPUT_AXES
        )
        self.word_bias = nnx.Param(jnp.zeros(vocabulary.size)) if config.tie_embeddings else None

    def _split(self, states: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Splits states into the units that compute attention weights and the units that predict words."""
        return states[..., -self.config.key_width :], states[..., : -self.config.key_width]

    def run_encoder(self, inputs: jax.Array, dropout: Dropout) -> Memory:
        states, final_state = encode_sequences(
            self.execution, self.encoder, self.words.embedding, inputs, dropout, self.config.dropout
        )
        words = Source(*self._split(states), inputs >= 0)
        if self.control is None:
            return Memory(words, None, final_state)
        segment_mask = words.mask.any(-1)
        controls, article = self.control(final_state[0].swapaxes(0, 1), segment_mask.T)
        return Memory(words, Source(*self._split(controls.swapaxes(0, 1)), segment_mask), article)

    def initial_state(self, memory: Memory) -> Tree:
        """Returns each decoder layer's state, and a flag [batch] that is true until the first step
        has run.
        """
        rows = memory.article[0].shape[:1]
        layers = [memory.article if self.first_input is None else layer.zeros(rows) for layer in self.decoder]
        return layers, jnp.ones(rows, bool)

    def decode(self, memory: Memory, state: Tree, tokens: jax.Array, dropout: Dropout) -> Decoded:
        layers, is_first_step = state
        x = self.words(tokens)
        if self.first_input is not None:
            x = x.at[0].set(
                jnp.where(is_first_step[..., None], self.first_input(memory.article[0])[:, None], x[0])
            )
        x, layers = run_stack(self.decoder, x, None, layers, dropout, self.config.dropout)
        features, weights = self._attend(memory, x)
        features = dropout.fold("features")(features, self.config.dropout)
        if self.config.tie_embeddings:
            features = self.output(features)
        return Decoded(features, weights, (layers, jnp.zeros_like(is_first_step)))

    def _attend(self, memory: Memory, states: jax.Array) -> tuple[jax.Array, jax.Array]:
        queries, content = self._split(states)
        if memory.segments is None:
            context, weights = dot_attention(queries, memory.words, self.execution)
        elif self.config.attention == "hierarchical":
            context, weights = hierarchical_attention(
                queries, memory.segments.keys, memory.words, self.execution
            )
        elif self.config.attention == "segments":
            context, weights = dot_attention(queries, memory.segments, self.execution)
        else:
            return states, jnp.zeros((*states.shape[:-1], memory.segments.mask.shape[-1]))
        return join(context, content), weights

    def output_weights(self) -> tuple[jax.Array, jax.Array | None]:
        if self.word_bias is None:
            return super().output_weights()
        return self.words.embedding[...].T, self.word_bias[...]

    def flops(self, shapes: Shapes) -> float:
        config = self.config
        batch, target = shapes["targets"]
        segments, words = math.prod(shapes["inputs"][1:-1]), math.prod(shapes["inputs"][1:])
        attention = {
            "hierarchical": words * config.width + segments * config.key_width,
            "segments": segments * config.width,
            "none": 0,
            "flat": words * config.width,
        }[config.attention]
        tied = config.embedding_width * self.vocabulary.size if config.tie_embeddings else 0
        encoder_cost = words * multiply_adds(self.encoder) + segments * multiply_adds(self.control)
        decoder_cost = target * (multiply_adds(self.decoder, self.output) + attention + tied)
        return 2.0 * batch * (encoder_cost + multiply_adds(self.first_input) + decoder_cost)
