"""A run's weights for use: its best checkpoint's, one step's, or a mean."""

import dataclasses
import logging
from typing import Any

import jax
import numpy as np

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.models.parameters import Weights
from kh_jax.stored import CHECKPOINTS
from kh_jax.training.checkpoint_folder import (
    FALLING_BACK,
    Progress,
    checksum,
    damage,
    none_readable,
    ocp,
    quieten_orbax,
    read_progress,
    whole_steps,
)

log = logging.getLogger(__name__)


def read_weights(
    run: storage.PathLike, shapes: Weights, average: int | None = None, step: int | None = None
) -> tuple[Weights, Progress]:
    """NumPy arrays on this host alone: the best weights, or else the latest that can be read; or the mean
    of the last `average` checkpoints; or those of one `step`."""
    folder = storage.path(run) / CHECKPOINTS
    steps = whole_steps(folder)
    if not steps:
        raise UserError(f"{folder.parent} has no checkpoint yet. Train it for longer.")
    if step is not None:
        return _at_step(folder, steps, shapes, step)
    if average is not None:
        return _averaged(folder, steps, shapes, average)
    damaged: dict[int, str] = {}
    untried = steps[::-1]
    while untried:
        step = untried.pop(0)
        try:
            progress = read_progress(folder / str(step))
            if progress.best_step in untried:
                untried = [
                    progress.best_step,
                    step,
                    *(other for other in untried if other != progress.best_step),
                ]
                continue
            weights = _read_arrays(folder / str(step), shapes)
        except Exception as error:
            damaged[step] = damage(error, folder / str(step))
            continue
        for other, fault in damaged.items():
            log.warning(FALLING_BACK, other, fault, step)
        return weights, dataclasses.replace(
            progress, best_loss=progress.best_loss if progress.best_step == step else None
        )
    raise none_readable(folder, damaged)


def _at_step(folder: Any, steps: list[int], shapes: Weights, step: int) -> tuple[Weights, Progress]:
    if step not in steps:
        raise UserError(
            f"{folder.parent} has no checkpoint of step {step}, only of {', '.join(map(str, steps))}. "
            "Training.keep_checkpoints sets how many a run keeps."
        )
    try:
        progress, weights = read_progress(folder / str(step)), _read_arrays(folder / str(step), shapes)
    except Exception as error:
        raise UserError(
            f"The checkpoint {folder / str(step)} cannot be read: {damage(error, folder)}"
        ) from None
    return weights, Progress(step, best_loss=progress.best_loss if progress.best_step == step else None)


def _averaged(folder: Any, steps: list[int], shapes: Weights, count: int) -> tuple[Weights, Progress]:
    if not 1 <= count <= len(steps):
        raise UserError(
            f"--average must be between 1 and the {len(steps)} checkpoints that {folder.parent} has. "
            "Training.keep_checkpoints sets how many a run keeps."
        )
    log.info("Averaging steps %s.", ", ".join(map(str, steps[-count:])))
    totals = {name: np.zeros(shape.shape, np.float64) for name, shape in shapes.items()}
    for step in steps[-count:]:
        try:
            weights = _read_arrays(folder / str(step), shapes)
        except Exception as error:
            raise UserError(
                f"The checkpoint {folder / str(step)} cannot be read: {damage(error, folder)} Move it out of "
                "its folder to average the others."
            ) from None
        for name, weight in weights.items():
            totals[name] += weight
    return {name: (total / count).astype(np.float32) for name, total in totals.items()}, Progress(steps[-1])


def _read_arrays(place: Any, shapes: Weights) -> Weights:
    keys = {name: name.replace("/", ".") for name in shapes}
    as_numpy = dict.fromkeys(keys.values(), ocp.RestoreArgs(restore_type=np.ndarray))
    alone = ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(), active_processes={jax.process_index()}
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    try:
        found = handler.restore(place / "weights", args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    except Exception:
        quieten_orbax()  # Not before, since this may be a user's own program.
        raise
    if (stored := read_progress(place).checksums) and stored["weights"] != checksum(found):
        raise ValueError("Its weights do not match their checksum.")
    return {name: found[key] for name, key in keys.items()}
