"""Writes K different headlines for each article, by running beam search and selecting among its results."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kh_jax.decoding.beam_search import MIN_CONSTRAINED_BEAMS
from kh_jax.decoding.settings import Decoding
from kh_jax.inference.candidates import as_headlines, passes_rules
from kh_jax.inference.checker import Checker
from kh_jax.inference.ranking import MIN_PHRASES, Selection, Selector, run_with_checker
from kh_jax.inference.searcher import Job, Searcher
from kh_jax.inference.shapes import MIN_BATCHED_ARTICLES
from kh_jax.reading.record import Record

_MAX_ATTEMPTS = 4


class _Subjob(NamedTuple):
    """A search for some of an article's keyphrases, whose results go to the article's `selector`.

    `first_phrase_index` is the index of the first of `job.phrases` among all the article's keyphrases.
    """

    selector: Selector
    first_phrase_index: int
    job: Job


def write(
    searcher: Searcher, checker: Checker | None, jobs: Sequence[Job], k: int, decoding: Decoding
) -> list[Selection]:
    """Returns up to `k` headlines for each job. `Selector` decides which.

    `checker` is an entailment model. If it is given, only headlines that pass it are returned. A job's
    keyphrases beyond the first max(`k`, `MIN_PHRASES`) are spares, which are searched only if checking leaves
    fewer than `k` headlines.
    """
    language, unbatched = searcher.runner.features.language, len(jobs) < MIN_BATCHED_ARTICLES
    num_main = max(k, MIN_PHRASES)
    selectors, main, spares = [], [], []
    for job in jobs:
        rules = functools.partial(passes_rules, job=job, searcher=searcher, decoding=decoding)
        selectors.append(selector := Selector(job, k, decoding, language, rules, checker is not None))
        main.append(_Subjob(selector, 0, dataclasses.replace(job, phrases=job.phrases[:num_main])))
        spares.append(_Subjob(selector, num_main, dataclasses.replace(job, phrases=job.phrases[num_main:])))
    _search(searcher, main, k, decoding, unbatched)
    if checker is not None:
        _search(searcher, list(_passages_without_lead(searcher, jobs, selectors)), k, decoding, unbatched)
        run_with_checker([selector.select() for selector in selectors], checker)
        spares = [
            each for each in spares if each.job.phrases and len(each.selector.selection().headlines) < k
        ]
        _search(searcher, spares, k, decoding, unbatched)
        run_with_checker([each.selector.select() for each in spares], checker)
    return [selector.selection() for selector in selectors]


def _passages_without_lead(
    searcher: Searcher, jobs: Sequence[Job], selectors: Sequence[Selector]
) -> Iterator[_Subjob]:
    """Yields a second search for each keyphrase that the user gave and that occurs only after the lead.

    The lead is the article's opening. This search reads the article from the passage around the keyphrase. A
    model that also reads the lead often writes about the lead's subject instead, and forces the keyphrase
    into that headline.
    """
    featurizer = searcher.runner.featurizer
    for job, selector in zip(jobs, selectors, strict=True):
        for phrase_index, phrase in enumerate(job.phrases if job.phrases_from_user else ()):
            if passage := featurizer.text_from_passage(job.article, phrase or ""):
                (source,) = featurizer.sources([Record("", passage)])
                passage_job = dataclasses.replace(job, article=passage, source=source, phrases=[phrase])
                yield _Subjob(selector, phrase_index, passage_job)


def _search(
    searcher: Searcher, subjobs: Sequence[_Subjob], k: int, decoding: Decoding, unbatched: bool
) -> None:
    """Runs beam search for each subjob, and adds the hypotheses to its selector.

    The search applies the constraints of `decoding` to tokens, so the decoded text can still violate them. A
    subjob whose selector has too few candidates is therefore searched again with the offending tokens banned,
    and in the last attempt with a wider beam. A subjob's beam width never depends on the other subjobs.
    """
    min_beams = max(decoding.beam, MIN_CONSTRAINED_BEAMS) if decoding.require_keyphrase else decoding.beam
    by_width: dict[tuple[int, int], list[_Subjob]] = {}
    for subjob in subjobs:
        per_phrase = math.ceil(k / len(subjob.job.phrases))
        beams = max(min_beams, per_phrase)
        # `polish` rejects ill-formed hypotheses, and `check` rejects those that the article does not entail.
        # So with either setting, the search must finish every beam.
        num_hypotheses = beams if decoding.polish or decoding.check else per_phrase
        by_width.setdefault((beams, num_hypotheses), []).append(subjob)
    for (beams, num_hypotheses), pending in by_width.items():
        for attempt in range(_MAX_ATTEMPTS):
            if attempt == _MAX_ATTEMPTS - 1:
                beams = num_hypotheses = 2 * max(beams, k)
            results = searcher.run(
                [each.job for each in pending], decoding, beams, num_hypotheses, attempt, unbatched
            )
            unfinished = []
            for subjob, by_phrase in zip(pending, results, strict=True):
                selector, first_phrase_index, job = subjob
                for index, (phrase, hypotheses) in enumerate(zip(job.phrases, by_phrase, strict=True)):
                    selector.add(first_phrase_index + index, as_headlines(hypotheses, phrase))
                if not selector.has_enough():
                    unfinished.append(subjob)
            if not (pending := unfinished):
                break
