"""RAS-Elman of Chopra, Auli and Rush (2016): a convolutional encoder and an Elman decoder."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.precision import to_float32
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.linear import Linear, embedding_table, lookup
from kh_jax.layers.time_loop import scan
from kh_jax.models.interface import Execution, Shapes, Tree, Vocabulary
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
    uniform,
)


@dataclass(frozen=True)
class RasElman(BaselineConfig):
    """The RAS-Elman baseline (Chopra et al., 2016): a convolutional encoder and an Elman RNN decoder."""

    #: The dimension of all embeddings and hidden states.
    width: int = 512
    #: The width of the encoder's convolution, in words.
    window: int = 5
    #: The number of position embeddings. Later positions share the last one.
    positions: int = 100
    #: Whether the attention logits are divided by the square root of `width`, which helps on a small corpus.
    scale_attention: bool = False
    supports_copying_init = True

    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> "RasElmanModel":
        return RasElmanModel(self, vocabulary, execution, rngs)


class RasElmanModel(RecurrentGenerator):
    def __init__(
        self, config: RasElman, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs
    ) -> None:
        super().__init__(vocabulary, execution)
        self.config = config
        width = config.width
        linear = functools.partial(Linear, init=GLOROT, execution=execution, rngs=rngs)
        self.source_words = WordEmbedding(
            vocabulary.size, width, execution, rngs, config.embedding_init_range
        )
        self.target_words = WordEmbedding(
            vocabulary.size, width, execution, rngs, config.embedding_init_range
        )
        self.positions = embedding_table(
            uniform(0.1)(rngs.params(), (config.positions, width), jnp.float32), None
        )
        self.convolution = linear(config.window * width, width)
        self.from_word = linear(width, width)
        self.recurrent = linear(2 * width, width, bias=False)
        self.output = linear(2 * width, vocabulary.size, axes=OUTPUT_AXES, init=config.output_init)
        if config.initializer == "copying":
            # With the source embeddings in the output layer, the model starts out copying attended words.
            self.target_words.embedding[...] = words = self.source_words.embedding[...]
            self.output.kernel[...] = self.output.kernel[...].at[width:].set(words.T)

    def run_encoder(self, inputs: jax.Array, dropout: Dropout) -> Source:
        x, mask = self.source_words(inputs), inputs >= 0
        with_positions = x + lookup(self.positions, jnp.arange(inputs.shape[1]), self.execution)
        return Source(
            self.convolution(join(*shifted_copies(with_positions, mask, self.config.window))), x, mask
        )

    def initial_state(self, memory: Source) -> jax.Array:
        return jnp.zeros_like(memory.values[:, 0])

    def decode(self, memory: Source, state: jax.Array, tokens: jax.Array, dropout: Dropout) -> Decoded:
        def step(hidden: jax.Array, word: jax.Array, recurrent: Callable) -> tuple[jax.Array, Tree]:
            query = hidden * self.config.width**-0.5 if self.config.scale_attention else hidden
            (context,), (weights,) = dot_attention(query[None], memory, self.execution)
            hidden = jax.nn.sigmoid(to_float32(word) + recurrent(join(hidden, context)))
            return hidden, (join(hidden, context), weights)

        words = self.from_word(self.target_words(tokens))
        state, (features, weights) = scan(step, state, words, [self.recurrent])
        return Decoded(features, weights, state)

    def flops(self, shapes: Shapes) -> float:
        (batch, source), target = shapes["inputs"], shapes["targets"][1]
        per_word = multiply_adds(self.from_word, self.recurrent, self.output) + 2 * source * self.config.width
        return 2.0 * batch * (source * multiply_adds(self.convolution) + target * per_word)
