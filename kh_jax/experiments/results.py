"""All that a report tells of one run, as JSON: its config, curves, scores and a few samples."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from kh_jax import storage
from kh_jax.config.bindings import to_json
from kh_jax.config.sections import Config
from kh_jax.data.dataset import Split
from kh_jax.experiments import evaluation
from kh_jax.experiments.own_metrics import OwnMetrics
from kh_jax.inference.finders import TfIdfFinder, finds_keyphrases, model_finder, named_finder
from kh_jax.inference.heat_map import attention
from kh_jax.inference.pipeline import Outcome, Pipeline
from kh_jax.inference.saved_model import SavedModel
from kh_jax.metrics.headlines import best_of_k
from kh_jax.metrics.keyphrases import keyphrase_metrics
from kh_jax.metrics.rouge import Variant, rouge
from kh_jax.reading.record import Record
from kh_jax.training.logs import read_metrics

_SAMPLES, _SAMPLE_CHARACTERS, _CURVE_POINTS = 3, 700, 200


def described(system: str, config: Config, run: storage.PathLike) -> dict[str, Any]:
    """A result without scores. Each point of the loss is a mean over the steps since the one before."""
    rows = list(read_metrics(run))
    finite = [row for row in rows if row["loss"] is not None]
    stride = -(-len(finite) // _CURVE_POINTS) or 1
    parts = [finite[first : first + stride] for first in range(0, len(finite), stride)]
    curves = {
        "loss": [(part[-1]["step"], float(np.mean([row["loss"] for row in part]))) for part in parts],
        "learning_rate": [(part[-1]["step"], part[-1]["learning_rate"]) for part in parts],
        "validation_loss": [
            (r["step"], r["validation_loss"]) for r in rows if r.get("validation_loss") is not None
        ],
    }
    return {"system": system, "config": to_json(config), "curves": curves}


def scored(
    saved: SavedModel,
    split: Split,
    k: int,
    keyphrases: str | None,
    variant: Variant,
    imports: Collection[str] = (),
) -> dict[str, Any]:
    """`scores` as from `evaluate --json`; one figure for each article, for significance, from the model and
    from the table's untrained baseline if it has one; and samples."""
    records = split.records
    found = (
        _keyphrases(saved, records, k)
        if finds_keyphrases(saved)
        else _headlines(saved, split, k, keyphrases, variant, imports)
    )
    found["scores"] |= {"articles": len(records), "step": saved.history["step"]}
    for name in found.keys() & {"per_article", "untrained_per_article"}:
        found[name] = np.round(found[name], 2).tolist()
    return found


def _sample_numbers(records: Sequence[Record]) -> range:
    return range(len(records))[:: max(1, len(records) // _SAMPLES)][:_SAMPLES]


def _sample(record: Record, reference: str, outputs: list[tuple[str, str | None]]) -> dict[str, Any]:
    article = record.article[:_SAMPLE_CHARACTERS] + "…" * (len(record.article) > _SAMPLE_CHARACTERS)
    return {"article": article, "reference": reference, "outputs": outputs}


def headline_samples(records: Sequence[Record], outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    return [
        _sample(records[n], records[n].headline, [(h.text, h.keyphrase) for h in outcomes[n].headlines])
        for n in _sample_numbers(records)
    ]


def _keyphrases(saved: SavedModel, records: Sequence[Record], k: int) -> dict[str, Any]:
    gold = [next(iter(record.keyphrases), "") for record in records]
    language, ks = saved.config.features.language, evaluation.reported_ks(k)
    ranked = evaluation.ranked_keyphrases(model_finder(saved), records, k)
    scores = keyphrase_metrics(ranked, gold, ks, language)
    by_tfidf = evaluation.ranked_keyphrases(TfIdfFinder(saved.idf, language=language), records, k)

    def each(rankings: list[list[str]]) -> list[float]:
        pairs = [([phrases], [wanted]) for phrases, wanted in zip(rankings, gold, strict=True) if wanted]
        return [keyphrase_metrics(*pair, [1], language)["recall@1"] for pair in pairs]

    return {
        "scores": {**scores, "tfidf": keyphrase_metrics(by_tfidf, gold, ks, language)},
        "compared": "R@1",
        "per_article": each(ranked),
        "untrained_per_article": each(by_tfidf),
        "samples": [
            _sample(records[n], gold[n], [(p, None) for p in ranked[n]]) for n in _sample_numbers(records)
        ],
    }


def _headlines(
    saved: SavedModel,
    split: Split,
    k: int,
    keyphrases: str | None,
    variant: Variant,
    imports: Collection[str] = (),
) -> dict[str, Any]:
    records, gold, decoding = split.records, keyphrases == "gold", saved.config.decoding
    variant = dataclasses.replace(variant, language=saved.config.features.language)
    pipeline = Pipeline(saved, named_finder("tfidf" if gold else keyphrases, saved, imports))
    own = OwnMetrics(saved.config.evaluation, split, pipeline.searcher.runner)
    done = evaluation.evaluate_headlines(
        pipeline, records, k, decoding, given_keyphrases=gold, variant=variant, own=own
    )
    written = [outcome.headlines for outcome in done.outcomes]
    masked = saved.tokenizer.masks_digits and not decoding.refill_digits
    references = evaluation.references_of(records, masked)
    texts = [[headline.text for headline in group] for group in written]
    limited = bool(variant.limit_words or variant.limit_bytes)
    if limited:
        firsts = {
            "per_article": [group[0] if group else "" for group in texts],
            "untrained_per_article": evaluation.prefixes_of(records, masked, variant.language),
        }
        each = {
            name: rouge(first, references, variant).each("rouge1", "recall") for name, first in firsts.items()
        }
    else:
        each = {
            "per_article": best_of_k(texts, references, k, variant.language, unicode=variant.unicode)[
                "rouge1"
            ]
        }
    source = "none" if not pipeline.uses_keyphrases(decoding) else "gold" if gold else pipeline.finder.name
    found = {
        "scores": done.scores | {"keyphrases": source, "limited": limited},
        "compared": "ROUGE-1 recall" if limited else f"ROUGE-1, K={k}",
        **each,
        "samples": headline_samples(records, done.outcomes),
    }
    if written[0]:
        rows, columns, weights = attention(pipeline, records[0], written[0][0])
        found["attention"] = written[0][0].text, rows, columns, weights.astype(float).round(3).tolist()
    return found
