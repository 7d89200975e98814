"""Derives keyphrases from the headline, for a corpus that has no log of search queries to mine them from.

Such keyphrases leak the target, so they are suitable for training but not for evaluation.
"""

import itertools

from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import fold, gaps_and_words, is_plain_gap, phrase_positions, word_spans


def from_headline(headline: str, article: str, language: str = ENGLISH) -> list[str]:
    """Finds the phrases that a headline shares with its article.

    A phrase is a run of 2 to 4 words that crosses no punctuation, and neither starts nor ends with a stop
    word. If there is none, single shared words that are not stop words are returned instead.

    Args:
        headline: the headline's text.
        article: the article's text.
        language: the language code, for stop words and case folding.

    Returns:
        The phrases, longest first and then in the headline's order, spelled as at their first occurrence in
            the article. The list may be empty.
    """
    headline_spans = word_spans(headline)
    headline_words = [fold(headline[start:end], language) for start, end in headline_spans]
    # Only the article's words that the headline also has are kept. No phrase reaches across any other word.
    vocabulary = set(headline_words)
    pieces = gaps_and_words(article)  # [gap, word, gap, ..., word, gap]
    shared = {word for word in set(pieces[1::2]) if fold(word, language) in vocabulary}
    ends = list(itertools.accumulate(map(len, pieces)))
    spans = [(ends[n - 1], ends[n]) for n in range(1, len(pieces), 2) if pieces[n] in shared]
    article_words = [fold(article[start:end], language) for start, end in spans]

    spellings: dict[tuple[str, ...], str] = {}
    for first, last in phrase_positions(article, spans, language):
        spelling = " ".join(article[spans[first][0] : spans[last][1]].split())
        spellings.setdefault(tuple(article_words[first : last + 1]), spelling)

    runs = [
        run
        for length in (4, 3, 2, 1)
        for first in range(len(headline_words) - length + 1)
        if (run := tuple(headline_words[first : first + length])) in spellings
        and all(
            is_plain_gap(headline[headline_spans[index][1] : headline_spans[index + 1][0]])
            for index in range(first, first + length - 1)
        )
    ]
    return list(dict.fromkeys(spellings[run] for run in [run for run in runs if len(run) > 1] or runs))
