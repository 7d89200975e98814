"""Scores by a user's own metrics: those of `Evaluation.metrics`, and a seqio Task's."""

import inspect
from collections.abc import Mapping, Sequence

from kh_jax.config.sections import Evaluation
from kh_jax.data.dataset import Predictions, Split
from kh_jax.errors import UserError
from kh_jax.inference.likelihood import Likelihood
from kh_jax.inference.runner import Runner
from kh_jax.own_code import Reference

_OPTIONAL = ("articles", "headlines")


class OwnMetrics:
    """Making one checks the metrics, so that a mistake shows before anything is decoded."""

    def __init__(self, evaluation: Evaluation, split: Split, runner: Runner) -> None:
        self._metrics, self._split, self._likelihood = evaluation.metrics, split, Likelihood(runner)
        check_metrics(evaluation)

    def __call__(self, ranked: Sequence[Sequence[str]], scores: Sequence[float] = ()) -> dict[str, float]:
        """`ranked` holds each record's headlines, and `scores` the search's score of the first."""
        records, firsts = self._split.records, [texts[0] if texts else "" for texts in ranked]
        likelihoods = (
            self._likelihood(records) if self._split.needs_likelihoods and scores else [0.0] * len(records)
        )
        found = self._split.task_metrics(Predictions(firsts, scores or [0.0] * len(records), likelihoods))
        optional = {"articles": [record.article for record in records], "headlines": list(map(list, ranked))}
        for metric in self._metrics:
            wanted = {name: optional[name] for name in _asked(metric)}
            result = metric([record.headline for record in records], firsts, **wanted)
            try:
                values = (
                    {str(name): float(value) for name, value in result.items()}
                    if isinstance(result, Mapping)
                    else {metric.name.rpartition(".")[2]: float(result)}
                )
            except (TypeError, ValueError):
                raise UserError(f"The metric {metric!r} must give a number, or numbers by name.") from None
            for name in values.keys() & found.keys():
                raise UserError(f"Two metrics give a score named {name!r}. Rename that of {metric!r}.")
            found |= values
        return found


def check_metrics(evaluation: Evaluation) -> None:
    for metric in evaluation.metrics:
        metric.require("A metric", "targets", "predictions", **dict.fromkeys(_asked(metric)))


def _asked(metric: Reference) -> list[str]:
    return [name for name in _OPTIONAL if name in inspect.signature(metric.value()).parameters]
