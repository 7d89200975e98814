"""The retrieval test: do readers' queries find an article by its headlines alone?"""

import importlib
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kh_jax.errors import UserError
from kh_jax.metrics.headlines import Headlines, checked_ks
from kh_jax.text.languages import ENGLISH, stem
from kh_jax.text.words import content_words

DEFAULT_NS = (1, 3, 5, 10)


def retrieval_metrics(
    headlines: Headlines,
    queries: Sequence[Sequence[str]],
    k: int,
    ns: Iterable[int] = DEFAULT_NS,
    *,
    join: bool = True,
    language: str = ENGLISH,
) -> dict[str, float]:
    """Indexes every article by its headlines with BM25, and searches for each article's queries.

    On the gold headlines with `k=1`, this is the test that Liu et al. (2020) report as HUMAN.

    Args:
        headlines: a list of headlines for each article, best first.
        queries: a list of search queries for each article.
        k: how many of an article's headlines are indexed.
        ns: the cut-offs N, each a number of top search results.
        join: whether an article's headlines form one document. Otherwise its best-matching headline counts.
        language: the language of the stop words and the stemmer.

    Returns:
        "hit@N" and "mrr@N" for each N, from 0 to 100, and the number of "queries". "hit@N" is the percentage
        of queries whose article is in the top N, which Liu et al. call mAP@N. "mrr@N" is the mean reciprocal
        rank within the top N.
    """
    ns = checked_ks(ns)
    probabilities = _rank_probabilities(headlines, queries, k, max(ns), join, language)
    return {**_hits_and_mrr(probabilities, ns), "queries": len(probabilities)}


def retrieval_by_article(
    headlines: Headlines, queries: Sequence[Sequence[str]], k: int, language: str = ENGLISH
) -> list[dict[str, float]]:
    """Returns the scores of `retrieval_metrics` for each article's queries, or {} where it has no query."""
    probabilities = _rank_probabilities(headlines, queries, k, max(DEFAULT_NS), True, language)
    by_article = np.split(probabilities, np.cumsum([len(group) for group in queries])[:-1])
    return [_hits_and_mrr(rows, DEFAULT_NS) if len(rows) else {} for rows in by_article]


def _hits_and_mrr(probabilities: np.ndarray, ns: Sequence[int]) -> dict[str, float]:
    by_rank = 100 * probabilities.mean(axis=0)
    reciprocal = by_rank / np.arange(1, len(by_rank) + 1)
    return {
        **{f"hit@{n}": float(by_rank[:n].sum()) for n in ns},
        **{f"mrr@{n}": float(reciprocal[:n].sum()) for n in ns},
    }


def _rank_probabilities(
    headlines: Headlines, queries: Sequence[Sequence[str]], k: int, ranks: int, join: bool, language: str
) -> np.ndarray:
    """Returns the probability that each query's article has each rank, [query, rank], with random ties."""
    if len(headlines) != len(queries):
        raise UserError(f"There are headlines for {len(headlines)} articles, queries for {len(queries)}.")
    checked_ks([k])
    searches = [
        (article, _terms(query, language)) for article, group in enumerate(queries) for query in group
    ]
    if not searches:
        raise UserError(
            "The retrieval test needs search queries, and these articles have none. Prepare the corpus from "
            "a click log, with --keyphrases clicks."
        )
    groups = [[" ".join(group[:k])] if join else list(group[:k]) or [""] for group in headlines]
    documents = [_terms(text, language) for group in groups for text in group]
    first_documents = np.cumsum([0, *map(len, groups)])[:-1]

    probabilities = np.zeros((len(searches), ranks))
    if any(documents):
        index = _import_bm25s().BM25(k1=1.2, b=0.75, method="lucene", dtype="float64")
        index.index(documents, show_progress=False)
        for row, (article, terms) in enumerate(searches):
            if not terms:
                continue
            scores = np.maximum.reduceat(index.get_scores(terms), first_documents)
            if scores[article] > 0:
                # Tied articles share their ranks evenly, so the order of the corpus favours none.
                ahead, tied = (scores > scores[article]).sum(), (scores == scores[article]).sum()
                probabilities[row, ahead : ahead + tied] = 1 / tied
    return probabilities


def _terms(text: str, language: str) -> list[str]:
    """Returns the stemmed content words. Full stops are removed, since readers type "us" for "U.S."."""
    parts = content_words(text, language)
    return [stem(part.replace(".", ""), language) if part[0].isalpha() else part for part in parts]


def _import_bm25s() -> Any:
    """Imports bm25s without letting it load JAX, which would claim the accelerator. bm25s uses JAX only for
    its top-k selection, which is not called here."""
    hide_jax = "jax" not in sys.modules
    if hide_jax:
        sys.modules["jax.lax"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("bm25s")
    finally:
        if hide_jax:
            del sys.modules["jax.lax"]
