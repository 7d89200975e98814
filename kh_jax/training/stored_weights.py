"""Reads a run's weights for inference or export: from its best checkpoint, from the checkpoint of one step,
or averaged over its last checkpoints."""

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
    FALLBACK_MESSAGE,
    Progress,
    checksum,
    complete_steps,
    describe_damage,
    none_readable_error,
    ocp,
    read_progress,
    silence_orbax,
)
from kh_jax.training.frozen_weights import frozen_folder
from kh_jax.training.weight_split import BASE

# Reads the weights from one checkpoint's folder.
Reader = Callable[[Any], Weights]

log = logging.getLogger(__name__)


def read_weights(
    run: storage.PathLike,
    config: Config,
    shapes: Weights,
    average: int | None = None,
    step: int | None = None,
) -> tuple[Weights, Progress]:
    """Returns a run's weights as NumPy arrays, with LoRA's adapters merged in, and their `Progress`.

    By default these are the best checkpoint's weights, or else those of the latest readable one. This
    function reads on one host alone, so the other hosts need not call it.

    Args:
        average: take the mean of this many of the last checkpoints instead.
        step: take the checkpoint of this step instead.
    """
    checkpointed, base = lora.split(config, shapes)
    if base:  # LoRA's frozen base weights are saved once, as a separate checkpoint of step 0.
        base, _ = _read_step(
            frozen_folder(run, BASE) / CHECKPOINTS, [0], functools.partial(_read_arrays, shapes=base), 0
        )

    def read(checkpoint: Any) -> Weights:
        return lora.merge(config.lora, _read_arrays(checkpoint, checkpointed), base)

    folder = storage.path(run) / CHECKPOINTS
    steps = complete_steps(folder)
    if not steps:
        raise UserError(f"{folder.parent} has no checkpoint yet. Train it for longer.")
    if step is not None:
        return _read_step(folder, steps, read, step)
    if average is not None:
        return _read_average(
            folder, _latest_consecutive_steps(folder, steps, config.training.keep_checkpoints), read, average
        )
    return _read_best(folder, steps, read)


def _read_best(folder: Any, steps: list[int], read: Reader) -> tuple[Weights, Progress]:
    """Reads the best checkpoint, whose step the later ones record as `Progress.best_step`. If there is none,
    or it is damaged, this falls back to the others, from the newest to the oldest."""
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
            damaged[step] = describe_damage(error, folder / str(step))
            continue
        for other, problem in damaged.items():
            log.warning(FALLBACK_MESSAGE, other, problem, step)
        return weights, dataclasses.replace(
            progress, best_loss=progress.best_loss if progress.best_step == step else None
        )
    raise none_readable_error(folder, damaged)


def _read_step(
    folder: Any, steps: list[int], read: Reader, step: int, advice: str = ""
) -> tuple[Weights, Progress]:
    """Reads one checkpoint, with no fallback. `advice` is appended to the error if it is damaged."""
    if step not in steps:
        raise UserError(
            f"{folder.parent} has no checkpoint of step {step}, only of {', '.join(map(str, steps))}. "
            "Training.keep_checkpoints sets how many a run keeps."
        )
    try:
        progress, weights = read_progress(folder / str(step)), read(folder / str(step))
    except Exception as error:
        raise UserError(
            f"The checkpoint {folder / str(step)} cannot be read: {describe_damage(error, folder)}{advice}"
        ) from None
    return weights, Progress(step, best_loss=progress.best_loss if progress.best_step == step else None)


def _read_average(folder: Any, steps: list[int], read: Reader, count: int) -> tuple[Weights, Progress]:
    if not 1 <= count <= len(steps):
        raise UserError(
            f"--average must be between 1 and {len(steps)}: the last checkpoints that {folder.parent} has "
            f"kept are those of steps {', '.join(map(str, steps))}. Training.keep_checkpoints sets how many."
        )
    log.info("Averaging steps %s.", ", ".join(map(str, steps[-count:])))
    totals: Weights = {}
    for step in steps[-count:]:
        weights, _ = _read_step(
            folder, steps, read, step, f" Move it out of {folder}, and average an unbroken series of steps."
        )
        for name, weight in weights.items():
            totals[name] = totals.get(name, 0) + weight.astype(np.float64)
    return {name: (total / count).astype(np.float32) for name, total in totals.items()}, Progress(steps[-1])


def _latest_consecutive_steps(folder: Any, steps: list[int], kept: int) -> list[int]:
    """Returns the steps of the last checkpoints that were saved one after another, at most `kept` of them.
    This leaves out the best checkpoint if it is from earlier in the run."""
    steps = steps[-kept:]
    for index in reversed(range(1, len(steps))):
        try:
            previous = read_progress(folder / str(steps[index])).previous_step
        except Exception:  # The error is reported when this checkpoint's weights are read.
            continue
        if previous not in (None, steps[index - 1]):
            return steps[index:]
    return steps


def _read_arrays(checkpoint: Any, shapes: Weights) -> Weights:
    keys = {name: name.replace("/", ".") for name in shapes}
    as_numpy = dict.fromkeys(keys.values(), ocp.RestoreArgs(restore_type=np.ndarray))
    this_host_only = ocp.options.MultiprocessingOptions(
        primary_host=jax.process_index(), active_processes={jax.process_index()}
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=this_host_only)
    try:
        restored = handler.restore(checkpoint / "weights", args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    except Exception:
        silence_orbax()  # Silence Orbax only after a failure, because this may run inside a user's program.
        raise
    if (checksums := read_progress(checkpoint).checksums) and checksums["weights"] != checksum(restored):
        raise ValueError("Its weights do not match their checksum.")
    return {name: restored[key] for name, key in keys.items()}
