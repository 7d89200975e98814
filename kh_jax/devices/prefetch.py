"""Lets one stage of a pipeline work on the next items while the caller handles the last."""

import collections
import concurrent.futures
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def prefetch(
    work: Callable[[Item], Result], items: Iterable[Item], depth: int = 1
) -> Generator[Result, None, None]:
    """`map(work, items)`, with `work` in a thread and up to `depth` items ahead. The items are drawn in the
    caller's thread. If that fails, the results of the earlier ones still come first."""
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
