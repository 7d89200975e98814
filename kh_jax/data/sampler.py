"""Chooses the examples of batch n, as a pure function of the seed and n.

A Task's shards are randomly partitioned into windows of a few hundred thousand examples. Each epoch visits
the windows in a new random order, and within a window shuffles the examples and groups them by length. So an
epoch holds each example once, a host needs only the current window's shards, and no array is as large as the
corpus. Levanter's block shuffle makes the same trade-off.
"""

import bisect
import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kh_jax.config.sections import Config
from kh_jax.data.buckets import DEFAULT_BUCKETS, cheapest_shape, choose_shapes
from kh_jax.data.cached_split import CachedSplit
from kh_jax.data.collate import Shape
from kh_jax.data.shards import Examples
from kh_jax.errors import UserError

SHARDS_PER_WINDOW = 32
# Each run records this. Increase it whenever a change to the code puts other examples in batch n.
ORDER_VERSION = 2
# For a Task with several windows, the length buckets are chosen from this many of its shards.
_SAMPLED_SHARDS = 4
# A Mixture's steps come in blocks of equal size, and each block is divided among the Tasks by their rates.
# The block size is the smallest of these at which rounding to whole steps keeps every rate within this
# relative error.
_BLOCK_SIZES, _MAX_RATE_ERROR = (10**3, 10**4, 10**5, 10**6), 0.05
# Each use of the seed has its own stream of random numbers.
(
    EPOCH_STREAM,  # the order of examples and batches within a window
    MIXTURE_STREAM,  # the Task of each step
    KEYPHRASE_STREAM,  # which keyphrase an example gets, among those of the kind drawn below
    KEYPHRASE_KIND_STREAM,  # the kind of keyphrase: the record's own, one from TF-IDF, or none
    NOISE_STREAM,  # the denoising masks
    WINDOWS_STREAM,  # the partition of shards into windows
    WINDOW_ORDER_STREAM,  # the order of the windows in an epoch
) = range(7)


class Draw(NamedTuple):
    """The examples of one batch. `task` is the Task's index in the Mixture. `rows` are indices into
    `examples`, and are -1 where the batch is padded."""

    task: int
    examples: Examples
    rows: np.ndarray
    shape: Shape


class Sampler:
    """Draws each step's batch from one of the `tasks`, none of which may be empty.

    The steps are divided into blocks of equal length. `steps_per_block` holds how many steps of a block each
    Task gets.
    """

    def __init__(self, tasks: Sequence[CachedSplit], config: Config) -> None:
        self._seed = config.training.seed
        lengths = np.concatenate([part for task in tasks for part in _sampled_lengths(task)])
        shapes = choose_shapes(lengths, config.training.length_buckets, config)
        self._orders = [_TaskOrder(index, task, shapes, config) for index, task in enumerate(tasks)]
        self.steps_per_block = _steps_per_block(tasks)
        self.epoch_steps = sum(order.epoch_steps for order in self._orders)
        self._block_plan = functools.lru_cache(2)(self._plan_block)

    def draw(self, step: int) -> Draw:
        block, offset = divmod(step, self.steps_per_block.sum())
        task_by_step = self._block_plan(block)
        task = task_by_step[offset]
        return self._orders[task].draw(
            int(block * self.steps_per_block[task] + (task_by_step[:offset] == task).sum())
        )

    def _plan_block(self, block: int) -> np.ndarray:
        """Returns the index of the Task that each step of this block draws from."""
        task_by_step = np.repeat(np.arange(len(self._orders)), self.steps_per_block)
        np.random.default_rng([self._seed, MIXTURE_STREAM, block]).shuffle(task_by_step)
        return task_by_step


def matches_unversioned_order(tasks: Sequence[CachedSplit], config: Config) -> bool:
    """Returns whether a run that recorded no `ORDER_VERSION` had the same batches as this sampler gives."""
    return all(map(_has_one_window, tasks)) and config.training.length_buckets <= DEFAULT_BUCKETS


def _has_one_window(task: CachedSplit) -> bool:
    return len(task.sizes) <= SHARDS_PER_WINDOW


def batch_size_for(shape: Shape, config: Config) -> int:
    return config.training.rows(max(shape.segments * shape.source, shape.target))


def padded_batches(examples: np.ndarray, size: int) -> np.ndarray:
    """Reshapes example indices to [batch count, size], padding the last batch with -1."""
    return np.pad(examples, (0, -len(examples) % size), constant_values=-1).reshape(-1, size)


def _sampled_lengths(task: CachedSplit) -> list[np.ndarray]:
    if _has_one_window(task):
        return [task.load_first(None).lengths]
    shards = np.linspace(0, len(task.sizes) - 1, _SAMPLED_SHARDS).astype(int)
    return [task.load(shards).lengths, task.max_lengths[None]]


def _steps_per_block(tasks: Sequence[CachedSplit]) -> np.ndarray:
    """Returns how many steps of a block each Task gets."""
    rates = np.array([task.rate for task in tasks])
    for block in _BLOCK_SIZES:
        exact = block * rates / rates.sum()
        if (abs(exact.round() - exact) <= _MAX_RATE_ERROR * exact).all():
            return exact.round().astype(int)
    raise UserError(
        f"The Mixture gives the Task {tasks[int(rates.argmin())].name!r} {rates.min() / rates.sum():.1e} of "
        f"the steps. Raise that to {0.5 / _MAX_RATE_ERROR / _BLOCK_SIZES[-1]:.0e} or more, or set its rate "
        "to 0."
    )


class _TaskOrder:
    """The batches of one Task, epoch after epoch."""

    def __init__(self, task_index: int, task: CachedSplit, shapes: np.ndarray, config: Config) -> None:
        self._task_index, self._task, self._config = task_index, task, config
        self._shape_array, self._shapes = shapes, [Shape(*shape) for shape in shapes.tolist()]
        shuffled = self._rng(WINDOWS_STREAM).permutation(len(task.sizes))
        window_count = -(-len(shuffled) // SHARDS_PER_WINDOW)
        self._windows = [np.sort(shards) for shards in np.array_split(shuffled, window_count)]
        self._window_steps = np.array([self._count_steps(shards) for shards in self._windows])
        self.epoch_steps = int(self._window_steps.sum())
        self._epoch_plan = functools.lru_cache(2)(self._plan_epoch)
        self._window_plan = functools.lru_cache(2)(self._plan_window)

    def _rng(self, stream: int, *counters: int) -> np.random.Generator:
        return np.random.default_rng([self._config.training.seed, stream, self._task_index, *counters])

    def _count_steps(self, shards: np.ndarray) -> int:
        """Returns the number of batches in a window. With `batch_tokens`, this loads the window's shards."""
        if not self._config.training.batch_tokens:
            return -(-self._task.sizes[shards].sum() // self._config.training.batch_size)
        counts = np.bincount(cheapest_shape(self._task.load(shards).lengths, self._shape_array))
        return sum(
            -(-n // batch_size_for(shape, self._config))
            for n, shape in zip(counts, self._shapes, strict=False)
        )

    def draw(self, task_step: int) -> Draw:
        """Returns this Task's batch with the index `task_step`, counted over all epochs."""
        epoch, step = divmod(task_step, self.epoch_steps)
        starts = self._epoch_plan(epoch)[1]
        position = bisect.bisect(starts, step) - 1
        examples, batches = self._window_plan(epoch, position)
        return Draw(self._task_index, examples, *batches[step - starts[position]])

    def _plan_epoch(self, epoch: int) -> tuple[list[int], list[int]]:
        """Returns the epoch's order of windows, and the step at which each window starts."""
        order = self._rng(WINDOW_ORDER_STREAM, epoch).permutation(len(self._windows))
        return order.tolist(), [0, *self._window_steps[order].cumsum().tolist()]

    def _plan_window(self, epoch: int, position: int) -> tuple[Examples, list[tuple[np.ndarray, Shape]]]:
        """Loads the window at `position` in the epoch, and returns it with each batch's rows and shape.

        Examples are shuffled within their length buckets. With a fixed batch size, the examples left over
        from one bucket share a batch with those of the next. The next window is prefetched in the background.
        """
        order = self._epoch_plan(epoch)[0]
        window = order[position]
        examples = self._task.load(self._windows[window])
        for next_window in order[position + 1 : position + 2]:
            threading.Thread(target=self._prefetch, args=(next_window,), daemon=True).start()
        rng = self._rng(EPOCH_STREAM, epoch * len(self._windows) + window)
        buckets, rows = cheapest_shape(examples.lengths, self._shape_array), rng.permutation(len(examples))
        rows = rows[np.argsort(buckets[rows], kind="stable")]
        if self._config.training.batch_tokens:
            batches = [
                (batch, shape)
                for bucket, shape in enumerate(self._shapes)
                for batch in padded_batches(
                    rows[buckets[rows] == bucket], batch_size_for(shape, self._config)
                )
            ]
        else:
            grid = padded_batches(rows, self._config.training.batch_size)
            longest = np.where(grid[..., None] >= 0, examples.lengths[grid], 0).max(1)
            fitting = cheapest_shape(longest, self._shape_array)
            batches = [(batch, self._shapes[n]) for batch, n in zip(grid, fitting, strict=True)]
        return examples, [batches[n] for n in rng.permutation(len(batches))]

    def _prefetch(self, window: int) -> None:
        with contextlib.suppress(Exception):  # The error recurs when the window is loaded.
            for shard in self._windows[window]:
                self._task.fetch(shard)
