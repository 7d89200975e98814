"""What a validation measures: the loss, and the scores of some decoded articles."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

import jax
from jax.experimental import multihost_utils

from kh_jax.data.batches import ValidationBatches
from kh_jax.errors import UserError, suggestion
from kh_jax.models.parameters import Weights
from kh_jax.training.engine import Engine
from kh_jax.training.step import State

# The rest of a step's line is timing, which differs between hosts and between tries.
_OF_A_STEP = ("loss", "nll", "gradient_norm")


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
        logged = [
            *_OF_A_STEP,
            *(f"validation_{name}" for name in ("loss", *(scorer.names if scorer else ()))),
        ]
        if (metric := engine.config.training.best_metric) not in logged:
            hint = (
                suggestion(metric, logged)
                if scorer
                else " Scores such as ROUGE need Training.decode_examples."
            )
            raise UserError(f"Training.best_metric must be one of {', '.join(logged)}, not {metric!r}.{hint}")

    def __call__(self, state: State) -> Validated:
        scores = {"loss": self.loss(state)} if self.examples else {}
        samples: list[tuple[str, str]] = []
        if self._scorer:
            with jax.transfer_guard("allow"):
                weights = {
                    name: multihost_utils.process_allgather(x, tiled=True)
                    for name, x in state.weights.items()
                }
                decoded, samples = self._scorer(weights)
            scores |= decoded
        return Validated({f"validation_{name}": value for name, value in scores.items()}, samples)

    def loss(self, state: State) -> float:
        layout = self._engine.validation_layout
        nll = count = 0.0
        for batch in self._batches.batches(layout.own_rows(layout.rows)):
            loss = jax.device_get(self._engine.validate(state, layout.to_devices(batch)))
            nll, count = nll + float(loss.nll), count + float(loss.count)
        return nll / max(count, 1)
