"""Fits a long article into a model's source length by keeping sentences that extractive methods choose."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain

from kh_jax.extractive.methods import choose, distinct_sentences
from kh_jax.text.languages import ENGLISH

# The search for further sentences stops after this many did not fit. Each attempt calls the tokenizer, and by
# then little space is left.
_MAX_MISSES = 8


def shorten(article: str, fits: Callable[[str], bool], language: str = ENGLISH) -> str:
    """Shortens an article to a length limit by dropping sentences.

    The first sentence has priority. The others are ranked by how many extractive methods chose them, with
    ties in article order. A first sentence that is too long by itself is cut.

    Args:
        article: the text.
        fits: tells whether a text is within the limit.
        language: the language of the stop words and the sentence splitter.

    Returns:
        The article itself if it fits, and otherwise as many of its sentences as fit, in article order.
    """
    if fits(article):
        return article
    sentences = distinct_sentences(article, language)
    if not sentences:
        return ""
    if not fits(sentences[0]):
        return _cut(sentences[0], fits)

    def text(indices: Iterable[int]) -> str:
        return " ".join(sentences[index] for index in sorted(indices))

    votes = Counter(chain.from_iterable(choose(sentences, language=language)))
    by_priority = sorted(range(len(sentences)), key=lambda index: (index > 0, -votes[index], index))
    count = _largest_allowed(len(by_priority), lambda n: fits(text(by_priority[:n])))
    kept, misses = by_priority[:count], 0
    for index in by_priority[count + 1 :]:
        if fits(text([*kept, index])):
            kept.append(index)
        elif (misses := misses + 1) == _MAX_MISSES:
            break
    return text(kept)


def _cut(sentence: str, fits: Callable[[str], bool]) -> str:
    words = sentence.split()
    if count := _largest_allowed(len(words), lambda n: fits(" ".join(words[:n]))):
        return " ".join(words[:count])
    return sentence[: _largest_allowed(len(words[0]), lambda n: fits(sentence[:n]))]


def _largest_allowed(limit: int, allowed: Callable[[int], bool]) -> int:
    """Finds the largest allowed number from 1 to `limit` by binary search, or returns 0 if there is none.

    Every number below an allowed one must be allowed too.
    """
    return bisect_left(range(1, limit + 1), True, key=lambda n: not allowed(n))
