"""Fits a long article into a model's source length by keeping the sentences the summarisers chose."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain

from kh_jax.extractive.methods import choose, distinct_sentences
from kh_jax.text.languages import ENGLISH

# Each try costs a call of the tokenizer, and after this many misses little room is left.
_MAX_MISSES = 8


def shorten(article: str, fits: Callable[[str], bool], language: str = ENGLISH) -> str:
    """Returns the article itself if it fits, and otherwise as many of its sentences as do, in article order.

    The first sentence is kept first, then those that most summarisers chose, then the rest from the top.
    A first sentence that is too long by itself is cut.
    """
    if fits(article):
        return article
    sentences = distinct_sentences(article, language)
    if not sentences:
        return ""
    if not fits(sentences[0]):
        return _cut(sentences[0], fits)

    def text(numbers: Iterable[int]) -> str:
        return " ".join(sentences[number] for number in sorted(numbers))

    votes = Counter(chain.from_iterable(choose(sentences, language=language)))
    wanted = sorted(range(len(sentences)), key=lambda number: (number > 0, -votes[number], number))
    count = _most(len(wanted), lambda n: fits(text(wanted[:n])))
    kept, misses = wanted[:count], 0
    for number in wanted[count + 1 :]:
        if fits(text([*kept, number])):
            kept.append(number)
        elif (misses := misses + 1) == _MAX_MISSES:
            break
    return text(kept)


def _cut(sentence: str, fits: Callable[[str], bool]) -> str:
    words = sentence.split()
    if count := _most(len(words), lambda n: fits(" ".join(words[:n]))):
        return " ".join(words[:count])
    return sentence[: _most(len(words[0]), lambda n: fits(sentence[:n]))]


def _most(limit: int, allowed: Callable[[int], bool]) -> int:
    """The largest allowed number from 1 to `limit`, or 0, given that all below an allowed one are allowed."""
    return bisect_left(range(1, limit + 1), True, key=lambda n: not allowed(n))
