"""ABS, the attention-based summariser of Rush, Chopra and Weston (2015). Its state is its last few words."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.precision import to_float32
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.linear import Linear
from kh_jax.models.interface import Execution, Shapes, Vocabulary
from kh_jax.models.recurrent.attention import Source, dot_attention
from kh_jax.models.recurrent.generator import (
    GLOROT,
    OUTPUT_AXES,
    BaselineConfig,
    Decoded,
    RecurrentGenerator,
    Words,
    join,
    multiply_adds,
)
from kh_jax.models.recurrent.windows import neighbours


@dataclass(frozen=True)
class Abs(BaselineConfig):
    """`context` output words predict the next. Attention averages `window` source words at each place."""

    embedding_width: int = 64
    width: int = 64
    encoder_width: int = 200
    context: int = 5
    window: int = 5
    can_start_copying = True

    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> "AbsModel":
        return AbsModel(self, vocabulary, execution, rngs)


def _capped(vectors: jax.Array) -> jax.Array:
    """Norms of at most 1. The released code rescales its tables once an epoch; this needs no epochs."""
    squares = jnp.square(to_float32(vectors)).sum(-1, keepdims=True)
    return (vectors * jax.lax.rsqrt(jnp.maximum(squares, 1))).astype(vectors.dtype)


class AbsModel(RecurrentGenerator):
    def __init__(self, config: Abs, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> None:
        super().__init__(vocabulary, execution)
        self.config = config
        encoder = config.encoder_width
        linear = functools.partial(Linear, init=GLOROT, execution=execution, rngs=rngs)
        self.source_words = Words(vocabulary.size, encoder, execution, rngs, config.word_range)
        self.query_words = Words(vocabulary.size, encoder, execution, rngs, config.word_range)
        self.target_words = Words(vocabulary.size, config.embedding_width, execution, rngs, config.word_range)
        self.query = linear(config.context * encoder, encoder)
        self.encoded = linear(encoder, encoder)
        self.hidden = linear(config.context * config.embedding_width, config.width)
        self.output = linear(
            config.width + encoder, vocabulary.size, axes=OUTPUT_AXES, init=config.output_init
        )
        if config.initializer == "copying":
            self.query_words.embedding[...] = words = self.source_words.embedding[...]
            self.encoded.kernel[...] = config.window * jnp.eye(encoder)
            self.output.kernel[...] = self.output.kernel[...].at[config.width :].set(words.T)

    def read(self, inputs: jax.Array, dropout: Dropout) -> Source:
        x, mask = _capped(self.source_words(inputs)), inputs >= 0
        return Source(x, jnp.stack(neighbours(x, mask, self.config.window)).mean(0), mask)

    def first_state(self, memory: Source) -> jax.Array:
        return jnp.full((len(memory.mask), self.config.context), self.vocabulary.start, jnp.int32)

    def decode(self, memory: Source, state: jax.Array, tokens: jax.Array, dropout: Dropout) -> Decoded:
        words = jnp.concatenate([jnp.moveaxis(state, -1, 0), tokens])
        contexts = jnp.stack([words[1 + i : 1 + i + len(tokens)] for i in range(self.config.context)], -1)

        def embed(table: Words) -> jax.Array:
            return _capped(table(contexts)).reshape(*tokens.shape, -1)

        attended, weights = dot_attention(self.query(embed(self.query_words)), memory, self.execution)
        hidden = jnp.tanh(self.hidden(embed(self.target_words)))
        return Decoded(join(hidden, self.encoded(attended)), weights, contexts[-1])

    def flops(self, shapes: Shapes) -> float:
        (batch, source), target = shapes["inputs"], shapes["targets"][1]
        return 2.0 * batch * target * (multiply_adds(self) + 2 * source * self.config.encoder_width)
