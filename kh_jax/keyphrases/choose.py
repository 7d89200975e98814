"""Chooses, from a ranked list, keyphrases that will lead to different headlines."""

import itertools
from collections.abc import Iterable, Iterator

from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import content_words, is_stop_word, word_parts, words

# Words that tie a phrase to its sentence: auxiliaries, reporting verbs, and the story's date.
_SENTENCE_BOUND_WORDS = frozenset(
    """
    is are was were be been has have had will would could should that which who said says told
    yesterday today tomorrow monday tuesday wednesday thursday friday saturday sunday
    """.split()  # noqa: SIM905
)
_TIME_PERIODS = frozenset({"night", "week", "weekend", "month", "year"})


def _is_standalone(phrase: str, language: str) -> bool:
    """Returns whether a phrase can be moved into a headline, unlike "robots will go" or "Kenya's"."""
    phrase_words = words(phrase)
    parts = [part for part, _, _ in word_parts(phrase, language)]
    # Finds dates such as "last week". A phrase that begins with "week" was cut out of such a date.
    has_relative_date = any(
        a in ("", "last", "this", "next") and b in _TIME_PERIODS for a, b in itertools.pairwise(["", *parts])
    )
    has_dangling_word = (
        not phrase_words
        or any(is_stop_word(phrase_words[end], language) for end in (0, -1))
        or parts[-1] == "'s"
    )
    is_sentence_bound = language == ENGLISH and (
        has_relative_date or _SENTENCE_BOUND_WORDS.intersection(parts)
    )
    return not (has_dangling_word or is_sentence_bound)


def standalone_first(ranked: Iterable[str], language: str = ENGLISH) -> Iterator[str]:
    """Yields the phrases in order, except that those that do not stand alone come last."""
    others = []
    for phrase in ranked:
        if _is_standalone(phrase, language):
            yield phrase
        else:
            others.append(phrase)
    yield from others


def choose_different(ranked: Iterable[str], k: int, language: str = ENGLISH) -> list[str]:
    """Chooses the best `k` phrases of which none is a near-copy of a better one.

    Two phrases are near-copies if half or more of either's content words are in the other. If too few phrases
    differ, the best near-copies follow them. The result for a smaller `k` is a prefix of that for a larger.

    Args:
        ranked: the phrases, best first.
        k: the number of phrases to choose.
        language: the language code, for stop words and case folding.

    Returns:
        The chosen phrases. None occurs twice, so there may be fewer than `k`.
    """
    chosen: dict[str, set[str]] = {}
    near_copies: list[str] = []
    seen: set[tuple[str, ...]] = set()
    for phrase in ranked:
        if len(chosen) >= k:
            break
        parts = tuple(part for part, _, _ in word_parts(phrase, language))
        if not parts or parts in seen:
            continue
        seen.add(parts)
        # Without the final "s", "oil price" and "oil prices" are the same.
        content = {part.removesuffix("s") for part in content_words(phrase, language)} or set(parts)
        if any(2 * len(content & other) >= min(len(content), len(other)) for other in chosen.values()):
            near_copies.append(phrase)
        else:
            chosen[phrase] = content
    return [*chosen, *near_copies][:k]
