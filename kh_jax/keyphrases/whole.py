"""Completes a keyphrase finder's phrases, so that each is a whole name or noun phrase.

A finder may pick "New South", "Plans for a new" or "Labour leader Keir". A headline that must contain such a
fragment reads badly. So each pick is replaced by the article's noun phrase that it overlaps most: "New
South Wales", "new stadium", "Labour leader Keir Starmer".

Each word is given a one-letter word class, and regular expressions over those letters find the phrases. For
English, the classes come from Brill's part-of-speech tagger. In other languages only names are completed, and
only where capitals identify them.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Iterable, Iterator

from kh_jax.keyphrases.choose import standalone_first
from kh_jax.text.languages import ENGLISH
from kh_jax.text.names import PARTICLES
from kh_jax.text.parts_of_speech import pos_tags
from kh_jax.text.words import gaps_and_words, is_plain_gap, is_stop_word, words

# The word classes are P for a word of a name, N for a noun, A for an adjective, D for a number, L for a word
# that may link two words of a name, and - for any other. The letters are separated by spaces.
_NAME = re.compile(r"P(?:(?: L)* P)*")
_NOUN_PHRASE = re.compile(r"(?:[ADN] |P (?:(?:L )+(?=P))?){0,12}(?:N|P(?: D(?! [ADN]))?)")
_MAX_WORDS, _MAX_NAME_WORDS = 4, 6
_LANGUAGES_THAT_CAPITALISE_NOUNS = ("de", "lb")
_POSSESSIVE = re.compile(r"['’]s$")
_ABBREVIATION = re.compile(r"[A-Z]|St|Mt|Ft")
_DATES = frozenset(
    """
    monday tuesday wednesday thursday friday saturday sunday yesterday today tomorrow tonight
    january february march april may june july august september october november december
    """.split()  # noqa: SIM905
)
_TIME_PERIODS = re.compile(r"(?:morning|afternoon|evening|night|day|week|weekend|month|year|time)s?")
# These titles are not part of a name: abbreviated ones, and plural ones, which apply to a list of names.
_TITLES = frozenset(
    """
    Mr Mrs Ms Dr Prof Rep Sen Gov Gen Lt Col Capt Sgt Rev
    Reps Sens Senators Representatives Congressmen Ministers Presidents
    """.split()  # noqa: SIM905
)


def whole_phrases(ranked: Iterable[str], article: str, language: str = ENGLISH) -> Iterator[str]:
    """Yields the completed phrases in the order of `ranked`.

    Those that make no sense outside their sentence, such as "last week", come last. A phrase that cannot be
    completed is left out. If none can be, the original phrases are yielded.
    """
    ranked, completer = list(ranked), _PhraseCompleter(article, language)
    completed = filter(None, map(completer.complete, ranked))
    first = next(completed, None)
    return standalone_first(itertools.chain([first], completed) if first else ranked, language)


class _PhraseCompleter:
    def __init__(self, article: str, language: str) -> None:
        # The pieces alternate between gaps and words, so word n is piece 2n + 1.
        self._pieces, self._language = gaps_and_words(article), language
        self._words, self._is_all_caps = self._pieces[1::2], article.isupper()
        self._positions: dict[str, list[int]] = {}
        for position, word in enumerate(self._words):
            self._positions.setdefault(word, []).append(position)
        # A clause is a stretch of words without punctuation. `_clause_starts` ends with the article's length
        # in words.
        joined = map(_is_joined, self._words, self._pieces[2:-1:2])
        self._clause_starts = [
            0,
            *(position for position, is_joined in enumerate(joined, 1) if not is_joined),
            len(self._words),
        ]
        self._clause = functools.cache(self._parse_clause)

    def complete(self, phrase: str) -> str | None:
        """Returns the name or noun phrase that the phrase overlaps most, or None if none is usable."""
        phrase_words = words(phrase)
        positions = self._positions.get(phrase_words[0], []) if phrase_words else []
        first = next((n for n in positions if self._words[n : n + len(phrase_words)] == phrase_words), None)
        if first is None:  # A model that generates its phrases may write one that the article lacks.
            return phrase
        clause_index = bisect.bisect(self._clause_starts, first) - 1
        start, (all_names, all_nouns) = self._clause_starts[clause_index], self._clause(clause_index)
        picked = range(first - start, first - start + len(phrase_words))
        names = [name for name in all_names if _overlap(name, picked)]
        completed = range(min(n.start for n in (picked, *names)), max(n.stop for n in (picked, *names)))
        if self._language != ENGLISH:
            is_name = (
                self._language not in _LANGUAGES_THAT_CAPITALISE_NOUNS and len(completed) <= _MAX_NAME_WORDS
            )
            return self._text(start, completed) if is_name else phrase
        if completed == picked and len(phrase_words) > 1 and self._is_capitalised_name(phrase_words):
            return phrase
        nouns = [noun for noun in all_nouns if _overlap(noun, picked)]
        if not nouns:
            return None
        chosen = max(reversed(nouns), key=lambda noun: _overlap(noun, picked))
        if len(chosen) > _MAX_WORDS:
            inner = [name for name in names if _overlap(name, chosen)]
            chosen = max(inner, key=len) if inner else _last_words(chosen, all_names)
        return _POSSESSIVE.sub("", self._text(start, chosen)) if len(chosen) <= _MAX_NAME_WORDS else None

    def _text(self, start: int, span: range) -> str:
        return " ".join("".join(self._pieces[2 * (start + span.start) + 1 : 2 * (start + span.stop)]).split())

    def _is_capitalised_name(self, phrase_words: list[str]) -> bool:
        """Returns whether capitals alone mark the words as a name, like "Good Friday" or "Will Smith"."""
        is_title = phrase_words[0] in _TITLES or phrase_words[0].lower() in ("last", "next")
        return not (self._is_all_caps or is_title) and all(word[0].isupper() for word in phrase_words)

    def _parse_clause(self, index: int) -> tuple[list[range], list[range]]:
        """Returns a clause's names and its noun phrases, as ranges of word positions within the clause."""
        start, stop = self._clause_starts[index : index + 2]
        starts_sentence = not start or bool(re.search(r"[.!?:\n\"“‘]", self._pieces[2 * start]))
        clause = [word.lower() if self._is_all_caps else word for word in self._words[start:stop]]
        classes = " ".join(_word_classes(clause, starts_sentence, self._language))
        return _spans(_NAME, classes), _spans(_NOUN_PHRASE, classes)


def _is_joined(word: str, gap: str) -> bool:
    """Returns whether the clause continues across the `gap` that follows `word`."""
    return is_plain_gap(gap) or gap == " & " or (gap == ". " and bool(_ABBREVIATION.fullmatch(word)))


def _spans(pattern: re.Pattern[str], classes: str) -> list[range]:
    return [range(match.start() // 2, match.end() // 2 + 1) for match in pattern.finditer(classes)]


def _overlap(one: range, other: range) -> int:
    return len(range(max(one.start, other.start), min(one.stop, other.stop)))


def _last_words(phrase: range, names: list[range]) -> range:
    """Returns the last words of a long phrase, with the start moved so that it does not split a name."""
    start = phrase.stop - _MAX_WORDS
    for name in names:
        if name.start < start < name.stop:
            start = name.start if name.stop == phrase.stop else name.stop
    return range(start, phrase.stop)


def _word_classes(clause: list[str], starts_sentence: bool, language: str) -> Iterator[str]:
    """Yields each word's class: one of the letters that `_NAME` and `_NOUN_PHRASE` match, or a dash."""
    bare = [_POSSESSIVE.sub("", word) for word in clause]
    context_free_tags, context_tags = pos_tags(bare) if language == ENGLISH else ([""] * len(bare),) * 2
    word_class = ""
    for position, (word, tag) in enumerate(zip(bare, context_tags, strict=True)):
        lowered, is_first = word.lower(), starts_sentence and not position
        if word in PARTICLES or (word == "of" and language == ENGLISH):
            word_class = "L"
        elif (word in _TITLES and word_class != "L") or (is_first and lowered in ("last", "next")):
            word_class = "-"
        elif is_stop_word(word, language) or _TIME_PERIODS.fullmatch(lowered):
            word_class = "P" if word.istitle() and word_class == "P" and len(word) > 1 else "-"
        elif lowered in _DATES:
            word_class = "P" if word_class == "P" and not lowered.endswith("day") else "-"  # Theresa May
        elif word[0].isupper() and (not is_first or context_free_tags[0].startswith("NNP")):
            word_class = "P"
        elif tag == "CD" or not word[0].isalpha():
            word_class = "D"
        elif tag.startswith("NN"):
            word_class = "N"
        else:
            is_attribute = (
                tag in ("VBN", "VBG") and position > 0 and context_tags[position - 1] in ("DT", "PRP$", "JJ")
            )
            word_class = "A" if tag.startswith("JJ") or is_attribute else "-"
        yield word_class
