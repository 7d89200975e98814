"""The shortest way to a new model: write its logits, and the loss and the search follow from them."""

import abc
import math

import jax
import jax.numpy as jnp
import optax

from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import PAD, Batch, Generator, Loss, Shapes, Step, Tree, Vocabulary


class SimpleGenerator(Generator):
    """Decoding runs `logits` on the whole headline so far at every step. A model that must decode quickly
    extends `Generator`, and keeps a cache."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    @abc.abstractmethod
    def logits(
        self, inputs: jax.Array, keyphrases: jax.Array, previous: jax.Array, dropout: Dropout
    ) -> jax.Array:
        """[row, target, vocabulary], from ids [row, ...] in which padding is -1. `previous` is the start
        token and then the headline. A position's logits must not depend on later ones."""

    def _teacher_forced(self, batch: Batch, dropout: Dropout) -> jax.Array:
        inputs, targets = batch["inputs"], batch["targets"]
        previous = jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=self.vocabulary.start)
        keyphrases = batch.get("keyphrases", jnp.full((len(inputs), 1), PAD))
        return self.logits(inputs, keyphrases, previous, dropout).astype(jnp.float32)

    def log_probs(self, batch: Batch) -> jax.Array:
        return jax.nn.log_softmax(self._teacher_forced(batch, Dropout()))

    def loss(self, batch: Batch, dropout: Dropout, label_smoothing: float = 0.0) -> Loss:
        real, size = batch["targets"] >= 0, self.vocabulary.size
        log_probs = jax.nn.log_softmax(self._teacher_forced(batch, dropout))
        wanted = jax.nn.one_hot(batch["targets"], size)
        smoothed = jnp.where(wanted, 1 - label_smoothing, label_smoothing / (size - 1))
        objective = jnp.where(real, optax.losses.kl_divergence(log_probs, smoothed), 0)
        return Loss(objective.sum(), -(wanted * log_probs).sum(), real.sum(dtype=jnp.float32))

    def flops(self, shapes: Shapes) -> float:
        """Unknown, so no utilisation is reported."""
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
