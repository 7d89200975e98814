"""Figures that describe a corpus, taken on a sample."""

from collections.abc import Sequence

from kh_jax.reading.record import Record
from kh_jax.text.languages import ENGLISH
from kh_jax.text.sentences import split_sentences
from kh_jax.text.words import fold, words


def describe(sample: Sequence[Record], language: str = ENGLISH) -> dict[str, float]:
    """Means per article. `first_sentence_overlap` counts the headline's words that the first sentence has."""
    article_words = headline_words = overlap = one_sentence = 0
    for record in sample:
        sentences = split_sentences(record.article, language)
        first = set(words(fold(sentences[0], language))) if sentences else set()
        headline = words(fold(record.headline, language))
        article_words += len(record.article.split())
        headline_words += len(headline)
        overlap += sum(word in first for word in headline)
        one_sentence += len(sentences) <= 1
    return {
        "sample": len(sample),
        "article_words": round(article_words / len(sample), 2),
        "headline_words": round(headline_words / len(sample), 2),
        "first_sentence_overlap": round(overlap / len(sample), 2),
        "one_sentence_share": round(one_sentence / len(sample), 4),
    }
