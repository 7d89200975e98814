"""Finds the evidence for a headline in its article.

An entailment (NLI) model checks whether an article supports a generated headline. This module picks the
sentences that the model reads, and measures the headline's word overlap with the article.
"""

import functools
import itertools

from kh_jax.metrics.faithfulness import content_stems
from kh_jax.text.languages import ENGLISH
from kh_jax.text.sentences import split_sentences
from kh_jax.text.words import fold, spaced_words, words

_MAX_PASSAGE_WORDS = 100
# The first sentence gives the story's subject, so it counts as sharing this many more words with the
# headline.
_LEAD_BONUS = 2
# The exponent of word overlap in `support`. docs/results.md says how it was chosen.
_OVERLAP_POWER = 2


class Evidence:
    """One article, split into sentences and stemmed once, to check any number of headlines against."""

    def __init__(self, article: str, language: str = ENGLISH) -> None:
        pieces = [piece for sentence in split_sentences(article, language) for piece in _pieces(sentence)]
        self.sentences, self._lengths = ["".join(piece).rstrip() for piece in pieces], list(map(len, pieces))
        self._language = language
        self._stems = [content_stems(sentence, language) for sentence in self.sentences]
        self._all_stems = set[str]().union(*self._stems)

    def passage(self, headline: str) -> str:
        """Returns the sentences that the entailment model reads as its premise, in the article's order.

        They are chosen greedily: each covers the most headline words that are not covered yet. So a name in
        one sentence and the action in another are both included. The remaining space goes to the sentences
        that share the most words with the headline.
        """
        headline_stems = content_stems(headline, self._language)
        missing, chosen, words_left = set(headline_stems), [], _MAX_PASSAGE_WORDS
        candidates = list(range(len(self.sentences)))

        def priority(index: int) -> tuple[int, int]:
            stems = self._stems[index]
            return len(missing & stems), len(headline_stems & stems) + (_LEAD_BONUS if index == 0 else 0)

        while candidates:
            best = max(candidates, key=priority)
            chosen.append(best)
            missing -= self._stems[best]
            words_left -= self._lengths[best]
            candidates = [
                index for index in candidates if index != best and self._lengths[index] <= words_left
            ]
        return " ".join(self.sentences[index] for index in sorted(chosen))

    def overlap(self, headline: str) -> float:
        """Returns the fraction of the headline's content words that the article has, after stemming."""
        stems = content_stems(headline, self._language)
        return len(stems & self._all_stems) / max(1, len(stems))

    def nearest_sentence(self, headline: str, keyphrase: str | None = None) -> tuple[str, float]:
        """Returns the sentence with the most of the headline's content words, and the fraction that it has.

        If some sentences have all the keyphrase's content words, only those are considered.
        """
        stems, phrase_stems = (content_stems(text, self._language) for text in (headline, keyphrase or ""))
        all_indices = range(len(self.sentences))
        candidates = [index for index in all_indices if phrase_stems <= self._stems[index]] or all_indices
        best = max(candidates, key=lambda index: len(stems & self._stems[index]))
        return self.sentences[best], len(stems & self._stems[best]) / max(1, len(stems))

    def copied_pairs(self, headline: str) -> float:
        """Returns the fraction of the headline's word bigrams that occur in the article."""
        pairs = _word_pairs(headline, self._language)
        return sum(pair in self._pairs for pair in pairs) / max(1, len(pairs))

    @functools.cached_property
    def _pairs(self) -> set[tuple[str, str]]:
        return {pair for sentence in self.sentences for pair in _word_pairs(sentence, self._language)}

    def support(self, headline: str, entailment: float) -> float:
        """Combines word overlap with `entailment`, the probability that the premise entails the headline.

        An entailment model notices swapped roles but overlooks added detail, and word overlap does the
        opposite.
        """
        return entailment * self.overlap(headline) ** _OVERLAP_POWER


def _pieces(sentence: str) -> list[list[str]]:
    """Returns the sentence's words as one piece, or in several if it is too long, as in a transcript."""
    tokens = spaced_words(sentence)
    step = _MAX_PASSAGE_WORDS // 2 if len(tokens) > _MAX_PASSAGE_WORDS else _MAX_PASSAGE_WORDS
    return [tokens[start : start + step] for start in range(0, len(tokens), step)]


def _word_pairs(text: str, language: str) -> list[tuple[str, str]]:
    return list(itertools.pairwise(words(fold(text, language))))
