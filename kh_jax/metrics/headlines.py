"""Metrics for K headlines of one article: best-of-K ROUGE for quality, and Distinct-n for diversity."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from kh_jax.errors import UserError
from kh_jax.metrics.rouge import METRICS, Variant, ngrams, rouge
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import casefold, words

Headlines = Sequence[Sequence[str]]  # For each article, its headlines, best first.


def headline_metrics(
    headlines: Headlines,
    references: Headlines,
    ks: Iterable[int],
    language: str = ENGLISH,
    *,
    unicode: bool = True,
) -> dict[str, float]:
    """Scores the quality and the diversity of each article's first K headlines.

    Args:
        headlines: a list of headlines for each article, best first.
        references: a list of reference headlines for each article.
        ks: the values of K.
        language, unicode: as in `Variant`.

    Returns:
        For each K, "rouge1@K", "rouge2@K" and "rougeL@K": the mean over articles of the best stemmed F1 among
        K headlines, from 0 to 100. Also Distinct-1 and Distinct-2, such as "distinct2@K", from 0 to 1.
    """
    ks = checked_ks(ks)
    scores = _f1_by_rank(headlines, references, max(ks), language, unicode)
    metrics: dict[str, float] = {}
    for k in ks:
        best = {metric: float(values[:, :k].max(axis=1).mean()) for metric, values in scores.items()}
        metrics |= {f"{name}@{k}": value for name, value in (best | distinct(headlines, k, language)).items()}
    return metrics


def best_of_k(
    headlines: Headlines, references: Headlines, k: int, language: str = ENGLISH, *, unicode: bool = True
) -> dict[str, np.ndarray]:
    """Returns the best stemmed F1 among each article's first `k` headlines, [article], from 0 to 100.

    The keys are "rouge1", "rouge2" and "rougeL". These are oracle scores: the reference picks the best
    headline, separately for each metric.
    """
    checked_ks([k])
    return {
        metric: values.max(axis=1)
        for metric, values in _f1_by_rank(headlines, references, k, language, unicode).items()
    }


def distinct(headlines: Headlines, k: int, language: str = ENGLISH) -> dict[str, float]:
    """Returns Distinct-1 and Distinct-2 of each article's first `k` headlines. No n-gram spans two headlines.

    "distinctN" is the number of different n-grams divided by the number of words, and "distinctN_once" counts
    only the n-grams that occur once. Both are means over articles. "distinctN_pooled" is "distinctN" with all
    articles taken together.
    """
    articles = [[words(casefold(headline, language)) for headline in group[:k]] for group in headlines]
    lengths = np.array([sum(map(len, group)) for group in articles])
    metrics = {}
    for n in (1, 2):
        counts = [
            Counter(gram for text in group for gram in ngrams(text, n).elements()) for group in articles
        ]
        different = np.array([len(grams) for grams in counts])
        once = np.array([list(grams.values()).count(1) for grams in counts])
        metrics[f"distinct{n}"] = float(np.mean(different / lengths.clip(min=1)))
        metrics[f"distinct{n}_once"] = float(np.mean(once / lengths.clip(min=1)))
        metrics[f"distinct{n}_pooled"] = len(set().union(*counts)) / max(int(lengths.sum()), 1)
    return metrics


def checked_ks(ks: Iterable[int]) -> list[int]:
    ks = list(ks)
    if not ks or min(ks) < 1:
        raise UserError(f"Give at least one K, and none below 1; got {ks}.")
    return ks


def _f1_by_rank(
    headlines: Headlines, references: Headlines, k: int, language: str, unicode: bool
) -> dict[str, np.ndarray]:
    """Returns each headline's F1, [article, k], for each ROUGE metric. A missing headline scores 0."""
    if len(headlines) != len(references):
        raise UserError(
            f"There are headlines for {len(headlines)} articles, references for {len(references)}."
        )
    if any(isinstance(group, str) for group in headlines):
        raise UserError("Give each article a list of headlines, not a string.")
    padded = [group[rank] if rank < len(group) else "" for group in headlines for rank in range(k)]
    variant = Variant(stem=True, unicode=unicode, language=language)
    scores = rouge(padded, [group for group in references for _ in range(k)], variant)
    return {metric: scores.each(metric, "f1").reshape(-1, k) for metric in METRICS}
