"""Builds preference pairs from a model's own samples, to train it against hallucinated headlines.

A sample's support is a score from 0 to 1 of how well the article backs it. It combines word overlap with the
output of the checker, an entailment model.

For each keyphrase, the chosen headline is the likeliest sample whose support is well above a threshold, and
the rejected headline is the likeliest one below the threshold. The two share their keyphrase, so the model
cannot use it to tell them apart. Choosing the sample with the most support would reward copying the lead.
"""

import dataclasses
from collections.abc import Generator, Sequence

from kh_jax.decoding.settings import Decoding
from kh_jax.inference.candidates import Headline, as_headlines, flag_unsupported, folded_words, passes_rules
from kh_jax.inference.checker import Checker
from kh_jax.inference.ranking import Query, Selection, run_with_checker
from kh_jax.inference.searcher import Job, Searcher
from kh_jax.inference.shapes import MIN_BATCHED_ARTICLES
from kh_jax.metrics.evidence import Evidence

# The checker is least reliable near its threshold. So a chosen headline's support must lie at least this
# fraction of the way from the threshold to 1.
_PASS_MARGIN = 0.5


def build_pairs(
    searcher: Searcher, checker: Checker | None, jobs: Sequence[Job], k: int, decoding: Decoding
) -> list[Selection]:
    """Returns each job's pairs for its first `k` keyphrases, in one list: chosen, rejected, chosen, ...

    Samples that break a decoding rule, such as the ban on numbers that the article lacks, are not used.
    """
    assert checker is not None
    jobs = [dataclasses.replace(job, phrases=job.phrases[:k]) for job in jobs]
    language, unbatched = searcher.runner.features.language, len(jobs) < MIN_BATCHED_ARTICLES
    results = searcher.run(jobs, decoding, decoding.beam, decoding.beam, unbatched=unbatched) if jobs else []
    generators = []
    for job, by_group in zip(jobs, results, strict=True):
        samples = [
            [
                flag_unsupported(headline, job, language)
                for headline in as_headlines(hypotheses, phrase)
                if passes_rules(headline, job, searcher, decoding)
            ]
            for phrase, hypotheses in zip(job.phrases, by_group, strict=True)
        ]
        generators.append(choose_pairs(samples, Evidence(job.article, language), decoding.threshold))
    return run_with_checker(generators, checker)


def choose_pairs(
    samples: Sequence[Sequence[Headline]], evidence: Evidence, threshold: float
) -> Generator[Query, float, Selection]:
    """Returns at most one pair for each keyphrase. `run_with_checker` drives this generator.

    It yields (passage, headline), and is sent the probability that the passage entails the headline.
    `samples` has a list for each keyphrase, likeliest first. Checking a list stops once a pair is found.
    """
    pairs: list[Headline] = []
    for headlines in samples:
        chosen = rejected = None
        seen = set()
        for headline in headlines:
            if folded_words(headline.text) in seen:
                continue
            seen.add(folded_words(headline.text))
            passage = evidence.passage(headline.text)
            support = evidence.support(headline.text, (yield passage, headline.text))
            checked = dataclasses.replace(headline, support=support, evidence=passage)
            if support < threshold:
                rejected = rejected or checked
            elif support >= threshold + _PASS_MARGIN * (1 - threshold):
                chosen = chosen or checked
            if chosen and rejected:
                pairs += [chosen, rejected]
                break
    return Selection(
        pairs, None if pairs else "No keyphrase had both a sample that passes and one that fails."
    )
