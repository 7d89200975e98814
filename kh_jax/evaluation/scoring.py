"""Generates headlines or keyphrases for records, and computes their scores over the whole set."""

import dataclasses
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tqdm

from kh_jax.decoding.settings import Decoding
from kh_jax.devices import hosts
from kh_jax.errors import UserError
from kh_jax.evaluation.custom_metrics import CustomMetrics
from kh_jax.inference.finders import Finder
from kh_jax.inference.pipeline import Outcome, Pipeline
from kh_jax.metrics.evidence import Evidence
from kh_jax.metrics.faithfulness import faithfulness_metrics
from kh_jax.metrics.headlines import headline_metrics
from kh_jax.metrics.retrieval import retrieval_metrics
from kh_jax.metrics.rouge import Variant, rouge
from kh_jax.reading.record import Record
from kh_jax.text.detection import infer_language
from kh_jax.text.sentences import split_sentences
from kh_jax.text.words import contains_phrase, spaced_words, words

LEAD_WORDS = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoredHeadlines:
    """The result of `evaluate_headlines`.

    Attributes:
        scores: what `evaluate --json` prints.
        outcomes: each article's headlines.
        blocks: the values of the user's metrics on each block, which is a disjoint subset of the articles.
            Significance tests use the blocks as samples, since a metric may have no value for one article.
    """

    scores: dict[str, Any]
    outcomes: list[Outcome]
    blocks: list[dict[str, float]]


def reported_ks(k: int) -> list[int]:
    """Returns the values of K at which scores are reported: `k`, and those of 1, 3 and 5 below it."""
    return sorted({k, *(smaller for smaller in (1, 3, 5) if smaller < k)})


def references_of(records: Iterable[Record], mask_digits: bool = False) -> list[list[str]]:
    texts = [[text for text in (record.headline, *record.references) if text] for record in records]
    return [[_mask_digits(text) for text in group] for group in texts] if mask_digits else texts


def prefixes_of(records: Iterable[Record], mask_digits: bool, language: str) -> list[str]:
    """Returns the output of the PREFIX baseline: each article's first sentence."""
    texts = [next(iter(split_sentences(record.article, language)), "") for record in records]
    return [_mask_digits(text) for text in texts] if mask_digits else texts


def evaluate_headlines(
    pipeline: Pipeline,
    records: Sequence[Record],
    k: int,
    decoding: Decoding,
    *,
    given_keyphrases: bool = False,
    variant: Variant | None = None,
    custom_metrics: CustomMetrics | None = None,
    blocks: int = 0,
) -> ScoredHeadlines:
    """Generates up to `k` headlines for each record, and scores them against its references.

    In the scores, "failed" counts the records that gave an error, and "unanswered" the others that got no
    headline.

    Args:
        given_keyphrases: whether to use the records' keyphrases. Otherwise the pipeline finds them.
        variant: the ROUGE variant for the first headline. Best-of-K uses its tokenisation, but is always
            stemmed F1.
        custom_metrics: the user's metrics, whose values go under "own".
        blocks: the number of disjoint subsets of the records on which the user's metrics are also computed.
    """
    if not all(record.headline for record in records):
        raise UserError("Some of these records have no headline to score against.")
    if given_keyphrases and not any(record.keyphrases for record in records):
        raise UserError("This corpus has no keyphrases. Evaluate with --keyphrases tfidf.")
    language = check_language(records, pipeline.saved.config.features.language)
    inputs = (
        record if given_keyphrases else dataclasses.replace(record, keyphrases=()) for record in records
    )
    stream = pipeline.stream(inputs, k, decoding)
    outcomes = list(
        tqdm.tqdm(
            stream,
            total=len(records),
            unit="article",
            leave=False,
            disable=None if hosts.is_first() else True,
        )
    )
    failed = [
        (record.id, outcome.error) for record, outcome in zip(records, outcomes, strict=True) if outcome.error
    ]
    if failed:
        log.warning("%d articles got no headline, and score 0. The first is %s: %s", len(failed), *failed[0])

    masked = masks_digits(pipeline, decoding)
    variant = dataclasses.replace(variant or Variant(stem=True), language=language)
    texts = [[headline.text for headline in outcome.headlines] for outcome in outcomes]
    scores = {
        "articles": len(records),
        "failed": len(failed),
        "unanswered": sum(not (outcome.headlines or outcome.error) for outcome in outcomes),
        "headlines_per_article": float(np.mean(list(map(len, texts)))),
        **score_headlines(texts, records, k, variant, masked),
    }
    if not pipeline.saved.tokenizer.cased or not _mostly_mixed_case(texts):
        # Both scores count headlines with a name that the article lacks. Names are detected by their
        # capitals, and would be undercounted without them.
        del scores["unsupported"], scores["unsupported_name"]
    scores |= headline_check_rates(outcomes, language)
    top_scores = [outcome.headlines[0].score if outcome.headlines else -np.inf for outcome in outcomes]
    overall, *per_block = custom_metrics(texts, top_scores, blocks) if custom_metrics else [{}]
    if overall:
        scores["own"] = overall
    return ScoredHeadlines(scores, outcomes, per_block)


def masks_digits(pipeline: Pipeline, decoding: Decoding) -> bool:
    """Whether the model writes digits as #, so that the references have to be masked in the same way."""
    return pipeline.saved.tokenizer.masks_digits and not decoding.refill_digits


def headline_check_rates(outcomes: Sequence[Outcome], language: str) -> dict[str, float]:
    """Returns the percentages of headlines that contain their keyphrase, and that the article entails.

    The second, "supported", is present only if the entailment model of `--check` scored the headlines.
    """
    headlines = [headline for outcome in outcomes for headline in outcome.headlines]
    flags = {
        "contains_keyphrase": [
            contains_phrase(h.text, h.keyphrase, language) for h in headlines if h.keyphrase
        ],
        "supported": [h.support >= 0.5 for h in headlines if h.support is not None],
    }
    return {name: 100 * float(np.mean(values)) for name, values in flags.items() if values}


def _mostly_mixed_case(texts: Sequence[Sequence[str]]) -> bool:
    """Whether most headlines mix capitals and small letters."""
    mixed = [text not in (text.lower(), text.upper()) for group in texts for text in group]
    return 2 * sum(mixed) >= len(mixed)


def score_headlines(
    texts: Sequence[Sequence[str]],
    records: Sequence[Record],
    k: int,
    variant: Variant | None = None,
    masked: bool = False,
) -> dict[str, Any]:
    """Scores any system's headlines, which `texts` holds for each record, best first.

    The result also has the ROUGE of two baselines that copy from the article: "lead" copies its first words,
    and "prefix" its first sentence. With `masked`, ROUGE sees every digit as #. Under "retrieval", "human"
    holds the scores of the records' own headlines.
    """
    references = references_of(records, masked)
    articles = [record.article for record in records]
    variant = variant or Variant(stem=True)
    language = variant.language

    def mean_rouge(headlines: Sequence[str]) -> dict[str, Any]:
        return rouge(
            [_mask_digits(text) if masked else text for text in headlines], references, variant
        ).means()

    scores = {
        "rouge_variant": str(variant),
        **mean_rouge([group[0] if group else "" for group in texts]),
        "lead": mean_rouge(["".join(spaced_words(article)[:LEAD_WORDS]) for article in articles]),
        "prefix": mean_rouge(prefixes_of(records, mask_digits=False, language=language)),
        **headline_metrics(texts, references, reported_ks(k), language, unicode=variant.unicode),
        **wording_scores(texts, articles, language),
    }
    queries = [record.queries for record in records]
    if any(queries):
        scores["retrieval"] = {
            **{f"k={n}": retrieval_metrics(texts, queries, n, language=language) for n in reported_ks(k)},
            "human": retrieval_metrics(
                [[record.headline] for record in records], queries, 1, language=language
            ),
        }
    return scores


def wording_scores(
    texts: Sequence[Sequence[str]], articles: Sequence[str], language: str
) -> dict[str, float]:
    """Returns the scores that need no reference, as means over all headlines.

    "copied_pairs" is the percentage of a headline's bigrams that occur in its article.
    """
    copied = [
        share
        for group, article in zip(texts, articles, strict=True)
        for share in map(Evidence(article, language).copied_pairs, group)
    ]
    return {
        **faithfulness_metrics(texts, articles),
        "mean_words": float(np.mean([len(words(text)) for group in texts for text in group] or [0])),
        "copied_pairs": 100 * float(np.mean(copied or [0])),
    }


def ranked_keyphrases(finder: Finder, records: Sequence[Record], k: int) -> list[list[str]]:
    """Returns the top `k` keyphrases that `finder` gives each record. Near-duplicates are kept."""
    chunks = (records[start : start + 256] for start in range(0, len(records), 256))
    return [phrases[:k] for chunk in chunks for phrases in finder.rank(chunk, k)]


def check_language(records: Sequence[Record], language: str) -> str:
    """Returns the records' language. Raises if it is not the model's, since every article would score 0."""
    return infer_language([record.article for record in records], language)


def _mask_digits(text: str) -> str:
    return re.sub(r"\d", "#", text)
