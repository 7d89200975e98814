"""Between a span tagger's token positions and phrases of the article.

`offsets` is [source, 2]: each token's characters in the article, and (0, 0) for special tokens and padding.
"""

from collections.abc import Sequence

import numpy as np

from kh_jax.text.words import find_phrase, fold, is_plain_gap, word_spans


def rank_spans(
    article: str, offsets: np.ndarray, start_log_probs: np.ndarray, end_log_probs: np.ndarray
) -> list[str]:
    """All different phrases of 2 to 4 whole words with no punctuation between them, best first.

    A phrase scores the start log-probability [source] of its first word's first token, plus the end
    log-probability [source] of its last word's last. Of equal scores the earlier wins, then the shorter.
    """
    return best_first(scored_spans(article, offsets, start_log_probs, end_log_probs))


def best_first(scored: Sequence[tuple[str, float]]) -> list[str]:
    """Each different phrase once. Of equal scores the earlier wins."""
    phrases: dict[str, str] = {}
    for phrase, _ in sorted(scored, key=lambda pair: -pair[1]):
        phrases.setdefault(fold(phrase), phrase)
    return list(phrases.values())


def scored_spans(
    article: str, offsets: np.ndarray, start_log_probs: np.ndarray, end_log_probs: np.ndarray
) -> list[tuple[str, float]]:
    """The phrases of `rank_spans` with their scores, in the article's order."""
    spans = word_spans(article)
    first_tokens, last_tokens = _tokens_of(np.array(spans, int).reshape(-1, 2), offsets)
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


def find_span(article: str, phrase: str, offsets: np.ndarray) -> tuple[int, int] | None:
    """The first and last token of the phrase's first occurrence as whole words, in any case.

    Phrases mined from queries have lost their stop words, so if the words never stand side by side, stop
    words may come between. None if the article lacks the phrase, or was cut off before its end.
    """
    for skip_stop_words in (False, True):
        if characters := find_phrase(article, phrase, skip_stop_words=skip_stop_words):
            (first,), (last,) = _tokens_of(np.array([characters]), offsets)
            if last >= 0:
                return int(first), int(last)
    return None


def _tokens_of(spans: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and last token [span] of character spans [span, 2]; -1 where tokens do not cover the span."""
    offsets = np.asarray(offsets).reshape(-1, 2)
    real = np.flatnonzero(offsets[:, 1] > offsets[:, 0])
    if not len(real):
        return np.full(len(spans), -1), np.full(len(spans), -1)
    first = np.searchsorted(offsets[real, 1], spans[:, 0], side="right")
    last = np.searchsorted(offsets[real, 0], spans[:, 1], side="left") - 1
    covered = (first <= last) & (spans[:, 1] <= offsets[real[-1], 1])
    return np.where(covered, real.take(first, mode="clip"), -1), np.where(covered, real[last], -1)
