"""Summarises an article with each of the seven extractive methods of Tan, Wan and Xiao (2017)."""

import importlib
import logging
from collections.abc import Callable, Iterable, Sequence

from kh_jax.errors import UserError, did_you_mean
from kh_jax.text.languages import ENGLISH
from kh_jax.text.sentences import split_sentences
from kh_jax.text.words import spaced_words

METHODS = ("lead", "luhn", "lsa", "lexrank", "textrank", "sumbasic", "klsum")
BACKENDS = {"native": "kh_jax.extractive.native", "sumy": "kh_jax.extractive.sumy_backend"}
DEFAULT_WORDS = 50
# LexRank and TextRank build sentence-by-sentence matrices, which take 200 MB each at this size.
MAX_SENTENCES = 5_000

log = logging.getLogger(__name__)


def extract(
    article: str, words: int = DEFAULT_WORDS, backend: str = "native", language: str = ENGLISH
) -> tuple[str, ...]:
    """Summarises an article with each of METHODS.

    Args:
        article: the text. A blank one gives empty extracts.
        words: the most words in an extract.
        backend: "native", or "sumy" for the slower reference implementation, which needs that package.
        language: the language of the stop words and the sentence splitter.

    Returns:
        One extract for each of METHODS, in that order.
    """
    sentences = distinct_sentences(article, language)
    return tuple(
        "".join(spaced_words(" ".join(sentences[index] for index in chosen))[:words]).rstrip()
        for chosen in choose(sentences, words, backend, language)
    )


def distinct_sentences(article: str, language: str = ENGLISH) -> list[str]:
    """Returns the article's sentences without repeats, such as captions.

    Copies of a sentence get the same rank, so together they could fill a whole extract.
    """
    return list(dict.fromkeys(split_sentences(article, language)))


def choose(
    sentences: Sequence[str], words: int = DEFAULT_WORDS, backend: str = "native", language: str = ENGLISH
) -> list[list[int]]:
    """Returns the indices of the sentences that each of METHODS selects, in article order."""
    check_settings(words, backend)
    if len(sentences) > MAX_SENTENCES:
        log.warning(
            "The article that opens %r has %d sentences; the summarisers leave out the last %d.",
            sentences[0][:40],
            len(sentences),
            len(sentences) - MAX_SENTENCES,
        )
        sentences = sentences[:MAX_SENTENCES]
    lengths = [len(spaced_words(sentence)) for sentence in sentences]
    lead = range(len(sentences))
    if len(sentences) <= 1 or sum(lengths) <= words:
        return [list(lead) for _ in METHODS]
    return [fill(ranking, lengths, words) for ranking in (lead, *_ranker(backend)(sentences, language))]


def fill(ranking: Iterable[int], lengths: Sequence[int], words: int) -> list[int]:
    """Takes sentences in ranked order until one exceeds the budget of `words`. The first is always taken."""
    chosen: list[int] = []
    for index in ranking:
        words -= lengths[index]
        if words < 0 and chosen:
            break
        chosen.append(index)
    return sorted(chosen)


def check_settings(words: int, backend: str) -> None:
    if words < 1:
        raise UserError(f"An extract cannot hold {words} words. Ask for 1 or more.")
    if backend not in BACKENDS:
        raise UserError(
            f"There is no back end {backend!r}. Use {' or '.join(BACKENDS)}.{did_you_mean(backend, BACKENDS)}"
        )
    _ranker(backend)  # a missing sumy is reported now, not at the first long article


def _ranker(backend: str) -> Callable[[Sequence[str], str], list[Iterable[int]]]:
    return importlib.import_module(BACKENDS[backend]).rankings
