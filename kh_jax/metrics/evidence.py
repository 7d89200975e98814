"""What an article offers in support of a headline."""

import functools
import itertools

from kh_jax.metrics.faithfulness import content_stems
from kh_jax.text.languages import ENGLISH
from kh_jax.text.sentences import split_sentences
from kh_jax.text.words import fold, spaced_words, words

_MOST_WORDS = 100
# The lead says what the story is about, so it counts as if it shared this many more words with the headline.
_LEAD_BONUS = 2
# docs/results.md has the measurements that chose this.
_OVERLAP_POWER = 2


class Evidence:
    """One article, ready to be held against any number of headlines."""

    def __init__(self, article: str, language: str = ENGLISH) -> None:
        # A sentence that would not fit, as in a transcript, counts as several.
        pieces = [
            own[first : first + step]
            for own in map(spaced_words, split_sentences(article, language))
            for step in [_MOST_WORDS // 2 if len(own) > _MOST_WORDS else _MOST_WORDS]
            for first in range(0, len(own), step)
        ]
        self.sentences, self._lengths = ["".join(own).rstrip() for own in pieces], list(map(len, pieces))
        self._language = language
        self._stems = [content_stems(sentence, language) for sentence in self.sentences]
        self._all_stems = set[str]().union(*self._stems)

    def passage(self, headline: str) -> str:
        """The sentences that an entailment model reads, in the article's order. Each in turn is the one that
        has most of the headline's words that are still missing. So a name in one sentence and the deed in
        another are both read. The nearest of the others then fill the room."""
        wanted = content_stems(headline, self._language)
        missing, chosen, room = set(wanted), [], _MOST_WORDS
        others = list(range(len(self.sentences)))

        def worth(place: int) -> tuple[int, int]:
            stems = self._stems[place]
            return len(missing & stems), len(wanted & stems) + _LEAD_BONUS * (place == 0)

        while others:
            chosen.append(best := max(others, key=worth))
            missing -= self._stems[best]
            room -= self._lengths[best]
            others = [place for place in others if place != best and self._lengths[place] <= room]
        return " ".join(self.sentences[place] for place in sorted(chosen))

    def overlap(self, headline: str) -> float:
        """The share of the headline's content words that the article has in some form."""
        own = content_stems(headline, self._language)
        return len(own & self._all_stems) / max(1, len(own))

    def nearest_sentence(self, headline: str, keyphrase: str | None = None) -> tuple[str, float]:
        """Of the sentences that have the keyphrase's words, the one with most of the headline's content
        words, and its share of them."""
        own, phrase = (content_stems(text, self._language) for text in (headline, keyphrase or ""))
        everywhere = range(len(self.sentences))
        places = [place for place in everywhere if phrase <= self._stems[place]] or everywhere
        best = max(places, key=lambda place: len(own & self._stems[place]))
        return self.sentences[best], len(own & self._stems[best]) / max(1, len(own))

    def copied_pairs(self, headline: str) -> float:
        """The share of the headline's pairs of neighbouring words that stand so in the article."""
        own = _word_pairs(headline, self._language)
        return sum(pair in self._pairs for pair in own) / max(1, len(own))

    @functools.cached_property
    def _pairs(self) -> set[tuple[str, str]]:
        return {pair for sentence in self.sentences for pair in _word_pairs(sentence, self._language)}

    def support(self, headline: str, entailment: float) -> float:
        """From the probability that `passage` entails the headline. An entailment model notices swapped roles
        and overlooks added detail, and word overlap does the opposite."""
        return entailment * self.overlap(headline) ** _OVERLAP_POWER


def _word_pairs(text: str, language: str) -> list[tuple[str, str]]:
    return list(itertools.pairwise(words(fold(text, language))))
