"""Shortens an article that is too long for a model to its opening and the passage around a keyphrase.

The model card of a transformers export includes the source of `lead_and_passage`, so that function may use
nothing but `bisect` and `re`. Its rule for sentence ends is rough, but an error only shifts the passage a
little.
"""

import bisect
import re
from collections.abc import Callable


def lead_and_passage(
    article: str, keyphrase: str, max_tokens: int, count_tokens: Callable[[str], int]
) -> str:
    """Returns the article's opening, " ... ", and the rest of the article from shortly before the keyphrase.

    The caller truncates the result to `max_tokens`. The article is returned unchanged if it lacks the
    keyphrase, or if the keyphrase's sentence is within its first `max_tokens` anyway.
    """
    pattern = r"\s+".join(map(re.escape, keyphrase.split()))
    # Chinese and Japanese have no spaces between words.
    continues_word = re.compile(r"[^\W\u3040-\u9fff]").match
    whole_word_matches = (
        match
        for flags in (0, re.IGNORECASE)  # Prefer a match in the same case, since "WHO" is not "who".
        for match in re.finditer(pattern, article, flags)
        if not (match.start() and continues_word(article, match.start() - 1))
        and not continues_word(article, match.end())
    )
    if not pattern or not (occurrence := next(whole_word_matches, None)):
        return article

    def fits(start: int, end: int, budget: int) -> bool:
        # Text with over 16 characters for each token of the budget is taken not to fit, without tokenising.
        return end - start <= 16 * budget and count_tokens(" ".join(article[start:end].split())) <= budget

    # A sentence ends at ".", "!" or "?" (but not in "Mr." or "U.S."), at their Chinese and Japanese forms, or
    # at a paragraph break.
    sentence_end = r"(?:(?<=[^\WA-Z]{3})|(?<=[%)\"”’]))[.!?][\"”’]?\s+|[。！？]|\n\s*\n|(?<=[.!?\"”])\n"
    sentence_starts = [0]
    for stop in re.finditer(sentence_end, article):
        sentence_starts.append(stop.end())
        if stop.end() >= occurrence.end():
            break
    else:
        sentence_starts.append(len(article))
    end = sentence_starts[-1]
    if fits(0, end, max_tokens):
        return article
    word_starts = [0, *(gap.end() for gap in re.finditer(r"\s+", article[: occurrence.start()]))]

    def last_fitting(positions: list[int], budget: int) -> int:
        """Returns the last of `positions` up to which the article fits in `budget` tokens."""
        return positions[
            max(0, bisect.bisect(positions, False, key=lambda position: not fits(0, position, budget)) - 1)
        ]

    def first_fitting(positions: list[int], end: int, budget: int) -> int | None:
        """Returns the first position, not after the keyphrase, from which the text up to `end` fits."""
        positions = [position for position in positions if position <= occurrence.start()]
        first = bisect.bisect(positions, False, key=lambda position: fits(position, end, budget))
        return positions[first] if first < len(positions) else None

    lead_end = last_fitting(sentence_starts, max_tokens // 2) or last_fitting(word_starts, max_tokens // 2)
    lead = article[:lead_end].rstrip() + " ... "
    remaining = max_tokens - count_tokens(" ".join(lead.split()))
    # Where the passage starts, in order of preference: at a sentence that leaves room for text after the
    # keyphrase's sentence, at the keyphrase's own sentence, or at a word shortly before the keyphrase.
    starts = (
        first_fitting(sentence_starts, end, 2 * remaining // 3),
        first_fitting(
            sentence_starts[: bisect.bisect(sentence_starts, occurrence.start())][-1:],
            occurrence.end(),
            remaining,
        ),
        first_fitting(word_starts, occurrence.end(), remaining // 2),
    )
    start = next((start for start in starts if start is not None), occurrence.start())
    return article if start <= lead_end else lead + article[start:]
