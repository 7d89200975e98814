"""Summarises a stream of articles in parallel, on all cores."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from kh_jax.errors import UserError
from kh_jax.extractive.methods import DEFAULT_WORDS, check_settings, extract
from kh_jax.text.languages import ENGLISH
from kh_jax.workers import map_on_cores

# Articles are summarised in this process for this long, which is about the time that workers take to start.
_SECONDS_BEFORE_POOL = 1.0
_BATCH = 64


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
        workers: the most processes to start. None uses every core that this process may use.

    Returns:
        An iterator over the result of `extract` for each article, in order.
    """
    check_settings(words, backend)
    if workers is not None and workers < 1:
        raise UserError(f"Cannot summarise with {workers} workers. Ask for 1 or more.")
    extract_one = functools.partial(extract, words=words, backend=backend, language=language)
    remaining, seconds_spent = iter(articles), 0.0
    for article in remaining:
        start = time.perf_counter()
        extracts = extract_one(article)
        seconds_spent += time.perf_counter() - start
        yield extracts
        if seconds_spent >= _SECONDS_BEFORE_POOL:
            batches = iter(lambda: list(islice(remaining, _BATCH)), [])
            for batch in map_on_cores(functools.partial(_extract_batch, extract_one), batches, workers):
                yield from batch


def _extract_batch(
    extract_one: Callable[[str], tuple[str, ...]], articles: list[str]
) -> list[tuple[str, ...]]:
    return [extract_one(article) for article in articles]
