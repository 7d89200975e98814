"""Summarises a stream of articles in parallel, on all cores."""

import functools
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import chain, islice

from kh_jax.errors import UserError
from kh_jax.extractive.methods import DEFAULT_WORDS, check_settings, extract
from kh_jax.text.languages import ENGLISH

# Articles are summarised in this process for this long, which is about the time that workers take to start.
_SECONDS_BEFORE_POOL = 1.0
_BATCH = 64
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def extract_all(
    articles: Iterable[str],
    words: int = DEFAULT_WORDS,
    backend: str = "native",
    *,
    workers: int | None = None,
    language: str = ENGLISH,
) -> Iterator[tuple[str, ...]]:
    """Summarises many articles in worker processes, and reads only a few batches ahead.

    The workers are fresh interpreters, so the caller may have JAX loaded, and needs no `__main__` guard.

    Args:
        articles: any iterable of texts.
        words, backend, language: as in `extract`.
        workers: the number of processes. None uses every core that this process may use.

    Returns:
        An iterator over the result of `extract` for each article, in order.
    """
    check_settings(words, backend)
    if workers is not None and workers < 1:
        raise UserError(f"Cannot summarise with {workers} workers. Ask for 1 or more.")
    extract_one = functools.partial(extract, words=words, backend=backend, language=language)
    remaining, seconds_spent = iter(articles), 0.0
    for article in remaining:
        if seconds_spent >= _SECONDS_BEFORE_POOL:
            yield from _extract_in_pool(chain([article], remaining), extract_one, workers)
            return
        start = time.perf_counter()
        extracts = extract_one(article)
        seconds_spent += time.perf_counter() - start
        yield extracts


def _extract_in_pool(
    articles: Iterator[str], extract_one: Callable[[str], tuple[str, ...]], workers: int | None
) -> Iterator[tuple[str, ...]]:
    # loky starts fresh interpreters. A fork can deadlock under JAX's threads, and multiprocessing's "spawn"
    # runs the caller's script again in each worker, with its imports.
    import loky

    workers = workers or loky.cpu_count()
    if workers == 1:
        yield from map(extract_one, articles)
        return
    pool = loky.ProcessPoolExecutor(
        workers, initializer=exit_with_parent, initargs=(os.getpid(),), env=_ONE_THREAD
    )
    pending: deque[Future[list[tuple[str, ...]]]] = deque()
    try:
        while batch := list(islice(articles, _BATCH)):
            pending.append(pool.submit(_extract_batch, batch, extract_one))
            if len(pending) > 4 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(kill_workers=bool(pending))


def _extract_batch(
    articles: list[str], extract_one: Callable[[str], tuple[str, ...]]
) -> list[tuple[str, ...]]:
    return [extract_one(article) for article in articles]


def exit_with_parent(parent: int) -> None:
    """Makes this worker leave Ctrl-C to its parent, and exit if the parent is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
