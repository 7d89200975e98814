"""The training and validation batches, as NumPy arrays on the host.

Training batches are bucketed by length. Batch n is a pure function of the seed and n, whatever the number of
hosts, so a run can resume exactly on any mesh.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kh_jax.config.sections import Config
from kh_jax.data.batch import ExtraFeatures
from kh_jax.data.buckets import choose_shapes
from kh_jax.data.cached_split import CachedSplit
from kh_jax.data.collate import Collator, HostBatch, Shape, target_length
from kh_jax.data.sampler import (
    KEYPHRASE_KIND_STREAM,
    KEYPHRASE_STREAM,
    NOISE_STREAM,
    Sampler,
    batch_size_for,
    padded_batches,
)
from kh_jax.data.shards import Examples
from kh_jax.data.trained_articles import is_trained
from kh_jax.errors import UserError
from kh_jax.models.interface import Shapes
from kh_jax.text.tokenizer import Tokenizer

# The number of batches that are built and sent to the devices ahead of their step.
PREFETCH_BATCHES = 3


class Batches:
    """The training batches of a Task or Mixture, by step.

    An epoch holds each example of a Task once. A batch that cannot be filled is completed with rows of
    padding. Only denoising needs the `tokenizer`.
    """

    def __init__(
        self, tasks: Sequence[CachedSplit], config: Config, tokenizer: Tokenizer | None = None
    ) -> None:
        self._collate = Collator(config, tokenizer)
        self._tasks = [task for task in tasks if len(task) and task.rate > 0]
        if not self._tasks:
            raise UserError(
                "There is no training example. A keyphrase model needs a corpus with keyphrases, and every "
                "other model one with headlines, in a split named train. Articles that have no headline are "
                "for objectives/denoising."
            )
        # `max_lengths[2]` is the length of a Task's longest keyphrase.
        if config.model.reads_keyphrase and not any(task.max_lengths[2] for task in self._tasks):
            raise UserError(
                "This model reads a keyphrase, and the data has none. Prepare the corpus with "
                "`--keyphrases headline`, or train models/base."
            )
        self._config, self._seed = config, config.training.seed
        self._sampler = Sampler(self._tasks, config)
        self.examples, self.epoch_steps = sum(map(len, self._tasks)), self._sampler.epoch_steps

    def describe_shares(self) -> str:
        """Returns each Task's name with its fraction of the steps, for the log."""
        shares = self._sampler.steps_per_block / self._sampler.steps_per_block.sum()
        return ", ".join(f"{task.name} {share:.3g}" for task, share in zip(self._tasks, shares, strict=True))

    def array_shapes(self, steps: range) -> list[Shapes]:
        """Returns the distinct shapes of the global batches at these steps."""
        step_by_shape = {
            (draw.task, draw.shape): step for step in steps for draw in [self._sampler.draw(step)]
        }
        return [
            {
                name: (batch_size_for(shape, self._config), *ids.shape[1:])
                for name, ids in self.batch(step, lambda _: slice(0)).items()
            }
            for (_, shape), step in step_by_shape.items()
        ]

    def batch(self, step: int, local_rows: Callable[[int], np.ndarray | slice] = np.arange) -> HostBatch:
        """Returns this host's rows of one batch.

        Args:
            step: the number of updates before this batch.
            local_rows: takes the global batch size, and returns the indices of the rows to read.
        """
        _, examples, rows, shape = self._sampler.draw(step)
        # Each row gets two uniform numbers, with which the collator picks its keyphrase.
        keyphrase_draws = np.stack(
            [
                np.random.default_rng([self._seed, stream, step]).random(len(rows))
                for stream in (KEYPHRASE_STREAM, KEYPHRASE_KIND_STREAM)
            ],
            1,
        )
        local = local_rows(len(rows))
        noise_seeds = np.random.SeedSequence([self._seed, NOISE_STREAM, step]).generate_state(
            len(rows), np.uint64
        )
        return self._collate(examples, rows[local], shape, keyphrase_draws[local], noise_seeds[local])


def max_length_batch_size(config: Config) -> int:
    """Returns the global batch size when examples are padded to the maximum lengths in `Features`."""
    features = config.features
    source = features.source_length * (features.segments if features.hierarchical else 1)
    return config.training.rows(max(source, target_length(config)))


def max_length_shapes(config: Config, extra: ExtraFeatures) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of a global batch that is padded to the maximum lengths in `Features`."""
    features, rows = config.features, max_length_batch_size(config)
    segment_axis = (features.segments,) if features.hierarchical else ()
    shapes = {
        "inputs": (rows, *segment_axis, features.source_length),
        **dict.fromkeys(
            ("targets", *extra.tokens),
            # A "span" target is two positions: the keyphrase's first and last token in the article.
            (rows, 2 if features.target == "span" else target_length(config)),
        ),
        **dict.fromkeys(extra.floats, (rows,)),
    }
    if config.model.reads_keyphrase:
        shapes["keyphrases"] = (rows, features.keyphrase_length)
    return shapes


def validation_batch_size(config: Config) -> int:
    return max_length_batch_size(config) // config.training.microbatches


class ValidationBatches:
    """The validation batches, which all have one shape and are the same at every validation.

    Each example appears once, with its first keyphrase and, for denoising, with fixed masks.

    Args:
        trained: the sorted hashes of the training articles. Examples with one of these articles are left out,
            and counted in `left_out`.
        limit: the maximum number of examples from each Task, if `Training.validation_examples` is None.
    """

    def __init__(
        self,
        tasks: Sequence[CachedSplit],
        config: Config,
        tokenizer: Tokenizer | None = None,
        trained: np.ndarray | None = None,
        limit: int | None = None,
    ) -> None:
        self._collate, self._batch_size = Collator(config, tokenizer), validation_batch_size(config)
        limit = config.training.validation_examples or limit
        selected = [(task.load_first(limit), np.arange(len(task))[:limit]) for task in tasks if len(task)]
        available = sum(len(rows) for _, rows in selected)
        if trained is not None:
            selected = [(task, rows[~is_trained(task.articles[rows], trained)]) for task, rows in selected]
        self._selected = [(task, rows) for task, rows in selected if len(rows)]
        self.examples = sum(len(rows) for _, rows in selected)
        self.left_out = available - self.examples
        if self.examples:
            lengths = np.concatenate([task.lengths[rows] for task, rows in selected])
            self._shape = Shape(*choose_shapes(lengths, 1, config)[0].tolist())

    def array_shapes(self) -> list[Shapes]:
        """Returns the shapes of a global batch, for each Task."""
        empty = (self._batch(task, rows[:0]) for task, rows in self._selected)
        return [{name: (self._batch_size, *ids.shape[1:]) for name, ids in batch.items()} for batch in empty]

    def batches(self, local_rows: np.ndarray) -> Iterator[HostBatch]:
        """Yields the rows `local_rows` of each global batch."""
        for task, selected in self._selected:
            for rows in padded_batches(selected, self._batch_size):
                yield self._batch(task, rows[local_rows])

    def _batch(self, task: Examples, rows: np.ndarray) -> HostBatch:
        return self._collate(task, rows, self._shape, np.zeros((len(rows), 2)), rows)
