"""ABS, the attention-based summariser of Rush, Chopra and Weston (2015).

Its decoder is a feed-forward language model, so its decoding state is just the last few words.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.precision import to_float32
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.linear import Linear
from kh_jax.models.interface import Execution, Shapes, Vocabulary
from kh_jax.models.recurrent.attention import Source, dot_attention, shifted_copies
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
class Abs(BaselineConfig):
    """The ABS baseline (Rush et al., 2015): a feed-forward language model with an attention-based encoder."""

    #: The dimension of the language model's word embeddings.
    embedding_width: int = 64
    #: The size of the language model's hidden layer.
    width: int = 64
    #: The dimension of the encoder's word embeddings and of its output.
    encoder_width: int = 200
    #: The number of previous headline words from which the next is predicted.
    context: int = 5
    #: The number of neighbouring source words that are averaged into each position's attention value.
    window: int = 5
    supports_copying_init = True

    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> "AbsModel":
        return AbsModel(self, vocabulary, execution, rngs)


def _clip_norm(vectors: jax.Array) -> jax.Array:
    """Scales each vector down to a norm of at most 1.

    The authors' code renormalises its embedding tables once an epoch. Clipping at lookup needs no epochs.
    """
    squares = jnp.square(to_float32(vectors)).sum(-1, keepdims=True)
    return (vectors * jax.lax.rsqrt(jnp.maximum(squares, 1))).astype(vectors.dtype)


class AbsModel(RecurrentGenerator):
    def __init__(self, config: Abs, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> None:
        super().__init__(vocabulary, execution)
        self.config = config
        encoder = config.encoder_width
        linear = functools.partial(Linear, init=GLOROT, execution=execution, rngs=rngs)
        self.source_words = WordEmbedding(
            vocabulary.size, encoder, execution, rngs, config.embedding_init_range
        )
        self.query_words = WordEmbedding(
            vocabulary.size, encoder, execution, rngs, config.embedding_init_range
        )
        self.target_words = WordEmbedding(
            vocabulary.size, config.embedding_width, execution, rngs, config.embedding_init_range
        )
        self.query = linear(config.context * encoder, encoder)
        self.encoded = linear(encoder, encoder)  # Projects the attention's output.
        self.hidden = linear(config.context * config.embedding_width, config.width)
        self.output = linear(
            config.width + encoder, vocabulary.size, axes=OUTPUT_AXES, init=config.output_init
        )
        if config.initializer == "copying":
            self.query_words.embedding[...] = words = self.source_words.embedding[...]
            self.encoded.kernel[...] = config.window * jnp.eye(encoder)
            self.output.kernel[...] = self.output.kernel[...].at[config.width :].set(words.T)

    def run_encoder(self, inputs: jax.Array, dropout: Dropout) -> Source:
        x, mask = _clip_norm(self.source_words(inputs)), inputs >= 0
        return Source(x, jnp.stack(shifted_copies(x, mask, self.config.window)).mean(0), mask)

    def initial_state(self, memory: Source) -> jax.Array:
        return jnp.full((len(memory.mask), self.config.context), self.vocabulary.start, jnp.int32)

    def decode(self, memory: Source, state: jax.Array, tokens: jax.Array, dropout: Dropout) -> Decoded:
        words = jnp.concatenate([jnp.moveaxis(state, -1, 0), tokens])
        contexts = jnp.stack([words[1 + i : 1 + i + len(tokens)] for i in range(self.config.context)], -1)

        def embed(table: WordEmbedding) -> jax.Array:
            return _clip_norm(table(contexts)).reshape(*tokens.shape, -1)

        attended, weights = dot_attention(self.query(embed(self.query_words)), memory, self.execution)
        hidden = jnp.tanh(self.hidden(embed(self.target_words)))
        return Decoded(join(hidden, self.encoded(attended)), weights, contexts[-1])

    def flops(self, shapes: Shapes) -> float:
        (batch, source), target = shapes["inputs"], shapes["targets"][1]
        return 2.0 * batch * target * (multiply_adds(self) + 2 * source * self.config.encoder_width)
