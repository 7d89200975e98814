"""Converts between a span tagger's token positions and phrases of the article.

Throughout, `offsets` [source, 2] holds each token's start and end character in the article, and (0, 0) for
special tokens and padding.
"""

from collections.abc import Sequence

import numpy as np

from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import find_phrase, fold, is_plain_gap, word_spans


def rank_spans(
    article: str, offsets: np.ndarray, start_log_probs: np.ndarray, end_log_probs: np.ndarray
) -> list[str]:
    """Ranks all phrases of 2 to 4 whole words that have no punctuation between them.

    A phrase's score is the start log probability of its first token plus the end log probability of its last.

    Args:
        article: the article's text.
        offsets: [source, 2] each token's start and end character in the article, and (0, 0) for special
            tokens and padding.
        start_log_probs: [source] the log probability that the keyphrase starts at each token.
        end_log_probs: [source] the log probability that it ends at each token.

    Returns:
        The distinct phrases, best first. Ties go to the earlier phrase, and then to the shorter.
    """
    return best_first(scored_spans(article, offsets, start_log_probs, end_log_probs))


def best_first(scored: Sequence[tuple[str, float]]) -> list[str]:
    """Returns the distinct phrases by descending score, ignoring case. Ties go to the earlier phrase."""
    phrases: dict[str, str] = {}
    for phrase, _ in sorted(scored, key=lambda pair: -pair[1]):
        phrases.setdefault(fold(phrase), phrase)
    return list(phrases.values())


def scored_spans(
    article: str, offsets: np.ndarray, start_log_probs: np.ndarray, end_log_probs: np.ndarray
) -> list[tuple[str, float]]:
    """Returns the phrases of `rank_spans` with their scores, in the article's order."""
    spans = word_spans(article)
    first_tokens, last_tokens = _token_ranges(np.array(spans, int).reshape(-1, 2), offsets)
    candidates = []
    for first in np.flatnonzero(first_tokens >= 0).tolist():
        for last in range(first + 1, min(first + 4, len(spans))):
            if last_tokens[last] < 0 or not is_plain_gap(article[spans[last - 1][1] : spans[last][0]]):
                break
            candidates.append((first, last))
    firsts, lasts = np.array(candidates, int).reshape(-1, 2).T
    starts, ends = np.asarray(start_log_probs, float), np.asarray(end_log_probs, float)
    scores = starts[first_tokens[firsts]] + ends[last_tokens[lasts]]
    texts = (" ".join(article[spans[first][0] : spans[last][1]].split()) for first, last in candidates)
    return list(zip(texts, scores.tolist(), strict=True))


def find_span(
    article: str, phrase: str, offsets: np.ndarray, language: str = ENGLISH
) -> tuple[int, int] | None:
    """Finds the tokens of a phrase's first occurrence as whole words, ignoring case.

    Phrases mined from search queries have lost their stop words. So if the words are never adjacent in the
    article, stop words are allowed between them.

    Args:
        article: the article's text.
        phrase: the phrase to find.
        offsets: [source, 2] each token's start and end character in the article, and (0, 0) for special
            tokens and padding.
        language: the article's language, which decides what a stop word is.

    Returns:
        The indices of the first and the last token, or None if the article lacks the phrase or was truncated
            before the phrase's end.
    """
    for skip_stop_words in (False, True):
        if characters := find_phrase(article, phrase, language, skip_stop_words=skip_stop_words):
            (first,), (last,) = _token_ranges(np.array([characters]), offsets)
            if last >= 0:
                return int(first), int(last)
    return None


def _token_ranges(spans: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Converts character `spans` [span, 2] to the indices of their first and their last tokens, each [span].

    Both indices are -1 for a span that overlaps no token, or that ends after the last token.
    """
    offsets = np.asarray(offsets).reshape(-1, 2)
    text_tokens = np.flatnonzero(offsets[:, 1] > offsets[:, 0])
    if not len(text_tokens):
        return np.full(len(spans), -1), np.full(len(spans), -1)
    first = np.searchsorted(offsets[text_tokens, 1], spans[:, 0], side="right")
    last = np.searchsorted(offsets[text_tokens, 0], spans[:, 1], side="left") - 1
    covered = (first <= last) & (spans[:, 1] <= offsets[text_tokens[-1], 1])
    return np.where(covered, text_tokens.take(first, mode="clip"), -1), np.where(
        covered, text_tokens[last], -1
    )
