"""Preference pairs for training against falsehood, from a model's own samples.

For each keyphrase, the chosen headline is the likeliest sample that the checker clearly passes, and the
rejected one is the likeliest that it fails. Choosing the sample with the most support instead would reward
copying the lead. Both hold the same keyphrase, so the model cannot tell them apart by that.
"""

import dataclasses
from collections.abc import Generator, Sequence

from kh_jax.decoding.settings import Decoding
from kh_jax.inference.candidates import Headline, candidates, identity
from kh_jax.inference.checker import Checker
from kh_jax.inference.ranking import Choice, Pair, in_batches
from kh_jax.inference.searcher import Job, Searcher
from kh_jax.inference.shapes import FEW
from kh_jax.metrics.evidence import Evidence

# The checker errs most near its threshold. So a chosen headline's support must be this share of the way from
# there to 1.
_MARGIN = 0.5


def write_pairs(
    searcher: Searcher, checker: Checker, jobs: Sequence[Job], k: int, decoding: Decoding
) -> list[Choice]:
    """Each job's pairs for its first `k` keyphrases, as one list: chosen, rejected, chosen, and so on."""
    jobs = [dataclasses.replace(job, phrases=job.phrases[:k]) for job in jobs]
    found = searcher.run(jobs, decoding, decoding.beam, decoding.beam, few=len(jobs) < FEW) if jobs else []
    choosers = []
    for job, groups in zip(jobs, found, strict=True):
        samples = [
            list(candidates(offers, phrase, job, searcher, decoding))
            for phrase, offers in zip(job.phrases, groups, strict=True)
        ]
        evidence = Evidence(job.article, searcher.runner.features.language)
        choosers.append(choose_pairs(samples, evidence, decoding.threshold))
    return in_batches(choosers, checker)


def choose_pairs(
    samples: Sequence[Sequence[Headline]], evidence: Evidence, threshold: float
) -> Generator[Pair, float, Choice]:
    """Yields evidence and a headline, and is sent the probability that the one entails the other. `samples`
    are each keyphrase's, likeliest first. They are checked only until there is a pair."""
    pairs: list[Headline] = []
    for headlines in samples:
        chosen = rejected = None
        seen = set()
        for headline in headlines:
            if identity(headline.text) in seen:
                continue
            seen.add(identity(headline.text))
            passage = evidence.passage(headline.text)
            support = evidence.support(headline.text, (yield passage, headline.text))
            checked = dataclasses.replace(headline, support=support, evidence=passage)
            if support < threshold:
                rejected = rejected or checked
            elif support >= threshold + _MARGIN * (1 - threshold):
                chosen = chosen or checked
            if chosen and rejected:
                pairs += [chosen, rejected]
                break
    return Choice(pairs, None if pairs else "No keyphrase had both a sample that passes and one that fails.")
