"""Length-bucketed batches. Batch n is a pure function of the seed and n, whatever the number of hosts."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kh_jax.config.sections import Config
from kh_jax.data.batch import ExtraFeatures
from kh_jax.data.buckets import choose_shapes
from kh_jax.data.cached_split import CachedSplit
from kh_jax.data.collate import Collator, HostBatch, Shape, target_length
from kh_jax.data.sampler import ALTERNATIVE, KEYPHRASE, NOISE, Sampler, batch_rows, padded_batches
from kh_jax.data.shards import Examples
from kh_jax.data.trained_articles import is_trained
from kh_jax.errors import UserError
from kh_jax.models.interface import Shapes
from kh_jax.text.tokenizer import Tokenizer

# Batches that are made, and sent to the devices, before their step.
PREFETCH = 3


class Batches:
    """An epoch shows each example of a Task once. A batch that it cannot fill gets empty rows.
    Denoising needs the `tokenizer`."""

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
        if config.model.reads_keyphrase and not any(task.largest[2] for task in self._tasks):
            raise UserError(
                "This model reads a keyphrase, and the data has none. Prepare the corpus with "
                "`--keyphrases headline`, or train models/base."
            )
        self._config, self._seed = config, config.training.seed
        self._sampler = Sampler(self._tasks, config)
        self.examples, self.epoch_steps = sum(map(len, self._tasks)), self._sampler.epoch_steps

    def describe_shares(self) -> str:
        shares = self._sampler.shares / self._sampler.shares.sum()
        return ", ".join(f"{task.name} {share:.3g}" for task, share in zip(self._tasks, shares, strict=True))

    def array_shapes(self, steps: range) -> list[Shapes]:
        """The different shapes of these steps' whole batches."""
        one_each = {(draw.task, draw.shape): step for step in steps for draw in [self._sampler.draw(step)]}
        return [
            {
                name: (batch_rows(shape, self._config), *ids.shape[1:])
                for name, ids in self.batch(step, lambda _: slice(0)).items()
            }
            for (_, shape), step in one_each.items()
        ]

    def batch(self, step: int, own_rows: Callable[[int], np.ndarray | slice] = np.arange) -> HostBatch:
        """The batch of the update that follows `step` earlier ones. Only `own_rows(its size)` are read."""
        _, examples, rows, shape = self._sampler.draw(step)
        draws = np.stack(
            [
                np.random.default_rng([self._seed, use, step]).random(len(rows))
                for use in (KEYPHRASE, ALTERNATIVE)
            ],
            1,
        )
        own = own_rows(len(rows))
        noise_seeds = np.random.SeedSequence([self._seed, NOISE, step]).generate_state(len(rows), np.uint64)
        return self._collate(examples, rows[own], shape, draws[own], noise_seeds[own])


def full_rows(config: Config) -> int:
    """The rows of a batch at `Features`' full lengths."""
    features = config.features
    source = features.source_length * (features.segments if features.hierarchical else 1)
    return config.training.rows(max(source, target_length(config)))


def full_shapes(config: Config, extra: ExtraFeatures) -> dict[str, tuple[int, ...]]:
    """The shapes of a whole batch at `Features`' full lengths."""
    features, rows = config.features, full_rows(config)
    shapes = {
        "inputs": (rows, *[features.segments] * features.hierarchical, features.source_length),
        **dict.fromkeys(
            ("targets", *extra.tokens), (rows, 2 if features.target == "span" else target_length(config))
        ),
        **dict.fromkeys(extra.floats, (rows,)),
    }
    if config.model.reads_keyphrase:
        shapes["keyphrases"] = (rows, features.keyphrase_length)
    return shapes


def validation_rows(config: Config) -> int:
    return full_rows(config) // config.training.microbatches


class ValidationBatches:
    """Each example once, with its first keyphrase and always the same masks, in batches of one shape.
    Examples whose articles are in the digest `trained` are left out. `limit` stands in for
    `Training.validation_examples` where that is None."""

    def __init__(
        self,
        tasks: Sequence[CachedSplit],
        config: Config,
        tokenizer: Tokenizer | None = None,
        trained: np.ndarray | None = None,
        limit: int | None = None,
    ) -> None:
        self._collate, self._size = Collator(config, tokenizer), validation_rows(config)
        limit = config.training.validation_examples or limit
        chosen = [(task.load_first(limit), np.arange(len(task))[:limit]) for task in tasks if len(task)]
        offered = sum(len(rows) for _, rows in chosen)
        if trained is not None:
            chosen = [(task, rows[~is_trained(task.articles[rows], trained)]) for task, rows in chosen]
        self._chosen = [(task, rows) for task, rows in chosen if len(rows)]
        self.examples = sum(len(rows) for _, rows in chosen)
        self.left_out = offered - self.examples
        if self.examples:
            lengths = np.concatenate([task.lengths[rows] for task, rows in chosen])
            self._shape = Shape(*choose_shapes(lengths, 1, config)[0].tolist())

    def array_shapes(self) -> list[Shapes]:
        """The shapes of a whole batch of each Task."""
        empty = (self._batch(task, rows[:0]) for task, rows in self._chosen)
        return [{name: (self._size, *ids.shape[1:]) for name, ids in batch.items()} for batch in empty]

    def batches(self, own_rows: np.ndarray) -> Iterator[HostBatch]:
        for task, chosen in self._chosen:
            for rows in padded_batches(chosen, self._size):
                yield self._batch(task, rows[own_rows])

    def _batch(self, task: Examples, rows: np.ndarray) -> HostBatch:
        return self._collate(task, rows, self._shape, np.zeros((len(rows), 2)), rows)
