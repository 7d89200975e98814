"""Choosing keyphrases that will lead to different headlines."""

import itertools
from collections.abc import Iterable, Iterator

from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import content_words, is_stop_word, word_parts, words

# Words that tie a phrase to its sentence: auxiliaries, reporting verbs, and the story's date.
_OF_A_SENTENCE = frozenset(
    """
    is are was were be been has have had will would could should that which who said says told
    yesterday today tomorrow monday tuesday wednesday thursday friday saturday sunday
    """.split()  # noqa: SIM905
)
_PERIODS = frozenset({"night", "week", "weekend", "month", "year"})


def stands_alone(phrase: str, language: str = ENGLISH) -> bool:
    """Whether a phrase can be moved into a headline, unlike "robots will go" or "Kenya's"."""
    written = words(phrase)
    parts = [part for part, _, _ in word_parts(phrase, language)]
    # A phrase that opens with a period has been cut out of such a date.
    dated = any(
        a in ("", "last", "this", "next") and b in _PERIODS for a, b in itertools.pairwise(["", *parts])
    )
    loose_end = (
        not written or any(is_stop_word(written[end], language) for end in (0, -1)) or parts[-1] == "'s"
    )
    tied = language == ENGLISH and (dated or _OF_A_SENTENCE.intersection(parts))
    return not (loose_end or tied)


def standing_first(ranked: Iterable[str], language: str = ENGLISH) -> Iterator[str]:
    """The same phrases, with those that do not stand alone last."""
    others = []
    for phrase in ranked:
        if stands_alone(phrase, language):
            yield phrase
        else:
            others.append(phrase)
    yield from others


def choose_different(ranked: Iterable[str], k: int, language: str = ENGLISH) -> list[str]:
    """The best `k` phrases of which none is a near-copy of a better one.

    Two phrases are near-copies if half or more of either's content words are in the other. If too few differ,
    the best near-copies follow them. No phrase comes twice, so fewer than `k` may be returned. The choice for
    a smaller `k` is a prefix of that for a larger.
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
        content = {part.removesuffix("s") for part in content_words(phrase, language)}
        content = content or set(parts)
        if any(2 * len(content & other) >= min(len(content), len(other)) for other in chosen.values()):
            near_copies.append(phrase)
        else:
            chosen[phrase] = content
    return [*chosen, *near_copies][:k]
