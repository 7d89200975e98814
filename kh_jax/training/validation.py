"""Validation during training: the loss on the validation split and, optionally, scores of decoded output."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils

from kh_jax.data.batches import ValidationBatches
from kh_jax.errors import UserError, did_you_mean
from kh_jax.models.parameters import Weights
from kh_jax.training.bound_objective import mean
from kh_jax.training.engine import Engine
from kh_jax.training.step import State
from kh_jax.training.tracing import metric_names
from kh_jax.training.weight_split import BASE


class ValidationResult(NamedTuple):
    """The result of one validation. Each of `samples` is a pair of a reference and the model's output."""

    scores: dict[str, float]
    samples: list[tuple[str, str]]


class Scorer(Protocol):
    """Decodes validation examples with a model's weights, given as NumPy arrays, and scores the output.
    `names` lists the scores that it returns."""

    @property
    def names(self) -> Collection[str]: ...

    def __call__(self, weights: Weights) -> ValidationResult: ...


class Validation:
    """Validates a train state. Its constructor checks that `Training.best_metric` is a metric that is
    logged."""

    def __init__(self, engine: Engine, batches: ValidationBatches, scorer: Scorer | None) -> None:
        self._engine, self._batches, self._scorer = engine, batches, scorer
        self.examples = batches.examples
        metrics = metric_names(engine.train_step)
        # The objective returns a (total, weight) pair for each of its metrics. This maps each validation
        # metric to the name of its pair. For cross-entropy, the validation loss is `nll`, which leaves out a
        # model's extra loss terms, such as coverage.
        is_cross_entropy = engine.train_step.objective.is_cross_entropy
        self._objective_metric_names = (
            {"loss": "nll"} if is_cross_entropy else {name: name for name in ("loss", *metrics)}
        )
        # The names under which the scores of decoded output are logged.
        self.decoded_names = [f"validation_{name}" for name in (scorer.names if scorer else ())]
        validation_names = [
            *(f"validation_{name}" for name in self._objective_metric_names),
            *self.decoded_names,
        ]
        # Timing metrics cannot choose the best checkpoint, because they differ between hosts and between
        # runs.
        logged = ["loss", *metrics, "gradient_norm", *validation_names]
        if (metric := engine.config.training.best_metric) not in logged:
            hint = (
                did_you_mean(metric, logged)
                if scorer
                else " Scores such as ROUGE need Training.decode_examples."
            )
            raise UserError(f"Training.best_metric must be one of {', '.join(logged)}, not {metric!r}.{hint}")

    def __call__(self, state: State) -> ValidationResult:
        scores = self.losses(state) if self.examples else {}
        if not self._scorer:
            return ValidationResult(scores, [])
        with jax.transfer_guard("allow"):
            # Decoding needs the base weights under LoRA, but not a frozen teacher or reference model.
            base = {name: x for name, x in state.frozen.items() if name == BASE}
            gathered = multihost_utils.process_allgather((state.weights, base), tiled=True)
            decoded, samples = self._scorer(self._engine.weight_split.merged(*gathered))
        return ValidationResult(
            scores | {f"validation_{name}": value for name, value in decoded.items()}, samples
        )

    def losses(self, state: State) -> dict[str, float]:
        """Returns the objective's loss and metrics over the validation split, without dropout or label
        smoothing."""
        layout = self._engine.validation_layout
        totals = {source: np.zeros(2) for source in self._objective_metric_names.values()}
        for batch in self._batches.batches(layout.local_rows(layout.rows)):
            sums = jax.device_get(self._engine.validate(state, layout.to_devices(batch)))
            totals = {name: total + sums[name] for name, total in totals.items()}
        return {
            f"validation_{name}": float(mean(*totals[source]))
            for name, source in self._objective_metric_names.items()
        }
