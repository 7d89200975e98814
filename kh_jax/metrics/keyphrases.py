"""How well predicted keyphrases match each article's gold one."""

from collections.abc import Iterable, Sequence

from kh_jax.errors import UserError
from kh_jax.metrics.headlines import checked_ks
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import casefold, words


def keyphrase_metrics(
    predicted: Sequence[Sequence[str]], gold: Sequence[str], ks: Iterable[int], language: str = ENGLISH
) -> dict[str, float]:
    """Scores each article's ranked phrases against its one gold phrase, from 0 to 100, ignoring case.

    "em@K" is the share of articles with the gold phrase among the first K. The keyphrase models write 2 to 4
    words, so it is taken over the "em_rows" articles whose gold phrase has that many, and is absent if there
    are none. "recall@K" is the mean share of the gold words that stand in any of the first K phrases, over
    the "recall_rows" articles that have a gold phrase.
    """
    if len(predicted) != len(gold):
        raise UserError(f"There are keyphrases for {len(predicted)} articles, and gold ones for {len(gold)}.")
    ks = checked_ks(ks)
    rows = [
        ([words(casefold(phrase, language)) for phrase in phrases[: max(ks)]], wanted)
        for phrases, gold_phrase in zip(predicted, gold, strict=True)
        if (wanted := words(casefold(gold_phrase, language)))
    ]
    if not rows:
        raise UserError(
            "No article has a gold keyphrase to score against. Prepare the corpus with --keyphrases column, "
            "clicks or headline."
        )
    em_rows = [(phrases, wanted) for phrases, wanted in rows if 2 <= len(wanted) <= 4]
    metrics: dict[str, float] = {}
    for k in ks:
        if em_rows:
            metrics[f"em@{k}"] = (
                100 * sum(wanted in phrases[:k] for phrases, wanted in em_rows) / len(em_rows)
            )
        metrics[f"recall@{k}"] = (
            100 * sum(_recall(phrases[:k], wanted) for phrases, wanted in rows) / len(rows)
        )
    return metrics | {"em_rows": len(em_rows), "recall_rows": len(rows)}


def _recall(phrases: list[list[str]], wanted: list[str]) -> float:
    found = set().union(*phrases)
    return sum(word in found for word in wanted) / len(wanted)
