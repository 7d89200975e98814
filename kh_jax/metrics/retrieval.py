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

_USUAL_NS = (1, 3, 5, 10)


def retrieval_metrics(
    headlines: Headlines,
    queries: Sequence[Sequence[str]],
    k: int,
    ns: Iterable[int] = _USUAL_NS,
    *,
    join: bool = True,
    language: str = ENGLISH,
) -> dict[str, float]:
    """Indexes every article by its first `k` headlines with BM25, and searches for each article's queries.

    "hit@N" is the share of queries whose article is in the top N, the keyphrase-aware paper's mAP@N.
    "mrr@N" is the mean reciprocal rank within the top N. Both run from 0 to 100; "queries" is their count.
    An article's headlines form one document, or with `join=False` its best headline counts. The paper's HUMAN
    row is this test on the gold headlines with `k=1`.
    """
    ns = checked_ks(ns)
    chances = _rank_chances(headlines, queries, k, max(ns), join, language)
    return {**_figures(chances, ns), "queries": len(chances)}


def retrieval_by_article(
    headlines: Headlines, queries: Sequence[Sequence[str]], k: int, language: str = ENGLISH
) -> list[dict[str, float]]:
    """The figures of `retrieval_metrics` for each article's own queries. It has none without a query."""
    chances = _rank_chances(headlines, queries, k, max(_USUAL_NS), True, language)
    by_article = np.split(chances, np.cumsum([len(group) for group in queries])[:-1])
    return [_figures(each, _USUAL_NS) if len(each) else {} for each in by_article]


def _figures(chances: np.ndarray, ns: Sequence[int]) -> dict[str, float]:
    by_rank = 100 * chances.mean(axis=0)
    reciprocal = by_rank / np.arange(1, len(by_rank) + 1)
    return {
        **{f"hit@{n}": float(by_rank[:n].sum()) for n in ns},
        **{f"mrr@{n}": float(reciprocal[:n].sum()) for n in ns},
    }


def _rank_chances(
    headlines: Headlines, queries: Sequence[Sequence[str]], k: int, ranks: int, join: bool, language: str
) -> np.ndarray:
    """[query, rank]: the chance that the query's article stands at that rank."""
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

    chances = np.zeros((len(searches), ranks))
    if any(documents):
        index = _bm25s().BM25(k1=1.2, b=0.75, method="lucene", dtype="float64")
        index.index(documents, show_progress=False)
        for row, (article, terms) in enumerate(searches):
            if not terms:
                continue
            scores = np.maximum.reduceat(index.get_scores(terms), first_documents)
            if scores[article] > 0:
                # Tied articles share their ranks evenly, so the order of the corpus favours none.
                ahead, tied = (scores > scores[article]).sum(), (scores == scores[article]).sum()
                chances[row, ahead : ahead + tied] = 1 / tied
    return chances


def _terms(text: str, language: str) -> list[str]:
    """Readers type "us" for "U.S.", hence no full stops."""
    parts = content_words(text, language)
    return [stem(part.replace(".", ""), language) if part[0].isalpha() else part for part in parts]


def _bm25s() -> Any:
    """On import, bm25s loads JAX and takes hold of the accelerator, for a top-k that is not used here."""
    hide_jax = "jax" not in sys.modules
    if hide_jax:
        sys.modules["jax.lax"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("bm25s")
    finally:
        if hide_jax:
            del sys.modules["jax.lax"]
