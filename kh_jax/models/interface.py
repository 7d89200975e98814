"""The interface between a model and the trainer and beam search.

A batch maps feature names to int32 ids. They are padded with `PAD`, so `ids >= 0` is the padding mask:

    inputs      [batch, source], or [batch, segment, word] for a hierarchical model
    keyphrases  [batch, phrase], the tokens of one keyphrase
    targets     [batch, target], ending with the end token; or [batch, 2] for the keyphrase tagger

A segment is a sentence, or an extractive summary of the article. The tagger's targets are the keyphrase's
first and last position in `inputs`.

`score` also accepts targets [batch, candidate, target]: several headlines for each article, which is then
encoded only once. An example or a candidate may be all padding. It must then add nothing to the loss, and no
NaN to the gradient.

In decoding, each article has one group of beams for each of its keyphrases, so arrays begin with the axes
[batch, group, beam].

A model only scores targets. An objective decides what training minimises: see training/objectives.py.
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

ModelInputs = Mapping[str, jax.Array]
Tree = Any


@dataclass(frozen=True)
class Vocabulary:
    """What a model needs to know about its tokenizer.

    Args:
        size: The number of token ids.
        start: The id of the decoder's first input (BOS).
        end: The id that ends a headline (EOS).
        unknown: The id of the unknown token.
    """

    size: int
    start: int
    end: int
    unknown: int


class Step(NamedTuple):
    """The result of one decoding step.

    Args:
        log_probs: float32 [batch, group, beam, vocabulary], the distribution of the next token.
        attention: [batch, group, beam, n], the attention weights. They are over the segments in a
            hierarchical model, and over the source positions in any other.
        cache: The decoding cache for the next step.
    """

    log_probs: jax.Array
    attention: jax.Array
    cache: Tree


class Shared(NamedTuple):
    """Marks a part of a decoding cache that all beams share, so that beam search does not reorder it.

    Args:
        tree: A pytree of arrays with any axes.
    """

    tree: Tree


class Trainable(nnx.Module, abc.ABC):
    """A model that the trainer can train. Subclasses define `flops`, and `score` or `loss`."""

    def score(
        self,
        batch: ModelInputs,
        dropout: Dropout,
        label_smoothing: float = 0.0,
        full_distribution: bool = False,
    ) -> Scores:
        """Scores `batch["targets"]` with teacher forcing.

        A model that defines only `loss` can be trained with unweighted cross-entropy, but with no other
        objective.

        Args:
            batch: int32 ids by feature name, padded with -1: "inputs" [batch, source], "targets"
                [batch, target] or [batch, candidate, target], and "keyphrases" [batch, phrase] if the model
                reads them.
            dropout: The source of dropout masks. `Dropout()` drops nothing.
            label_smoothing: The probability that the loss spreads over the other tokens.
            full_distribution: Whether to fill in `Scores.log_probs`.

        Returns:
            The log-probability and the loss of each target token.
        """
        raise UserError(f"This objective needs each token's score, and {type(self).__name__} has no `score`.")

    def loss(self, batch: ModelInputs, dropout: Dropout, label_smoothing: float = 0.0) -> Loss:
        """Returns the unweighted cross-entropy, summed over the batch. The arguments are those of `score`."""
        scores = self.score(batch, dropout, label_smoothing)
        count = (batch["targets"] >= 0).sum(dtype=jnp.float32)
        return Loss(scores.losses.sum(), -scores.target_log_probs.sum(), count)

    @abc.abstractmethod
    def flops(self, shapes: Shapes) -> float:
        """Returns the matrix FLOPs of one forward pass, counting two for each multiply-add.

        Args:
            shapes: The shape of each feature in the batch, by name.
        """


class Generator(Trainable):
    """A model that generates headlines token by token, with a decoding cache.

    Beam search calls `encode`, `condition` and `start` once each, and then `step` for each position. Each
    article has one group of beams for each of its keyphrases. Training calls `score`.
    """

    @abc.abstractmethod
    def encode(self, inputs: jax.Array) -> Tree:
        """Returns the encoding of the articles: a pytree with everything that no keyphrase affects.

        Args:
            inputs: [batch, source] ids, or [batch, segment, word] for a hierarchical model. Padding is -1.
        """

    def condition(self, encoding: Tree, keyphrases: jax.Array) -> Tree:
        """Returns the memory: a pytree that every decoding step reads, and that all beams share.

        Args:
            encoding: The result of `encode`. By default it is returned as the memory.
            keyphrases: [batch, group, phrase] ids. Padding is -1.
        """
        return encoding

    @abc.abstractmethod
    def start(self, memory: Tree, groups: int, beams: int, length: int) -> Tree:
        """Returns the initial decoding cache. Its arrays are [batch, group, beam, ...], unless they are
        `Shared`.

        Args:
            memory: The result of `condition`.
            groups: The number of keyphrases for each article.
            beams: The number of beams in each group.
            length: The maximum number of decoding steps.
        """

    @abc.abstractmethod
    def step(self, memory: Tree, cache: Tree, tokens: jax.Array, position: jax.Array) -> Step:
        """Runs one decoding step, and returns the next token's distribution with the updated cache.

        Args:
            memory: The result of `condition`.
            cache: The cache from `start` or the previous step, reordered to follow the beams.
            tokens: [batch, group, beam], each beam's latest token. At position 0 it is the start token.
            position: The index of this step, as an int32 scalar.
        """

    @property
    def can_take_rows(self) -> bool:
        """Whether the model implements `take_rows`."""
        return False

    def take_rows(self, memory: Tree, cache: Tree, rows: jax.Array) -> tuple[Tree, Tree]:
        """Returns the memory and the cache for a subset of the batch.

        This is optional. If a model defines it and sets `can_take_rows`, beam search drops finished articles
        from the batch.

        Args:
            memory: The result of `condition`.
            cache: The current decoding cache.
            rows: [new batch], the indices of the articles to keep.
        """
        raise NotImplementedError

    def log_probs(self, batch: ModelInputs) -> jax.Array:
        """Returns the teacher-forced distribution [batch, target, vocabulary], without dropout or a cache."""
        log_probs = self.score(batch, Dropout(), full_distribution=True).log_probs
        assert log_probs is not None
        return log_probs


class ModelConfig(abc.ABC):
    """The base class of model configs. A subclass is a frozen dataclass whose fields are the model's
    settings.
    """

    @abc.abstractmethod
    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> Trainable:
        """Returns the model with newly initialised weights.

        Args:
            vocabulary: The tokenizer's size and special ids.
            execution: The compute dtype, the kernels and the mesh.
            rngs: The source of the initial weights.
        """

    @property
    def reads_keyphrase(self) -> bool:
        """Whether the model is conditioned on a keyphrase, and so needs the "keyphrases" feature."""
        return False
