"""Which examples make up batch n. That is a function of the seed and n, and no array has the corpus's size.

The seed deals a Task's shards into windows of a few hundred thousand examples. An epoch takes the windows in
a new random order, and within a window shuffles the examples and groups them by length. So it shows each
example once, and a host needs only the current window's shards. Levanter's block shuffle makes the same
trade.
"""

import bisect
import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kh_jax.config.sections import Config
from kh_jax.data.buckets import USUAL_BUCKETS, cheapest_shape, choose_shapes
from kh_jax.data.cached_split import CachedSplit
from kh_jax.data.collate import Shape
from kh_jax.data.shards import Examples
from kh_jax.errors import UserError

SHARDS_PER_WINDOW = 32
# A run records this. Raise it when batch n comes to hold other examples.
ORDER_VERSION = 2
# The shapes for a Task of several windows are chosen from the lengths in so many of its shards.
_SAMPLED_SHARDS = 4
# A Mixture's Tasks take their shares of each block of steps. The shortest block that keeps every rate this
# closely is used.
_BLOCKS, _RATE_ERROR = (10**3, 10**4, 10**5, 10**6), 0.05
# Each use of the seed has its own stream of random numbers.
EPOCH, MIXTURE, KEYPHRASE, ALTERNATIVE, NOISE, WINDOWS, WINDOW_ORDER = range(7)


class Draw(NamedTuple):
    """`rows` number the `examples`, and are -1 where a batch could not be filled."""

    task: int
    examples: Examples
    rows: np.ndarray
    shape: Shape


class Sampler:
    """Each step draws from one of the `tasks`, of which none is empty."""

    def __init__(self, tasks: Sequence[CachedSplit], config: Config) -> None:
        self._seed = config.training.seed
        lengths = np.concatenate([part for task in tasks for part in _sampled_lengths(task)])
        shapes = choose_shapes(lengths, config.training.length_buckets, config)
        self._orders = [_TaskOrder(number, task, shapes, config) for number, task in enumerate(tasks)]
        self.shares = _shares(tasks)
        self.epoch_steps = sum(order.epoch_steps for order in self._orders)
        self._block = functools.lru_cache(2)(self._plan_block)

    def draw(self, step: int) -> Draw:
        if len(self._orders) == 1:
            return self._orders[0].draw(step)
        block, place = divmod(step, self.shares.sum())
        turns = self._block(block)
        task = turns[place]
        return self._orders[task].draw(int(block * self.shares[task] + (turns[:place] == task).sum()))

    def _plan_block(self, block: int) -> np.ndarray:
        turns = np.repeat(np.arange(len(self._orders)), self.shares)
        np.random.default_rng([self._seed, MIXTURE, block]).shuffle(turns)
        return turns


def has_first_order(tasks: Sequence[CachedSplit], config: Config) -> bool:
    """Whether these batches are also those of a run that recorded no `ORDER_VERSION`."""
    return all(map(_has_one_window, tasks)) and config.training.length_buckets <= USUAL_BUCKETS


def _has_one_window(task: CachedSplit) -> bool:
    return len(task.sizes) <= SHARDS_PER_WINDOW


def batch_rows(shape: Shape, config: Config) -> int:
    return config.training.rows(max(shape.segments * shape.source, shape.target))


def padded_batches(examples: np.ndarray, size: int) -> np.ndarray:
    return np.pad(examples, (0, -len(examples) % size), constant_values=-1).reshape(-1, size)


def _sampled_lengths(task: CachedSplit) -> list[np.ndarray]:
    if _has_one_window(task):
        return [task.load_first(None).lengths]
    shards = np.linspace(0, len(task.sizes) - 1, _SAMPLED_SHARDS).astype(int)
    return [task.load(shards).lengths, task.largest[None]]


def _shares(tasks: Sequence[CachedSplit]) -> np.ndarray:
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


class _TaskOrder:
    """The batches of one Task, epoch after epoch."""

    def __init__(self, number: int, task: CachedSplit, shapes: np.ndarray, config: Config) -> None:
        self._number, self._task, self._config = number, task, config
        self._bounds, self._shapes = shapes, [Shape(*shape) for shape in shapes.tolist()]
        dealt = self._random(WINDOWS).permutation(len(task.sizes))
        count = -(-len(dealt) // SHARDS_PER_WINDOW)
        self._windows = [np.sort(shards) for shards in np.array_split(dealt, count)]
        self._steps = np.array([self._count_steps(shards) for shards in self._windows])
        self.epoch_steps = int(self._steps.sum())
        self._epoch = functools.lru_cache(2)(self._plan_epoch)
        self._window = functools.lru_cache(2)(self._plan_window)

    def _random(self, use: int, *counters: int) -> np.random.Generator:
        return np.random.default_rng([self._config.training.seed, use, self._number, *counters])

    def _count_steps(self, shards: np.ndarray) -> int:
        """Where batches are counted in tokens, this has to read the window's lengths."""
        if not self._config.training.batch_tokens:
            return -(-self._task.sizes[shards].sum() // self._config.training.batch_size)
        counts = np.bincount(cheapest_shape(self._task.load(shards).lengths, self._bounds))
        return sum(
            -(-n // batch_rows(shape, self._config)) for n, shape in zip(counts, self._shapes, strict=False)
        )

    def draw(self, turn: int) -> Draw:
        """The batch that follows `turn` earlier ones of this Task."""
        epoch, step = divmod(turn, self.epoch_steps)
        starts = self._epoch(epoch)[1]
        place = bisect.bisect(starts, step) - 1
        examples, batches = self._window(epoch, place)
        return Draw(self._number, examples, *batches[step - starts[place]])

    def _plan_epoch(self, epoch: int) -> tuple[list[int], list[int]]:
        """The windows in their order, and the step at which each starts."""
        order = self._random(WINDOW_ORDER, epoch).permutation(len(self._windows))
        return order.tolist(), [0, *self._steps[order].cumsum().tolist()]

    def _plan_window(self, epoch: int, place: int) -> tuple[Examples, list[tuple[np.ndarray, Shape]]]:
        """Each batch's examples and shape. Examples are shuffled within their buckets. Where all batches have
        the same number of rows, a bucket's remainder joins the next."""
        order = self._epoch(epoch)[0]
        window = order[place]
        examples = self._task.load(self._windows[window])
        for following in order[place + 1 : place + 2]:
            threading.Thread(target=self._prefetch, args=(following,), daemon=True).start()
        random = self._random(EPOCH, epoch * len(self._windows) + window)
        buckets, rows = cheapest_shape(examples.lengths, self._bounds), random.permutation(len(examples))
        rows = rows[np.argsort(buckets[rows], kind="stable")]
        if self._config.training.batch_tokens:
            batches = [
                (batch, shape)
                for bucket, shape in enumerate(self._shapes)
                for batch in padded_batches(rows[buckets[rows] == bucket], batch_rows(shape, self._config))
            ]
        else:
            grid = padded_batches(rows, self._config.training.batch_size)
            longest = np.where(grid[..., None] >= 0, examples.lengths[grid], 0).max(1)
            fitting = cheapest_shape(longest, self._bounds)
            batches = [(batch, self._shapes[n]) for batch, n in zip(grid, fitting, strict=True)]
        return examples, [batches[n] for n in random.permutation(len(batches))]

    def _prefetch(self, window: int) -> None:
        with contextlib.suppress(Exception):  # It is raised again when the window is needed.
            for shard in self._windows[window]:
                self._task.fetch(shard)
