"""What a report tells of a run's training, as JSON: its config and curves."""

from typing import Any

import numpy as np

from kh_jax import storage
from kh_jax.config.bindings import to_json
from kh_jax.config.sections import Config
from kh_jax.training.logs import read_metrics

_CURVE_POINTS = 200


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
