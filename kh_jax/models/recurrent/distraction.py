"""The distraction model of Chen et al. (2016): its attention and its context each discount their past."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.dropout import Dropout
from kh_jax.layers.gru import GRU
from kh_jax.layers.linear import Linear
from kh_jax.layers.recurrence import Bidirectional
from kh_jax.layers.time_loop import scan
from kh_jax.models.interface import Execution, Shapes, Tree, Vocabulary
from kh_jax.models.recurrent.attention import AdditiveAttention, Source
from kh_jax.models.recurrent.generator import (
    BY_FAN_IN,
    GLOROT,
    OUTPUT_AXES,
    BaselineConfig,
    Decoded,
    RecurrentGenerator,
    Words,
    join,
    multiply_adds,
)


@dataclass(frozen=True)
class Distraction(BaselineConfig):
    """doc-Distraction. Its output kernel starts uniform within 3 over the root of `embedding_width`: at
    Glorot's scale, a small model learns only how common words are."""

    embedding_width: int = 120
    width: int = 600
    attention_width: int = 100

    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> "DistractionModel":
        return DistractionModel(self, vocabulary, execution, rngs)


class Memory(NamedTuple):
    source: Source
    first: jax.Array


class DistractionModel(RecurrentGenerator):
    def __init__(
        self, config: Distraction, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs
    ) -> None:
        super().__init__(vocabulary, execution)
        self.config = config
        embedding, width = config.embedding_width, config.width
        linear = functools.partial(Linear, init=GLOROT, execution=execution, rngs=rngs)
        gru = functools.partial(GRU, width=width, init=GLOROT, execution=execution, rngs=rngs)
        self.words = Words(vocabulary.size, embedding, execution, rngs, config.word_range)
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
        self.output = linear(embedding, vocabulary.size, init=BY_FAN_IN, axes=OUTPUT_AXES)

    def read(self, inputs: jax.Array, dropout: Dropout) -> Memory:
        mask = inputs >= 0
        states, _, _ = self.encoder(self.words(inputs), mask)
        mean = states.sum(1, "float32", where=mask[..., None]) / jnp.maximum(mask.sum(1, keepdims=True), 1)
        return Memory(self.attention.prepare(states, mask), jnp.tanh(self.bridge(mean)))

    def first_state(self, memory: Memory) -> Tree:
        """The GRUs' state, the sum of past contexts, and the attention paid so far."""
        source = memory.source
        return (memory.first,), jnp.zeros_like(source.values[:, 0]), jnp.zeros(source.mask.shape)

    def decode(self, memory: Memory, state: Tree, tokens: jax.Array, dropout: Dropout) -> Decoded:
        def step(carry: Tree, word: jax.Array, *layers: Callable) -> tuple[Tree, Tree]:
            word_recurrent, query, context_input, context_recurrent = layers
            gru, past, paid = carry
            gru = self.word_gru.advance(word, word_recurrent(gru[0]), gru)
            attended, weights = self.attention(query(gru[0]), memory.source, paid)
            context = jnp.tanh(self.present_scale[...] * attended + self.past_scale[...] * past)
            gru = self.context_gru.advance(context_input(context), context_recurrent(gru[0]), gru)
            return (gru, past + context, paid + weights), (gru[0], context, weights)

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
        reading = source * multiply_adds(self.encoder, self.attention.key) + multiply_adds(self.bridge)
        per_word = multiply_adds(self.word_gru, self.attention.query, self.context_gru)
        per_word += multiply_adds(self.readout, self.output) + source * 2 * self.config.width
        return 2.0 * batch * (reading + target * per_word)
