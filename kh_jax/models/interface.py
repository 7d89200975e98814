"""What the trainer and the beam search ask of a model.

A batch maps feature names to int32 ids, padded with `PAD`, so that `ids >= 0` is the mask:

    inputs      [batch, source], or [batch, segment, word] for a hierarchical model
    keyphrases  [batch, phrase]
    targets     [batch, target], closed by the end token; or [batch, 2], a span's first and last position

`score` also takes targets [batch, candidate, target]: several headlines for each article, which is encoded
once. A row may be all padding. It must then add nothing to the loss, and no NaN to the gradient.

The model only scores. What training minimises is decided by an objective: see training/objectives.py.
"""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.mesh import Shapes
from kh_jax.errors import UserError
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.layers.output import Loss, Scores

PAD = -1

Batch = Mapping[str, jax.Array]
Tree = Any


@dataclass(frozen=True)
class Vocabulary:
    """All that a model knows of its tokenizer. `start` is the decoder's first input."""

    size: int
    start: int
    end: int
    unknown: int


class Step(NamedTuple):
    """`log_probs` is float32 [batch, group, beam, vocabulary]. `attention` is [batch, group, beam, n], over
    the segments of a hierarchical model and over the source positions of any other."""

    log_probs: jax.Array
    attention: jax.Array
    cache: Tree


class Shared(NamedTuple):
    """A part of a decoding cache that belongs to no one beam, and so stays put when beams change places."""

    tree: Tree


class Trainable(nnx.Module, abc.ABC):
    def score(
        self, batch: Batch, dropout: Dropout, label_smoothing: float = 0.0, full_distribution: bool = False
    ) -> Scores:
        """Scores `batch["targets"]` with teacher forcing. A model that defines only `loss` can be trained
        with unweighted cross-entropy, and with no other objective."""
        raise UserError(f"This objective needs each token's score, and {type(self).__name__} has no `score`.")

    def loss(self, batch: Batch, dropout: Dropout, label_smoothing: float = 0.0) -> Loss:
        """The unweighted cross-entropy, summed over the batch."""
        scores = self.score(batch, dropout, label_smoothing)
        count = (batch["targets"] >= 0).sum(dtype=jnp.float32)
        return Loss(scores.losses.sum(), -scores.target_log_probs.sum(), count)

    @abc.abstractmethod
    def flops(self, shapes: Shapes) -> float:
        """Matrix FLOPs of one forward pass, at two per multiply-add, on a batch of these shapes."""


class Generator(Trainable):
    """A model that writes. Each article has a group of beams for each of its keyphrases."""

    @abc.abstractmethod
    def encode(self, inputs: jax.Array) -> Tree:
        """All the work on an article that no keyphrase changes."""

    def condition(self, encoding: Tree, keyphrases: jax.Array) -> Tree:
        """The memory that decoding reads, given keyphrases [batch, group, phrase]. Beams share it."""
        return encoding

    @abc.abstractmethod
    def start(self, memory: Tree, groups: int, beams: int, length: int) -> Tree:
        """The cache before the first of `length` steps. Leaves not `Shared` are [batch, group, beam, ...]."""

    @abc.abstractmethod
    def step(self, memory: Tree, cache: Tree, tokens: jax.Array, position: jax.Array) -> Step:
        """Reads tokens [batch, group, beam] and predicts the next. Position 0 reads the start token."""

    @property
    def can_take_rows(self) -> bool:
        return False

    def take_rows(self, memory: Tree, cache: Tree, rows: jax.Array) -> tuple[Tree, Tree]:
        """The memory and the cache of only these rows of the batch. A model that defines this, and sets
        `can_take_rows`, lets the search leave finished articles behind."""
        raise NotImplementedError

    def log_probs(self, batch: Batch) -> jax.Array:
        """The teacher-forced distribution [batch, target, vocabulary], without dropout or a cache."""
        log_probs = self.score(batch, Dropout(), full_distribution=True).log_probs
        assert log_probs is not None
        return log_probs


class ModelConfig(abc.ABC):
    """Base of the frozen dataclasses that describe a model."""

    @abc.abstractmethod
    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> Trainable: ...

    @property
    def reads_keyphrase(self) -> bool:
        return False
