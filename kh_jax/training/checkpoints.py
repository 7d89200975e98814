"""Saves and restores Orbax checkpoints asynchronously. A run keeps its best checkpoint and its latest few."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import uuid
from collections.abc import Iterator
from typing import Any

import jax

from kh_jax import storage
from kh_jax.devices import hosts
from kh_jax.errors import TransientError, is_transient
from kh_jax.storage.file_names import CHECKPOINTS
from kh_jax.training.checkpoint_folder import (
    FALLBACK_MESSAGE,
    Progress,
    checksum,
    complete_steps,
    describe_damage,
    is_crash,
    list_checkpoints,
    none_readable_error,
    ocp,
    read_progress,
    remove,
    short_message,
    silence_orbax,
)
from kh_jax.training.step import State

log = logging.getLogger(__name__)


class Checkpoints:
    """The checkpoints of one run. Every host makes the same calls, and writes its own shards.

    Orbax's CheckpointManager is not used. With several hosts it hangs for twenty minutes after a failed save,
    and it treats a checkpoint as unfinished when a storage error hides its files.
    """

    def __init__(self, run: storage.PathLike, keep: int = 2) -> None:
        silence_orbax()
        self._folder, self._keep = storage.path(run) / CHECKPOINTS, keep
        self.latest_step: int | None = max(hosts.on_first(self._clear_unfinished), default=None)
        modes = ocp.options.AtomicityMode
        atomicity = ocp.options.AtomicityOptions(modes.COMMIT_FILE if storage.is_remote(run) else modes.AUTO)
        self._orbax = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(
                composite_options=ocp.CompositeOptions(atomicity_options=atomicity)
            ),
            atomicity_options=atomicity,
            async_options=ocp.options.AsyncOptions(create_directories_asynchronously=False),
        )
        self._executor = concurrent.futures.ThreadPoolExecutor(1)
        self._pending_save: concurrent.futures.Future[None] | None = None

    def save(self, state: State, progress: Progress) -> None:
        """Starts a save, and returns once the arrays are copied off the devices. They are written in the
        background."""
        self.wait()
        items = {name: ocp.args.StandardSave(tree) for name, tree in _items(state).items()}
        progress = dataclasses.replace(
            progress, checksums=_checksums(_items(state)), previous_step=self.latest_step
        )
        arguments = ocp.args.Composite(**items, progress=ocp.args.JsonSave(dataclasses.asdict(progress)))
        with self._reporting_failure():
            self._orbax.save(self._folder / str(progress.step), args=arguments)
        self.latest_step = progress.step
        self._pending_save = self._executor.submit(self._finish_save)

    def restore(self, abstract: State) -> tuple[State, Progress]:
        """Restores the latest readable checkpoint with the shardings of `abstract`, whichever mesh saved it.

        Newer checkpoints that are damaged are renamed, so that their steps can be saved again. The state that
        is returned has no frozen weights.
        """
        items = {name: ocp.args.StandardRestore(tree) for name, tree in _items(abstract).items()}
        damaged: dict[int, str] = {}
        progress, restored = Progress(), dict[str, Any]()

        def try_restore(step: int) -> str:
            """Returns what is wrong with the checkpoint on any host, or "" if it was restored."""
            nonlocal progress, restored
            checkpoint, problem = self._folder / str(step), ""
            try:
                progress = read_progress(checkpoint)
                restored = self._orbax.restore(checkpoint, args=ocp.args.Composite(**items))
            except Exception as error:
                problem = describe_damage(error, checkpoint)
            if problem := next(filter(None, hosts.gather(problem)), ""):
                return problem
            intact = progress.checksums in (None, _checksums({name: restored[name] for name in items}))
            return "" if intact else "Its arrays do not match their checksums."

        for step in reversed(hosts.on_first(lambda: complete_steps(self._folder))):
            # A second attempt distinguishes a damaged checkpoint from a read that failed once.
            problem = try_restore(step) and try_restore(step)
            if not problem:
                break
            damaged[step] = problem
        else:
            raise none_readable_error(self._folder, damaged)
        self.latest_step = step
        for damaged_step, problem in damaged.items():
            new_name = hosts.on_first(functools.partial(self._set_aside, damaged_step))
            log.warning(FALLBACK_MESSAGE + " It is set aside as %s.", damaged_step, problem, step, new_name)

        def unflatten(name: str, tree: Any) -> Any:
            return jax.tree.map_with_path(lambda path, _: restored[name][_flat_name(path)], tree)

        return State(
            unflatten("weights", abstract.weights), unflatten("optimizer", abstract.optimizer)
        ), progress

    def check(self) -> None:
        """Raises if the background save has failed. It never blocks."""
        if self._pending_save and self._pending_save.done():
            self.wait()

    def wait(self) -> None:
        """Blocks until the background save has ended, and raises if it failed."""
        pending, self._pending_save = self._pending_save, None
        if pending:
            with self._reporting_failure():
                pending.result()

    def close(self) -> None:
        """Waits for the background save to end. Unlike `wait` and `check`, it does not report a failure."""
        self._executor.shutdown()
        with contextlib.suppress(Exception):
            self._orbax.close()

    def _set_aside(self, step: int) -> str:
        """Renames a damaged checkpoint's folder, and returns the new name."""
        name = f"{step}.damaged"
        if name in storage.names_in(self._folder):
            name += f"-{uuid.uuid4().hex[:6]}"
        (self._folder / str(step)).rename(self._folder / name)
        storage.remove_folder(self._folder / str(step))  # A rename in a bucket may leave empty folders.
        return name

    def _clear_unfinished(self) -> list[int]:
        """Removes what interrupted saves left behind, and returns the steps of the complete checkpoints."""
        self._folder.mkdir(parents=True, exist_ok=True)
        complete, unfinished = list_checkpoints(self._folder)
        for name in unfinished:
            storage.remove_folder(self._folder / name)
        return complete

    def _finish_save(self) -> None:
        """Waits until the new checkpoint is complete, and only then deletes old ones.

        Each checkpoint records which step was the best so far. The best steps recorded by the two latest
        checkpoints are both kept, so that a run can fall back to the second latest.
        """
        self._orbax.wait_until_finished()
        if not hosts.is_first():
            return
        try:
            steps = complete_steps(self._folder)
            best = [read_progress(self._folder / str(step)).best_step for step in steps[-2:]]
        except Exception:  # If one of them is damaged or unreachable, the older ones may be needed.
            return
        for step in steps[: -self._keep]:
            if step not in best:
                remove(self._folder / str(step))

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_crash(error):
                raise
            raise (TransientError if is_transient(error) else OSError)(
                f"Saving a checkpoint in {self._folder} failed: {short_message(error)} Earlier checkpoints "
                "are intact. Mend the cause, and run the same command to resume."
            ) from None


def _checksums(items: dict[str, Any]) -> dict[str, int]:
    """Returns the checksum of each item, summed over all hosts."""
    parts = hosts.gather({name: checksum(tree) for name, tree in items.items()})
    return {name: sum(part[name] for part in parts) % 2**64 for name in items}


def _flat_name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").replace("/", ".")


def _items(state: State) -> dict[str, dict[str, Any]]:
    """Returns the Orbax items of a state, each as a flat dict with dotted names. An empty item, such as the
    state of plain SGD, is left out because Orbax refuses it."""
    items = {
        name: {_flat_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        for name, tree in (("weights", state.weights), ("optimizer", state.optimizer))
    }
    return {name: tree for name, tree in items.items() if tree}
