"""What an editor would send back in a headline's form, whatever it claims."""

import functools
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
    r"""(\w['’]s | [,:;–—-] | \.\.\. | (?<![\w'’-])
         (a|an|the|and|or|but|of|to|for|with|from|as|at|by|that|into|towards?|after|amid|during|between|than|if
          |because|which|whose|its|their|his|our|is|are|has|have|been|be|would|could|should)
        )$""",
    re.VERBOSE,
)
_NAME = regex.compile(r"\p{Lu}[\w'’-]*(?: \p{Lu}[\w'’-]*)+")
# A name is whole without these.
_AFTER_A_NAME = re.compile(r"(?:Inc|Corp|Co|Ltd|Plc|PLC|AG|SA|Jr|Sr|Party|Group|I|[A-Z][a-z]+day)\b")


def blemishes(headline: str, article: str, language: str = ENGLISH) -> list[str]:
    """Those of OPEN_QUOTATION, MID_AIR and REPEAT that the headline has."""
    counts = Counter(content_words(headline, language))
    repeated = [word for word, count in counts.items() if count > 1]
    found = {
        OPEN_QUOTATION: _is_left_open(headline),
        MID_AIR: _ends_in_mid_air(headline, article, language),
        REPEAT: any(counts[word] > allowed_repeats(article, language).get(word, 1) for word in repeated),
    }
    return [name for name, has in found.items() if has]


def _is_left_open(text: str) -> bool:
    opened, closed = len(re.findall(r"(?<!\S)['‘](?=\w)", text)), len(re.findall(r"(?<=\S)['’](?!\w)", text))
    return opened > closed or text.count("(") != text.count(")") or len(re.findall('["“”]', text)) % 2 == 1


def _ends_in_mid_air(headline: str, article: str, language: str) -> bool:
    if not (own := words(headline)):
        return False
    if language != ENGLISH:
        return is_stop_word(own[-1], language)
    if _LOOSE_END.search(headline):
        return True
    # The start of a name, as in "missiles towards South": the article never has this word without the rest.
    following = (
        re.findall(rf"(?<!\w){re.escape(own[-1])}(?!\w)(?: (\w+))?", article) if own[-1].istitle() else []
    )
    return bool(following) and all(word.istitle() and not _AFTER_A_NAME.match(word) for word in following)


@functools.lru_cache(1024)
def allowed_repeats(article: str, language: str = ENGLISH) -> dict[str, int]:
    """How often a headline may say a folded word, for the words that the article itself repeats: in one
    sentence, or in different names such as "North Korea" and "South Korea"."""
    allowed: Counter[str] = Counter()
    for sentence in split_sentences(article, language):
        allowed |= Counter(content_words(sentence, language))
    names_with: dict[str, set[frozenset[str]]] = {}
    for name in {frozenset(content_words(name, language)) for name in _NAME.findall(article)}:
        for word in name:
            names_with.setdefault(word, set()).add(name)
    for word, names in names_with.items():
        # "Keir Starmer" and "Sir Keir Starmer" are one name.
        if any(not (one <= other or other <= one) for one in names for other in names):
            allowed[word] = max(allowed[word], 2)
    return {word: count for word, count in allowed.items() if count > 1}


def forms_in(text: str, phrase: str, language: str = ENGLISH) -> list[str]:
    """The phrase's occurrences in `text`, in any form of its words and as written: "boats" for "boat"."""
    wanted = [stem(part, language) for part, _, _ in word_parts(phrase, language)]
    parts = word_parts(text, language)
    stems = [stem(part, language) for part, _, _ in parts]
    return [
        text[parts[first][1] : parts[first + len(wanted) - 1][2]]
        for first in range(len(parts) - len(wanted) + 1)
        if stems[first : first + len(wanted)] == wanted
    ]
