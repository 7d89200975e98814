"""Numbers, names and quotations in a headline that its article lacks.

These checks compare words, not claims: a number from the article in the wrong role passes.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence

from kh_jax.text.languages import ENGLISH, stem
from kh_jax.text.names import find_acronyms, name_parts, name_root
from kh_jax.text.numbers import Number, find_numbers
from kh_jax.text.quotations import quotations
from kh_jax.text.words import content_words, fold, is_stop_word, word_spans, words

# These words are not checked, as they seldom state a quantity: "no one", "first look", "second thoughts".
_IDIOMS = frozenset({"one", "first", "second"})
# Written in capitals, but not names.
_PLAIN_ACRONYMS = frozenset({"TV", "CEO", "MP", "MPs", "PM", "OK"})


def faithfulness_metrics(headlines: Sequence[Sequence[str]], articles: Sequence[str]) -> dict[str, float]:
    """Measures how often headlines have a number or a name that their article lacks.

    Args:
        headlines: a list of headlines for each article.
        articles: the articles' texts.

    Returns:
        Percentages of all headlines: "unsupported_number", "unsupported_name", and "unsupported" for either.
    """
    flags = [
        (bool(unsupported_numbers(headline, article)), bool(unsupported_names(headline, article)))
        for group, article in zip(headlines, articles, strict=True)
        for headline in group
    ]
    percent_each = 100 / max(len(flags), 1)
    return {
        "unsupported": percent_each * sum(map(any, flags)),
        "unsupported_number": percent_each * sum(number for number, _ in flags),
        "unsupported_name": percent_each * sum(name for _, name in flags),
    }


def unsupported_numbers(headline: str, article: str) -> list[str]:
    """Returns the headline's numbers that the article does not support, as the headline writes them.

    A number is supported if the article has it in any spelling, with the same sign, unit and currency. The
    headline may leave the unit out. A rounded number is unsupported.

    Args:
        headline: the text to check.
        article: the text to check it against.
    """
    numbers = [number for number in find_numbers(headline) if number.text.lower() not in _IDIOMS]
    in_article = _numbers_of(article) if numbers else []
    unsupported: dict[str, str] = {}
    # In "-$1.5 million", `full` is all of it, `text` is "1.5 million", `digits` is "1.5" and `face` is -1.5.
    for _, group in itertools.groupby(numbers, lambda number: number.full):
        # The first number of "5 to 6 million" can be read as 5 or as 5 million, and either may match.
        readings = list(group)
        equal = [
            (number, other) for number in readings for other in in_article if _same_amount(number, other)
        ]
        if not any(_same_measure(*pair) for pair in equal):
            unsupported[readings[0].full] = (
                readings[0].full if equal or readings[0].face < 0 else readings[0].text
            )
    return list(dict.fromkeys(unsupported.values()))


_numbers_of = functools.lru_cache(8)(find_numbers)


def _same_amount(number: Number, other: Number) -> bool:
    # The letter in "100m" or "4K" may be a unit and not a scale, so the value without the scale (`face`) may
    # match too.
    amounts = {number.value, number.face} if len(number.text) == len(number.digits) + 1 else {number.value}
    return not amounts.isdisjoint((other.face, other.value))


def _same_measure(number: Number, other: Number) -> bool:
    """Whether the headline's `number` has a unit or currency that agrees with the article's `other`.

    A bare figure in the article, as in a table, agrees with any unit. One that counts something does not, so
    "5 million people" does not support "$5 million".
    """
    if not number.measure or other.measure:
        return number.measure in ("", other.measure)
    # Neither "vs", as in "12 vs 9", nor "m", as in "100 m", is something that the figure counts.
    return not other.next_word or is_stop_word(other.next_word) or other.next_word in ("vs", "m")


def unsupported_quotations(headline: str, article: str) -> list[str]:
    """Returns the headline's quotations that are not, word for word, part of a quotation in the article.

    Words that are in the article, but not inside quotation marks there, do not support a quotation.
    """
    in_headline = [quoted for quoted in quotations(headline) if words(quoted)]
    in_article = [_normalized_words(quoted) for quoted in quotations(article)] if in_headline else []
    return [
        quoted
        for quoted in in_headline
        if not any(_normalized_words(quoted) in source for source in in_article)
    ]


def _normalized_words(text: str) -> str:
    return f" {' '.join(fold(word) for word in words(text))} "


def is_supported(headline: str, article: str, min_overlap: float, language: str = ENGLISH) -> bool:
    """Whether the article has the headline's numbers and quotations, and enough of its content words."""
    stems = content_stems(headline, language)
    # Stemming a whole article is slow, so words whose first two letters match no headline word are skipped.
    prefixes = tuple(word[:2] for word in (*stems, *content_words(headline, language)))
    candidates = [
        word
        for word in set(article.split())
        if not word.isalpha() or fold(word, language).startswith(prefixes)
    ]
    article_stems = content_stems(" ".join(candidates) if language == ENGLISH else article, language)
    return len(stems & article_stems) >= min_overlap * len(stems) and not (
        unsupported_numbers(headline, article) or unsupported_quotations(headline, article)
    )


def content_stems(text: str, language: str = ENGLISH) -> set[str]:
    return {stem(word, language) for word in content_words(text, language)}


def article_numbers(article: str) -> set[str]:
    """Returns the spellings in digits of the article's numbers, which a headline is allowed to use.

    "twelve" gives "12"; "1,200" also gives "1200"; "2,500,000" also gives "2.5", for "2.5 million".
    """
    spellings = set(re.findall(r"\d+(?:[.,]\d+)*", article))
    for number in find_numbers(article):
        amounts = {abs(number.face), abs(number.value)}
        if abs(number.value) >= 10_000:
            mantissa = abs(number.value) / 1000 ** min(number.value.adjusted() // 3, 4)
            if len(mantissa.normalize().as_tuple().digits) <= 3:
                amounts.add(mantissa)
        spellings.update(format(amount.normalize(), form) for amount in amounts for form in ("f", ",f"))
    return spellings


def unsupported_names(headline: str, article: str) -> list[str]:
    """Returns the headline's names that the article does not have in any form, as the headline writes them.

    Names are detected by their capitals. So none is found in an all-capitals or lower-case headline. At the
    start of a sentence or in Title Case, only words with inner capitals count, such as "NASA" and "McAdam".
    "Iran" is supported by "Iranian", and "US" by "U.S." or "United States".

    Args:
        headline: the text to check.
        article: the text to check it against.
    """
    names = list(_names(headline))
    if not names:
        return []
    article_names = name_parts(article)
    # In a cased article, "us" and "who" do not stand for "US" and "WHO".
    pronouns = () if article.islower() else ("us", "who")
    known = {name_root(name) for name in [*article_names, *find_acronyms(article)] if name not in pronouns}
    acronyms = {name.replace(".", "") for name in article_names if name.isupper()}
    spelled_out = {
        word for letters, name in find_acronyms(headline).items() if letters in acronyms for word in name
    }
    return list(
        dict.fromkeys(name for name in names if name_root(name) not in known and name not in spelled_out)
    )


def _names(headline: str) -> Iterator[str]:
    if sum(map(str.isupper, headline)) > sum(map(str.islower, headline)):
        return
    title_case = not any(
        word.islower() and word.isalpha() and len(word) > 2 and not is_stop_word(word)
        for word in words(headline)
    )
    previous_end = 0
    for start, end in word_spans(headline):
        gap = headline[previous_end:start]
        starts_sentence = previous_end == 0 or bool(re.search(r"[.:!?|;–—(\[]|\s-|[\"'“‘]$", gap))
        previous_end = end
        for position, part in enumerate(name_parts(headline[start:end])):
            letters = part.replace(".", "")
            if len(letters) < 2 or not letters.isalpha() or letters.islower() or letters in _PLAIN_ACRONYMS:
                continue
            plain_capital = letters[0].isupper() and not (title_case or (starts_sentence and position == 0))
            if any(map(str.isupper, letters[1:])) or (plain_capital and not is_stop_word(part)):
                yield part
