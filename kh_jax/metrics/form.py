"""Finds flaws in a headline's form, not its facts: an unclosed quotation, a cut-off end, a repeated word.

It also finds the inflected forms of a keyphrase in a text.
"""

import functools
import itertools
import re
from collections import Counter

import regex

from kh_jax.text.languages import ENGLISH, stem
from kh_jax.text.sentences import split_sentences
from kh_jax.text.words import content_words, is_stop_word, word_parts, words

OPEN_QUOTATION = "a quotation or bracket left open"
CUT_OFF_END = "an end in mid-air"
REPEAT = "a word said twice"

_DANGLING_END = re.compile(
    r"""([,:;–—-] | \.\.\. | (?<![\w'’-])
         (a|an|the|and|or|but|of|to|for|with|from|as|at|by|that|into|towards?|after|amid|during|between|than|if
          |because|which|whose|its|their|his|our|is|are|has|have|been|be|would|could|should)
        )$""",
    re.VERBOSE,
)
_NAME = regex.compile(r"\p{Lu}[\w'’-]*(?: \p{Lu}[\w'’-]*)+")
# Capitalised words that can follow a name that is already complete, as in "Apple Inc" or "Texas Gov".
_NAME_SUFFIX = re.compile(
    r"""(?:Inc|Corp|Co|Ltd|Plc|PLC|AG|SA|Jr|Sr|Party|Group|I|[A-Z][a-z]+day|Gov|Sen|Rep|Governor|Mayor|President
          |Prime|Premier|Senator|Congress\w+|Police|Chief|Attorney|Administration|Government)\b""",
    re.VERBOSE,
)
_INFLECTION = re.compile(r"(?<=..)(?:ie|ied|ing|ed|y|e)$")


def form_flaws(headline: str, article: str, language: str = ENGLISH) -> list[str]:
    """Returns those of OPEN_QUOTATION, CUT_OFF_END and REPEAT that apply to the headline."""
    checks = {
        OPEN_QUOTATION: _has_unclosed_mark(headline),
        CUT_OFF_END: _is_cut_off(headline, article, language),
        REPEAT: _repeats_needlessly(headline, article, language),
    }
    return [name for name, applies in checks.items() if applies]


def _has_unclosed_mark(text: str) -> bool:
    """Whether a quotation or a bracket is unbalanced. The marks in '90s and in 13" do not count."""
    opened = len(re.findall(r"(?<!\S)['‘](?!\d0s)(?=\w)", text))
    closed = len(re.findall(r"(?<=\S)['’](?!\w)", text))
    double = re.findall(r'(\d?)["“”„]', text)
    return (
        opened > closed
        or any(text.count(left) != text.count(right) for left, right in ("()", "«»"))
        or (len(double) % 2 == 1 and not double[0])
    )


def _is_cut_off(headline: str, article: str, language: str) -> bool:
    """Whether the headline ends on a function word, on punctuation that needs more, or inside a name."""
    if not (headline_words := words(headline)):
        return False
    last = headline_words[-1]
    if language != ENGLISH:
        return is_stop_word(last, language)
    # "Plan A" and "fight IS" end in a name.
    is_name = last == "A" or (last.isupper() and not headline.isupper())
    if _DANGLING_END.search(headline if is_name else headline.lower()):
        return True
    is_possessive = headline.endswith(("'s", "’s"))
    if not (is_possessive or last.istitle()):
        return False
    following = re.findall(rf"(?<!\w){re.escape(last)}(?!\w)(?: (\w+))?", article)
    if is_possessive:  # "Sainsbury's" is complete if the article also uses it with no noun after it.
        return all(word and not is_stop_word(word) for word in following)
    # A name is cut off, as in "missiles towards South", if the article always continues it with a capital.
    return bool(following) and all(word.istitle() and not _NAME_SUFFIX.match(word) for word in following)


def _repeats_needlessly(headline: str, article: str, language: str) -> bool:
    """Whether the headline repeats a content word without support from the article.

    A repeat is allowed if the word is in `repeatable_words`, each use of it is part of a bigram that the
    article has too, and no two uses have the same such bigrams.
    """
    headline_words, counts = _folded_words(headline, language), Counter(content_words(headline, language))
    for word in (word for word, count in counts.items() if count > 1):
        if word not in repeatable_words(article, language):
            return True
        article_bigrams = _word_pairs(article, language)
        bigrams_by_use = [
            article_bigrams.intersection(itertools.pairwise(headline_words[max(0, index - 1) : index + 2]))
            for index in range(len(headline_words))
            if headline_words[index] == word
        ]
        if not all(bigrams_by_use) or len(set(bigrams_by_use)) < len(bigrams_by_use):
            return True
    return False


def _folded_words(text: str, language: str) -> list[str]:
    return [part for part, _, _ in word_parts(text, language)]


@functools.lru_cache(8)
def _word_pairs(article: str, language: str) -> frozenset[tuple[str, str]]:
    return frozenset(itertools.pairwise(_folded_words(article, language)))


@functools.lru_cache(128)
def repeatable_words(article: str, language: str = ENGLISH) -> frozenset[str]:
    """Returns the case-folded words that the article uses for two things, so that a headline may repeat them.

    A word qualifies if one sentence has it with two different neighbours on the same side ("tax cut", "tax
    rise"), or twice with one word between ("step by step"). It also qualifies if it is part of two names
    anywhere in the article, and never occurs outside a name ("North Korea", "South Korea").
    """
    repeatable = set()
    for sentence in split_sentences(article, language):
        parts, content = _folded_words(sentence, language), set(content_words(sentence, language))
        pairs = {pair for pair in itertools.pairwise(parts) if content.issuperset(pair)}
        for side in (0, 1):
            repeatable |= {word for word, count in Counter(pair[side] for pair in pairs).items() if count > 1}
        repeatable |= {word for word, again in zip(parts, parts[2:], strict=False) if word == again} & content
    names = {frozenset(content_words(name, language)) for name in _NAME.findall(article)}
    names_with: dict[str, list[frozenset[str]]] = {}
    for name in names:
        for word in name:
            names_with.setdefault(word, []).append(name)
    # Names count as one if the longest has all their words, as with "Keir Starmer" and "Sir Keir Starmer".
    shared = {
        word for word, group in names_with.items() if len(frozenset().union(*group)) > max(map(len, group))
    }
    return frozenset(repeatable | shared - set(_folded_words(_NAME.sub("", article), language)))


def _lemma(word: str, language: str) -> str:
    """Returns a key that a word shares with its inflections.

    In English the stem alone is too coarse a key, since "university" and "universal" have the same stem.
    """
    if language != ENGLISH:
        return stem(word, language)
    singular = word if word == "news" else re.sub(r"(?<=..[^s])s$", "", word)
    return stem(singular) + " " + re.sub(r"(\w)\1$", r"\1", _INFLECTION.sub("", singular))


def inflected_occurrences(text: str, phrase: str, language: str = ENGLISH) -> list[str]:
    """Returns the phrase's occurrences in `text`, in any inflection and as written: "boats" for "boat"."""
    phrase_lemmas = [_lemma(part, language) for part, _, _ in word_parts(phrase, language)]
    parts = word_parts(text, language)  # Each is (part, start, end).
    lemmas = [_lemma(part, language) for part, _, _ in parts]
    return [
        text[parts[start][1] : parts[start + len(phrase_lemmas) - 1][2]]
        for start in range(len(parts) - len(phrase_lemmas) + 1)
        if phrase_lemmas and lemmas[start : start + len(phrase_lemmas)] == phrase_lemmas
    ]
