"""Scores by a user's own metrics: those of `Evaluation.metrics`, and a seqio Task's."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence

from kh_jax.config.sections import Evaluation
from kh_jax.data.dataset import UNDEFINED_ON_A_BLOCK, Predictions, Split
from kh_jax.errors import UserError
from kh_jax.inference.likelihood import Likelihood
from kh_jax.inference.runner import Runner
from kh_jax.models.custom_code import Reference
from kh_jax.reading.record import Record

_OPTIONAL = ("articles", "headlines")


class OwnMetrics:
    """Making one checks the metrics, so that a mistake shows before anything is decoded."""

    def __init__(self, evaluation: Evaluation, split: Split, runner: Runner) -> None:
        self._metrics, self._split, self._likelihood = evaluation.metrics, split, Likelihood(runner)
        check_metrics(evaluation)

    def __call__(self, ranked: Sequence[Sequence[str]], scores: Sequence[float] = ()) -> dict[str, float]:
        """`ranked` holds each record's headlines, and `scores` the search's score of the first."""
        return self.with_blocks(ranked, scores, 0)[0]

    def with_blocks(
        self, ranked: Sequence[Sequence[str]], scores: Sequence[float], blocks: int
    ) -> list[dict[str, float]]:
        """The scores of all records, and then those of each block of them. A metric such as BLEU has no value
        for one article, so significance tests take these blocks in the articles' place."""
        records, firsts = self._split.records, [texts[0] if texts else "" for texts in ranked]
        likelihoods = (
            self._likelihood(records) if self._split.needs_likelihoods and scores else [0.0] * len(records)
        )
        parts = [slice(None), *(slice(block, None, blocks) for block in range(blocks))]
        predictions = Predictions(firsts, scores or [0.0] * len(records), likelihoods)
        found = self._split.task_metrics(predictions, parts)
        for metric in self._metrics:
            values = _values(metric, records, ranked)
            for name in values.keys() & found[0].keys():
                raise UserError(f"Two metrics give a score named {name!r}. Rename that of {metric!r}.")
            found[0] |= values
            for part, of_block in zip(parts[1:], found[1:], strict=True):
                with contextlib.suppress(*UNDEFINED_ON_A_BLOCK):
                    of_block |= _values(metric, records[part], ranked[part])
        return found


def _values(
    metric: Reference, records: Sequence[Record], ranked: Sequence[Sequence[str]]
) -> dict[str, float]:
    optional = {"articles": [record.article for record in records], "headlines": list(map(list, ranked))}
    firsts = [texts[0] if texts else "" for texts in ranked]
    wanted = {name: optional[name] for name in _asked(metric)}
    result = metric([record.headline for record in records], firsts, **wanted)
    try:
        if isinstance(result, Mapping):
            return {str(name): float(value) for name, value in result.items()}
        return {metric.name.rpartition(".")[2]: float(result)}
    except (TypeError, ValueError):
        raise UserError(f"The metric {metric!r} must give a number, or numbers by name.") from None


def check_metrics(evaluation: Evaluation) -> None:
    for metric in evaluation.metrics:
        metric.require("A metric", "targets", "predictions", **dict.fromkeys(_asked(metric)))


def _asked(metric: Reference) -> list[str]:
    return [name for name in _OPTIONAL if name in inspect.signature(metric.value()).parameters]
