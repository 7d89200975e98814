"""What an editor would send back in a headline's form, whatever it claims."""

import functools
import itertools
import re
from collections import Counter

import regex

from kh_jax.text.languages import ENGLISH, stem
from kh_jax.text.sentences import split_sentences
from kh_jax.text.words import content_words, is_stop_word, word_parts, words

OPEN_QUOTATION = "a quotation or bracket left open"
MID_AIR = "an end in mid-air"
REPEAT = "a word said twice"

_LOOSE_END = re.compile(
    r"""([,:;–—-] | \.\.\. | (?<![\w'’-])
         (a|an|the|and|or|but|of|to|for|with|from|as|at|by|that|into|towards?|after|amid|during|between|than|if
          |because|which|whose|its|their|his|our|is|are|has|have|been|be|would|could|should)
        )$""",
    re.VERBOSE,
)
_NAME = regex.compile(r"\p{Lu}[\w'’-]*(?: \p{Lu}[\w'’-]*)+")
# A name is whole without these.
_AFTER_A_NAME = re.compile(
    r"""(?:Inc|Corp|Co|Ltd|Plc|PLC|AG|SA|Jr|Sr|Party|Group|I|[A-Z][a-z]+day|Gov|Sen|Rep|Governor|Mayor|President
          |Prime|Premier|Senator|Congress\w+|Police|Chief|Attorney|Administration|Government)\b""",
    re.VERBOSE,
)
_INFLECTION = re.compile(r"(?<=..)(?:ie|ied|ing|ed|y|e)$")


def blemishes(headline: str, article: str, language: str = ENGLISH) -> list[str]:
    """Those of OPEN_QUOTATION, MID_AIR and REPEAT that the headline has."""
    found = {
        OPEN_QUOTATION: _is_left_open(headline),
        MID_AIR: _ends_in_mid_air(headline, article, language),
        REPEAT: _repeats_needlessly(headline, article, language),
    }
    return [name for name, has in found.items() if has]


def _is_left_open(text: str) -> bool:
    """The marks in '90s and in 13" open nothing."""
    opened = len(re.findall(r"(?<!\S)['‘](?!\d0s)(?=\w)", text))
    closed = len(re.findall(r"(?<=\S)['’](?!\w)", text))
    double = re.findall(r'(\d?)["“”„]', text)
    return (
        opened > closed
        or any(text.count(left) != text.count(right) for left, right in ("()", "«»"))
        or (len(double) % 2 == 1 and not double[0])
    )


def _ends_in_mid_air(headline: str, article: str, language: str) -> bool:
    if not (own := words(headline)):
        return False
    last = own[-1]
    if language != ENGLISH:
        return is_stop_word(last, language)
    # "Plan A" and "fight IS" end in a name.
    is_name = last == "A" or (last.isupper() and not headline.isupper())
    if _LOOSE_END.search(headline if is_name else headline.lower()):
        return True
    is_possessive = headline.endswith(("'s", "’s"))
    if not (is_possessive or last.istitle()):
        return False
    following = re.findall(rf"(?<!\w){re.escape(last)}(?!\w)(?: (\w+))?", article)
    if is_possessive:  # "Sainsbury's" is whole if the article lets it stand alone.
        return all(word and not is_stop_word(word) for word in following)
    # The start of a name, as in "missiles towards South": the article never has this word without the rest.
    return bool(following) and all(word.istitle() and not _AFTER_A_NAME.match(word) for word in following)


def _repeats_needlessly(headline: str, article: str, language: str) -> bool:
    """A word may come again only beside different neighbours, each of which it has in the article."""
    own, counts = _folded(headline, language), Counter(content_words(headline, language))
    for word in (word for word, count in counts.items() if count > 1):
        if word not in repeatable_words(article, language):
            return True
        known = _word_pairs(article, language)
        around = [
            known.intersection(itertools.pairwise(own[max(0, place - 1) : place + 2]))
            for place in range(len(own))
            if own[place] == word
        ]
        if not all(around) or any(one == other for one, other in itertools.combinations(around, 2)):
            return True
    return False


def _folded(text: str, language: str) -> list[str]:
    return [part for part, _, _ in word_parts(text, language)]


@functools.lru_cache(8)
def _word_pairs(article: str, language: str = ENGLISH) -> frozenset[tuple[str, str]]:
    return frozenset(itertools.pairwise(_folded(article, language)))


@functools.lru_cache(128)
def repeatable_words(article: str, language: str = ENGLISH) -> frozenset[str]:
    """The folded words with which the article says two different things. In one sentence, that is a word with
    two partners on the same side ("tax cut", "tax rise"), or one that comes straight back ("step by step").
    Anywhere, it is a part of two names that is no name by itself ("North Korea", "South Korea")."""
    found = set()
    for sentence in split_sentences(article, language):
        parts, content = _folded(sentence, language), set(content_words(sentence, language))
        pairs = {pair for pair in itertools.pairwise(parts) if content.issuperset(pair)}
        for side in (0, 1):
            found |= {word for word, count in Counter(pair[side] for pair in pairs).items() if count > 1}
        found |= {word for word, again in zip(parts, parts[2:], strict=False) if word == again} & content
    names = {frozenset(content_words(name, language)) for name in _NAME.findall(article)}
    # "Keir Starmer" and "Sir Keir Starmer" are one name.
    names_with: dict[str, list[frozenset[str]]] = {}
    for name in names:
        for word in name:
            names_with.setdefault(word, []).append(name)
    shared = {word for word, own in names_with.items() if len(frozenset().union(*own)) > max(map(len, own))}
    return frozenset(found | shared - set(_folded(_NAME.sub("", article), language)))


def _lemma(word: str, language: str) -> str:
    """What a word shares with its inflections. A stem would join "university" and "universal"."""
    if language != ENGLISH:
        return stem(word, language)
    singular = word if word == "news" else re.sub(r"(?<=..[^s])s$", "", word)
    return stem(singular) + " " + re.sub(r"(\w)\1$", r"\1", _INFLECTION.sub("", singular))


def forms_in(text: str, phrase: str, language: str = ENGLISH) -> list[str]:
    """The phrase's occurrences in `text`, in any form of its words and as written: "boats" for "boat"."""
    wanted = [_lemma(part, language) for part, _, _ in word_parts(phrase, language)]
    parts = word_parts(text, language)
    stems = [_lemma(part, language) for part, _, _ in parts]
    return [
        text[parts[first][1] : parts[first + len(wanted) - 1][2]]
        for first in range(len(parts) - len(wanted) + 1)
        if wanted and stems[first : first + len(wanted)] == wanted
    ]
