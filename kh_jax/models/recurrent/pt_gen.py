"""The pointer-generator network of See, Liu and Manning (2017), with optional coverage.

Ids from `vocabulary.size` upwards are the extended vocabulary: one article's out-of-vocabulary words. They
are embedded as the unknown token and can be produced only by copying. The output distribution therefore has
`vocabulary.size` entries, plus as many as the source has tokens.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.scipy.special import xlogy

from kh_jax.layers.dropout import Dropout
from kh_jax.layers.linear import Linear
from kh_jax.layers.lstm import LSTM
from kh_jax.layers.output import Copy, output_log_probs, vocabulary_scores
from kh_jax.layers.recurrence import Bidirectional, State
from kh_jax.layers.time_loop import scan
from kh_jax.models.interface import Execution, ModelInputs, Scores, Shapes, Tree, Vocabulary
from kh_jax.models.recurrent.attention import AdditiveAttention, Source
from kh_jax.models.recurrent.generator import (
    GLOROT,
    OUTPUT_AXES,
    BaselineConfig,
    Decoded,
    RecurrentGenerator,
    WordEmbedding,
    batch_major,
    join,
    multiply_adds,
)

# The log of zero, kept finite so that sums and gradients hold no NaN.
_LOG_ZERO = -1e9


@dataclass(frozen=True)
class PointerGenerator(BaselineConfig):
    """The PT-GEN baseline: the pointer-generator network of See et al. (2017)."""

    #: The dimension of the word embeddings.
    embedding_width: int = 128
    #: The hidden size of the decoder's LSTM, and of each direction of the encoder.
    width: int = 256
    #: Whether to use coverage attention and the coverage loss. Both apply from the first training step.
    coverage: bool = False
    #: The weight of the coverage loss. It has no effect without `coverage`.
    coverage_weight: float = 1.0

    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> "PointerGeneratorModel":
        return PointerGeneratorModel(self, vocabulary, execution, rngs)


class Memory(NamedTuple):
    source: Source
    ids: jax.Array
    initial_state: State


class PointerGeneratorModel(RecurrentGenerator):
    def __init__(
        self, config: PointerGenerator, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs
    ) -> None:
        super().__init__(vocabulary, execution)
        self.config = config
        embedding, width = config.embedding_width, config.width
        linear = functools.partial(Linear, init=GLOROT, execution=execution, rngs=rngs)
        lstm = functools.partial(LSTM, embedding, width, init=GLOROT, execution=execution, rngs=rngs)
        self.words = WordEmbedding(vocabulary.size, embedding, execution, rngs, config.embedding_init_range)
        self.encoder = Bidirectional(lstm(), lstm())
        self.bridge = nnx.List([linear(2 * width, width), linear(2 * width, width)])
        # x = Linear([embedding; context]) is split in two, so that the embedding's part runs outside the
        # scan.
        self.from_word = linear(embedding, embedding)
        self.from_context = linear(2 * width, embedding, bias=False)
        self.decoder = lstm()
        self.attention = AdditiveAttention(
            2 * width,
            2 * width,
            2 * width,
            init=GLOROT,
            execution=execution,
            rngs=rngs,
            history=config.coverage,
        )
        self.gate = linear(4 * width + embedding, 1)
        self.readout = linear(3 * width, width)
        self.output = linear(width, vocabulary.size, axes=OUTPUT_AXES, init=config.output_init)

    def _embed(self, ids: jax.Array) -> jax.Array:
        return self.words(jnp.where(ids < self.vocabulary.size, ids, self.vocabulary.unknown))

    def run_encoder(self, inputs: jax.Array, dropout: Dropout) -> Memory:
        states, forward_state, backward_state = self.encoder(self._embed(inputs), inputs >= 0)
        initial_state = tuple(
            jax.nn.relu(layer(join(forward, backward)))
            for layer, forward, backward in zip(self.bridge, forward_state, backward_state, strict=True)
        )
        return Memory(self.attention.prepare(states, inputs >= 0), inputs, initial_state)

    def initial_state(self, memory: Memory) -> Tree:
        """Returns the LSTM's state, the previous context, and the coverage (the sum of past attention)."""
        return memory.initial_state, jnp.zeros_like(memory.source.values[:, 0]), jnp.zeros(memory.ids.shape)

    def decode(self, memory: Memory, state: Tree, tokens: jax.Array, dropout: Dropout) -> Decoded:
        def step(carry: Tree, word: jax.Array, *layers: Callable) -> tuple[Tree, Tree]:
            from_context, cell_input, recurrent, query = layers
            lstm_state, context, coverage = carry
            x = word + from_context(context)
            lstm_state = self.decoder.advance(cell_input(x), recurrent(lstm_state[0]), lstm_state)
            context, weights = self.attention(query(join(*lstm_state)), memory.source, coverage)
            return (lstm_state, context, coverage + weights), (x, lstm_state, context, weights)

        words = self.from_word(self._embed(tokens))
        # This `scan` takes the layers as arguments, to compute their gradients once, outside the loop.
        layers = [self.from_context, self.decoder.input, self.decoder.recurrent, self.attention.query]
        state, (x, lstm_state, contexts, weights) = scan(step, state, words, layers)
        return Decoded(
            (
                self.readout(join(lstm_state[0], contexts)),
                self.gate(join(contexts, *lstm_state, x), float32_output=True),
            ),
            weights,
            state,
        )

    def distribution(self, memory: Memory, decoded: Decoded) -> jax.Array:
        time, batch, beams, source = decoded.attention.shape
        (readout, gate), weights = jax.tree.map(
            lambda x: x.swapaxes(0, 1).reshape(batch, time * beams, -1), (decoded.features, decoded.attention)
        )
        logits = jnp.pad(
            self.output(readout, float32_output=True),
            ((0, 0), (0, 0), (0, source)),
            constant_values=_LOG_ZERO,
        )
        log_probs = output_log_probs(logits, Copy(gate[..., 0], weights, memory.ids))
        return log_probs.reshape(batch, time, beams, -1).swapaxes(0, 1)

    def score(
        self,
        batch: ModelInputs,
        dropout: Dropout,
        label_smoothing: float = 0.0,
        full_distribution: bool = False,
    ) -> Scores:
        memory, decoded = self.teacher_force(batch, dropout)
        (readout, gate), weights = jax.tree.map(batch_major, (decoded.features, decoded.attention))
        targets, source = batch["targets"].reshape(readout.shape[:2]), memory.ids.shape[1]
        kernel, bias = self.output_weights()
        assert bias is not None
        kernel = jnp.pad(kernel, ((0, 0), (0, source)))
        bias = jnp.pad(bias, (0, source), constant_values=_LOG_ZERO)
        copy = Copy(gate[..., 0], weights, memory.ids)
        scores = vocabulary_scores(
            readout, kernel, bias, targets, label_smoothing=0.0, execution=self.execution, copy=copy
        )
        losses, log_probs = scores.losses, None
        if label_smoothing or full_distribution:
            log_probs = batch_major(self.distribution(memory, decoded))

        if label_smoothing and log_probs is not None:
            # Smoothing is done here, because `vocabulary_scores` would also spread probability over extended
            # ids that this article does not use.
            ids = jnp.arange(len(bias))
            is_other_word = (ids < self.vocabulary.size) & (ids != targets[..., None])
            soft_targets = label_smoothing * is_other_word / is_other_word.sum(-1, keepdims=True)
            soft_targets += (1 - label_smoothing) * (ids == targets[..., None])
            losses = (xlogy(soft_targets, soft_targets) - soft_targets * log_probs).sum(-1)
        if self.config.coverage:
            coverage = jnp.cumsum(decoded.attention, axis=0) - decoded.attention
            losses += self.config.coverage_weight * batch_major(
                jnp.minimum(decoded.attention, coverage).sum(-1)
            )
        nll = -scores.target_log_probs
        return Scores.masked(batch["targets"], nll, losses, log_probs if full_distribution else None)

    def flops(self, shapes: Shapes) -> float:
        (batch, source), target = shapes["inputs"], shapes["targets"][1]
        encoder_cost = source * multiply_adds(self.encoder, self.attention.key) + multiply_adds(self.bridge)
        per_word = multiply_adds(self.from_word, self.from_context, self.decoder, self.attention.query)
        per_word += multiply_adds(self.gate, self.readout, self.output) + source * 2 * self.config.width
        return 2.0 * batch * (encoder_cost + target * per_word)
