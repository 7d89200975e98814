"""The papers' rules for which articles to train on. Each returns why a record fails, or None."""

import re
from collections.abc import Callable

from kh_jax.reading.record import Record
from kh_jax.text.languages import ENGLISH
from kh_jax.text.sentences import split_sentences
from kh_jax.text.words import find_phrase, fold, word_parts

_TOKEN = re.compile(r"\w+(?:[-.,]\w+)*|\S")
_DUC_MONTHS = re.compile(r"(APW|NYT)(_ENG_)?1998(10|11|12)")
_NOT_A_HEADLINE = re.compile(
    r"[?()\[\]]|\s[-–—_:]+\s|\b(?:by|byline|update[sd]?|recasts|corrects|adds|inserts|edits|recaps|grafs?|"
    r"writethru|retransmitting|undated|dateline|embargo(?:ed)?|urgent|attention|adv\d+|gmt)\b",
    re.IGNORECASE,
)


def _outside(what: str, count: int, low: int, high: int, unit: str = "words") -> str | None:
    return None if low <= count <= high else f"{what} is not {low} to {high} {unit} long"


def _holds(text: str, phrase: str, language: str) -> bool:
    """Whole words in order, with only stop words between: a query's phrase has lost its stop words."""
    parts = [part for part, _, _ in word_parts(phrase, language)]
    return any(
        all(part in folded for part in parts)
        and find_phrase(paragraph, phrase, language, skip_stop_words=True)
        for paragraph in text.split("\n\n")
        for folded in [fold(paragraph, language)]
    )


def misalignment(record: Record, language: str = ENGLISH) -> str | None:
    if record.keyphrases and not _holds(record.article, record.keyphrases[0], language):
        return "keyphrase is not in the article"
    if record.keyphrases and not _holds(record.headline, record.keyphrases[0], language):
        return "keyphrase is not in the headline"
    return None


def keyaware_lengths(record: Record) -> str | None:
    article, headline = len(record.article.split()), len(record.headline.split())
    return _outside("article", article, 100, 600) or _outside("headline", headline, 3, 20)


def keyaware(record: Record) -> str | None:
    """Liu et al. 2020."""
    return misalignment(record) or keyaware_lengths(record)


def nyt(record: Record) -> str | None:
    """Tan, Wan and Xiao 2017."""
    article, headline = len(record.article.split()), len(record.headline.split())
    return _outside("article", article, 20, 2000) or _outside("headline", headline, 3, 15)


def rush(record: Record) -> str | None:
    """Rush et al. 2015. It judges the first sentence, and the whole article is kept."""
    if _DUC_MONTHS.match(record.id):
        return "from a month that DUC-2004 draws on"
    sentence = _TOKEN.findall(first_sentence(record.article).lower())
    headline = _TOKEN.findall(record.headline.lower())
    if "." not in sentence:
        return "first sentence has no full stop"
    if _NOT_A_HEADLINE.search(record.headline):
        return "headline has a question, byline or editorial mark"
    if not any(len(word) > 3 for word in set(headline) & set(sentence)):
        return "headline shares no word with the first sentence"
    return _outside("first sentence", len(sentence), 11, 99, "tokens") or _outside(
        "headline", len(headline), 4, 49, "tokens"
    )


def first_sentence(article: str) -> str:
    return next(iter(split_sentences(article[:3000])), "")


FILTERS: dict[str, Callable[[Record], str | None]] = {
    "none": lambda record: None,
    "keyaware": keyaware,
    "nyt": nyt,
    "rush": rush,
}
