"""Check, then rank: chooses an article's headlines from the candidates of all its keyphrases."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kh_jax.inference.candidates import Headline, identity, is_prefix
from kh_jax.inference.searcher import Job
from kh_jax.metrics.evidence import Evidence
from kh_jax.metrics.form import blemishes

# Keyphrases beyond K that are searched, so that one that yields nothing good can give way.
SPARE_PHRASES = 3
NEAR_COPY = 0.6
# A candidate's merit is its search score, plus these times: its support; the share of its pairs of words that
# the article has; its words, up to `_FULL_LENGTH`; and its blemishes.
_SUPPORT, _COPIED, _LENGTH, _BLEMISH = 2.0, 1.0, 0.1, -5.0
_FULL_LENGTH = 12
# What each step down the list of keyphrases costs. The first headline should be about the main point.
_RANK_IN_FIRST_PLACE, _RANK = 0.6, 0.1

Pair = tuple[str, str]


class Choice(NamedTuple):
    """`why_fewer` is set if the check left fewer headlines than were asked for."""

    headlines: list[Headline]
    why_fewer: str | None = None


@dataclass
class _Candidate:
    """`prior` is its merit before the check, which gives its headline a `support`."""

    headline: Headline
    group: int
    words: tuple[str, ...]
    prior: float

    def merit(self, place: int) -> float:
        """Until it is checked, the most that it could reach."""
        support = 1 if self.headline.support is None else self.headline.support
        return self.prior + _SUPPORT * support - (_RANK if place else _RANK_IN_FIRST_PLACE) * self.group


class Pool:
    """One article's candidates. One passes if its support is `threshold` or more."""

    def __init__(self, job: Job, language: str, threshold: float) -> None:
        self._job, self._language, self._threshold = job, language, threshold
        self._evidence = Evidence(job.article, language)
        self._pairs = {
            pair for sentence in self._evidence.sentences for pair in itertools.pairwise(identity(sentence))
        }
        self._candidates: dict[tuple[int, tuple[str, ...]], _Candidate] = {}

    def add(self, group: int, headlines: Iterable[Headline]) -> None:
        for headline in headlines:
            words = identity(headline.text)
            copied = sum(pair in self._pairs for pair in itertools.pairwise(words)) / max(1, len(words) - 1)
            prior = (
                headline.score
                + _COPIED * copied
                + _LENGTH * min(len(words), _FULL_LENGTH)
                + _BLEMISH * len(blemishes(headline.text, self._job.article, self._language))
            )
            self._candidates.setdefault((group, words), _Candidate(headline, group, words, prior))

    def can_fill(self, k: int) -> bool:
        groups = {group for group, _ in self._candidates}
        texts = sorted({words for _, words in self._candidates})
        prefixes = sum(itertools.starmap(is_prefix, itertools.pairwise(texts)))
        return len(texts) - prefixes >= k and (not self._job.given or len(groups) == len(self._job.phrases))

    def choose(self, k: int) -> Generator[Pair, float, Choice]:
        """Yields evidence and a headline, and is sent the probability that the one entails the other. It
        asks only about a candidate that could still be the best, which spares most of the checker's work."""
        chosen: list[_Candidate] = []
        for place in range(k):
            while fitting := self._fitting(place, chosen):
                best = max(fitting, key=lambda each: each.merit(place))
                if best.headline.support is not None:
                    chosen.append(best)
                    break
                evidence = self._evidence.passage(best.headline.text)
                support = self._evidence.support(best.headline.text, (yield evidence, best.headline.text))
                for each in self._candidates.values():
                    if each.headline.text == best.headline.text:  # Another keyphrase may have led to it too.
                        each.headline = dataclasses.replace(each.headline, support=support, evidence=evidence)
        return Choice(
            [each.headline for each in chosen], self._why_fewer(chosen) if len(chosen) < k else None
        )

    def _has_failed(self, candidate: _Candidate) -> bool:
        return candidate.headline.support is not None and candidate.headline.support < self._threshold

    def _fitting(self, place: int, chosen: list[_Candidate]) -> list[_Candidate]:
        """The user's keyphrases take turns, and a free headline comes first. Then each wish narrows the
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
        elif self._threshold:  # Near-copies would otherwise fill the places of those that fail.
            fitting = list(filter(differs, fitting))
        wishes: list[Callable[[_Candidate], bool]] = [
            lambda each: place > 0 or phrases[0] is not None or each.group == 0,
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
            return "The other candidates repeat these."
        if chosen:
            return "The other candidates repeat these, or the article does not support them."
        return "The article supports none of the candidates."


def _is_near_copy(words: Sequence[str], other: Sequence[str]) -> bool:
    return len(set(words) & set(other)) >= NEAR_COPY * len({*words, *other})


def best(pools: Sequence[Pool], checker: Callable[[Sequence[Pair]], Iterable[float]], k: int) -> list[Choice]:
    """Each pool's choice. The checker gets the open questions of all pools together."""
    choosers = [pool.choose(k) for pool in pools]
    results = [Choice([]) for _ in pools]
    answers: dict[int, Any] = dict.fromkeys(range(len(pools)))  # A generator is first sent None.
    while answers:
        questions = {}
        for number, answer in answers.items():
            try:
                questions[number] = choosers[number].send(answer)
            except StopIteration as done:
                results[number] = done.value
        answers = dict(zip(questions, map(float, checker(list(questions.values()))), strict=True))
    return results
