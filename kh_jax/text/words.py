"""Words as a reader counts them: "U.S.", "won't", "4.5%", "1,200" and "Coca-Cola" are one each."""

import functools
import unicodedata
from collections.abc import Iterator

import regex

from kh_jax.text.languages import ENGLISH, listed_stop_words

# Chinese is written without spaces, so each ideograph is a word, as it is for BERT.
_RUN = r"(?:(?:\p{L}\.){2,}(?![\p{L}\p{N}])|[[\p{L}\p{N}]--\p{Han}][[\p{L}\p{N}\p{M}]--\p{Han}]*)"
# Persian writes the zero-width non-joiner (U+200C) inside words, and Sinhala the joiner (U+200D).
_JOINER = r"(?:[-‐‑'’.&]|[\u200c\u200d]+|(?<=\d)[,:/](?=\d))"
_ANY_WORD = rf"\p{{Han}}|(?:\p{{Sc}}(?=\d))?{_RUN}(?:{_JOINER}{_RUN})*(?:(?<=\d)%)?"
_WORD = regex.compile(rf"[A-Za-z]++(?= )|{_ANY_WORD}", regex.V1)  # The first branch only saves time.
_AROUND_WORDS = regex.compile(f"({_WORD.pattern})", regex.V1)
_PART = regex.compile(r"^(?:[cdjlmnst]|qu)'(?=\p{L}{3})|'s$|[\p{Sc}%]|(?:(?!'s$)[^-\p{Sc}%])+")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_SPACED = regex.compile(rf"(?:[{_UNSPACED}]\p{{P}}*|[^\s{_UNSPACED}]+)\s*")
_ACCENT = regex.compile("[\u0300-\u036f]")
_PLAIN_MARKS = str.maketrans("’‘‐‑“”", "''--\"\"")
# Joiners, soft hyphens and direction marks. A zero-width space stays, since it separates words.
_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}--\u200b]", regex.V1)
# Turkish and Azerbaijani pair "I" with "ı", and "İ" with "i".
_DOTLESS_I = ("tr", "az")

# English. "us" is left out because in news it is mostly the country.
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
    """Runs between spaces, each with the space after it. In Chinese and Japanese, each character is one."""
    return _SPACED.findall(text)


def word_spans(text: str) -> list[tuple[int, int]]:
    """Where each word starts and ends, in characters."""
    # Giving up Python's lock at each word would take a fifth of the time.
    return [match.span() for match in _WORD.finditer(text, concurrent=False)]


def gaps_and_words(text: str) -> list[str]:
    """The text cut into a gap, a word, a gap and so on. It begins and ends with a gap, which may be empty.
    Over a whole article, this is faster than slicing at `word_spans`."""
    return _AROUND_WORDS.split(text, concurrent=False)


def lower(text: str, language: str = ENGLISH) -> str:
    """`str.lower` by the rules of the language: in Turkish, "IŞIK" is "ışık"."""
    text = text.replace("İ", "i")
    return (text.replace("I", "ı") if language in _DOTLESS_I else text).lower()


def upper(text: str, language: str = ENGLISH) -> str:
    """`str.upper` by the rules of the language: in Turkish, "i" becomes "İ"."""
    return (text.replace("i", "İ") if language in _DOTLESS_I else text).upper()


def casefold(text: str, language: str = ENGLISH) -> str:
    """The form in which text is scored: one case, no invisible characters, plain quotation marks and hyphens.
    Letters keep their accents, except for the stress mark of Greek, which capitals do not carry."""
    if text.isascii():
        return lower(text, language)
    text = lower(unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)), language).casefold()
    if language == "el":
        text = unicodedata.normalize("NFD", text).replace("\u0301", "")
    return unicodedata.normalize("NFC", text).translate(_PLAIN_MARKS)


def unaccented(text: str) -> str:
    """Lower case, no accents, plain quotation marks and hyphens."""
    return _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(_PLAIN_MARKS)


def fold(text: str, language: str = ENGLISH) -> str:
    """The form in which words are matched. English writes a name with or without its accents, so it loses
    them, and "ı" counts as "i". Elsewhere an accent makes another word, and this is `casefold`."""
    if language != ENGLISH:
        return casefold(text, language)
    return text.lower() if text.isascii() else unaccented(text).replace("ı", "i")


def stop_words(language: str = ENGLISH) -> frozenset[str]:
    return STOP_WORDS if language == ENGLISH else listed_stop_words(language)


def is_stop_word(word: str, language: str = ENGLISH) -> bool:
    plain = lower(word, language).replace("’", "'")
    if language == ENGLISH:
        return plain in STOP_WORDS and word not in _NAMES_LIKE_STOP_WORDS
    listed = listed_stop_words(language)
    return plain in listed or all(part in listed for part in plain.split("'"))  # As in "qu'il".


def content_words(text: str, language: str = ENGLISH) -> list[str]:
    """Folded, and cut as by `word_parts`."""
    folded = _folded_stop_words(language)
    parts = (part for part, _, _ in word_parts(text, language))
    return [part for part in parts if part[0].isalnum() and part.rstrip("'") not in folded]


@functools.cache
def _folded_stop_words(language: str) -> frozenset[str]:
    return frozenset(fold(word, language) for word in stop_words(language))


def is_plain_gap(gap: str) -> bool:
    """Whether a phrase may run over what stands between two words: no punctuation, no blank line."""
    return gap == " " or (not gap.strip() and gap.count("\n") < 2)


def phrase_positions(
    text: str, spans: list[tuple[int, int]], language: str = ENGLISH
) -> Iterator[tuple[int, int]]:
    """Yields the first and last word of each run of 1 to 4 words with no stop word at either end and no
    punctuation inside. `spans` is `word_spans(text)`."""
    starts: list[int] = []
    previous_end = 0
    for last, (start, end) in enumerate(spans):
        if not is_plain_gap(text[previous_end:start]):
            starts = []
        previous_end = end
        if not is_stop_word(text[start:end], language):
            starts = [first for first in starts if last - first < 4]
            starts.append(last)
            for first in starts:
                yield first, last


def word_parts(text: str, language: str = ENGLISH) -> list[tuple[str, int, int]]:
    """Folded words, cut at hyphens, possessives, French elisions, `%` and currency signs, each with its
    word's span."""
    return [
        (part, match.start(), match.end())
        for match in _WORD.finditer(text)
        for word in [fold(match[0], language)]
        for part in ([word] if word.isalnum() else _PART.findall(word))
    ]


def find_phrase(
    text: str, phrase: str, language: str = ENGLISH, *, skip_stop_words: bool = False
) -> tuple[int, int] | None:
    """The characters of the first whole words of `text` that hold `phrase`, in any case.

    "Iran" is found in "Iran's" and "Iran-backed", but "won" not in "won't", nor "4" in "4.5". Punctuation may
    stand between two words only where the phrase has some. `skip_stop_words` lets "10 wanted" match
    "10 most wanted".
    """
    wanted = word_parts(phrase, language)
    if not wanted:
        return None
    found = word_parts(text, language)
    for first, (part, start, end) in enumerate(found):
        if part != wanted[0][0]:
            continue
        matched = 1
        for position in range(first + 1, len(found)):
            if matched == len(wanted):
                break
            part, part_start, part_end = found[position]
            own_gap = phrase[wanted[matched - 1][2] : wanted[matched][1]]
            if is_plain_gap(own_gap) and not is_plain_gap(text[end:part_start]):
                break
            if part == wanted[matched][0]:
                matched += 1
            elif not (skip_stop_words and (part in _folded_stop_words(language) or part == "'s")):
                break
            end = part_end
        if matched == len(wanted):
            return start, end
    return None


def contains_phrase(text: str, phrase: str, language: str = ENGLISH) -> bool:
    """Whether `text` holds `phrase` as whole words, in any case. See `find_phrase`."""
    return find_phrase(text, phrase, language) is not None
