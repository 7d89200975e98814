"""Asynchronous Orbax checkpoints. A run keeps its best one and its latest few."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from kh_jax import storage
from kh_jax.devices import hosts
from kh_jax.errors import UserError
from kh_jax.models.parameters import Weights
from kh_jax.stored import CHECKPOINTS
from kh_jax.training.step import State

# isort: split
# After kh_jax.storage, which keeps Orbax's paths away from TensorFlow.
import orbax.checkpoint as ocp

_ASIDE = ".damaged"
_FALLING_BACK = "The checkpoint of step %d cannot be read: %s Using step %d."

log = logging.getLogger(__name__)
# Orbax logs pages of each failure, which is reported here in a line.
logging.getLogger("absl").setLevel(logging.CRITICAL)


@dataclass
class Progress:
    """What a resumed run must remember besides its arrays. `plateau_loss` and `stalls` follow the regular
    validations only, so that a pause changes neither the learning rate nor when the run stops.

    `best_value` and `plateau_loss` are of `Training.best_metric`, with the sign that makes lower better.
    `best_loss` is the validation loss at the best step."""

    step: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    plateau_loss: float | None = None
    stalls: int = 0
    halvings: int = 0
    skipped: int = 0
    bad_streak: int = 0
    best_value: float | None = None


class Checkpoints:
    """Every host makes the same calls, and writes its own shards.

    Orbax's CheckpointManager is not used: on several hosts, it sits on a failed save for twenty minutes.
    """

    def __init__(self, run: storage.PathLike, keep: int = 2) -> None:
        self._folder, self._keep = storage.path(run) / CHECKPOINTS, keep
        self.latest_step: int | None = max(hosts.on_first(self._clear_unfinished), default=None)
        self._orbax = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(),
            async_options=ocp.options.AsyncOptions(create_directories_asynchronously=False),
        )
        self._watcher = concurrent.futures.ThreadPoolExecutor(1)
        self._writing: concurrent.futures.Future[None] | None = None

    def save(self, state: State, progress: Progress) -> None:
        """Returns once the arrays are off the devices. Writing goes on in the background."""
        self.wait()
        items = {name: ocp.args.StandardSave(tree) for name, tree in _items(state).items()}
        arguments = ocp.args.Composite(**items, progress=ocp.args.JsonSave(dataclasses.asdict(progress)))
        with self._reporting_failure():
            self._orbax.save(self._folder / str(progress.step), args=arguments)
        self.latest_step = progress.step
        self._writing = self._watcher.submit(self._finish)

    def restore(self, abstract: State) -> tuple[State, Progress]:
        """The latest checkpoint that can be read, placed as `abstract` says, whatever the devices that saved
        it. Later ones are set aside, so that their steps can be saved again."""
        items = {name: ocp.args.StandardRestore(tree) for name, tree in _items(abstract).items()}
        damaged: dict[int, str] = {}
        for step in reversed(hosts.on_first(lambda: _whole_steps(self._folder))):
            place, fault = self._folder / str(step), ""
            try:
                progress = _read_progress(place)
                found = self._orbax.restore(place, args=ocp.args.Composite(**items))
            except Exception as error:  # Orbax and TensorStore raise many kinds.
                if _is_crash(error):
                    raise
                fault = _first_line(error)
            if not (fault := next(filter(None, hosts.gather(fault)), "")):
                break
            damaged[step] = fault
        else:
            raise _none_readable(self._folder, damaged)
        self.latest_step = step
        for later, fault in damaged.items():
            log.warning(_FALLING_BACK + " It is set aside as %d%s.", later, fault, step, later, _ASIDE)
            hosts.on_first(functools.partial(self._set_aside, later))

        def filled(name: str, tree: Any) -> Any:
            return jax.tree.map_with_path(lambda path, _: found[name][_key(path)], tree)

        return State(*map(filled, State._fields, abstract)), progress

    def check(self) -> None:
        """Raises if the save in the background has failed. It never waits."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            with self._reporting_failure():
                writing.result()

    def close(self) -> None:
        """Lets a save in the background end. Only `wait` and `check` report how."""
        self._watcher.shutdown()
        with contextlib.suppress(Exception):
            self._orbax.close()

    def _set_aside(self, step: int) -> None:
        place, aside = self._folder / str(step), self._folder / f"{step}{_ASIDE}"
        if aside.exists():
            aside.rmtree()
        place.rename(aside)

    def _clear_unfinished(self) -> list[int]:
        """Removes what a killed save left behind, and returns the steps that are whole."""
        self._folder.mkdir(parents=True, exist_ok=True)
        steps = _whole_steps(self._folder)
        for place in self._folder.iterdir() if self._folder.exists() else ():
            step = place.name.partition(".orbax-checkpoint-tmp")[0]
            if step.isdecimal() and place.name not in map(str, steps):
                place.rmtree()
        return steps

    def _finish(self) -> None:
        """Older checkpoints go only once the new one is whole. The two latest each keep their best."""
        self._orbax.wait_until_finished()
        if not hosts.is_first():
            return
        steps = _whole_steps(self._folder)
        try:
            best = {_read_progress(self._folder / str(step)).best_step for step in steps[-2:]}
        except (OSError, ValueError, TypeError):  # With one of them damaged, the older ones may be needed.
            return
        for step in set(steps[: -self._keep]) - best:
            (self._folder / str(step)).rmtree()

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if _is_crash(error):
                raise
            raise OSError(
                f"Saving a checkpoint in {self._folder} failed: {_first_line(error)} Earlier checkpoints are "
                "intact. Mend the cause, and run the same command to resume."
            ) from None


def _is_crash(error: BaseException | None) -> bool:
    """Whether a device or a lost host caused this, and not the storage. Launchers then restart the job."""
    return error is not None and (
        isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error) or _is_crash(error.__cause__)
    )


def _whole_steps(folder: Any) -> list[int]:
    return sorted(
        int(place.name) for place in ocp.utils.checkpoint_steps_paths(folder) if place.name.isdecimal()
    )


def _read_progress(place: Any) -> Progress:
    stored = ocp.JsonCheckpointHandler().restore(place / "progress")
    return Progress(**{"best_value": stored.get("best_loss"), **stored})  # The first runs followed the loss.


def read_weights(
    run: storage.PathLike, shapes: Weights, average: int | None = None, step: int | None = None
) -> tuple[Weights, Progress]:
    """NumPy arrays on this host alone: the best weights, or else the latest that can be read; or the mean
    of the last `average` checkpoints; or those of one `step`."""
    folder = storage.path(run) / CHECKPOINTS
    steps = _whole_steps(folder)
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
            progress = _read_progress(folder / str(step))
            if progress.best_step in untried:
                untried = [
                    progress.best_step,
                    step,
                    *(other for other in untried if other != progress.best_step),
                ]
                continue
            weights = _read_arrays(folder / str(step), shapes)
        except Exception as error:
            damaged[step] = _first_line(error)
            continue
        for other, fault in damaged.items():
            log.warning(_FALLING_BACK, other, fault, step)
        return weights, dataclasses.replace(
            progress, best_loss=progress.best_loss if progress.best_step == step else None
        )
    raise _none_readable(folder, damaged)


def _at_step(folder: Any, steps: list[int], shapes: Weights, step: int) -> tuple[Weights, Progress]:
    if step not in steps:
        raise UserError(
            f"{folder.parent} has no checkpoint of step {step}, only of {', '.join(map(str, steps))}. "
            "Training.keep_checkpoints sets how many a run keeps."
        )
    try:
        progress, weights = _read_progress(folder / str(step)), _read_arrays(folder / str(step), shapes)
    except Exception as error:
        raise UserError(f"The checkpoint {folder / str(step)} cannot be read: {_first_line(error)}") from None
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
                f"The checkpoint {folder / str(step)} cannot be read: {_first_line(error)} Move it out of "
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
    found = handler.restore(place / "weights", args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    return {name: found[key] for name, key in keys.items()}


def _key(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").replace("/", ".")


def _items(state: State) -> dict[str, dict[str, Any]]:
    """Flat trees with plain names. Plain SGD has no state, and Orbax refuses an empty item."""
    items = {
        name: {_key(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        for name, tree in state._asdict().items()
    }
    return {name: tree for name, tree in items.items() if tree}


def _first_line(error: Exception) -> str:
    """TensorStore names the cause last, after several long paths."""
    line = (str(error).strip() or type(error).__name__).splitlines()[0]
    return re.sub(r'"[^" ]{60,}"', '"..."', line)[:300].split(" [source locations")[0].rstrip(".") + "."


def _none_readable(folder: Any, damaged: dict[int, str]) -> UserError:
    step = max(damaged)
    return UserError(
        f"No checkpoint in {folder} can be read. Step {step}: {damaged[step]} Restore the folder from a "
        "copy, or train anew with another --out."
    )
