"""The project's metrics in the form that seqio's evaluator calls.

A prediction is a text, or a ranked list of texts. A metric at K scores the first K texts of each list.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from kh_jax.config.sections import Features
from kh_jax.corpus.store import Corpus
from kh_jax.metrics.headlines import headline_metrics
from kh_jax.metrics.keyphrases import keyphrase_metrics
from kh_jax.metrics.retrieval import retrieval_metrics
from kh_jax.reading.record import Record
from kh_jax.text.languages import ENGLISH

Target = dict[str, Any]
Predictions = Sequence[str | Sequence[str]]
K_VALUES = (1, 3, 5)


def references_json(record: Record) -> str:
    """Returns the record's reference texts as JSON, for its example's "scored_against" feature."""
    references = [record.headline, *record.references]
    return json.dumps({"references": references, "keyphrases": record.keyphrases, "queries": record.queries})


def postprocess(output: Any, example: Any = None, is_target: bool = False) -> Any:
    """Replaces seqio's decoded target by the record's original texts, which the metrics need."""
    return json.loads(example["scored_against"]) if is_target else output


def _as_lists(predictions: Predictions) -> list[list[str]]:
    return [[prediction] if isinstance(prediction, str) else list(prediction) for prediction in predictions]


def rouge_and_distinct(
    targets: Sequence[Target], predictions: Predictions, language: str = ENGLISH
) -> dict[str, float]:
    return headline_metrics(
        _as_lists(predictions), [target["references"] for target in targets], K_VALUES, language
    )


def retrieval(
    targets: Sequence[Target], predictions: Predictions, language: str = ENGLISH
) -> dict[str, float]:
    queries = [target["queries"] for target in targets]
    return {
        f"k={k}/{name}": value
        for k in K_VALUES
        for name, value in retrieval_metrics(_as_lists(predictions), queries, k, language=language).items()
    }


def exact_match_and_recall(
    targets: Sequence[Target], predictions: Predictions, language: str = ENGLISH
) -> dict[str, float]:
    return keyphrase_metrics(
        _as_lists(predictions),
        [next(iter(target["keyphrases"]), "") for target in targets],
        K_VALUES,
        language,
    )


def metric_functions(features: Features, corpus: Corpus) -> list[Callable[..., dict[str, float]]]:
    metrics: list[Callable[..., dict[str, float]]] = [exact_match_and_recall]
    if features.target == "headline":
        metrics = [rouge_and_distinct, *([retrieval] if corpus.has_queries else [])]
    return [
        functools.update_wrapper(functools.partial(metric, language=features.language), metric)
        for metric in metrics
    ]
