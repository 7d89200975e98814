"""Summarises a run's training for a report, as JSON: its config, and its loss and learning rate curves."""

from typing import Any

import numpy as np

from kh_jax import storage
from kh_jax.config.bindings import to_json
from kh_jax.config.sections import Config
from kh_jax.training.logs import read_metrics

_CURVE_POINTS = 200


def training_summary(system: str, config: Config, run: storage.PathLike) -> dict[str, Any]:
    """Returns the part of a run's result that describes its training. The caller adds the scores.

    `system` is the name under which the report lists the model. The loss curve is downsampled: each point is
    the mean over the steps since the previous point.
    """
    rows = list(read_metrics(run))
    finite = [row for row in rows if row["loss"] is not None]
    stride = max(1, int(np.ceil(len(finite) / _CURVE_POINTS)))
    parts = [finite[start : start + stride] for start in range(0, len(finite), stride)]
    curves = {
        "loss": [(part[-1]["step"], float(np.mean([row["loss"] for row in part]))) for part in parts],
        "learning_rate": [(part[-1]["step"], part[-1]["learning_rate"]) for part in parts],
        "validation_loss": [
            (row["step"], row["validation_loss"]) for row in rows if row.get("validation_loss") is not None
        ],
    }
    return {"system": system, "config": to_json(config), "curves": curves}
