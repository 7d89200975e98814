"""Writes K different headlines for each article."""

from collections.abc import Callable, Sequence

from kh_jax.decoding.beam_search import LEAST_CONSTRAINED_BEAMS
from kh_jax.decoding.settings import Decoding
from kh_jax.inference import ranking
from kh_jax.inference.candidates import Headline, candidates, identity, is_prefix
from kh_jax.inference.checker import Checker
from kh_jax.inference.searcher import Hypothesis, Job, Searcher
from kh_jax.inference.shapes import FEW
from kh_jax.metrics.form import blemishes
from kh_jax.text.words import content_words

_ATTEMPTS = 4
_MOST_OVERLAP = 0.75


def write(searcher: Searcher, jobs: Sequence[Job], k: int, decoding: Decoding) -> list[list[Headline]]:
    """Up to `k` headlines for each job. Its keyphrases take turns, so a shorter list begins a longer."""
    chosen: list[list[Headline | None]] = [[None] * k for _ in jobs]

    def take(number: int, found: list[list[Hypothesis]]) -> bool:
        _fill(chosen[number], found, jobs[number], searcher, decoding)
        return None not in chosen[number]

    _search(searcher, jobs, k, decoding, take)
    return [[headline for headline in headlines if headline] for headlines in chosen]


def write_checked(
    searcher: Searcher, checker: Checker, jobs: Sequence[Job], k: int, decoding: Decoding
) -> list[ranking.Choice]:
    """Up to `k` headlines for each job that pass the check, chosen from all its keyphrases' beams."""
    pools = [ranking.Pool(job, searcher.runner.features.language, decoding.threshold) for job in jobs]

    def take(number: int, found: list[list[Hypothesis]]) -> bool:
        job = jobs[number]
        for group, offers in enumerate(found):
            pools[number].add(group, candidates(offers, job.phrases[group], job, searcher, decoding))
        return pools[number].can_fill(k)

    _search(searcher, jobs, k, decoding, take)
    return ranking.best(pools, checker, k)


def _search(
    searcher: Searcher,
    jobs: Sequence[Job],
    k: int,
    decoding: Decoding,
    take: Callable[[int, list[list[Hypothesis]]], bool],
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
            found = searcher.run(
                [jobs[number] for number in short], decoding, beams, needed, attempt, len(jobs) < FEW
            )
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
