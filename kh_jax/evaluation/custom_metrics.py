"""Runs the user's metrics: those bound in `Evaluation.metrics`, and those of a seqio Task."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence

from kh_jax.config.sections import Evaluation
from kh_jax.data.dataset import UNDEFINED_METRIC_ERRORS, Predictions, Split
from kh_jax.errors import UserError
from kh_jax.inference.likelihood import Likelihood
from kh_jax.inference.runner import Runner
from kh_jax.models.custom_code import Reference
from kh_jax.reading.record import Record

_OPTIONAL_ARGUMENTS = ("articles", "headlines")


class CustomMetrics:
    """The user's metrics on one split. The constructor checks them, so mistakes show before any decoding."""

    def __init__(self, evaluation: Evaluation, split: Split, runner: Runner) -> None:
        self._metrics, self._split, self._likelihood = evaluation.metrics, split, Likelihood(runner)
        check_metrics(evaluation)

    def __call__(
        self, ranked: Sequence[Sequence[str]], scores: Sequence[float] = (), blocks: int = 0
    ) -> list[dict[str, float]]:
        """Returns the metrics of all records, followed by the metrics of each block of records.

        A corpus-level metric such as BLEU has no value for one article, so significance tests use the blocks
        as their samples.

        Args:
            ranked: each record's headlines, best first.
            scores: the beam search score of each record's first headline.
            blocks: the number of interleaved blocks to split the records into.
        """
        records, top_headlines = self._split.records, [texts[0] if texts else "" for texts in ranked]
        likelihoods = (
            self._likelihood(records) if self._split.needs_likelihoods and scores else [0.0] * len(records)
        )
        parts = [slice(None), *(slice(block, None, blocks) for block in range(blocks))]
        results = self._split.task_metrics(
            Predictions(top_headlines, scores or [0.0] * len(records), likelihoods), parts
        )
        for metric in self._metrics:
            values = _call_metric(metric, records, ranked)
            for name in values.keys() & results[0].keys():
                raise UserError(f"Two metrics give a score named {name!r}. Rename that of {metric!r}.")
            results[0] |= values
            for part, block_result in zip(parts[1:], results[1:], strict=True):
                with contextlib.suppress(*UNDEFINED_METRIC_ERRORS):
                    block_result |= _call_metric(metric, records[part], ranked[part])
        return results


def _call_metric(
    metric: Reference, records: Sequence[Record], ranked: Sequence[Sequence[str]]
) -> dict[str, float]:
    optional = {"articles": [record.article for record in records], "headlines": list(map(list, ranked))}
    top_headlines = [texts[0] if texts else "" for texts in ranked]
    arguments = {name: optional[name] for name in _optional_arguments_of(metric)}
    result = metric([record.headline for record in records], top_headlines, **arguments)
    try:
        if isinstance(result, Mapping):
            return {str(name): float(value) for name, value in result.items()}
        return {metric.name.rpartition(".")[2]: float(result)}
    except (TypeError, ValueError):
        raise UserError(f"The metric {metric!r} must give a number, or numbers by name.") from None


def check_metrics(evaluation: Evaluation) -> None:
    for metric in evaluation.metrics:
        metric.require("A metric", "targets", "predictions", **dict.fromkeys(_optional_arguments_of(metric)))


def _optional_arguments_of(metric: Reference) -> list[str]:
    return [name for name in _OPTIONAL_ARGUMENTS if name in inspect.signature(metric.value()).parameters]
