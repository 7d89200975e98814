"""What a run's checkpoints folder holds, and what a failure to read it means. Nothing goes on doubt."""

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
# After kh_jax.storage, which keeps Orbax's paths away from TensorFlow.
import orbax.checkpoint as ocp

from kh_jax.training import orbax_on_s3

orbax_on_s3.install()

FALLING_BACK = "The checkpoint of step %d cannot be read: %s Using step %d."
# Orbax writes under another name and renames. An object store cannot, so there a last file marks the end.
_BEING_WRITTEN, _COMMITTED = ".orbax-checkpoint-tmp", "commit_success.txt"


@dataclass
class Progress:
    """What a resumed run must remember besides its arrays. `plateau_loss` and `stalls` follow the regular
    validations only, so that a pause changes neither the learning rate nor when the run stops.

    `best_value` and `plateau_loss` are of `Training.best_metric`, with the sign that makes lower better.
    `best_loss` is the validation loss at the best step. `checksums` are of the arrays that were saved with
    it, and `previous_step` is that of the checkpoint saved before it."""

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
    # Whether decoded scores so far were measured in another way, so that new ones cannot be compared with
    # them.
    stale_scores: bool = False


def checksum(tree: Any) -> int:
    """The sum of the bit patterns of this host's numbers. The hosts' sums add up to the same on any mesh."""
    total = 0
    for leaf in jax.tree.leaves(tree):
        shards = getattr(leaf, "addressable_shards", None)
        for part in [leaf] if shards is None else [shard.data for shard in shards if shard.replica_id == 0]:
            numbers = np.asarray(jax.device_get(part))
            total += int(numbers.view(f"u{numbers.itemsize}").sum(dtype=np.uint64))
    return total % 2**64


def is_crash(error: BaseException | None) -> bool:
    """Whether a device or a lost host caused this, and not the storage. Launchers then restart the job."""
    return error is not None and (
        isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error) or is_crash(error.__cause__)
    )


def damage(error: Exception, place: Any) -> str:
    """What is wrong with a checkpoint. Orbax and TensorStore raise many kinds. One that says nothing about
    the checkpoint is raised again."""
    if is_crash(error):
        raise error
    if is_transient(error):
        raise TransientError(f"Reading {place} failed: {first_line(error)}") from None
    return first_line(error)


@functools.cache
def quieten_orbax() -> None:
    """A failure is reported here in a line. Orbax would log pages of it. And one array that fails leaves the
    others' tasks unfinished, each of which prints a traceback when it ends or is collected."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    usual = sys.unraisablehook

    def hook(failure: Any) -> None:
        code = getattr(failure.object, "cr_code", None)
        if not (code and "orbax" in code.co_filename) and str(failure.exc_value) != "Event loop is closed":
            usual(failure)

    sys.unraisablehook = hook


def survey(folder: Any) -> tuple[list[int], list[str]]:
    """The whole steps, and the names of the unfinished. It goes by listings, so a failed look raises."""
    whole, unfinished = [], []
    for name in storage.names_in(folder):
        step, being_written, _ = name.partition(_BEING_WRITTEN)
        if not step.isdecimal():
            continue
        if being_written:
            unfinished.append(name)
        elif not storage.is_remote(folder) or _COMMITTED in storage.names_in(folder / name):
            whole.append(int(step))
        else:  # It may be empty: a bucket with a hierarchical namespace has real folders.
            unfinished.append(name)
    return sorted(whole), unfinished


def whole_steps(folder: Any) -> list[int]:
    return survey(folder)[0]


def remove(place: Any) -> None:
    """It first stops being whole, in one move. What a fault then leaves is cleared at the next start."""
    with contextlib.suppress(Exception):
        if storage.is_remote(place):
            (place / _COMMITTED).unlink()
        else:
            place = place.rename(f"{place}{_BEING_WRITTEN}")
        storage.remove_folder(place)


def read_progress(place: Any) -> Progress:
    return Progress(**migrations.checkpoint_progress(ocp.JsonCheckpointHandler().restore(place / "progress")))


def first_line(error: Exception) -> str:
    """TensorStore names the cause last, after several long paths."""
    line = (str(error).strip() or type(error).__name__).splitlines()[0]
    return re.sub(r'"[^" ]{60,}"', '"..."', line)[:300].split(" [source locations")[0].rstrip(".") + "."


def none_readable(folder: Any, damaged: dict[int, str]) -> UserError:
    step = max(damaged)
    return UserError(
        f"No checkpoint in {folder} can be read. Step {step}: {damaged[step]} Restore the folder from a "
        "copy, or train anew with another --out."
    )
