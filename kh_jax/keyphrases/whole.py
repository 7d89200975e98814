"""Turns a finder's runs of words into whole names and noun phrases.

A finder may pick "New South", "Plans for a new" or "Labour leader Keir". A headline that must contain such a
piece is bent around it. So each run is replaced by the noun phrase of the article that it overlaps most:
"New South Wales", "new stadium", "Labour leader Keir Starmer".

Each word gets one letter for its kind, and patterns over those letters find the phrases. English kinds come
from Brill's tagger. In other languages only names are completed, where capitals show them.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Iterable, Iterator

from kh_jax.keyphrases.choose import standing_first
from kh_jax.text.languages import ENGLISH
from kh_jax.text.names import PARTICLES
from kh_jax.text.parts_of_speech import tags
from kh_jax.text.words import gaps_and_words, is_plain_gap, is_stop_word, words

# P is a word of a name, N a noun, A an adjective, D a number, and L what may link two words of a name. A
# space stands between the letters.
_NAME = re.compile(r"P(?:(?: L)* P)*")
_NOUN_PHRASE = re.compile(r"(?:[ADN] |P (?:(?:L )+(?=P))?){0,12}(?:N|P(?: D(?! [ADN]))?)")
_MOST_WORDS, _MOST_NAME_WORDS = 4, 6
_CAPITALISED_NOUNS = ("de", "lb")
_POSSESSIVE = re.compile(r"['’]s$")
_SHORTENED = re.compile(r"[A-Z]|St|Mt|Ft")
_DATES = frozenset(
    """
    monday tuesday wednesday thursday friday saturday sunday yesterday today tomorrow tonight
    january february march april may june july august september october november december
    """.split()  # noqa: SIM905
)
_PERIODS = re.compile(r"(?:morning|afternoon|evening|night|day|week|weekend|month|year|time)s?")
# Shortened titles, and plural ones, which belong to a list and not to its first name.
_TITLES = frozenset(
    """
    Mr Mrs Ms Dr Prof Rep Sen Gov Gen Lt Col Capt Sgt Rev
    Reps Sens Senators Representatives Congressmen Ministers Presidents
    """.split()  # noqa: SIM905
)


def whole_phrases(ranked: Iterable[str], article: str, language: str = ENGLISH) -> Iterator[str]:
    """The whole phrases, in the order of the runs that they stand for. A run that overlaps none is left out,
    unless no run overlaps any."""
    ranked, phrases = list(ranked), _Phrases(article, language)
    whole = filter(None, map(phrases.whole, ranked))
    first = next(whole, None)
    return standing_first(itertools.chain([first], whole) if first else ranked, language)


class _Phrases:
    def __init__(self, article: str, language: str) -> None:
        self._pieces, self._language = gaps_and_words(article), language
        self._words, self._is_shouted = self._pieces[1::2], article.isupper()
        self._places: dict[str, list[int]] = {}
        for place, word in enumerate(self._words):
            self._places.setdefault(word, []).append(place)
        # A clause is a stretch without punctuation. These are their first words, and then the article's end.
        joined = map(_is_joined, self._words, self._pieces[2:-1:2])
        self._starts = [
            0,
            *(place for place, is_joined in enumerate(joined, 1) if not is_joined),
            len(self._words),
        ]
        self._clause = functools.cache(self._parse)

    def whole(self, phrase: str) -> str | None:
        own = words(phrase)
        places = self._places.get(own[0], []) if own else []
        first = next((n for n in places if self._words[n : n + len(own)] == own), None)
        if first is None:  # SEQ2SEQ writes its phrases, so they need not stand in the article.
            return phrase
        number = bisect.bisect(self._starts, first) - 1
        start, (all_names, all_nouns) = self._starts[number], self._clause(number)
        run = range(first - start, first - start + len(own))
        names = [name for name in all_names if _overlap(name, run)]
        completed = range(min(n.start for n in (run, *names)), max(n.stop for n in (run, *names)))
        if self._language != ENGLISH:
            is_name = self._language not in _CAPITALISED_NOUNS and len(completed) <= _MOST_NAME_WORDS
            return self._text(start, completed) if is_name else phrase
        if completed == run and len(own) > 1 and self._is_own_name(own):
            return phrase
        nouns = [noun for noun in all_nouns if _overlap(noun, run)]
        if not nouns:
            return None
        chosen = max(reversed(nouns), key=lambda noun: _overlap(noun, run))
        if len(chosen) > _MOST_WORDS:
            inner = [name for name in names if _overlap(name, chosen)]
            chosen = max(inner, key=len) if inner else _ending(chosen, all_names)
        return _POSSESSIVE.sub("", self._text(start, chosen)) if len(chosen) <= _MOST_NAME_WORDS else None

    def _text(self, start: int, span: range) -> str:
        return " ".join("".join(self._pieces[2 * (start + span.start) + 1 : 2 * (start + span.stop)]).split())

    def _is_own_name(self, own: list[str]) -> bool:
        """Whether capitals alone make the run a name, as they do "Good Friday Agreement" and "Will Smith"."""
        is_title = own[0] in _TITLES or own[0].lower() in ("last", "next")
        return not (self._is_shouted or is_title) and all(word[0].isupper() for word in own)

    def _parse(self, number: int) -> tuple[list[range], list[range]]:
        """A clause's names and its noun phrases, counted from its first word."""
        start, stop = self._starts[number : number + 2]
        opens = not start or bool(re.search(r"[.!?:\n\"“‘]", self._pieces[2 * start]))
        clause = [word.lower() if self._is_shouted else word for word in self._words[start:stop]]
        kinds = " ".join(_kinds(clause, opens, self._language))
        return _spans(_NAME, kinds), _spans(_NOUN_PHRASE, kinds)


def _is_joined(word: str, gap: str) -> bool:
    return is_plain_gap(gap) or gap == " & " or (gap == ". " and bool(_SHORTENED.fullmatch(word)))


def _spans(pattern: re.Pattern[str], kinds: str) -> list[range]:
    return [range(match.start() // 2, match.end() // 2 + 1) for match in pattern.finditer(kinds)]


def _overlap(one: range, other: range) -> int:
    return len(range(max(one.start, other.start), min(one.stop, other.stop)))


def _ending(phrase: range, names: list[range]) -> range:
    """The last words of a long phrase, which begin at no name's middle."""
    start = phrase.stop - _MOST_WORDS
    for name in names:
        if name.start < start < name.stop:
            start = name.start if name.stop == phrase.stop else name.stop
    return range(start, phrase.stop)


def _kinds(clause: list[str], opens_sentence: bool, language: str) -> Iterator[str]:
    bare = [_POSSESSIVE.sub("", word) for word in clause]
    alone, in_context = tags(bare) if language == ENGLISH else ([""] * len(bare),) * 2
    kind = ""
    for place, (word, tag) in enumerate(zip(bare, in_context, strict=True)):
        plain, is_first = word.lower(), opens_sentence and not place
        if word in PARTICLES or (word == "of" and language == ENGLISH):
            kind = "L"
        elif (word in _TITLES and kind != "L") or (is_first and plain in ("last", "next")):
            kind = "-"
        elif is_stop_word(word, language) or _PERIODS.fullmatch(plain):
            kind = "P" if word.istitle() and kind == "P" and len(word) > 1 else "-"
        elif plain in _DATES:
            kind = "P" if kind == "P" and not plain.endswith("day") else "-"  # Theresa May
        elif word[0].isupper() and (not is_first or alone[0].startswith("NNP")):
            kind = "P"
        elif tag == "CD" or not word[0].isalpha():
            kind = "D"
        elif tag.startswith("NN"):
            kind = "N"
        else:
            is_attribute = (
                tag in ("VBN", "VBG") and place > 0 and in_context[place - 1] in ("DT", "PRP$", "JJ")
            )
            kind = "A" if tag.startswith("JJ") or is_attribute else "-"
        yield kind
