"""Splits text into words, normalises them for comparison, and finds phrases.

A word is what a reader would count as one: "U.S.", "won't", "4.5%", "1,200" and "Coca-Cola" are one each.
"""

import functools
import unicodedata
from collections.abc import Iterator

import regex

from kh_jax.text.languages import ENGLISH, listed_stop_words

# Initials such as "U.S.", or a run of letters and digits.
_RUN = r"(?:(?:\p{L}\.){2,}(?![\p{L}\p{N}])|[[\p{L}\p{N}]--\p{Han}][[\p{L}\p{N}\p{M}]--\p{Han}]*)"
# What joins two runs into one word: a hyphen, apostrophe, dot or "&", or one of ",:/" between digits. Persian
# also writes the zero-width non-joiner (U+200C) inside words, and Sinhala the joiner (U+200D).
_JOINER = r"(?:[-‐‑'’.&]|[\u200c\u200d]+|(?<=\d)[,:/](?=\d))"
# Joined runs, with any currency sign or "%". Chinese has no spaces, so each ideograph is a word, as for BERT.
_ANY_WORD = rf"\p{{Han}}|(?:\p{{Sc}}(?=\d))?{_RUN}(?:{_JOINER}{_RUN})*(?:(?<=\d)%)?"
_WORD = regex.compile(rf"[A-Za-z]++(?= )|{_ANY_WORD}", regex.V1)  # The first branch only saves time.
_AROUND_WORDS = regex.compile(f"({_WORD.pattern})", regex.V1)
# The parts of a word that `fold` has normalised: "l'" and "europe", "iran" and "'s", "$" and "5", or "coca"
# and "cola".
_WORD_PART = regex.compile(r"^(?:[cdjlmnst]|qu)'(?=\p{L}{3})|'s$|[\p{Sc}%]|(?:(?!'s$)[^-\p{Sc}%])+")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_SPACED_WORD = regex.compile(rf"(?:[{_UNSPACED}]\p{{P}}*|[^\s{_UNSPACED}]+)\s*")
_ACCENT = regex.compile("[\u0300-\u036f]")
_PLAIN_MARKS = str.maketrans("’‘‐‑“”", "''--\"\"")
# Joiners, soft hyphens and direction marks. A zero-width space stays, since it separates words.
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}--\u200b]", regex.V1)
# Turkish and Azerbaijani pair "I" with "ı", and "İ" with "i".
_DOTLESS_I = ("tr", "az")

# The English stop words. "us" is left out because in news it is mostly the country.
STOP_WORDS = frozenset(
    """
    a about above across after again against all along already also although always am amid among an and
    another any are aren't around as at be because been before behind being below between both but by can
    can't cannot could couldn't despite did didn't do does doesn't doing don't down during each either else
    even ever every few for from further had hadn't has hasn't have haven't having he he'd he'll he's her
    here hers herself him himself his how however i i'd i'll i'm i've if in into is isn't it it's its itself
    just many may me might more most much must my myself neither no nor not now of off on once only onto or
    other our ours ourselves out over own per said same say saying says shall she she'd she'll she's should
    shouldn't since so some still such than that that's the their theirs them themselves then there there's
    these they they'd they'll they're they've this those though through to too toward towards under until up
    upon very via was wasn't we we'd we'll we're we've were weren't what what's when where whether which
    while who who's whom whose why will with within without won't would wouldn't yet you you'd you'll you're
    you've your yours yourself
    """.split()  # noqa: SIM905
)
_NAMES_LIKE_STOP_WORDS = frozenset({"May", "WHO"})


def words(text: str) -> list[str]:
    """The words of `text`, as written."""
    return _WORD.findall(text)


def spaced_words(text: str) -> list[str]:
    """Splits after each run of white space, and after each Chinese or Japanese character."""
    return _SPACED_WORD.findall(text)


def word_spans(text: str) -> list[tuple[int, int]]:
    """Where each word starts and ends, in characters."""
    # `concurrent=False` keeps the GIL. Releasing it at each word would take a fifth of the time.
    return [match.span() for match in _WORD.finditer(text, concurrent=False)]


def gaps_and_words(text: str) -> list[str]:
    """Splits the text into [gap, word, gap, ..., word, gap]. The first and last gap may be empty.

    Over a whole article, this is faster than slicing at `word_spans`.
    """
    return _AROUND_WORDS.split(text, concurrent=False)


def lower(text: str, language: str = ENGLISH) -> str:
    """`str.lower` by the rules of the language: in Turkish, "IŞIK" is "ışık"."""
    text = text.replace("İ", "i")
    return (text.replace("I", "ı") if language in _DOTLESS_I else text).lower()


def upper(text: str, language: str = ENGLISH) -> str:
    """`str.upper` by the rules of the language: in Turkish, "i" becomes "İ"."""
    return (text.replace("i", "İ") if language in _DOTLESS_I else text).upper()


def casefold(text: str, language: str = ENGLISH) -> str:
    """Normalises text for scoring: lower case, no invisible characters, and ASCII quotation marks and
    hyphens.

    Letters keep their accents, except for the Greek stress mark, which is not written on capitals.
    """
    if text.isascii():
        return lower(text, language)
    text = lower(unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)), language).casefold()
    if language == "el":
        text = unicodedata.normalize("NFD", text).replace("\u0301", "")
    return unicodedata.normalize("NFC", text).translate(_PLAIN_MARKS)


def unaccented(text: str) -> str:
    """Returns the text in lower case, without accents, and with ASCII quotation marks and hyphens."""
    return _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(_PLAIN_MARKS)


def fold(text: str, language: str = ENGLISH) -> str:
    """Normalises text for matching words.

    English writes names with or without accents, so they are removed, and "ı" counts as "i". In other
    languages an accent makes a different word, and this is the same as `casefold`.
    """
    if language != ENGLISH:
        return casefold(text, language)
    return text.lower() if text.isascii() else unaccented(text).replace("ı", "i")


def stop_words(language: str = ENGLISH) -> frozenset[str]:
    return STOP_WORDS if language == ENGLISH else listed_stop_words(language)


def is_stop_word(word: str, language: str = ENGLISH) -> bool:
    lowered = lower(word, language).replace("’", "'")
    if language == ENGLISH:
        return lowered in STOP_WORDS and word not in _NAMES_LIKE_STOP_WORDS
    listed = listed_stop_words(language)
    return lowered in listed or all(part in listed for part in lowered.split("'"))  # As in "qu'il".


def content_words(text: str, language: str = ENGLISH) -> list[str]:
    """Returns the folded `word_parts` of the text, without stop words, "%" and currency signs."""
    folded = _folded_stop_words(language)
    parts = (part for part, _, _ in word_parts(text, language))
    return [part for part in parts if part[0].isalnum() and part.rstrip("'") not in folded]


@functools.cache
def _folded_stop_words(language: str) -> frozenset[str]:
    return frozenset(fold(word, language) for word in stop_words(language))


def is_plain_gap(gap: str) -> bool:
    """Whether a phrase may span `gap`, the text between two words: no punctuation and no blank line."""
    return gap == " " or (not gap.strip() and gap.count("\n") < 2)


def phrase_positions(
    text: str, spans: list[tuple[int, int]], language: str = ENGLISH
) -> Iterator[tuple[int, int]]:
    """Yields the indices of the first and last word of each candidate phrase. `spans` is `word_spans(text)`.

    A candidate has 1 to 4 words, no stop word at either end, and no punctuation inside.
    """
    starts: list[int] = []
    previous_end = 0
    for last, (start, end) in enumerate(spans):
        if not is_plain_gap(text[previous_end:start]):
            starts = []
        previous_end = end
        if not is_stop_word(text[start:end], language):
            starts = [first for first in starts if last - first < 4] + [last]
            for first in starts:
                yield first, last


def word_parts(text: str, language: str = ENGLISH) -> list[tuple[str, int, int]]:
    """Returns (part, start, end) for each part of each folded word. The offsets are those of the whole word.

    Words are split at hyphens, possessives, French elisions, `%` and currency signs.
    """
    return [
        (part, match.start(), match.end())
        for match in _WORD.finditer(text)
        for word in [fold(match[0], language)]
        for part in ([word] if word.isalnum() else _WORD_PART.findall(word))
    ]


def find_phrase(
    text: str, phrase: str, language: str = ENGLISH, *, skip_stop_words: bool = False
) -> tuple[int, int] | None:
    """Returns the character offsets of the first occurrence of `phrase` as whole words, in any case, or None.

    "Iran" is found in "Iran's" and "Iran-backed", but "won" not in "won't", nor "4" in "4.5". The text may
    have punctuation between two words only where the phrase has some. `skip_stop_words` lets "10 wanted"
    match "10 most wanted".
    """
    phrase_parts = word_parts(phrase, language)
    if not phrase_parts:
        return None
    text_parts = word_parts(text, language)
    for first, (part, start, end) in enumerate(text_parts):
        if part != phrase_parts[0][0]:
            continue
        num_matched = 1
        for position in range(first + 1, len(text_parts)):
            if num_matched == len(phrase_parts):
                break
            part, part_start, part_end = text_parts[position]
            phrase_gap = phrase[phrase_parts[num_matched - 1][2] : phrase_parts[num_matched][1]]
            if is_plain_gap(phrase_gap) and not is_plain_gap(text[end:part_start]):
                break
            if part == phrase_parts[num_matched][0]:
                num_matched += 1
            elif not (skip_stop_words and (part in _folded_stop_words(language) or part == "'s")):
                break
            end = part_end
        if num_matched == len(phrase_parts):
            return start, end
    return None


def contains_phrase(text: str, phrase: str, language: str = ENGLISH) -> bool:
    """Whether `text` holds `phrase` as whole words, in any case. See `find_phrase`."""
    return find_phrase(text, phrase, language) is not None
