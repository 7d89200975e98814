"""Exact match and word recall of predicted keyphrases, against each article's gold keyphrase."""

from collections.abc import Iterable, Sequence

from kh_jax.errors import UserError
from kh_jax.metrics.headlines import checked_ks
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import casefold, words


def keyphrase_metrics(
    predicted: Sequence[Sequence[str]], gold: Sequence[str], ks: Iterable[int], language: str = ENGLISH
) -> dict[str, float]:
    """Scores each article's ranked phrases against its one gold phrase, ignoring case.

    Args:
        predicted: a list of phrases for each article, best first.
        gold: each article's gold phrase, or "" if it has none.
        ks: the values of K.
        language: the language whose case folding is used.

    Returns:
        "em@K" and "recall@K" for each K, from 0 to 100, and the counts "em_rows" and "recall_rows". "em@K" is
        the percentage of articles with the gold phrase among the first K. The keyphrase models write 2 to 4
        words, so "em@K" covers only the "em_rows" articles whose gold phrase has that many, and is absent if
        there are none. "recall@K" is the mean percentage of gold words that occur in any of the first K
        phrases, over the "recall_rows" articles that have a gold phrase.
    """
    if len(predicted) != len(gold):
        raise UserError(f"There are keyphrases for {len(predicted)} articles, and gold ones for {len(gold)}.")
    ks = checked_ks(ks)
    rows = [
        ([words(casefold(phrase, language)) for phrase in phrases[: max(ks)]], gold_words)
        for phrases, gold_phrase in zip(predicted, gold, strict=True)
        if (gold_words := words(casefold(gold_phrase, language)))
    ]
    if not rows:
        raise UserError(
            "No article has a gold keyphrase to score against. Prepare the corpus with --keyphrases column, "
            "clicks or headline."
        )
    em_rows = [(phrases, gold_words) for phrases, gold_words in rows if 2 <= len(gold_words) <= 4]
    metrics: dict[str, float] = {}
    for k in ks:
        if em_rows:
            metrics[f"em@{k}"] = (
                100 * sum(gold_words in phrases[:k] for phrases, gold_words in em_rows) / len(em_rows)
            )
        metrics[f"recall@{k}"] = (
            100 * sum(_recall(phrases[:k], gold_words) for phrases, gold_words in rows) / len(rows)
        )
    return metrics | {"em_rows": len(em_rows), "recall_rows": len(rows)}


def _recall(phrases: list[list[str]], gold_words: list[str]) -> float:
    predicted_words = set().union(*phrases)
    return sum(word in predicted_words for word in gold_words) / len(gold_words)
