"""Check, then rank: chooses an article's headlines from the candidates of all its keyphrases."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kh_jax.inference.candidates import Headline, identity, is_prefix
from kh_jax.inference.searcher import Job
from kh_jax.metrics.evidence import Evidence
from kh_jax.metrics.form import blemishes
from kh_jax.text.languages import ENGLISH
from kh_jax.text.parts_of_speech import has_verb

# So many keyphrases are searched even for a smaller K, so that a single headline is chosen from as many.
LEAST_PHRASES = 3
# Further keyphrases, which are searched if those leave an article short of headlines.
SPARE_PHRASES = 3
NEAR_COPY = 0.6
# A candidate's merit is its search score, which is about -1.5, plus the terms below. docs/results.md says how
# their weights were chosen.
_SUPPORT = 3.0
# The checker often passes a headline that wrongly joins two sentences, if it reads both. So the candidate is
# also held against its nearest sentence alone. These weigh the share of its content words that the sentence
# has, and the probability that the sentence entails it.
_SENTENCE_OVERLAP, _SENTENCE_ENTAILMENT = 1.0, 2.0
# For each word, up to `_FULL_LENGTH`.
_WORD, _FULL_LENGTH = 0.2, 12
# Times the share of its word pairs that the article has. A copied stretch is true, and often no headline.
_COPIED = -1.5
_BLEMISH = -5.0
_NO_VERB = -0.7
# "Name: claim" often gives the claim to someone who did not make it, and the checker overlooks that.
_COLON = -0.6
# Times log(1 + characters before a found keyphrase / `_LEAD_CHARACTERS`). A name from far down the article is
# seldom the story's subject, and the model makes it one.
_DEPTH, _LEAD_CHARACTERS = -0.8, 120
# For each step down the list of keyphrases. The first headline should be about the main point.
_RANK_IN_FIRST_PLACE, _RANK = -0.1, -0.05
# A candidate whose merit lies further than this below the first headline's is not returned.
_MOST_GAP = 2.4
# A headline for a user's keyphrase that shares less with its nearest sentence must be entailed by that one.
_LEAST_OVERLAP = 0.65

Pair = tuple[str, str]


class Choice(NamedTuple):
    """`why_fewer` is set if the check left fewer headlines than were asked for."""

    headlines: list[Headline]
    why_fewer: str | None = None


@dataclass
class _Candidate:
    """`prior` is its merit before the checker is asked. `overlap` and `entailment` are those of its nearest
    `sentence` alone."""

    headline: Headline
    group: int
    words: tuple[str, ...]
    sentence: str
    overlap: float
    prior: float
    entailment: float | None = None

    def merit(self, place: int) -> float:
        """Until it is checked, the most that it could reach."""
        support, entailment = (1 if x is None else x for x in (self.headline.support, self.entailment))
        checked = _SUPPORT * support + _SENTENCE_ENTAILMENT * entailment
        return self.prior + checked + (_RANK if place else _RANK_IN_FIRST_PLACE) * self.group


class Pool:
    """One article's candidates. One passes if its support is `threshold` or more."""

    def __init__(self, job: Job, language: str, threshold: float, free_first: bool = False) -> None:
        self._job, self._language, self._threshold = job, language, threshold
        self._free_first = free_first and job.phrases[0] is None
        self._evidence = Evidence(job.article, language)
        self._candidates: dict[tuple[int, tuple[str, ...]], _Candidate] = {}
        self._answers: dict[Pair, float] = {}
        self._chosen: list[_Candidate] = []

    def add(self, group: int, headlines: Iterable[Headline]) -> None:
        for headline in headlines:
            words = identity(headline.text)
            if (group, words) not in self._candidates:
                sentence, overlap = self._evidence.nearest_sentence(headline.text, headline.keyphrase)
                prior = _SENTENCE_OVERLAP * overlap + self._prior(headline, len(words))
                self._candidates[group, words] = _Candidate(headline, group, words, sentence, overlap, prior)

    def _prior(self, headline: Headline, length: int) -> float:
        text, article = headline.text, self._job.article
        depth = 0 if self._job.given else max(0, article.find(headline.keyphrase or ""))
        return (
            headline.score
            + _WORD * min(length, _FULL_LENGTH)
            + _COPIED * self._evidence.copied_pairs(text)
            + _BLEMISH * len(blemishes(text, article, self._language))
            + (_NO_VERB if self._language == ENGLISH and not has_verb(text) else 0)
            + (_COLON if re.search(": | - ", text) else 0)
            + _DEPTH * math.log1p(depth / _LEAD_CHARACTERS)
        )

    def can_fill(self, k: int) -> bool:
        groups = {group for group, _ in self._candidates}
        texts = sorted({words for _, words in self._candidates})
        prefixes = sum(itertools.starmap(is_prefix, itertools.pairwise(texts)))
        return len(texts) - prefixes >= k and (not self._job.given or len(groups) == len(self._job.phrases))

    def choose(self, k: int) -> Generator[Pair, float, Choice]:
        """Yields evidence and a headline, and is sent the probability that the one entails the other. It
        asks only about a candidate that could still be the best, which spares most of the checker's work.
        A second call, after more candidates were added, fills the places that the first left empty."""
        chosen = self._chosen
        for place in range(len(chosen), k):
            while fitting := self._fitting(place, chosen):
                best = max(fitting, key=lambda each: each.merit(place))
                text = best.headline.text
                if best.headline.support is None:
                    evidence = self._evidence.passage(text)
                    support = self._evidence.support(text, (yield from self._ask(evidence, text)))
                    best.headline = dataclasses.replace(best.headline, support=support, evidence=evidence)
                elif best.entailment is None:
                    best.entailment = yield from self._ask(best.sentence, text)
                else:
                    chosen.append(best)
                    break
        return Choice(
            [each.headline for each in chosen], self._why_fewer(chosen) if len(chosen) < k else None
        )

    def _ask(self, evidence: str, text: str) -> Generator[Pair, float, float]:
        """Several keyphrases may lead to one headline, and its evidence may be a single sentence."""
        if (evidence, text) not in self._answers:
            self._answers[evidence, text] = yield evidence, text
        return self._answers[evidence, text]

    def _has_failed(self, candidate: _Candidate) -> bool:
        """A candidate for a user's keyphrase also fails if the keyphrase is tacked onto another story. A
        found keyphrase needs no such rule, since its candidates compete with those of other keyphrases."""
        is_tacked_on = self._job.given and candidate.overlap < _LEAST_OVERLAP
        scores = (candidate.headline.support, candidate.entailment if is_tacked_on else None)
        return any(score is not None and score < self._threshold for score in scores)

    def _fitting(self, place: int, chosen: list[_Candidate]) -> list[_Candidate]:
        """The user's keyphrases take turns. Then each wish narrows the
        choice, unless that would leave nothing."""
        phrases = self._job.phrases
        fitting = [
            each
            for each in self._candidates.values()
            if not self._has_failed(each) and not any(is_prefix(each.words, other.words) for other in chosen)
        ]

        def differs(each: _Candidate) -> bool:
            return not any(_is_near_copy(each.words, other.words) for other in chosen)

        if self._job.given:
            fitting = [each for each in fitting if each.group == place % len(phrases)]
        elif (
            self._threshold
        ):  # Near-copies and poor headlines would otherwise fill the places of those that fail.
            least = chosen[0].merit(place) - _MOST_GAP if chosen else -math.inf
            fitting = [each for each in fitting if differs(each) and each.merit(place) >= least]
        wishes: list[Callable[[_Candidate], bool]] = [
            lambda each: place > 0 or not self._free_first or each.group == 0,
            differs,
            lambda each: all(each.group != other.group for other in chosen),
        ]
        for wish in wishes:
            fitting = list(filter(wish, fitting)) or fitting
        return fitting

    def _why_fewer(self, chosen: list[_Candidate]) -> str | None:
        failed, phrases = list(filter(self._has_failed, self._candidates.values())), self._job.phrases
        if not (failed or chosen):
            return None
        hopeful = {each.group for each in self._candidates.values() if not self._has_failed(each)}
        if self._job.given and (lacking := [p for group, p in enumerate(phrases) if group not in hopeful]):
            return f"No headline that the article supports was found for {' or '.join(map(repr, lacking))}."
        if not failed:
            return "The other candidates repeat these, or are much worse."
        if chosen:
            return "The other candidates repeat these, are much worse, or the article does not support them."
        return "The article supports none of the candidates."


def _is_near_copy(words: Sequence[str], other: Sequence[str]) -> bool:
    return len(set(words) & set(other)) >= NEAR_COPY * len({*words, *other})


def in_batches(
    choosers: Sequence[Generator[Pair, float, Choice]], checker: Callable[[Sequence[Pair]], Iterable[float]]
) -> list[Choice]:
    """Runs each chooser to its end. The checker gets the open questions of all of them in one batch."""
    results = [Choice([]) for _ in choosers]
    answers: dict[int, Any] = dict.fromkeys(range(len(choosers)))  # A generator is first sent None.
    while answers:
        questions = {}
        for number, answer in answers.items():
            try:
                questions[number] = choosers[number].send(answer)
            except StopIteration as done:
                results[number] = done.value
        answers = dict(zip(questions, map(float, checker(list(questions.values()))), strict=True))
    return results
