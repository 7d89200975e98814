"""SEASS, the selective encoding model of Zhou et al. (2017)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.errors import UserError
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.gru import GRU
from kh_jax.layers.linear import Linear
from kh_jax.layers.recurrence import Bidirectional
from kh_jax.layers.time_loop import scan
from kh_jax.models.interface import Execution, Shapes, Tree, Vocabulary
from kh_jax.models.recurrent.attention import AdditiveAttention, Memory
from kh_jax.models.recurrent.generator import (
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
class Seass(BaselineConfig):
    """The SEASS baseline (Zhou et al., 2017): a GRU encoder-decoder with a selective gate on the encoder."""

    #: The dimension of the word embeddings.
    embedding_width: int = 300
    #: The hidden size of the decoder and the attention. Each direction of the encoder has half of it, so it
    #: must be even.
    width: int = 512
    #: The dropout rate before the output layer.
    dropout: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % 2:
            raise UserError(f"Seass.width is {self.width}. Make it even: the encoder and maxout halve it.")

    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> "SeassModel":
        return SeassModel(self, vocabulary, execution, rngs)


class SeassModel(RecurrentGenerator):
    def __init__(self, config: Seass, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> None:
        super().__init__(vocabulary, execution)
        self.config = config
        embedding, width = config.embedding_width, config.width
        linear = functools.partial(Linear, init=GLOROT, execution=execution, rngs=rngs)
        gru = functools.partial(GRU, embedding, init=GLOROT, execution=execution, rngs=rngs)
        self.source_words = WordEmbedding(
            vocabulary.size, embedding, execution, rngs, config.embedding_init_range
        )
        self.target_words = WordEmbedding(
            vocabulary.size, embedding, execution, rngs, config.embedding_init_range
        )
        self.encoder = Bidirectional(gru(width // 2), gru(width // 2))
        self.gate_word = linear(width, width, bias=False)
        self.gate_sentence = linear(width, width)
        self.bridge = linear(width // 2, width)
        # The GRU's input is [embedding; context]. Its projection is split in two, so that the embedding's
        # part runs outside the scan.
        self.decoder = gru(width)
        self.from_context = linear(width, 3 * width, bias=False)
        self.attention = AdditiveAttention(width, width, width, init=GLOROT, execution=execution, rngs=rngs)
        self.readout = linear(embedding + 2 * width, width)
        self.output = linear(width // 2, vocabulary.size, axes=OUTPUT_AXES, init=config.output_init)

    def run_encoder(self, inputs: jax.Array, dropout: Dropout) -> Memory:
        states, (forward_state,), (backward_state,) = self.encoder(self.source_words(inputs), inputs >= 0)
        gate = jax.nn.sigmoid(
            self.gate_word(states)
            + self.gate_sentence(join(forward_state, backward_state), float32_output=True)[:, None]
        )
        return Memory(
            self.attention.prepare((states * gate).astype(states.dtype), inputs >= 0),
            jnp.tanh(self.bridge(backward_state)),
        )

    def initial_state(self, memory: Memory) -> Tree:
        """Returns the GRU's output and the previous context."""
        return memory.initial_hidden, jnp.zeros_like(memory.initial_hidden)

    def decode(self, memory: Memory, state: Tree, tokens: jax.Array, dropout: Dropout) -> Decoded:
        def step(
            carry: Tree, word: jax.Array, from_context: Callable, recurrent: Callable, query: Callable
        ) -> tuple[Tree, Tree]:
            output, context = carry
            (output,) = self.decoder.advance(word + from_context(context), recurrent(output), (output,))
            context, weights = self.attention(query(output), memory.source)
            return (output, context), (output, context, weights)

        words = self.target_words(tokens)
        layers = [self.from_context, self.decoder.recurrent, self.attention.query]
        state, (outputs, contexts, weights) = scan(step, state, self.decoder.input(words), layers)
        maxout = jnp.maximum(*jnp.split(self.readout(join(words, outputs, contexts)), 2, axis=-1))
        return Decoded(dropout(maxout, self.config.dropout), weights, state)

    def flops(self, shapes: Shapes) -> float:
        (batch, source), target = shapes["inputs"], shapes["targets"][1]
        encoder_cost = source * multiply_adds(self.encoder, self.gate_word, self.attention.key)
        encoder_cost += multiply_adds(self.gate_sentence, self.bridge)
        per_word = multiply_adds(self.decoder, self.from_context, self.attention.query)
        per_word += multiply_adds(self.readout, self.output) + source * self.config.width
        return 2.0 * batch * (encoder_cost + target * per_word)
