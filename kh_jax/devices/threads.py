"""Runs work in background threads: prefetching for a pipeline, and parallel file access."""

import collections
import concurrent.futures
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

_THREADS = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch(
    work: Callable[[Item], Result], items: Iterable[Item], depth: int = 1
) -> Generator[Result, None, None]:
    """Like `map(work, items)`, but `work` runs in a thread, up to `depth` items ahead of the caller.

    `items` is iterated in the caller's thread. If that raises, the results of the earlier items are yielded
    before the error is raised.
    """
    pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
    pool, items = concurrent.futures.ThreadPoolExecutor(1), iter(items)
    try:
        while True:
            try:
                pending.append(pool.submit(work, next(items)))
            except Exception as error:
                yield from (future.result() for future in pending)
                if isinstance(error, StopIteration):
                    return
                raise
            if len(pending) > depth:
                yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Maps `function` over `items` in a thread pool, which suits copying and hashing files."""
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(function, items))
