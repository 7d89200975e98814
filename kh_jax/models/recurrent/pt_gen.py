"""The pointer-generator of See, Liu and Manning (2017), with their coverage as an option.

Ids from `vocabulary.size` up stand for one article's unknown words. They are read as the unknown token,
and can be written only by copying, so the distribution is `vocabulary.size + source` wide.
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
from kh_jax.models.interface import Batch, Execution, Scores, Shapes, Tree, Vocabulary
from kh_jax.models.recurrent.attention import AdditiveAttention, Source
from kh_jax.models.recurrent.generator import (
    GLOROT,
    OUTPUT_AXES,
    BaselineConfig,
    Decoded,
    RecurrentGenerator,
    Words,
    batch_major,
    join,
    multiply_adds,
)

# The log of zero, kept finite so that sums and gradients hold no NaN.
IMPOSSIBLE = -1e9


@dataclass(frozen=True)
class PointerGenerator(BaselineConfig):
    """PT-GEN. With `coverage`, that loss counts from the first step, times `coverage_weight`."""

    embedding_width: int = 128
    width: int = 256
    coverage: bool = False
    coverage_weight: float = 1.0

    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> "PointerGeneratorModel":
        return PointerGeneratorModel(self, vocabulary, execution, rngs)


class Memory(NamedTuple):
    source: Source
    ids: jax.Array
    first: State


class PointerGeneratorModel(RecurrentGenerator):
    def __init__(
        self, config: PointerGenerator, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs
    ) -> None:
        super().__init__(vocabulary, execution)
        self.config = config
        embedding, width = config.embedding_width, config.width
        linear = functools.partial(Linear, init=GLOROT, execution=execution, rngs=rngs)
        lstm = functools.partial(LSTM, embedding, width, init=GLOROT, execution=execution, rngs=rngs)
        self.words = Words(vocabulary.size, embedding, execution, rngs, config.word_range)
        self.encoder = Bidirectional(lstm(), lstm())
        self.bridge = nnx.List([linear(2 * width, width), linear(2 * width, width)])
        # x = Linear[embedding; context], in two parts so that the first stays outside the scan.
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

    def read(self, inputs: jax.Array, dropout: Dropout) -> Memory:
        states, at_last, at_first = self.encoder(self._embed(inputs), inputs >= 0)
        first = tuple(
            jax.nn.relu(layer(join(ahead, behind)))
            for layer, ahead, behind in zip(self.bridge, at_last, at_first, strict=True)
        )
        return Memory(self.attention.prepare(states, inputs >= 0), inputs, first)

    def first_state(self, memory: Memory) -> Tree:
        """The LSTM's state, the last context, and the attention paid so far."""
        return memory.first, jnp.zeros_like(memory.source.values[:, 0]), jnp.zeros(memory.ids.shape)

    def decode(self, memory: Memory, state: Tree, tokens: jax.Array, dropout: Dropout) -> Decoded:
        def step(carry: Tree, word: jax.Array, *layers: Callable) -> tuple[Tree, Tree]:
            from_context, cell_input, recurrent, query = layers
            lstm, context, paid = carry
            x = word + from_context(context)
            lstm = self.decoder.advance(cell_input(x), recurrent(lstm[0]), lstm)
            context, weights = self.attention(query(join(*lstm)), memory.source, paid)
            return (lstm, context, paid + weights), (x, lstm, context, weights)

        words = self.from_word(self._embed(tokens))
        layers = [self.from_context, self.decoder.input, self.decoder.recurrent, self.attention.query]
        state, (x, lstm, contexts, weights) = scan(step, state, words, layers)
        return Decoded(
            (self.readout(join(lstm[0], contexts)), self.gate(join(contexts, *lstm, x), wide=True)),
            weights,
            state,
        )

    def distribution(self, memory: Memory, decoded: Decoded) -> jax.Array:
        time, batch, beams, source = decoded.attention.shape
        (readout, gate), weights = jax.tree.map(
            lambda x: x.swapaxes(0, 1).reshape(batch, time * beams, -1), (decoded.features, decoded.attention)
        )
        logits = jnp.pad(
            self.output(readout, wide=True), ((0, 0), (0, 0), (0, source)), constant_values=IMPOSSIBLE
        )
        log_probs = output_log_probs(logits, Copy(gate[..., 0], weights, memory.ids))
        return log_probs.reshape(batch, time, beams, -1).swapaxes(0, 1)

    def score(
        self, batch: Batch, dropout: Dropout, label_smoothing: float = 0.0, full_distribution: bool = False
    ) -> Scores:
        memory, decoded = self.teacher_force(batch, dropout)
        (readout, gate), weights = jax.tree.map(batch_major, (decoded.features, decoded.attention))
        targets, source = batch["targets"].reshape(readout.shape[:2]), memory.ids.shape[1]
        kernel, bias = self.output_weights()
        assert bias is not None
        kernel = jnp.pad(kernel, ((0, 0), (0, source)))
        bias = jnp.pad(bias, (0, source), constant_values=IMPOSSIBLE)
        copy = Copy(gate[..., 0], weights, memory.ids)
        scores = vocabulary_scores(readout, kernel, bias, targets, 0, self.execution, copy=copy)
        losses, log_probs = scores.losses, None
        if label_smoothing or full_distribution:
            log_probs = batch_major(self.distribution(memory, decoded))

        if label_smoothing and log_probs is not None:
            # The shared loss would also spread mass over per-article ids that this article does not use.
            ids = jnp.arange(len(bias))
            others = (ids < self.vocabulary.size) & (ids != targets[..., None])
            wanted = label_smoothing * others / others.sum(-1, keepdims=True)
            wanted += (1 - label_smoothing) * (ids == targets[..., None])
            losses = (xlogy(wanted, wanted) - wanted * log_probs).sum(-1)
        if self.config.coverage:
            paid = jnp.cumsum(decoded.attention, axis=0) - decoded.attention
            losses += self.config.coverage_weight * batch_major(jnp.minimum(decoded.attention, paid).sum(-1))
        nll = -scores.target_log_probs
        return Scores.masked(batch["targets"], nll, losses, log_probs if full_distribution else None)

    def flops(self, shapes: Shapes) -> float:
        (batch, source), target = shapes["inputs"], shapes["targets"][1]
        reading = source * multiply_adds(self.encoder, self.attention.key) + multiply_adds(self.bridge)
        per_word = multiply_adds(self.from_word, self.from_context, self.decoder, self.attention.query)
        per_word += multiply_adds(self.gate, self.readout, self.output) + source * 2 * self.config.width
        return 2.0 * batch * (reading + target * per_word)
