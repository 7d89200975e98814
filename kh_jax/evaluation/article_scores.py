"""Each article's own scores, which significance tests and tables by group are made from.

A score is named by its path in `evaluate --json`, as in "rouge1@3", "rouge2.recall" or "own.bleu". It has a
list of values, one for each article, with None where it is not defined.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from kh_jax.evaluation.scoring import (
    check_scores,
    prefixes_of,
    references_of,
    reported_ks,
    wording_scores,
)
from kh_jax.inference.pipeline import Outcome
from kh_jax.metrics.headlines import best_of_k, distinct
from kh_jax.metrics.retrieval import retrieval_by_article
from kh_jax.metrics.rouge import MEASURES, METRICS, Variant, rouge
from kh_jax.reading.record import REJECTED, Record
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import spaced_words

Values = dict[str, list[float | None]]
# A column with longer values is text, and no label to group by.
_LONGEST_LABEL = 100


def score_names(k: int) -> list[str]:
    """All that a model may be given, besides the user's own."""
    at_k = [*METRICS, "distinct1", "distinct2", "distinct1_once", "distinct2_once", "em", "recall"]
    retrieval = [f"{name}@{n}" for name in ("hit", "mrr") for n in (1, 3, 5, 10)]
    return [
        *(f"{name}@{n}" for name in at_k for n in reported_ks(k)),
        *(f"{name}.{measure}" for name in METRICS for measure in MEASURES),
        *wording_scores([], [], ENGLISH),
        *("headlines_per_article", "contains_keyphrase", "supported"),
        *(f"retrieval.k={n}.{name}" for n in reported_ks(k) for name in retrieval),
    ]


def by_name(rows: Sequence[Mapping[str, float]], prefix: str = "") -> Values:
    """Turns each article's scores into each score's values."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {prefix + name: [_rounded(row.get(name, math.nan)) for row in rows] for name in names}


def _rounded(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None


def of_headlines(
    outcomes: Sequence[Outcome], records: Sequence[Record], k: int, variant: Variant, masked: bool
) -> Values:
    texts = [[headline.text for headline in outcome.headlines] for outcome in outcomes]
    references, language = references_of(records, masked), variant.language
    found = _rouges([group[0] if group else "" for group in texts], references, variant)
    for n in reported_ks(k):
        best = best_of_k(texts, references, n, language, unicode=variant.unicode)
        found |= {f"{name}@{n}": list(map(_rounded, values)) for name, values in best.items()}
        varied = by_name([distinct([group], n, language) for group in texts])
        found |= {f"{name}@{n}": values for name, values in varied.items() if not name.endswith("pooled")}
        if any(queries := [record.queries for record in records]):
            found |= by_name(retrieval_by_article(texts, queries, n, language), f"retrieval.k={n}.")
    rows = [
        {"headlines_per_article": len(group)}
        | (wording_scores([group], [record.article], language) if group else {})
        | check_scores([outcome], language)
        for group, outcome, record in zip(texts, outcomes, records, strict=True)
    ]
    return found | by_name(rows)


def of_prefixes(records: Sequence[Record], variant: Variant, masked: bool) -> Values:
    """Of the baseline that copies each article's first sentence."""
    return _rouges(prefixes_of(records, masked, variant.language), references_of(records, masked), variant)


def _rouges(texts: Sequence[str], references: Sequence[Sequence[str]], variant: Variant) -> Values:
    scores = rouge(texts, references, variant)
    return {
        f"{name}.{measure}": list(map(_rounded, scores.each(name, measure)))
        for name in METRICS
        for measure in MEASURES
    }


def described(records: Sequence[Record]) -> dict[str, Any]:
    """A `digest` that tells whether two results are of the same articles, and the `labels` that `report --by`
    can group them by: their length in words, and their kept columns."""
    names = dict.fromkeys(name for record in records for name in record.columns if name != REJECTED)
    columns = {name: [record.columns.get(name, "") for record in records] for name in names}
    labels = {name: values for name, values in columns.items() if max(map(len, values)) <= _LONGEST_LABEL}
    texts = ascii([(record.article, record.headline) for record in records])
    return {
        "digest": hashlib.sha256(texts.encode()).hexdigest()[:16],
        "labels": {"length": [len(spaced_words(record.article)) for record in records], **labels},
    }


def flat_scores(scores: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Each score under its path, such as "rouge1.recall"."""
    flat: dict[str, float] = {}
    for name, value in scores.items():
        if isinstance(value, Mapping) and name != "decoding":
            flat |= flat_scores(value, f"{prefix}{name}.")
        elif type(value) in (int, float):
            flat[prefix + name] = value
    return flat
