"""The distraction model of Chen et al. (2016).

Its attention weights and its context vector each take their own history into account, which steers the
decoder away from what it has already attended to.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.dropout import Dropout
from kh_jax.layers.gru import GRU
from kh_jax.layers.linear import Linear
from kh_jax.layers.recurrence import Bidirectional
from kh_jax.layers.time_loop import scan
from kh_jax.models.interface import Execution, Shapes, Tree, Vocabulary
from kh_jax.models.recurrent.attention import AdditiveAttention, Memory
from kh_jax.models.recurrent.generator import (
    FAN_IN_UNIFORM,
    GLOROT,
    OUTPUT_AXES,
    BaselineConfig,
    Decoded,
    RecurrentGenerator,
    WordEmbedding,
    join,
    multiply_adds,
)


@dataclass(frozen=True)
class Distraction(BaselineConfig):
    """The doc-Distraction baseline (Chen et al., 2016).

    The output kernel starts uniform within 3 / sqrt(`embedding_width`), whatever `initializer` is. At
    Glorot's scale, a small model learns only the word frequencies.
    """

    #: The dimension of the word embeddings, and of the layer before the softmax.
    embedding_width: int = 120
    #: The hidden size of the decoder's GRUs, and of each direction of the encoder.
    width: int = 600
    #: The hidden size of the additive attention.
    attention_width: int = 100

    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> "DistractionModel":
        return DistractionModel(self, vocabulary, execution, rngs)


class DistractionModel(RecurrentGenerator):
    def __init__(
        self, config: Distraction, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs
    ) -> None:
        super().__init__(vocabulary, execution)
        self.config = config
        embedding, width = config.embedding_width, config.width
        linear = functools.partial(Linear, init=GLOROT, execution=execution, rngs=rngs)
        gru = functools.partial(GRU, width=width, init=GLOROT, execution=execution, rngs=rngs)
        self.words = WordEmbedding(vocabulary.size, embedding, execution, rngs, config.embedding_init_range)
        self.encoder = Bidirectional(gru(embedding), gru(embedding))
        self.bridge = linear(2 * width, width)
        self.word_gru = gru(embedding)
        self.attention = AdditiveAttention(
            2 * width,
            width,
            config.attention_width,
            init=GLOROT,
            execution=execution,
            rngs=rngs,
            history=True,
        )
        self.present_scale = nnx.Param(jnp.ones(2 * width))
        self.past_scale = nnx.Param(jnp.zeros(2 * width))
        self.context_gru = gru(2 * width)
        self.readout = linear(3 * width + embedding, embedding)
        self.output = linear(embedding, vocabulary.size, init=FAN_IN_UNIFORM, axes=OUTPUT_AXES)

    def run_encoder(self, inputs: jax.Array, dropout: Dropout) -> Memory:
        mask = inputs >= 0
        states, _, _ = self.encoder(self.words(inputs), mask)
        mean = states.sum(1, "float32", where=mask[..., None]) / jnp.maximum(mask.sum(1, keepdims=True), 1)
        return Memory(self.attention.prepare(states, mask), jnp.tanh(self.bridge(mean)))

    def initial_state(self, memory: Memory) -> Tree:
        """Returns the GRUs' state, the sum of past contexts, and the sum of past attention weights."""
        source = memory.source
        return (memory.initial_hidden,), jnp.zeros_like(source.values[:, 0]), jnp.zeros(source.mask.shape)

    def decode(self, memory: Memory, state: Tree, tokens: jax.Array, dropout: Dropout) -> Decoded:
        def step(carry: Tree, word: jax.Array, *layers: Callable) -> tuple[Tree, Tree]:
            word_recurrent, query, context_input, context_recurrent = layers
            gru_state, context_sum, coverage = carry
            gru_state = self.word_gru.advance(word, word_recurrent(gru_state[0]), gru_state)
            attended, weights = self.attention(query(gru_state[0]), memory.source, coverage)
            context = jnp.tanh(self.present_scale[...] * attended + self.past_scale[...] * context_sum)
            gru_state = self.context_gru.advance(
                context_input(context), context_recurrent(gru_state[0]), gru_state
            )
            return (gru_state, context_sum + context, coverage + weights), (gru_state[0], context, weights)

        words = self.words(tokens)
        layers = [
            self.word_gru.recurrent,
            self.attention.query,
            self.context_gru.input,
            self.context_gru.recurrent,
        ]
        state, (outputs, contexts, weights) = scan(step, state, self.word_gru.input(words), layers)
        return Decoded(jnp.tanh(self.readout(join(outputs, words, contexts))), weights, state)

    def flops(self, shapes: Shapes) -> float:
        (batch, source), target = shapes["inputs"], shapes["targets"][1]
        encoder_cost = source * multiply_adds(self.encoder, self.attention.key) + multiply_adds(self.bridge)
        per_word = multiply_adds(self.word_gru, self.attention.query, self.context_gru)
        per_word += multiply_adds(self.readout, self.output) + source * 2 * self.config.width
        return 2.0 * batch * (encoder_cost + target * per_word)
