"""The simplest way to add a model: define its logits, and the loss and decoding are derived from them."""

import abc
import math

import jax
import jax.numpy as jnp
import optax

from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import PAD, Generator, ModelInputs, Scores, Shapes, Step, Tree, Vocabulary


class SimpleGenerator(Generator):
    """A `Generator` that only has to define `logits`.

    It has no key-value cache: every decoding step runs `logits` on the whole headline so far. For faster
    decoding, subclass `Generator` and keep a cache.

    Args:
        vocabulary: The tokenizer's size and special ids, as passed to `ModelConfig.build`.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    @abc.abstractmethod
    def logits(
        self, inputs: jax.Array, keyphrases: jax.Array, previous: jax.Array, dropout: Dropout
    ) -> jax.Array:
        """Returns the next-token logits [row, target, vocabulary]. Padding is -1 in all ids.

        Args:
            inputs: [row, source], the article's ids.
            keyphrases: [row, phrase], the keyphrase's ids.
            previous: [row, target], the decoder's input: the start token, and then the headline. The logits
                at a position must not depend on later positions.
            dropout: The source of dropout masks.
        """

    def score(
        self,
        batch: ModelInputs,
        dropout: Dropout,
        label_smoothing: float = 0.0,
        full_distribution: bool = False,
    ) -> Scores:
        original_targets, size = batch["targets"], self.vocabulary.size
        inputs, targets = batch["inputs"], original_targets.reshape(-1, original_targets.shape[-1])
        keyphrases = batch.get("keyphrases", jnp.full((len(inputs), 1), PAD))
        inputs, keyphrases = (jnp.repeat(x, len(targets) // len(x), axis=0) for x in (inputs, keyphrases))
        previous = jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=self.vocabulary.start)
        log_probs = jax.nn.log_softmax(self.logits(inputs, keyphrases, previous, dropout).astype(jnp.float32))
        one_hot = jax.nn.one_hot(targets, size)
        smoothed = jnp.where(one_hot, 1 - label_smoothing, label_smoothing / (size - 1))
        nll, losses = -(one_hot * log_probs).sum(-1), optax.losses.kl_divergence(log_probs, smoothed)
        return Scores.masked(original_targets, nll, losses, log_probs if full_distribution else None)

    def flops(self, shapes: Shapes) -> float:
        """Returns NaN, because the FLOPs are unknown. No MFU is then reported."""
        return math.nan

    def encode(self, inputs: jax.Array) -> Tree:
        return inputs

    def condition(self, encoding: Tree, keyphrases: jax.Array) -> Tree:
        return encoding, keyphrases

    def start(self, memory: Tree, groups: int, beams: int, length: int) -> Tree:
        return jnp.full((len(memory[0]), groups, beams, length), PAD)

    def step(self, memory: Tree, cache: Tree, tokens: jax.Array, position: jax.Array) -> Step:
        (inputs, keyphrases), (_, groups, beams) = memory, tokens.shape
        cache = cache.at[..., position].set(tokens)
        logits = self.logits(
            jnp.repeat(inputs, groups * beams, axis=0),
            jnp.repeat(keyphrases.reshape(-1, keyphrases.shape[-1]), beams, axis=0),
            cache.reshape(tokens.size, -1),
            Dropout(),
        )
        log_probs = jax.nn.log_softmax(logits[:, position].astype(jnp.float32))
        return Step(log_probs.reshape(*tokens.shape, -1), jnp.zeros((*tokens.shape, inputs.shape[1])), cache)
