"""Length-bucketed batches. Batch n is a pure function of the seed and n, whatever the number of hosts."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kh_jax.config.sections import Config
from kh_jax.data.batch import ExtraFeatures
from kh_jax.data.cache_files import Examples
from kh_jax.data.collate import Collator, HostBatch, Shape, target_length
from kh_jax.data.trained_articles import is_trained
from kh_jax.errors import UserError
from kh_jax.models.interface import Shapes
from kh_jax.text.tokenizer import Tokenizer

# A Mixture's Tasks take their shares of each block of steps. The shortest block that keeps every rate this
# closely is used.
_BLOCKS, _RATE_ERROR = (10**3, 10**4, 10**5, 10**6), 0.05
# A target token costs about as much as two source tokens: it passes the decoder and the vocabulary.
_TARGET_COST = 2
# Another shape has to save this share of the work to be worth compiling.
_LEAST_SAVING = 0.02
# Batches that are made, and sent to the devices, before their step.
PREFETCH = 3
_EPOCH, _MIXTURE, _KEYPHRASE, _ALTERNATIVE, _NOISE = range(5)


def _cost(shapes: np.ndarray) -> np.ndarray:
    return shapes[..., 0] * shapes[..., 1] + _TARGET_COST * shapes[..., 3]


def choose_shapes(lengths: np.ndarray, most: int, config: Config) -> np.ndarray:
    """[shape, 4], cheapest first. The last fits every example; each other is the one that saves most."""
    features = config.features
    limits = [features.segments, features.source_length, features.keyphrase_length, target_length(config)]
    multiples = np.array([1, 8, 4, 2 if features.target == "span" else 4])
    lengths = np.minimum(-(-np.maximum(lengths, 1) // multiples) * multiples, limits)
    largest = lengths.max(0)
    sample = lengths[:: max(1, len(lengths) // 20_000)].copy()
    sample[:, 2] = largest[2]
    distinct, counts = np.unique(sample, axis=0, return_counts=True)
    grid = [np.unique(np.quantile(axis, np.linspace(0.1, 1, 19), method="higher")) for axis in sample.T]
    candidates = np.array(list(itertools.product(*grid)))
    fits = (distinct[None] <= candidates[:, None]).all(-1)

    chosen, paid = [largest], np.full(len(distinct), _cost(largest))
    while len(chosen) < most:
        costs = np.where(fits, np.minimum(paid, _cost(candidates)[:, None]), paid)
        best = (costs @ counts).argmin()
        if costs[best] @ counts > (1 - _LEAST_SAVING) * (paid @ counts):
            break
        chosen.append(candidates[best])
        paid = costs[best]
    return np.array(sorted(chosen, key=_cost))


def _cheapest(lengths: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    return (lengths[..., None, :] <= shapes).all(-1).argmax(-1)


def _shares(tasks: Sequence[Examples]) -> np.ndarray:
    """Each Task's steps in a block."""
    rates = np.array([task.rate for task in tasks])
    for block in _BLOCKS:
        exact = block * rates / rates.sum()
        if (abs(exact.round() - exact) <= _RATE_ERROR * exact).all():
            return exact.round().astype(int)
    raise UserError(
        f"The Mixture gives the Task {tasks[int(rates.argmin())].name!r} {rates.min() / rates.sum():.1e} of "
        f"the steps. Raise that to {0.5 / _RATE_ERROR / _BLOCKS[-1]:.0e} or more, or set its rate to 0."
    )


class Batches:
    """An epoch shows each example of a Task once. A batch that it cannot fill gets empty rows.
    Denoising needs the `tokenizer`."""

    def __init__(self, tasks: Sequence[Examples], config: Config, tokenizer: Tokenizer | None = None) -> None:
        self._collate = Collator(config, tokenizer)
        self._tasks = [task for task in tasks if len(task) and task.rate > 0]
        if not self._tasks:
            raise UserError(
                "There is no training example. A keyphrase model needs a corpus with keyphrases, and every "
                "other model one with headlines, in a split named train. Articles that have no headline are "
                "for objectives/denoising."
            )
        lengths = np.concatenate([task.lengths for task in self._tasks])
        if config.model.reads_keyphrase and not lengths[:, 2].any():
            raise UserError(
                "This model reads a keyphrase, and the data has none. Prepare the corpus with "
                "`--keyphrases headline`, or train models/base."
            )
        self._config, self._seed = config, config.training.seed
        self._shapes = choose_shapes(lengths, config.training.length_buckets, config)
        self._buckets = [_cheapest(task.lengths, self._shapes) for task in self._tasks]
        self._shares = _shares(self._tasks)
        self._block = functools.lru_cache(2)(self._plan_block)
        self._epoch = functools.lru_cache(2 * len(self._tasks))(self._plan_epoch)
        self._epoch_steps = [len(self._epoch(task, 0)) for task in range(len(self._tasks))]
        self.examples, self.epoch_steps = len(lengths), sum(self._epoch_steps)

    @property
    def shapes(self) -> list[Shape]:
        return [Shape(*shape) for shape in self._shapes.tolist()]

    def _plan_epoch(self, task: int, epoch: int) -> list[tuple[np.ndarray, Shape]]:
        """Each batch's examples and shape. Examples are shuffled within their buckets. Where all batches
        have the same number of rows, a bucket's remainder joins the next."""
        random = np.random.default_rng([self._seed, _EPOCH, task, epoch])
        buckets, lengths, shapes = self._buckets[task], self._tasks[task].lengths, self.shapes
        order = random.permutation(len(buckets))
        order = order[np.argsort(buckets[order], kind="stable")]
        if self._config.training.batch_tokens:
            planned = [
                (rows, shape)
                for bucket, shape in enumerate(shapes)
                for rows in _in_batches(order[buckets[order] == bucket], self._rows(shape))
            ]
        else:
            grid = _in_batches(order, self._config.training.batch_size)
            longest = np.where(grid[..., None] >= 0, lengths[grid], 0).max(1)
            planned = [
                (rows, shapes[n]) for rows, n in zip(grid, _cheapest(longest, self._shapes), strict=True)
            ]
        return [planned[place] for place in random.permutation(len(planned))]

    def _rows(self, shape: Shape) -> int:
        return self._config.training.rows(max(shape.segments * shape.source, shape.target))

    def describe_shares(self) -> str:
        shares = self._shares / self._shares.sum()
        return ", ".join(f"{task.name} {share:.3g}" for task, share in zip(self._tasks, shares, strict=True))

    def _plan_block(self, block: int) -> np.ndarray:
        turns = np.repeat(np.arange(len(self._tasks)), self._shares)
        np.random.default_rng([self._seed, _MIXTURE, block]).shuffle(turns)
        return turns

    def _turn(self, step: int) -> tuple[int, int]:
        """The Task that gives this step's batch, and how many batches it has given before."""
        if len(self._tasks) == 1:
            return 0, step
        block, place = divmod(step, self._shares.sum())
        turns = self._block(block)
        task = turns[place]
        return int(task), int(block * self._shares[task] + (turns[:place] == task).sum())

    def _planned(self, step: int) -> tuple[Examples, np.ndarray, Shape]:
        task, turn = self._turn(step)
        epoch, place = divmod(turn, self._epoch_steps[task])
        return self._tasks[task], *self._epoch(task, epoch)[place]

    def array_shapes(self, steps: range) -> list[Shapes]:
        """The different shapes of these steps' whole batches."""
        one_each = {(self._turn(step)[0], self._planned(step)[2]): step for step in steps}
        return [
            {
                name: (self._rows(shape), *ids.shape[1:])
                for name, ids in self.batch(step, lambda _: slice(0)).items()
            }
            for (_, shape), step in one_each.items()
        ]

    def batch(self, step: int, own_rows: Callable[[int], np.ndarray | slice] = np.arange) -> HostBatch:
        """The batch of the update that follows `step` earlier ones. Only `own_rows(its size)` are read."""
        examples, rows, shape = self._planned(step)
        draws = np.stack(
            [
                np.random.default_rng([self._seed, use, step]).random(len(rows))
                for use in (_KEYPHRASE, _ALTERNATIVE)
            ],
            1,
        )
        own = own_rows(len(rows))
        noise_seeds = np.random.SeedSequence([self._seed, _NOISE, step]).generate_state(len(rows), np.uint64)
        return self._collate(examples, rows[own], shape, draws[own], noise_seeds[own])


def _in_batches(examples: np.ndarray, size: int) -> np.ndarray:
    return np.pad(examples, (0, -len(examples) % size), constant_values=-1).reshape(-1, size)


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
        tasks: Sequence[Examples],
        config: Config,
        tokenizer: Tokenizer | None = None,
        trained: np.ndarray | None = None,
        limit: int | None = None,
    ) -> None:
        self._collate, self._size = Collator(config, tokenizer), validation_rows(config)
        chosen = [
            (task, np.arange(len(task))[: config.training.validation_examples or limit]) for task in tasks
        ]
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
            for rows in _in_batches(chosen, self._size):
                yield self._batch(task, rows[own_rows])

    def _batch(self, task: Examples, rows: np.ndarray) -> HostBatch:
        return self._collate(task, rows, self._shape, np.zeros((len(rows), 2)), rows)
