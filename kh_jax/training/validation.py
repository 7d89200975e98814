"""What a validation measures: the loss, and the scores of some decoded articles."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils

from kh_jax.data.batches import ValidationBatches
from kh_jax.errors import UserError, suggestion
from kh_jax.models.parameters import Weights
from kh_jax.training.bound_objective import mean
from kh_jax.training.engine import Engine
from kh_jax.training.partition import BASE
from kh_jax.training.step import State
from kh_jax.training.tracing import metric_names


class Validated(NamedTuple):
    """`samples` pair a reference with what the model wrote."""

    scores: dict[str, float]
    samples: list[tuple[str, str]]


class Scorer(Protocol):
    """Decodes with a model's weights, which are NumPy arrays. `names` are those of its scores."""

    @property
    def names(self) -> Collection[str]: ...

    def __call__(self, weights: Weights) -> Validated: ...


class Validation:
    def __init__(self, engine: Engine, batches: ValidationBatches, scorer: Scorer | None) -> None:
        self._engine, self._batches, self._scorer = engine, batches, scorer
        self.examples = batches.examples
        metrics = metric_names(engine.train_step)
        # Cross-entropy's validation loss is its `nll`, without such terms of a model's own as coverage.
        is_plain = engine.train_step.objective.is_cross_entropy
        self._sources = {"loss": "nll"} if is_plain else {name: name for name in ("loss", *metrics)}
        self.decoded_names = [f"validation_{name}" for name in (scorer.names if scorer else ())]
        validated = [*(f"validation_{name}" for name in self._sources), *self.decoded_names]
        # The rest of a step's line is timing, which differs between hosts and between tries.
        logged = ["loss", *metrics, "gradient_norm", *validated]
        if (metric := engine.config.training.best_metric) not in logged:
            hint = (
                suggestion(metric, logged)
                if scorer
                else " Scores such as ROUGE need Training.decode_examples."
            )
            raise UserError(f"Training.best_metric must be one of {', '.join(logged)}, not {metric!r}.{hint}")

    def __call__(self, state: State) -> Validated:
        scores = self.losses(state) if self.examples else {}
        if not self._scorer:
            return Validated(scores, [])
        with jax.transfer_guard("allow"):
            base = {name: x for name, x in state.frozen.items() if name == BASE}
            gathered = multihost_utils.process_allgather((state.weights, base), tiled=True)
            decoded, samples = self._scorer(self._engine.partition.merged(*gathered))
        return Validated(scores | {f"validation_{name}": value for name, value in decoded.items()}, samples)

    def losses(self, state: State) -> dict[str, float]:
        """The objective and its metrics, without dropout or label smoothing."""
        layout = self._engine.validation_layout
        totals = {source: np.zeros(2) for source in self._sources.values()}
        for batch in self._batches.batches(layout.own_rows(layout.rows)):
            sums = jax.device_get(self._engine.validate(state, layout.to_devices(batch)))
            totals = {name: total + sums[name] for name, total in totals.items()}
        return {f"validation_{name}": float(mean(*totals[source])) for name, source in self._sources.items()}
