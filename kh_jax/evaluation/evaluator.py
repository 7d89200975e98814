"""Scores a saved model on a split. `evaluate`, `report`, `sweep` and `demo` all use `evaluate_model`."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kh_jax.data.dataset import Split
from kh_jax.errors import UserError
from kh_jax.evaluation import article_scores, scoring
from kh_jax.evaluation.custom_metrics import CustomMetrics
from kh_jax.inference.attention_map import attention
from kh_jax.inference.finders import TfIdfFinder, finds_keyphrases, model_finder, named_finder
from kh_jax.inference.pipeline import Outcome, Pipeline
from kh_jax.inference.saved_model import SavedModel
from kh_jax.metrics.keyphrases import keyphrase_metrics
from kh_jax.metrics.rouge import Variant
from kh_jax.reading.record import Record
from kh_jax.text.words import words

_SAMPLES, _SAMPLE_CHARACTERS = 3, 700
# A user's metric may have no value for one article, so its significance test uses this many blocks of
# articles as samples.
_BLOCKS = 20


@dataclass(frozen=True)
class EvaluationResult:
    """The result of `evaluate_model`.

    Attributes:
        scores: what `evaluate --json` prints. "limited" says whether the texts were cut to a number of words
            or bytes before ROUGE was computed.
        details: further JSON for reports. "compared" names the score that significance tests use by default.
            "per_article" holds each article's scores, and "untrained_per_article" those of a baseline that
            needs no training. "per_block" holds the user's metrics, named "own.NAME", on each block of
            articles. "scored" describes the articles. "samples" and "attention" are for the HTML page.
        outcomes: each article's headlines. It is empty for a keyphrase model.
    """

    scores: dict[str, Any]
    details: dict[str, Any]
    outcomes: Sequence[Outcome] = ()


def evaluate_model(
    saved: SavedModel,
    split: Split,
    k: int,
    *,
    keyphrases: str | None = None,
    variant: Variant | None = None,
    decoding_changes: Mapping[str, Any] = {},
    imports: Collection[str] = (),
    heat_map: bool = False,
) -> EvaluationResult:
    """Decodes the split with a headline model or a keyphrase model, and scores the outputs.

    Args:
        k: how many headlines or keyphrases each article gets.
        keyphrases: where keyphrases come from: "tfidf", "gold" or a run. None takes the keyphrase model that
            `saved` carries, or TF-IDF if it has none.
        variant: the ROUGE variant for the first headline.
        decoding_changes: `Decoding` settings that override the model's.
        imports: the user's Python modules, from `--import`. If the run named by `keyphrases` has custom code,
            that code must come from these.
        heat_map: whether to add the attention weights of the first article's first headline to the details.
    """
    if finds_keyphrases(saved):
        return _evaluate_keyphrase_model(saved, split.records, k)
    records, use_gold = split.records, keyphrases == "gold"
    variant = dataclasses.replace(variant or Variant(stem=True), language=saved.config.features.language)
    pipeline = Pipeline(saved, named_finder("tfidf" if use_gold else keyphrases, saved, imports))
    decoding = pipeline.settings(**decoding_changes)
    source = "none"
    if pipeline.uses_keyphrases(decoding):
        source = "gold" if use_gold else pipeline.finder.name
    result = scoring.evaluate_headlines(
        pipeline,
        records,
        k,
        decoding,
        given_keyphrases=source == "gold",
        variant=variant,
        custom_metrics=CustomMetrics(saved.config.evaluation, split, pipeline.searcher.runner),
        blocks=min(_BLOCKS, len(records) // 2),
    )
    limited = bool(variant.limit_words or variant.limit_bytes)
    # Some models write every digit as "#". The references' digits are then masked in the same way.
    masked = scoring.masks_digits(pipeline, decoding)
    per_article = article_scores.headline_scores(result.outcomes, records, k, variant, masked)
    details: dict[str, Any] = {
        "compared": "rouge1.recall" if limited else f"rouge1@{k}",
        "scored": article_scores.describe_articles(records),
        "per_article": {
            name: values
            for name, values in per_article.items()
            if name in article_scores.flat_scores(result.scores)
        },
        "untrained_per_article": article_scores.prefix_baseline_scores(records, variant, masked)
        if limited
        else {},
        "per_block": article_scores.by_name(result.blocks, "own."),
        "samples": _samples(
            records,
            [record.headline for record in records],
            [
                [(headline.text, headline.keyphrase) for headline in outcome.headlines]
                for outcome in result.outcomes
            ],
        ),
    }
    if heat_map and (headlines := result.outcomes[0].headlines):
        rows, columns, weights = attention(pipeline, records[0], headlines[0])
        details["attention"] = headlines[0].text, rows, columns, weights.astype(float).round(3).tolist()
    header = {"step": saved.history["step"], "keyphrases": source, "limited": limited}
    return EvaluationResult(
        header | result.scores | {"decoding": dataclasses.asdict(decoding)}, details, result.outcomes
    )


def _evaluate_keyphrase_model(saved: SavedModel, records: Sequence[Record], k: int) -> EvaluationResult:
    """Scores a keyphrase model, and TF-IDF as its baseline, against each record's first keyphrase."""
    count, language, ks = len(records), saved.config.features.language, scoring.reported_ks(k)
    records = [record for record in records if record.keyphrases and words(record.keyphrases[0])]
    if not records:
        raise UserError(
            "This corpus has no keyphrases to score against. Prepare it with --keyphrases headline."
        )
    scoring.check_language(records, language)
    gold, finder = [record.keyphrases[0] for record in records], model_finder(saved)
    ranked = scoring.ranked_keyphrases(finder, records, k)
    by_tfidf = scoring.ranked_keyphrases(TfIdfFinder(saved.idf, language=language), records, k)

    def per_article(rankings: list[list[str]]) -> article_scores.Values:
        rows = [
            keyphrase_metrics([ranking], [gold_phrase], ks, language)
            for ranking, gold_phrase in zip(rankings, gold, strict=True)
        ]
        return {name: values for name, values in article_scores.by_name(rows).items() if "@" in name}

    scores = {
        "step": saved.history["step"],
        "articles": count,
        "keyphrases": finder.name,
        **keyphrase_metrics(ranked, gold, ks, language),
        "tfidf": keyphrase_metrics(by_tfidf, gold, ks, language),
    }
    details = {
        "compared": "recall@1",
        "scored": article_scores.describe_articles(records),
        "per_article": per_article(ranked),
        "untrained_per_article": per_article(by_tfidf),
        "samples": _samples(records, gold, [[(phrase, None) for phrase in phrases] for phrases in ranked]),
    }
    return EvaluationResult(scores, details)


def _samples(records: Sequence[Record], references: Sequence[str], outputs: Sequence[Any]) -> list[Any]:
    """Returns a few evenly spaced examples. `outputs` holds each record's (text, keyphrase) pairs."""

    def opening(article: str) -> str:
        return article[:_SAMPLE_CHARACTERS] + "…" if len(article) > _SAMPLE_CHARACTERS else article

    indices = range(0, len(records), max(1, len(records) // _SAMPLES))[:_SAMPLES]
    return [
        {"article": opening(records[i].article), "reference": references[i], "outputs": outputs[i]}
        for i in indices
    ]
