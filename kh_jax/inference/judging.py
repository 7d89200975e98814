"""Puts a user's own headline through the scoring and the checks that a written one gets."""

import dataclasses
from collections.abc import Sequence

from kh_jax.decoding.beam_search import length_penalty
from kh_jax.decoding.settings import Decoding
from kh_jax.errors import UserError
from kh_jax.inference.candidates import Headline, faults, unsupported
from kh_jax.inference.checker import Checker
from kh_jax.inference.likelihood import Likelihood
from kh_jax.inference.runner import Runner
from kh_jax.inference.searcher import Job
from kh_jax.metrics.evidence import Evidence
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
        flagged = unsupported(text, wanted, job, language)
        broken = faults(text, wanted, job.article, decoding, language)
        headlines.append(Headline(text, phrase, score, flagged, faults=broken))
    if not checker:
        return headlines
    articles = {job.article: Evidence(job.article, language) for job, _ in asked}
    pairs = [(articles[job.article].passage(text), text) for job, text in asked]
    for number, entailment in enumerate(checker(pairs).tolist()):
        (job, text), headline = asked[number], headlines[number]
        support = articles[job.article].support(text, entailment)
        low = (f"support below {decoding.threshold:g}",) if support < decoding.threshold else ()
        headlines[number] = dataclasses.replace(
            headline, support=support, evidence=pairs[number][0], faults=headline.faults + low
        )
    return headlines
