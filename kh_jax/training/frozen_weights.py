"""Saves a run's frozen weights once, beside its checkpoints, so that the run can resume and generate without
the models that those weights came from.

`State.frozen` has up to three entries: LoRA's base weights, a teacher, and a reference copy of the initial
model. Each is a separate float32 checkpoint under `frozen/`, with the usual checksums.
"""

import contextlib
from typing import Any

from kh_jax import storage
from kh_jax.devices import hosts
from kh_jax.errors import UserError
from kh_jax.models.parameters import Weights
from kh_jax.storage.file_names import CHECKPOINTS, FROZEN
from kh_jax.training.checkpoint_folder import Progress, complete_steps
from kh_jax.training.checkpoints import Checkpoints
from kh_jax.training.step import State
from kh_jax.training.weight_split import FrozenWeights


def save_frozen(run: storage.PathLike, frozen: FrozenWeights) -> None:
    """Saves the frozen weights, replacing any that an interrupted start left. Every host calls this before
    the run's first checkpoint."""
    folder = storage.path(run) / FROZEN
    hosts.on_first(lambda: storage.remove_folder(folder) if FROZEN in storage.names_in(run) else None)
    for name, weights in frozen.items():
        with contextlib.closing(Checkpoints(folder / name)) as checkpoints:
            checkpoints.save(State(weights, ()), Progress())
            checkpoints.wait()


def restore_frozen(run: storage.PathLike, abstract: FrozenWeights) -> dict[str, Weights]:
    frozen = {}
    for name, shapes in abstract.items():
        with contextlib.closing(Checkpoints(frozen_folder(run, name))) as checkpoints:
            frozen[name] = checkpoints.restore(State(shapes, ()))[0].weights
    return frozen


def frozen_folder(run: storage.PathLike, name: str) -> Any:
    """Returns the folder of one entry of `State.frozen`, and raises if it has no complete checkpoint."""
    folder = storage.path(run) / FROZEN / name
    if not complete_steps(folder / CHECKPOINTS):
        raise UserError(
            f"{folder} is missing, and holds weights that this run needs. Restore it from a copy."
        )
    return folder
