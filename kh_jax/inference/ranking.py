"""Selects an article's K headlines from the candidates that beam search found for its keyphrases.

`Selector` fills K slots in order, each with the best candidate that does not repeat a selected one. What is
best depends on whether there is a checker (an entailment model):

- Without a checker, the keyphrases take turns, and each offers its candidates in beam order. With
  `Decoding.polish`, a keyphrase first offers those with the fewest blemishes (an unclosed quotation, a
  cut-off ending or a needless repeat), and of these the ones that do not resemble a selected headline.
- With a checker, candidates are ranked by their merit, a weighted sum of the terms below, and those that the
  article does not support are dropped. Keyphrases take turns only if the user chose them.

A candidate's support is the checker's probability that a passage of the article entails it, discounted for
its words that the article lacks. A candidate's nearest sentence is the sentence of the article that shares
the most content words with it, preferring sentences that contain its keyphrase.

The checker is expensive. An unchecked candidate is therefore ranked by an upper bound on its merit, and is
checked only when it reaches the top. Selection is a generator that yields its queries to the checker, so that
`run_with_checker` can batch the queries of many articles.
"""

import dataclasses
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kh_jax.decoding.settings import Decoding
from kh_jax.inference.candidates import Headline, flag_unsupported, folded_words, is_prefix
from kh_jax.inference.searcher import Job
from kh_jax.metrics.evidence import Evidence
from kh_jax.metrics.form import form_flaws
from kh_jax.text.languages import ENGLISH
from kh_jax.text.parts_of_speech import has_verb
from kh_jax.text.words import content_words

# With a checker, at least this many keyphrases are searched, so that a small K has as much to choose from.
MIN_PHRASES = 3
# The number of extra keyphrases that are searched if the first ones yield fewer than K headlines.
SPARE_PHRASES = 3
# With a checker, two headlines are near-copies if the Jaccard similarity of their words is at least this.
_NEAR_COPY_JACCARD = 0.6
# Without a checker, two headlines are similar if the Jaccard similarity of their content words is above this.
_SIMILAR_JACCARD = 0.75

# A candidate's merit is its beam search score, which is about -1.5, plus the terms below. docs/results.md
# says how their weights were chosen.
_SUPPORT_WEIGHT = 3.0
# When the checker reads two sentences together, it often passes a headline that wrongly joins them. So the
# candidate is also compared with its nearest sentence alone. The two terms are the share of the candidate's
# content words that occur in that sentence, and the probability that the sentence entails the candidate.
_SENTENCE_OVERLAP_WEIGHT, _SENTENCE_ENTAILMENT_WEIGHT = 1.0, 2.0
_BONUS_PER_WORD, _MAX_REWARDED_WORDS = 0.2, 12
# Weighs the share of the candidate's bigrams that occur in the article. Copied text is true, but often does
# not read as a headline.
_COPIED_BIGRAMS_WEIGHT = -1.5
_BLEMISH_WEIGHT = -5.0
_NO_VERB_WEIGHT = -0.7
# "Name: claim" often gives the claim to someone who did not make it, and the checker overlooks that.
_COLON_WEIGHT = -0.6
# Weighs log(1 + characters before the keyphrase / `_LEAD_CHARACTERS`), unless the user chose the keyphrase. A
# name from far down the article is seldom the story's subject, but the model writes as if it were.
_DEPTH_WEIGHT, _LEAD_CHARACTERS = -0.8, 120
# These weigh the keyphrase's index in its ranked list. The first headline should be about the main point.
_FIRST_SLOT_RANK_WEIGHT, _RANK_WEIGHT = -0.1, -0.05

# A candidate whose merit is more than this below the first headline's is not returned.
_MAX_MERIT_GAP = 2.4
# If a candidate for a user's keyphrase has less than this share of its content words in its nearest
# sentence, that sentence must entail the candidate.
_MIN_SENTENCE_OVERLAP = 0.65

# A premise from the article, and a headline that it may entail.
Query = tuple[str, str]


class Selection(NamedTuple):
    """An article's headlines. `why_fewer` is set if checking left fewer than were requested."""

    headlines: list[Headline]
    why_fewer: str | None = None


@dataclass(eq=False)
class _Candidate:
    """A headline that may be selected. `group` is its keyphrase's index, and `words` its `folded_words`.

    The other fields are set only with a checker. `sentence` is the article's nearest sentence, and `overlap`
    and `entailment` are measured against that sentence alone. `prior` is the part of the merit that does not
    depend on the checker's answers.
    """

    headline: Headline
    group: int
    words: tuple[str, ...]
    sentence: str = ""
    overlap: float = 0.0
    prior: float = 0.0
    entailment: float | None = None

    def merit(self, slot: int) -> float:
        """Returns the ranking score for `slot`, which is an upper bound until the candidate is checked."""
        support, entailment = (1 if x is None else x for x in (self.headline.support, self.entailment))
        checker_terms = _SUPPORT_WEIGHT * support + _SENTENCE_ENTAILMENT_WEIGHT * entailment
        return (
            self.prior + checker_terms + (_FIRST_SLOT_RANK_WEIGHT if slot == 0 else _RANK_WEIGHT) * self.group
        )


class Selector:
    """Holds one article's candidates, and fills its `k` slots with the best of them.

    `job` holds the article and its keyphrases, and says whether the user chose them.

    `passes_rules` says whether a candidate obeys the constraints in `Decoding`, such as its banned words, and
    may ban the offending tokens from the next search. With a checker, `passes_rules` is called on every
    candidate that is added. Without one, it is called only on a candidate that is about to be selected, so
    the lower beams cause no bans.
    """

    def __init__(
        self,
        job: Job,
        k: int,
        decoding: Decoding,
        language: str,
        passes_rules: Callable[[Headline], bool],
        has_checker: bool,
    ) -> None:
        self._job, self._k, self._decoding, self._language = job, k, decoding, language
        self._passes_rules, self._has_checker = passes_rules, has_checker
        self._candidates: list[_Candidate] = []
        self._selected: dict[int, _Candidate] = {}  # By slot.
        self._answers: dict[Query, float] = {}
        self._count_blemishes = functools.cache(lambda text: len(form_flaws(text, job.article, language)))
        self._content_words = functools.cache(lambda text: set(content_words(text, language)))

    @functools.cached_property
    def _evidence(self) -> Evidence:
        return Evidence(self._job.article, self._language)

    def add(self, group: int, headlines: Iterable[Headline]) -> None:
        """Adds candidates for the keyphrase with the index `group`, in beam order."""
        headlines = [headline for headline in headlines if headline.text]
        if not self._has_checker:
            self._candidates += [_Candidate(h, group, folded_words(h.text)) for h in headlines]
            return
        seen = {candidate.words for candidate in self._candidates if candidate.group == group}
        for headline in filter(self._passes_rules, headlines):
            if (words := folded_words(headline.text)) not in seen:
                seen.add(words)
                sentence, overlap = self._evidence.nearest_sentence(headline.text, headline.keyphrase)
                prior = _SENTENCE_OVERLAP_WEIGHT * overlap + self._prior(headline, len(words))
                self._candidates.append(_Candidate(headline, group, words, sentence, overlap, prior))

    def _prior(self, headline: Headline, num_words: int) -> float:
        text, job = headline.text, self._job
        depth = 0 if job.phrases_from_user else max(0, job.article.find(headline.keyphrase or ""))
        return (
            headline.score
            + _BONUS_PER_WORD * min(num_words, _MAX_REWARDED_WORDS)
            + _COPIED_BIGRAMS_WEIGHT * self._evidence.copied_pairs(text)
            + _BLEMISH_WEIGHT * self._count_blemishes(text)
            + (_NO_VERB_WEIGHT if self._language == ENGLISH and not has_verb(text) else 0)
            + (_COLON_WEIGHT if re.search(": | - ", text) else 0)
            + _DEPTH_WEIGHT * math.log1p(depth / _LEAD_CHARACTERS)
        )

    def has_enough(self) -> bool:
        """Returns whether the candidates can fill all slots, if the checker rejects none of them.

        Without a checker, selection is cheap, so this fills the slots that it can and counts them.
        """
        if not self._has_checker:
            list(self.select())
            return len(self._selected) == self._k
        groups = {candidate.group for candidate in self._candidates}
        texts = sorted({candidate.words for candidate in self._candidates})
        num_prefixes = sum(itertools.starmap(is_prefix, itertools.pairwise(texts)))
        misses_user_phrase = self._job.phrases_from_user and len(groups) != len(self._job.phrases)
        return len(texts) - num_prefixes >= self._k and not misses_user_phrase

    def select(self) -> Generator[Query, float, Selection]:
        """Fills the empty slots, and returns the selection. It may be called again after `add`.

        With a checker, it yields queries, and must be sent the probability of entailment for each.
        """
        for slot in range(self._k):
            while slot not in self._selected and (best := self._best_candidate(slot)):
                text = best.headline.text
                if self._has_checker and best.headline.support is None:
                    evidence = self._evidence.passage(text)
                    support = self._evidence.support(text, (yield from self._entailment(evidence, text)))
                    best.headline = dataclasses.replace(best.headline, support=support, evidence=evidence)
                elif self._has_checker and best.entailment is None:
                    best.entailment = yield from self._entailment(best.sentence, text)
                elif self._has_checker or self._passes_rules(best.headline):
                    best.headline = flag_unsupported(best.headline, self._job, self._language)
                    self._selected[slot] = best
                else:
                    self._candidates.remove(best)
        return self.selection()

    def selection(self) -> Selection:
        """Returns the headlines that have been selected so far, in the order of their slots."""
        headlines = [self._selected[slot].headline for slot in sorted(self._selected)]
        return Selection(
            headlines, self._why_fewer() if self._has_checker and len(headlines) < self._k else None
        )

    def _entailment(self, premise: str, text: str) -> Generator[Query, float, float]:
        """Queries the checker, unless the answer is cached.

        Queries recur, since keyphrases may share a headline, and the passage that a headline is checked
        against may be just its nearest sentence.
        """
        if (premise, text) not in self._answers:
            self._answers[premise, text] = yield premise, text
        return self._answers[premise, text]

    def _best_candidate(self, slot: int) -> _Candidate | None:
        """Returns the best candidate for `slot`, or None if no candidate may fill it."""
        eligible = self._candidates
        if self._job.phrases_from_user or not self._has_checker:  # The keyphrases take turns.
            eligible = [each for each in eligible if each.group == slot % len(self._job.phrases)]
        repeats = is_prefix if self._has_checker or self._decoding.polish else operator.eq
        selected = [each.words for each in self._selected.values()]
        eligible = [each for each in eligible if not any(repeats(each.words, words) for words in selected)]
        if self._has_checker:
            return max(self._shortlist(eligible, slot), key=lambda each: each.merit(slot), default=None)
        if self._decoding.polish:
            eligible.sort(
                key=lambda each: (self._count_blemishes(each.headline.text), self._is_similar(each))
            )
        return next(iter(eligible), None)

    def _is_similar(self, candidate: _Candidate) -> bool:
        """Returns whether it shares most of its content words with a selected headline."""
        words = self._content_words(candidate.headline.text)
        others = (self._content_words(other.headline.text) for other in self._selected.values())
        return any(len(words & other) > _SIMILAR_JACCARD * len(words | other) for other in others)

    def _shortlist(self, eligible: list[_Candidate], slot: int) -> list[_Candidate]:
        """Returns the candidates that compete on merit for `slot`, when there is a checker."""
        selected = self._selected.values()

        def differs(candidate: _Candidate) -> bool:
            """Returns whether it is no near-copy of a selected headline."""
            pairs = ((set(candidate.words), set(other.words)) for other in selected)
            return all(len(a & b) < _NEAR_COPY_JACCARD * len(a | b) for a, b in pairs)

        eligible = [each for each in eligible if not self._failed_check(each)]
        if self._decoding.threshold and not self._job.phrases_from_user:
            # When the good candidates lack support, an empty slot is better than a near-copy or a poor one.
            min_merit = self._selected[0].merit(slot) - _MAX_MERIT_GAP if selected else -math.inf
            eligible = [each for each in eligible if differs(each) and each.merit(slot) >= min_merit]
        # A phrase of None stands for the search without a keyphrase, which `free_first` prefers for slot 0.
        wants_no_keyphrase = slot == 0 and self._decoding.free_first and self._job.phrases[0] is None
        # Each preference narrows the list, unless that would leave it empty.
        preferences: list[Callable[[_Candidate], bool]] = [
            lambda each: each.group == 0 or not wants_no_keyphrase,
            differs,
            lambda each: all(each.group != other.group for other in selected),
        ]
        for preference in preferences:
            eligible = list(filter(preference, eligible)) or eligible
        return eligible

    def _failed_check(self, candidate: _Candidate) -> bool:
        """Returns whether the candidate's support is known to be below the threshold.

        A candidate for a user's keyphrase also fails if its nearest sentence neither overlaps with it nor
        entails it, which suggests that the keyphrase was attached to another story. Automatic keyphrases need
        no such rule, because their candidates compete with those of the other keyphrases.
        """
        needs_sentence = self._job.phrases_from_user and candidate.overlap < _MIN_SENTENCE_OVERLAP
        scores = (candidate.headline.support, candidate.entailment if needs_sentence else None)
        return any(score is not None and score < self._decoding.threshold for score in scores)

    def _why_fewer(self) -> str | None:
        any_failed = any(map(self._failed_check, self._candidates))
        if not (any_failed or self._selected):
            return None
        viable_groups = {each.group for each in self._candidates if not self._failed_check(each)}
        unserved = [phrase for group, phrase in enumerate(self._job.phrases) if group not in viable_groups]
        if self._job.phrases_from_user and unserved:
            return f"No headline that the article supports was found for {' or '.join(map(repr, unserved))}."
        if not any_failed:
            return "The other candidates repeat these, or are much worse."
        if self._selected:
            return "The other candidates repeat these, are much worse, or the article does not support them."
        return "The article supports none of the candidates."


def run_with_checker(
    generators: Sequence[Generator[Query, float, Selection]],
    checker: Callable[[Sequence[Query]], Iterable[float]],
) -> list[Selection]:
    """Runs each generator to its end, and returns their results.

    In each round, the pending queries of all generators go to the checker as one batch.
    """
    results = [Selection([]) for _ in generators]
    answers: dict[int, Any] = dict.fromkeys(range(len(generators)))  # A generator is first sent None.
    while answers:
        queries = {}
        for index, answer in answers.items():
            try:
                queries[index] = generators[index].send(answer)
            except StopIteration as stop:
                results[index] = stop.value
        answers = dict(zip(queries, map(float, checker(list(queries.values()))), strict=True))
    return results
