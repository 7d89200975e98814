"""Puts a user's own headline through the scoring and the checks that a written one gets."""

import dataclasses
from collections.abc import Sequence

from kh_jax.decoding.beam_search import length_penalty
from kh_jax.decoding.settings import Decoding
from kh_jax.errors import UserError
from kh_jax.inference import ranking
from kh_jax.inference.candidates import Headline, faults, unsupported
from kh_jax.inference.checker import Checker
from kh_jax.inference.likelihood import Likelihood
from kh_jax.inference.runner import Runner
from kh_jax.inference.searcher import Job
from kh_jax.reading.record import Record
from kh_jax.text.words import words

MAX_TOKENS = 64


def token_count(runner: Runner, text: str, job: Job) -> int:
    """With the end token. A UserError says why the headline cannot be scored."""
    count = len(runner.featurizer.written(text[: 100 * MAX_TOKENS], job.source)) + 1
    if not words(text[: 100 * MAX_TOKENS]):
        raise UserError("The headline has no words.")
    if count > MAX_TOKENS or len(text) > 100 * MAX_TOKENS:
        raise UserError(f"The headline is longer than the limit of {MAX_TOKENS} tokens.")
    return count


def judge(
    runner: Runner,
    likelihood: Likelihood,
    checker: Checker | None,
    asked: Sequence[tuple[Job, str]],
    decoding: Decoding,
) -> list[Headline]:
    """Each headline is scored under every keyphrase of its job, and keeps the one that suits it best."""
    language, reads = runner.features.language, runner.saved.config.model.reads_keyphrase
    phrases = [job.phrases if reads else job.phrases[: job.given] or [None] for job, _ in asked]
    records = [
        Record("", job.article, text, keyphrases=(phrase,) if phrase else ())
        for (job, text), own in zip(asked, phrases, strict=True)
        for phrase in own
    ]
    log_probs, headlines = iter(likelihood(records, MAX_TOKENS)), []
    for (job, text), own in zip(asked, phrases, strict=True):
        log_prob, phrase = max(zip(own, log_probs, strict=False), key=lambda pair: pair[1])[::-1]
        score = log_prob / length_penalty(token_count(runner, text, job), decoding.length_penalty)
        wanted = phrase if job.given else None
        flagged, broken = unsupported(text, wanted, job, language), faults(text, wanted, decoding, language)
        headlines.append(Headline(text, phrase, score, flagged, faults=broken))
    if not checker:
        return headlines
    pools = [ranking.Pool(dataclasses.replace(job, phrases=[None]), language) for job, _ in asked]
    for pool, headline in zip(pools, headlines, strict=True):
        pool.add(0, [headline])
    return [only for (only,) in ranking.best(pools, checker, 1)]
