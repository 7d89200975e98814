"""Numbers, names and quotations in a headline that its article lacks.

These checks compare words, not claims: a number from the article in the wrong role passes.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence

from kh_jax.text.languages import ENGLISH, stem
from kh_jax.text.names import initials, name_parts, root
from kh_jax.text.numbers import Number, find_numbers
from kh_jax.text.quotations import quotations
from kh_jax.text.words import content_words, fold, is_stop_word, word_spans, words

# Mostly not counts: "no one", "first look", "second thoughts".
_IDIOMS = frozenset({"one", "first", "second"})
# Written in capitals, but not names.
_PLAIN_ACRONYMS = frozenset({"TV", "CEO", "MP", "MPs", "PM", "OK"})


def faithfulness_metrics(headlines: Sequence[Sequence[str]], articles: Sequence[str]) -> dict[str, float]:
    """The shares of all headlines, from 0 to 100, with an "unsupported_number", an "unsupported_name", and
    either ("unsupported")."""
    flags = [
        (bool(unsupported_numbers(headline, article)), bool(unsupported_names(headline, article)))
        for group, article in zip(headlines, articles, strict=True)
        for headline in group
    ]
    share = 100 / max(len(flags), 1)
    return {
        "unsupported": share * sum(map(any, flags)),
        "unsupported_number": share * sum(number for number, _ in flags),
        "unsupported_name": share * sum(name for _, name in flags),
    }


def unsupported_numbers(headline: str, article: str) -> list[str]:
    """The headline's numbers, as written, that the article gives in no spelling, or only with another sign,
    unit or currency. A headline may leave the unit out. A rounded number counts as missing."""
    numbers = [number for number in find_numbers(headline) if number.text.lower() not in _IDIOMS]
    known = _numbers_of(article) if numbers else []
    faults: dict[str, str] = {}
    for _, readings in itertools.groupby(numbers, lambda number: number.full):
        # A range's first number has two readings, and either will do.
        own = list(readings)
        equal = [(number, other) for number in own for other in known if _same_amount(number, other)]
        if not any(_same_measure(*pair) for pair in equal):
            faults[own[0].full] = own[0].full if equal or own[0].face < 0 else own[0].text
    return list(dict.fromkeys(faults.values()))


_numbers_of = functools.lru_cache(8)(find_numbers)


def _same_amount(number: Number, other: Number) -> bool:
    # The letter in "100m" or "4K" may be a unit and not a scale.
    amounts = {number.value, number.face} if len(number.text) == len(number.digits) + 1 else {number.value}
    return not amounts.isdisjoint((other.face, other.value))


def _same_measure(number: Number, other: Number) -> bool:
    """A figure that stands alone, as in a table, may measure anything. "5 million people" are no dollars."""
    if not number.measure or other.measure:
        return number.measure in ("", other.measure)
    return not other.next_word or is_stop_word(other.next_word) or other.next_word in ("vs", "m")


def unsupported_quotations(headline: str, article: str) -> list[str]:
    """The headline's quotations whose words do not stand, in that order, in a quotation of the article. So a
    reporter's words put in someone's mouth count as invented."""
    wanted = [quoted for quoted in quotations(headline) if words(quoted)]
    said = [_bare(quoted) for quoted in quotations(article)] if wanted else []
    return [quoted for quoted in wanted if not any(_bare(quoted) in own for own in said)]


def _bare(text: str) -> str:
    return f" {' '.join(fold(word) for word in words(text))} "


def is_supported(headline: str, article: str, least: float, language: str = ENGLISH) -> bool:
    """Whether the article has the headline's numbers and quotations, and `least` of its content words."""
    own = content_stems(headline, language)
    # Stemming a whole article is slow, so words that begin unlike any of the headline's are left out.
    starts = tuple(each[:2] for each in (*own, *content_words(headline, language)))
    near = [
        each for each in set(article.split()) if not each.isalpha() or fold(each, language).startswith(starts)
    ]
    known = content_stems(" ".join(near) if language == ENGLISH else article, language)
    return len(own & known) >= least * len(own) and not (
        unsupported_numbers(headline, article) or unsupported_quotations(headline, article)
    )


def content_stems(text: str, language: str = ENGLISH) -> set[str]:
    return {stem(word, language) for word in content_words(text, language)}


def article_numbers(article: str) -> set[str]:
    """The runs of digits, with their inner commas and points, that a headline may use.

    "twelve" gives "12"; "1,200" also gives "1200"; "2,500,000" also gives "2.5", for "2.5 million".
    """
    spellings = set(re.findall(r"\d+(?:[.,]\d+)*", article))
    for number in find_numbers(article):
        amounts = {abs(number.face), abs(number.value)}
        if abs(number.value) >= 10_000:
            in_scale = abs(number.value) / 1000 ** min(number.value.adjusted() // 3, 4)
            if len(in_scale.normalize().as_tuple().digits) <= 3:
                amounts.add(in_scale)
        spellings.update(format(amount.normalize(), form) for amount in amounts for form in ("f", ",f"))
    return spellings


def unsupported_names(headline: str, article: str) -> list[str]:
    """The headline's names, as written, that the article has in no form.

    A name is a word whose capitals say that it is one. So none is found in an all-capitals or lower-case
    headline, and only such as "NASA" and "McAdam" at the start of a sentence or in Title Case. "Iran" is
    supported by "Iranian", and "US" by "U.S." or "United States".
    """
    names = list(_names(headline))
    if not names:
        return []
    written = name_parts(article)
    # In a cased article, "us" and "who" do not stand for "US" and "WHO".
    pronouns = () if article.islower() else ("us", "who")
    known = {root(name) for name in [*written, *initials(article)] if name not in pronouns}
    acronyms = {name.replace(".", "") for name in written if name.isupper()}
    spelled_out = {
        word for letters, name in initials(headline).items() if letters in acronyms for word in name
    }
    return list(dict.fromkeys(name for name in names if root(name) not in known and name not in spelled_out))


def _names(headline: str) -> Iterator[str]:
    if sum(map(str.isupper, headline)) > sum(map(str.islower, headline)):
        return
    spans = word_spans(headline)
    title_case = not any(
        word.islower() and word.isalpha() and len(word) > 2 and not is_stop_word(word)
        for word in words(headline)
    )
    previous_end = 0
    for start, end in spans:
        gap = headline[previous_end:start]
        opens = previous_end == 0 or bool(re.search(r"[.:!?|;–—(\[]|\s-|[\"'“‘]$", gap))
        previous_end = end
        for position, part in enumerate(name_parts(headline[start:end])):
            letters = part.replace(".", "")
            if len(letters) < 2 or not letters.isalpha() or letters.islower() or letters in _PLAIN_ACRONYMS:
                continue
            plain_capital = letters[0].isupper() and not (title_case or (opens and position == 0))
            if any(map(str.isupper, letters[1:])) or (plain_capital and not is_stop_word(part)):
                yield part
