"""Statistics of a corpus, computed on a sample of its records."""

from collections.abc import Sequence

from kh_jax.reading.record import Record
from kh_jax.text.languages import ENGLISH
from kh_jax.text.sentences import split_sentences
from kh_jax.text.words import fold, words


def describe(sample: Sequence[Record], language: str = ENGLISH) -> dict[str, float]:
    """Returns the sample's size and its means per article.

    `first_sentence_overlap` is the number of the headline's words that occur in the article's first sentence.
    """
    articles = [split_sentences(record.article, language) for record in sample]
    headlines = [words(fold(record.headline, language)) for record in sample]
    openings = [set(words(fold(sentences[0], language))) if sentences else set() for sentences in articles]
    overlap = sum(
        word in opening for headline, opening in zip(headlines, openings, strict=True) for word in headline
    )
    return {
        "sample": len(sample),
        "article_words": round(sum(len(record.article.split()) for record in sample) / len(sample), 2),
        "headline_words": round(sum(map(len, headlines)) / len(sample), 2),
        "first_sentence_overlap": round(overlap / len(sample), 2),
        "one_sentence_share": round(sum(len(sentences) <= 1 for sentences in articles) / len(sample), 4),
    }
