"""The layout of a run's checkpoints folder, and how errors in reading it are classified.

A checkpoint counts as damaged only if the error is about its contents. A transient storage error never causes
a checkpoint to be deleted or set aside.
"""

import contextlib
import functools
import logging
import re
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from kh_jax import storage
from kh_jax.errors import TransientError, UserError, is_transient
from kh_jax.storage import migrations

# isort: split
# This import must follow kh_jax.storage, which stops Orbax's path library from loading TensorFlow.
import orbax.checkpoint as ocp

from kh_jax.training import orbax_on_s3

orbax_on_s3.install()

FALLBACK_MESSAGE = "The checkpoint of step %d cannot be read: %s Using step %d."
# Orbax writes a checkpoint under a temporary name and then renames it. An object store cannot rename
# atomically, so there Orbax writes a commit file last.
_TEMPORARY_SUFFIX, _COMMIT_FILE = ".orbax-checkpoint-tmp", "commit_success.txt"


@dataclass
class Progress:
    """The training loop's counters, which are saved as JSON with each checkpoint.

    `plateau_loss` and `stalls` follow only the regular validations, which are those at multiples of
    `Training.validate_every`. Pausing a run also validates, and that must not change the learning rate or
    when the run stops.

    Args:
        best_loss: the validation loss at `best_step`.
        best_value: `Training.best_metric` at `best_step`, with the sign that makes lower better.
        plateau_loss: like `best_value`, but the best among the regular validations only.
        stalls: the number of regular validations since `plateau_loss` last improved.
        halvings: how many times `Schedule.halve_after` has halved the learning rate.
        skipped: the number of steps that were skipped because their loss or gradient was not finite.
        bad_streak: how many of the latest steps in a row were skipped.
        checksums: the checksum of each item of this checkpoint, "weights" and "optimizer".
        previous_step: the step of the checkpoint that was saved before this one.
        stale_scores: true for a checkpoint in an older format, whose validation headlines were decoded with
            the reference headline's keyphrase. Their scores are too high to compare with new ones.
    """

    step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    plateau_loss: float | None = None
    stalls: int = 0
    halvings: int = 0
    skipped: int = 0
    bad_streak: int = 0
    best_value: float | None = None
    checksums: dict[str, int] | None = None
    previous_step: int | None = None
    stale_scores: bool = False


def checksum(tree: Any) -> int:
    """Returns the sum of the bit patterns of this host's shards, modulo 2**64. Each replicated value counts
    once, so the sum over all hosts is the same on any mesh."""
    total = 0
    for leaf in jax.tree.leaves(tree):
        shards = getattr(leaf, "addressable_shards", None)
        for part in [leaf] if shards is None else [shard.data for shard in shards if shard.replica_id == 0]:
            numbers = np.asarray(jax.device_get(part))
            total += int(numbers.view(f"u{numbers.itemsize}").sum(dtype=np.uint64))
    return total % 2**64


def is_crash(error: BaseException | None) -> bool:
    """Whether a device or a lost host caused this error, and not the storage. Launchers restart such a
    job."""
    return error is not None and (
        isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error) or is_crash(error.__cause__)
    )


def describe_damage(error: Exception, checkpoint: Any) -> str:
    """Returns one line on why a checkpoint could not be read. Orbax and TensorStore raise many types of
    error, so any error counts as damage except a crash or a transient storage error, which are raised."""
    if is_crash(error):
        raise error
    if is_transient(error):
        raise TransientError(f"Reading {checkpoint} failed: {short_message(error)}") from None
    return short_message(error)


@functools.cache
def silence_orbax() -> None:
    """Suppresses Orbax's own error output, because the callers report a failure in one line.

    Orbax would log pages about it. When one array fails, the asyncio tasks of the other arrays are also left
    unfinished, and each would print a traceback when it ends or is garbage-collected.
    """
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    previous_hook = sys.unraisablehook

    def hook(failure: Any) -> None:
        code = getattr(failure.object, "cr_code", None)
        if not (code and "orbax" in code.co_filename) and str(failure.exc_value) != "Event loop is closed":
            previous_hook(failure)

    sys.unraisablehook = hook


def list_checkpoints(folder: Any) -> tuple[list[int], list[str]]:
    """Returns the sorted steps of the complete checkpoints, and the folder names of the unfinished ones.

    It uses directory listings, which raise on a storage error, and not `exists`, which would return False.
    """
    complete, unfinished = [], []
    for name in storage.names_in(folder):
        step, is_temporary, _ = name.partition(_TEMPORARY_SUFFIX)
        if not step.isdecimal():
            continue
        # An uncommitted folder may be empty, since a bucket with a hierarchical namespace has real folders.
        if is_temporary or (
            storage.is_remote(folder) and _COMMIT_FILE not in storage.names_in(folder / name)
        ):
            unfinished.append(name)
        else:
            complete.append(int(step))
    return sorted(complete), unfinished


def complete_steps(folder: Any) -> list[int]:
    return list_checkpoints(folder)[0]


def remove(checkpoint: Any) -> None:
    """Deletes a checkpoint, and ignores errors. It first marks the checkpoint as unfinished in one atomic
    operation, so that whatever a failure leaves behind is cleaned up at the next start."""
    with contextlib.suppress(Exception):
        if storage.is_remote(checkpoint):
            (checkpoint / _COMMIT_FILE).unlink(missing_ok=True)
        else:
            checkpoint = checkpoint.rename(f"{checkpoint}{_TEMPORARY_SUFFIX}")
        storage.remove_folder(checkpoint)


def read_progress(checkpoint: Any) -> Progress:
    return Progress(
        **migrations.checkpoint_progress(ocp.JsonCheckpointHandler().restore(checkpoint / "progress"))
    )


def short_message(error: Exception) -> str:
    """Returns the first line of an error, with long paths elided. TensorStore names the cause last, after
    several such paths."""
    line = (str(error).strip() or type(error).__name__).splitlines()[0]
    return re.sub(r'"[^" ]{60,}"', '"..."', line)[:300].split(" [source locations")[0].rstrip(".") + "."


def none_readable_error(folder: Any, damaged: dict[int, str]) -> UserError:
    step = max(damaged)
    return UserError(
        f"No checkpoint in {folder} can be read. Step {step}: {damaged[step]} Restore the folder from a "
        "copy, or train anew with another --out."
    )
