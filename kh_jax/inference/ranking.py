"""Check, then rank: chooses an article's headlines from the candidates of all its keyphrases."""

import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kh_jax.inference.candidates import Headline, blemishes, identity
from kh_jax.inference.searcher import Job
from kh_jax.metrics.faithfulness import content_stems
from kh_jax.text.sentences import split_sentences

# Keyphrases beyond K that are searched, so that one that yields nothing good can give way.
SPARE_PHRASES = 3
NEAR_COPY = 0.6
# The checker is of no use on a whole paragraph. It reads the sentence that shares most words with a headline.
# Unless that gives `_ENOUGH` support, it reads the next one too, if that shares `_AS_NEAR` of as many.
_ENOUGH, _AS_NEAR = 0.5, 0.6
_MOST_SENTENCES = 200
# A candidate's merit is its search score, plus these times: its support; the share of its pairs of words that
# the article has; its words, up to `_FULL_LENGTH`; and its blemishes.
_SUPPORT, _COPIED, _LENGTH, _BLEMISH = 2.0, 1.0, 0.1, -1.0
_FULL_LENGTH = 12
# What each step down the list of keyphrases costs. The first headline should be about the main point.
_RANK_IN_FIRST_PLACE, _RANK = 0.6, 0.1

Pair = tuple[str, str]


@dataclass
class _Candidate:
    """`prior` is its merit before the check. `supports` are those of its first `sentences`."""

    headline: Headline
    group: int
    words: frozenset[str]
    prior: float
    sentences: list[str]
    supports: list[float] = field(default_factory=list)

    @property
    def is_checked(self) -> bool:
        return len(self.supports) == len(self.sentences) or max(self.supports, default=0) > _ENOUGH

    def merit(self, place: int) -> float:
        """Until it is checked, the most that it could reach."""
        support = max(self.supports) if self.is_checked else 1
        return self.prior + _SUPPORT * support - (_RANK if place else _RANK_IN_FIRST_PLACE) * self.group


class Pool:
    """One article's candidates."""

    def __init__(self, job: Job, language: str) -> None:
        self._job, self._language = job, language
        self._sentences = split_sentences(job.article, language)[:_MOST_SENTENCES]
        self._stems = [content_stems(sentence, language) for sentence in self._sentences]
        self._pairs = {
            pair for sentence in self._sentences for pair in itertools.pairwise(identity(sentence))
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
                + _BLEMISH * sum(blemishes(headline.text, self._language))
            )
            candidate = _Candidate(headline, group, frozenset(words), prior, self._nearest(headline.text))
            self._candidates.setdefault((group, words), candidate)

    def _nearest(self, text: str) -> list[str]:
        stems = content_stems(text, self._language)
        shared = [len(stems & other) for other in self._stems]
        places = sorted(range(len(shared)), key=lambda place: -shared[place])[:2]
        return [self._sentences[place] for place in places if shared[place] >= _AS_NEAR * max(shared)]

    def can_fill(self, k: int) -> bool:
        groups = {group for group, _ in self._candidates}
        return len({words for _, words in self._candidates}) >= k and (
            not self._job.given or len(groups) == len(self._job.phrases)
        )

    def choose(self, k: int) -> Generator[Pair, float, list[Headline]]:
        """Yields a sentence and a headline, and is sent how well the one supports the other. It asks only
        about a candidate that could still be the best, which spares most of the checker's work."""
        chosen: list[_Candidate] = []
        for place in range(k):
            if not (fitting := self._fitting(place, chosen)):
                continue
            while not (best := max(fitting, key=lambda each: each.merit(place))).is_checked:
                best.supports.append((yield best.sentences[len(best.supports)], best.headline.text))
            chosen.append(best)
        return [
            dataclasses.replace(each.headline, support=support, evidence=sentence)
            for each in chosen
            for support, sentence in [max(zip(each.supports, each.sentences, strict=False))]
        ]

    def _fitting(self, place: int, chosen: list[_Candidate]) -> list[_Candidate]:
        """The user's keyphrases take turns, and a free headline comes first. Then each wish narrows the
        choice, unless that would leave nothing."""
        phrases, taken = self._job.phrases, {identity(each.headline.text) for each in chosen}
        fitting = [each for (_, words), each in self._candidates.items() if words not in taken]
        if self._job.given:
            fitting = [each for each in fitting if each.group == place % len(phrases)]
        wishes: list[Callable[[_Candidate], bool]] = [
            lambda each: place > 0 or phrases[0] is not None or each.group == 0,
            lambda each: not any(_is_near_copy(each.words, other.words) for other in chosen),
            lambda each: all(each.group != other.group for other in chosen),
        ]
        for wish in wishes:
            fitting = list(filter(wish, fitting)) or fitting
        return fitting


def _is_near_copy(words: frozenset[str], other: frozenset[str]) -> bool:
    return len(words & other) >= NEAR_COPY * len(words | other)


def best(
    pools: Sequence[Pool], checker: Callable[[Sequence[Pair]], Iterable[float]], k: int
) -> list[list[Headline]]:
    """Each pool's choice. The checker gets the open questions of all pools together."""
    choosers = [pool.choose(k) for pool in pools]
    results: list[list[Headline]] = [[] for _ in pools]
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
