"""Per-article scores, for significance tests and for tables by group of articles.

A score is named by its path in the output of `evaluate --json`, such as "rouge1@3", "rouge2.recall" or
"own.bleu", where "own" holds the user's custom metrics. Each score has a list with one value for each
article, which is None where the score is undefined.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from kh_jax.evaluation.scoring import (
    headline_check_rates,
    prefixes_of,
    references_of,
    reported_ks,
    wording_scores,
)
from kh_jax.inference.pipeline import Outcome
from kh_jax.metrics.headlines import best_of_k, distinct
from kh_jax.metrics.retrieval import DEFAULT_NS, retrieval_by_article
from kh_jax.metrics.rouge import MEASURES, METRICS, Variant, rouge
from kh_jax.reading.record import REJECTED, Record
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import spaced_words

Values = dict[str, list[float | None]]
# A column with a longer value than this is free text, and is not stored as a label to group by.
_MAX_LABEL_CHARACTERS = 100


def score_names(k: int) -> list[str]:
    """Returns the names of all built-in scores that a model can get with `k` outputs for each article.

    "distinctN_once" counts only the n-grams that occur once. "em" (exact match) and "recall" score
    keyphrases. "supported" is the percentage of headlines that the entailment model supports.
    "retrieval.k=3.hit@10" is hit@10 with three headlines for each article.
    """
    at_k = [*METRICS, "distinct1", "distinct2", "distinct1_once", "distinct2_once", "em", "recall"]
    retrieval = [f"{name}@{n}" for name in ("hit", "mrr") for n in DEFAULT_NS]
    return [
        *(f"{name}@{n}" for name in at_k for n in reported_ks(k)),
        *(f"{name}.{measure}" for name in METRICS for measure in MEASURES),
        *wording_scores([], [], ENGLISH),  # Called with no headlines, only for its keys.
        *("headlines_per_article", "contains_keyphrase", "supported"),
        *(f"retrieval.k={n}.{name}" for n in reported_ks(k) for name in retrieval),
    ]


def by_name(rows: Sequence[Mapping[str, float]], prefix: str = "") -> Values:
    """Transposes one dict of scores for each article into one list of values for each score."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {prefix + name: [_rounded(row.get(name, math.nan)) for row in rows] for name in names}


def _rounded(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None


def headline_scores(
    outcomes: Sequence[Outcome], records: Sequence[Record], k: int, variant: Variant, masked: bool
) -> Values:
    """Returns the per-article scores of a model's headlines. `masked` masks the references' digits as #."""
    texts = [[headline.text for headline in outcome.headlines] for outcome in outcomes]
    references, language = references_of(records, masked), variant.language
    scores = _rouge_values([group[0] if group else "" for group in texts], references, variant)
    for n in reported_ks(k):
        best = best_of_k(texts, references, n, language, unicode=variant.unicode)
        scores |= {f"{name}@{n}": list(map(_rounded, values)) for name, values in best.items()}
        diversity = by_name([distinct([group], n, language) for group in texts])
        # The "pooled" scores take all articles together, so they have no per-article value.
        scores |= {f"{name}@{n}": values for name, values in diversity.items() if not name.endswith("pooled")}
        if any(queries := [record.queries for record in records]):
            scores |= by_name(retrieval_by_article(texts, queries, n, language), f"retrieval.k={n}.")
    rows = [
        {"headlines_per_article": len(group)}
        | (wording_scores([group], [record.article], language) if group else {})
        | headline_check_rates([outcome], language)
        for group, outcome, record in zip(texts, outcomes, records, strict=True)
    ]
    return scores | by_name(rows)


def prefix_baseline_scores(records: Sequence[Record], variant: Variant, masked: bool) -> Values:
    """Returns the per-article ROUGE of the PREFIX baseline, which copies each article's first sentence."""
    return _rouge_values(
        prefixes_of(records, masked, variant.language), references_of(records, masked), variant
    )


def _rouge_values(texts: Sequence[str], references: Sequence[Sequence[str]], variant: Variant) -> Values:
    scores = rouge(texts, references, variant)
    return {
        f"{name}.{measure}": list(map(_rounded, scores.each(name, measure)))
        for name in METRICS
        for measure in MEASURES
    }


def describe_articles(records: Sequence[Record]) -> dict[str, Any]:
    """Describes the scored articles for a report.

    "digest" tells whether two results are for the same articles. "labels" holds what `report --by` can group
    them by: their length in words, and the extra columns that the corpus kept, except for the rejected
    headline of a preference pair. A column that is itself named "length" becomes "length_column".
    """
    names = dict.fromkeys(name for record in records for name in record.columns if name != REJECTED)
    columns = {name: [record.columns.get(name, "") for record in records] for name in names}
    labels = {
        "length_column" if name == "length" else name: values
        for name, values in columns.items()
        if max(map(len, values)) <= _MAX_LABEL_CHARACTERS
    }
    texts = ascii([(record.article, record.headline) for record in records])
    return {
        "digest": hashlib.sha256(texts.encode()).hexdigest()[:16],
        "labels": {"length": [len(spaced_words(record.article)) for record in records], **labels},
    }


def flat_scores(scores: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Flattens nested scores into numbers under dotted names, such as "rouge1.recall".

    The entry "decoding" is left out, because it holds settings and not scores.
    """
    flat: dict[str, float] = {}
    for name, value in scores.items():
        if isinstance(value, Mapping) and name != "decoding":
            flat |= flat_scores(value, f"{prefix}{name}.")
        elif type(value) in (int, float):
            flat[prefix + name] = value
    return flat
