"""Wraps the objective that a config names: checks what it returns, and converts that to sums that the train
step can add up over microbatches and devices."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from kh_jax.config.sections import Config, Training
from kh_jax.data.batch import Batch
from kh_jax.errors import UserError
from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Trainable
from kh_jax.training import objectives

# A float32 sum and its weight, for "loss" and for each metric.
Sums = dict[str, tuple[jax.Array, jax.Array]]
# The trainer logs these itself.
_RESERVED_METRIC_NAMES = frozenset(
    """step loss learning_rate pretrained_learning_rate gradient_norm examples seconds input_wait_seconds
    examples_per_second tokens_per_second padding_share mfu compile_seconds peak_memory_bytes skipped_steps
    """.split()  # noqa: SIM905
)

log = logging.getLogger(__name__)


def mean(total: Any, weight: Any) -> Any:
    """Returns `total / weight`, for JAX or NumPy arrays. A batch that is all padding has a weight of 0, which
    is replaced by 1 so that its mean is 0."""
    return total / (weight + (weight == 0))  # Unlike `jnp.where`, this keeps a NumPy array on the host.


class BoundObjective:
    """The function of `Training.objective`, with its gin bindings applied. The default is cross-entropy."""

    def __init__(self, config: Config) -> None:
        self._gin_reference = gin_reference = config.training.objective
        self._function: Any = objectives.cross_entropy
        if gin_reference:
            gin_reference.require("Training.objective", "model", "frozen", "batch", "dropout")
            if "label_smoothing" in dict(gin_reference.bindings):
                raise UserError(
                    f"{gin_reference.name}.label_smoothing is bound. Bind Training.label_smoothing."
                )
            self._function = gin_reference.value()
        # Bindings wrap the function in a partial.
        function = getattr(self._function, "func", self._function)
        self.requirements: objectives.Requirements = getattr(
            function, "requirements", objectives.Requirements()
        )
        self.is_cross_entropy = function in (objectives.cross_entropy, objectives.weighted)
        self._takes_label_smoothing = "label_smoothing" in inspect.signature(self._function).parameters
        self._label_smoothing = config.training.label_smoothing

    def warn_of_unused_settings(self) -> None:
        if not self._takes_label_smoothing and self._label_smoothing not in (0, Training.label_smoothing):
            log.warning(
                "Training.label_smoothing: no effect, since %r has no such parameter.", self._gin_reference
            )

    def __call__(
        self, model: Trainable, frozen: objectives.Frozen, batch: Batch, dropout: Dropout, training: bool
    ) -> Sums:
        """Runs the objective on one microbatch. Label smoothing applies only if `training` is true."""
        smoothing = (
            {"label_smoothing": self._label_smoothing if training else 0.0}
            if self._takes_label_smoothing
            else {}
        )
        output = self._function(model, _FrozenModels(frozen), batch, dropout, **smoothing)
        if not (isinstance(output, tuple) and len(output) == 3 and isinstance(output[2], Mapping)):
            raise UserError(
                f"{self._gin_reference!r} must return a loss sum, its weight, and a dict of metrics."
            )
        loss_sum, weight, metrics = output
        for name in metrics:
            if not isinstance(name, str) or name in _RESERVED_METRIC_NAMES or name.startswith("validation_"):
                raise UserError(
                    f"{self._gin_reference!r} has a metric {name!r}. The trainer needs that name."
                )
        pairs = {name: x if isinstance(x, tuple) else (x, weight) for name, x in metrics.items()}
        sums = {}
        for name, (total, total_weight) in {"loss": (loss_sum, weight), **pairs}.items():
            if shape := jnp.shape(total) or jnp.shape(total_weight):
                raise UserError(
                    f"{self._gin_reference!r} must sum its {name} and that one's weight over the batch, and "
                    f"returns an array of shape {shape}."
                )
            sums[name] = jnp.float32(total), jax.lax.stop_gradient(jnp.float32(total_weight))
        return sums


class _FrozenModels(dict[str, Trainable]):
    """A dict that explains the mistake when an objective reads a frozen model that it did not declare."""

    def __missing__(self, name: str) -> Trainable:
        raise UserError(
            f"The objective has no frozen model {name!r}. Ask for it with @requires(frozen=[...])."
        )
