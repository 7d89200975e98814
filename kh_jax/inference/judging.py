"""Gives a user's own headlines the scores and checks that generated ones get.

A `Job` holds one article, its tokens and its keyphrases. The `Runner` holds the model and its featurizer.
The `Checker` is an entailment model. It reads a passage of the article (the evidence), and its verdict is
combined with word overlap into the headline's support. Faults are the limits that a headline breaks.
"""

import dataclasses
from collections.abc import Sequence

from kh_jax.decoding.beam_search import length_penalty
from kh_jax.decoding.settings import Decoding
from kh_jax.inference.candidates import Headline, find_faults, find_unsupported
from kh_jax.inference.checker import Checker
from kh_jax.inference.likelihood import Likelihood
from kh_jax.inference.runner import Runner
from kh_jax.inference.searcher import Job
from kh_jax.metrics.evidence import Evidence
from kh_jax.reading.record import Record
from kh_jax.text.words import words

MAX_TOKENS = 64
# Longer text is refused without being tokenised.
_MAX_CHARACTERS = 100 * MAX_TOKENS


def _token_count(runner: Runner, text: str, job: Job) -> int:
    """Returns the headline's length, including the end token."""
    return len(runner.featurizer.encode_target(text, job.source)) + 1


def headlines_error(runner: Runner, texts: Sequence[str], job: Job) -> str | None:
    """Returns why one of an article's headlines cannot be scored, or None if all can."""
    for text in texts:
        if not words(text[:_MAX_CHARACTERS]):
            return "The headline has no words."
        if len(text) > _MAX_CHARACTERS or _token_count(runner, text, job) > MAX_TOKENS:
            return f"The headline is longer than the limit of {MAX_TOKENS} tokens."
    return None


def judge(
    runner: Runner,
    likelihood: Likelihood,
    checker: Checker | None,
    requests: Sequence[tuple[Job, str]],
    decoding: Decoding,
) -> list[Headline]:
    """Returns a scored `Headline` for each job and text.

    A text is scored with each of its job's keyphrases as the model's input. The result has the best of these
    scores, and the keyphrase that gave it.
    """
    language, reads_keyphrase = runner.features.language, runner.saved.config.model.reads_keyphrase

    def phrases_to_try(job: Job) -> Sequence[str | None]:
        # A model that reads no keyphrase gives the same score under each, so one is enough.
        single: Sequence[str | None] = job.phrases[:1] if job.phrases_from_user else [None]
        return job.phrases if reads_keyphrase else single

    records = [
        Record("", job.article, text, keyphrases=(phrase,) if phrase else ())
        for job, text in requests
        for phrase in phrases_to_try(job)
    ]
    log_probs, headlines = iter(likelihood(records, MAX_TOKENS)), []
    for job, text in requests:
        phrase, log_prob = max(zip(phrases_to_try(job), log_probs, strict=False), key=lambda pair: pair[1])
        score = log_prob / length_penalty(_token_count(runner, text, job), decoding.length_penalty)
        user_phrase = phrase if job.phrases_from_user else None
        unsupported = find_unsupported(text, user_phrase, job, language)
        faults = find_faults(text, user_phrase, job.article, decoding, language)
        headlines.append(Headline(text, phrase, score, unsupported, faults=faults))
    if not checker:
        return headlines
    evidence = {job.article: Evidence(job.article, language) for job, _ in requests}
    pairs = [(evidence[job.article].passage(text), text) for job, text in requests]
    for index, entailment in enumerate(checker(pairs).tolist()):
        (job, text), headline = requests[index], headlines[index]
        support = evidence[job.article].support(text, entailment)
        support_faults = (f"support below {decoding.threshold:g}",) if support < decoding.threshold else ()
        headlines[index] = dataclasses.replace(
            headline, support=support, evidence=pairs[index][0], faults=headline.faults + support_faults
        )
    return headlines
