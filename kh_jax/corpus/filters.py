"""The filters with which published papers chose their training articles.

Each filter returns the reason to drop a record, or None to keep it.
"""

import re
from collections.abc import Callable

from kh_jax.reading.record import Record
from kh_jax.text.languages import ENGLISH
from kh_jax.text.sentences import split_sentences
from kh_jax.text.words import find_phrase, fold, word_parts

# A word or number such as "well-known" or "1,200.5", or a single punctuation mark.
_TOKEN = re.compile(r"\w+(?:[-.,]\w+)*|\S")
# Gigaword ids from the months of DUC-2004's articles, such as "APW_ENG_19981016.0240".
_DUC_MONTHS = re.compile(r"(APW|NYT)(_ENG_)?1998(10|11|12)")
# A question mark, a bracket, a dash or colon between spaces, or a newswire's note such as "URGENT" or "by".
_NOT_A_HEADLINE = re.compile(
    r"[?()\[\]]|\s[-–—_:]+\s|\b(?:by|byline|update[sd]?|recasts|corrects|adds|inserts|edits|recaps|grafs?|"
    r"writethru|retransmitting|undated|dateline|embargo(?:ed)?|urgent|attention|adv\d+|gmt)\b",
    re.IGNORECASE,
)


def _length_problem(what: str, count: int, low: int, high: int, unit: str = "words") -> str | None:
    return None if low <= count <= high else f"{what} is not {low} to {high} {unit} long"


def _contains_keyphrase(text: str, phrase: str, language: str) -> bool:
    """Whether a paragraph of `text` has the words of `phrase` in order, with only stop words between them.

    Stop words are allowed because they were removed from phrases that were mined from queries.
    """
    parts = [part for part, _, _ in word_parts(phrase, language)]
    return any(
        all(part in folded for part in parts)
        and find_phrase(paragraph, phrase, language, skip_stop_words=True)
        for paragraph in text.split("\n\n")
        for folded in [fold(paragraph, language)]
    )


def misalignment(record: Record, language: str = ENGLISH) -> str | None:
    """Drops a record whose first keyphrase is missing from its article or its headline."""
    if record.keyphrases and not _contains_keyphrase(record.article, record.keyphrases[0], language):
        return "keyphrase is not in the article"
    if record.keyphrases and not _contains_keyphrase(record.headline, record.keyphrases[0], language):
        return "keyphrase is not in the headline"
    return None


def keyaware_lengths(record: Record) -> str | None:
    article, headline = len(record.article.split()), len(record.headline.split())
    return _length_problem("article", article, 100, 600) or _length_problem("headline", headline, 3, 20)


def keyaware(record: Record) -> str | None:
    """The filter of Liu et al. (2020), for KeyAware News."""
    return misalignment(record) or keyaware_lengths(record)


def nyt(record: Record) -> str | None:
    """The filter of Tan, Wan and Xiao (2017), for the New York Times corpus."""
    article, headline = len(record.article.split()), len(record.headline.split())
    return _length_problem("article", article, 20, 2000) or _length_problem("headline", headline, 3, 15)


def rush(record: Record) -> str | None:
    """The filter of Rush et al. (2015), for Gigaword. It checks the first sentence, but cuts no article."""
    if _DUC_MONTHS.match(record.id):
        return "from a month that DUC-2004 draws on"
    first_sentence = next(iter(split_sentences(record.article[:3000])), "")
    sentence = _TOKEN.findall(first_sentence.lower())
    headline = _TOKEN.findall(record.headline.lower())
    if "." not in sentence:
        return "first sentence has no full stop"
    if _NOT_A_HEADLINE.search(record.headline):
        return "headline has a question, byline or editorial mark"
    if not any(len(word) > 3 for word in set(headline) & set(sentence)):
        return "headline shares no word with the first sentence"
    return _length_problem("first sentence", len(sentence), 11, 99, "tokens") or _length_problem(
        "headline", len(headline), 4, 49, "tokens"
    )


FILTERS: dict[str, Callable[[Record], str | None]] = {
    "none": lambda record: None,
    "keyaware": keyaware,
    "nyt": nyt,
    "rush": rush,
}
