"""A run's weights for use: its best checkpoint's, one step's, or a mean."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kh_jax import storage
from kh_jax.config.sections import Config
from kh_jax.errors import UserError
from kh_jax.models.parameters import Weights
from kh_jax.storage.file_names import CHECKPOINTS
from kh_jax.training import lora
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
from kh_jax.training.frozen_weights import frozen_folder
from kh_jax.training.partition import BASE

# Gives the weights of one checkpoint's folder.
Reader = Callable[[Any], Weights]

log = logging.getLogger(__name__)


def read_weights(
    run: storage.PathLike,
    config: Config,
    shapes: Weights,
    average: int | None = None,
    step: int | None = None,
) -> tuple[Weights, Progress]:
    """NumPy arrays on this host alone: the best weights, or else the latest that can be read; or the mean
    of the last `average` checkpoints; or those of one `step`. LoRA's adapters are merged into them."""
    checkpointed, base = lora.split(config, shapes)
    if base:
        base, _ = _at_step(
            frozen_folder(run, BASE) / CHECKPOINTS, [0], functools.partial(_read_arrays, shapes=base), 0
        )

    def read(place: Any) -> Weights:
        return lora.merge(config.lora, _read_arrays(place, checkpointed), base)

    folder = storage.path(run) / CHECKPOINTS
    steps = whole_steps(folder)
    if not steps:
        raise UserError(f"{folder.parent} has no checkpoint yet. Train it for longer.")
    if step is not None:
        return _at_step(folder, steps, read, step)
    if average is not None:
        return _averaged(folder, _latest(folder, steps, config.training.keep_checkpoints), read, average)
    return _best(folder, steps, read)


def _best(folder: Any, steps: list[int], read: Reader) -> tuple[Weights, Progress]:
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
            weights = read(folder / str(step))
        except Exception as error:
            damaged[step] = damage(error, folder / str(step))
            continue
        for other, fault in damaged.items():
            log.warning(FALLING_BACK, other, fault, step)
        return weights, dataclasses.replace(
            progress, best_loss=progress.best_loss if progress.best_step == step else None
        )
    raise none_readable(folder, damaged)


def _at_step(folder: Any, steps: list[int], read: Reader, step: int) -> tuple[Weights, Progress]:
    if step not in steps:
        raise UserError(
            f"{folder.parent} has no checkpoint of step {step}, only of {', '.join(map(str, steps))}. "
            "Training.keep_checkpoints sets how many a run keeps."
        )
    try:
        progress, weights = read_progress(folder / str(step)), read(folder / str(step))
    except Exception as error:
        raise UserError(
            f"The checkpoint {folder / str(step)} cannot be read: {damage(error, folder)}"
        ) from None
    return weights, Progress(step, best_loss=progress.best_loss if progress.best_step == step else None)


def _averaged(folder: Any, steps: list[int], read: Reader, count: int) -> tuple[Weights, Progress]:
    if not 1 <= count <= len(steps):
        raise UserError(
            f"--average must be between 1 and {len(steps)}: the last checkpoints that {folder.parent} has "
            f"kept are those of steps {', '.join(map(str, steps))}. Training.keep_checkpoints sets how many."
        )
    log.info("Averaging steps %s.", ", ".join(map(str, steps[-count:])))
    totals: Weights = {}
    for step in steps[-count:]:
        try:
            weights = read(folder / str(step))
        except Exception as error:
            raise UserError(
                f"The checkpoint {folder / str(step)} cannot be read: {damage(error, folder)} Move it out of "
                "its folder to average the others."
            ) from None
        for name, weight in weights.items():
            totals[name] = totals.get(name, 0) + weight.astype(np.float64)
    return {name: (total / count).astype(np.float32) for name, total in totals.items()}, Progress(steps[-1])


def _latest(folder: Any, steps: list[int], kept: int) -> list[int]:
    """The last checkpoints that follow each other. A run also keeps its best, however early that is."""
    steps = steps[-kept:]
    for place in reversed(range(1, len(steps))):
        try:
            previous = read_progress(folder / str(steps[place])).previous_step
        except Exception:  # Reading its weights names the damage.
            continue
        if previous not in (None, steps[place - 1]):
            return steps[place:]
    return steps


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
