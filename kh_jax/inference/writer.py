"""Writes K different headlines for each article."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kh_jax.decoding.beam_search import LEAST_CONSTRAINED_BEAMS
from kh_jax.decoding.settings import Decoding
from kh_jax.inference import ranking
from kh_jax.inference.candidates import Headline, candidates, identity, is_prefix
from kh_jax.inference.checker import Checker
from kh_jax.inference.searcher import Hypothesis, Job, Searcher
from kh_jax.inference.shapes import FEW
from kh_jax.metrics.form import blemishes
from kh_jax.reading.record import Record
from kh_jax.text.words import content_words

_ATTEMPTS = 4
_MOST_OVERLAP = 0.75


class _Part(NamedTuple):
    """A search for some keyphrases of job `number`, from its group `first_group` on."""

    number: int
    first_group: int
    job: Job


def write(searcher: Searcher, jobs: Sequence[Job], k: int, decoding: Decoding) -> list[list[Headline]]:
    """Up to `k` headlines for each job. Its keyphrases take turns, so a shorter list begins a longer."""
    chosen: list[list[Headline | None]] = [[None] * k for _ in jobs]

    def take(number: int, found: list[list[Hypothesis]]) -> bool:
        _fill(chosen[number], found, jobs[number], searcher, decoding)
        return None not in chosen[number]

    _search(searcher, jobs, k, decoding, take, len(jobs) < FEW)
    return [[headline for headline in headlines if headline] for headlines in chosen]


def write_checked(
    searcher: Searcher, checker: Checker, jobs: Sequence[Job], k: int, decoding: Decoding
) -> list[ranking.Choice]:
    """Up to `k` headlines for each job that pass the check, chosen from all its keyphrases' beams. Its spare
    keyphrases are searched only if the others leave it short."""
    language, few = searcher.runner.features.language, len(jobs) < FEW
    pools = [ranking.Pool(job, language, decoding.threshold, decoding.free_first) for job in jobs]

    def search(parts: Sequence[_Part]) -> None:
        def take(place: int, found: list[list[Hypothesis]]) -> bool:
            number, first_group, part = parts[place]
            for group, (phrase, offers) in enumerate(zip(part.phrases, found, strict=True), first_group):
                pools[number].add(group, candidates(offers, phrase, jobs[number], searcher, decoding))
            return pools[number].can_fill(k)

        _search(searcher, [part.job for part in parts], k, decoding, take, few)

    def choose(parts: Sequence[_Part]) -> dict[int, ranking.Choice]:
        found = ranking.in_batches([pools[part.number].choose(k) for part in parts], checker)
        return {part.number: choice for part, choice in zip(parts, found, strict=True)}

    usual = max(k, ranking.LEAST_PHRASES)
    first = [_Part(n, 0, dataclasses.replace(job, phrases=job.phrases[:usual])) for n, job in enumerate(jobs)]
    search(first)
    search(list(_passages_alone(searcher, jobs)))
    choices = choose(first)
    spare = [
        _Part(number, usual, dataclasses.replace(job, phrases=job.phrases[usual:]))
        for number, job in enumerate(jobs)
        if job.phrases[usual:] and len(choices[number].headlines) < k
    ]
    search(spare)
    return list((choices | choose(spare)).values())


def _passages_alone(searcher: Searcher, jobs: Sequence[Job]) -> Iterator[_Part]:
    """A keyphrase of the user's from far down an article is also searched without the lead. With the lead,
    the model often tacks it onto the lead's story."""
    featurizer = searcher.runner.featurizer
    for number, job in enumerate(jobs):
        for group, phrase in enumerate(job.phrases if job.given else ()):
            if passage := featurizer.passage_alone(job.article, phrase or ""):
                (source,) = featurizer.sources([Record("", passage)])
                yield _Part(
                    number, group, dataclasses.replace(job, article=passage, source=source, phrases=[phrase])
                )


def _search(
    searcher: Searcher,
    jobs: Sequence[Job],
    k: int,
    decoding: Decoding,
    take: Callable[[int, list[list[Hypothesis]]], bool],
    few: bool,
) -> None:
    """Hands each job's hypotheses to `take`, which says whether it has enough.

    The search counts tokens, and the rules speak of text. So an article that is left short is searched again
    without the tokens at fault, at last with a wider beam. A job's beam depends on that job alone.
    """
    by_width: dict[tuple[int, int], list[int]] = {}
    for number, job in enumerate(jobs):
        needed = -(-k // len(job.phrases))
        beams = max(decoding.beam, needed, LEAST_CONSTRAINED_BEAMS * decoding.require_keyphrase)
        by_width.setdefault((beams, beams if decoding.polish or decoding.check else needed), []).append(
            number
        )
    for (beams, needed), short in by_width.items():
        for attempt in range(_ATTEMPTS):
            if attempt == _ATTEMPTS - 1:
                beams = needed = 2 * max(beams, k)
            found = searcher.run([jobs[number] for number in short], decoding, beams, needed, attempt, few)
            if not (
                short := [number for number, own in zip(short, found, strict=True) if not take(number, own)]
            ):
                break


def _fill(
    places: list[Headline | None],
    found: list[list[Hypothesis]],
    job: Job,
    searcher: Searcher,
    decoding: Decoding,
) -> None:
    language = searcher.runner.features.language
    for place in (place for place, headline in enumerate(places) if not headline):
        others = [other.text for other in places if other]
        group, taken = place % len(job.phrases), set(map(identity, others))
        offers = [offer for offer in found[group] if identity(offer.text) not in taken and offer.text]
        if decoding.polish:
            offers = [o for o in offers if not any(is_prefix(identity(o.text), other) for other in taken)]
            offers.sort(
                key=lambda o: (
                    len(blemishes(o.text, job.article, language)),
                    _is_alike(o.text, others, language),
                )
            )
        places[place] = next(candidates(offers, job.phrases[group], job, searcher, decoding), None)


def _is_alike(text: str, others: Sequence[str], language: str) -> bool:
    own, *theirs = (set(content_words(each, language)) for each in (text, *others))
    return any(len(own & other) > _MOST_OVERLAP * len(own | other) for other in theirs)
