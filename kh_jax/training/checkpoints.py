"""Asynchronous Orbax checkpoints. A run keeps its best one and its latest few."""

import concurrent.futures
import contextlib
import dataclasses
import datetime
import functools
import logging
import types
import uuid
from collections.abc import Iterator
from typing import Any

import jax

from kh_jax import storage
from kh_jax.devices import hosts
from kh_jax.errors import TransientError, is_transient
from kh_jax.storage.file_names import CHECKPOINTS
from kh_jax.training.checkpoint_folder import (
    FALLING_BACK,
    Progress,
    checksum,
    damage,
    first_line,
    is_crash,
    none_readable,
    ocp,
    quieten_orbax,
    read_progress,
    remove,
    survey,
    whole_steps,
)
from kh_jax.training.step import State

_ASIDE = ".damaged"

log = logging.getLogger(__name__)


class Checkpoints:
    """Every host makes the same calls, and writes its own shards.

    Orbax's policies choose what to keep, but its CheckpointManager is not used. On several hosts it sits on
    a failed save for twenty minutes, and it takes a folder that the storage failed to show for unfinished.
    """

    def __init__(self, run: storage.PathLike, keep: int = 2) -> None:
        quieten_orbax()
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
        self._watcher = concurrent.futures.ThreadPoolExecutor(1)
        self._writing: concurrent.futures.Future[None] | None = None

    def save(self, state: State, progress: Progress) -> None:
        """Returns once the arrays are off the devices. Writing goes on in the background."""
        self.wait()
        items = {name: ocp.args.StandardSave(tree) for name, tree in _items(state).items()}
        progress = dataclasses.replace(
            progress, checksums=_checksums(_items(state)), previous_step=self.latest_step
        )
        arguments = ocp.args.Composite(**items, progress=ocp.args.JsonSave(dataclasses.asdict(progress)))
        with self._reporting_failure():
            self._orbax.save(self._folder / str(progress.step), args=arguments)
        self.latest_step = progress.step
        self._writing = self._watcher.submit(self._finish)

    def restore(self, abstract: State) -> tuple[State, Progress]:
        """The latest checkpoint that can be read, placed as `abstract` says, whatever the devices that saved
        it. Later ones are set aside, so that their steps can be saved again. The frozen weights are not part
        of it."""
        items = {name: ocp.args.StandardRestore(tree) for name, tree in _items(abstract).items()}
        damaged: dict[int, str] = {}
        progress, found = Progress(), dict[str, Any]()

        def read(step: int) -> str:
            nonlocal progress, found
            place, fault = self._folder / str(step), ""
            try:
                progress = read_progress(place)
                found = self._orbax.restore(place, args=ocp.args.Composite(**items))
            except Exception as error:
                fault = damage(error, place)
            if fault := next(filter(None, hosts.gather(fault)), ""):
                return fault
            sound = progress.checksums in (None, _checksums({name: found[name] for name in items}))
            return "" if sound else "Its arrays do not match their checksums."

        for step in reversed(hosts.on_first(lambda: whole_steps(self._folder))):
            # A second try tells damage from a look that failed.
            if not (fault := read(step) and read(step)):
                break
            damaged[step] = fault
        else:
            raise none_readable(self._folder, damaged)
        self.latest_step = step
        for later, fault in damaged.items():
            aside = hosts.on_first(functools.partial(self._set_aside, later))
            log.warning(FALLING_BACK + " It is set aside as %s.", later, fault, step, aside)

        def filled(name: str, tree: Any) -> Any:
            return jax.tree.map_with_path(lambda path, _: found[name][_key(path)], tree)

        return State(filled("weights", abstract.weights), filled("optimizer", abstract.optimizer)), progress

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

    def _set_aside(self, step: int) -> str:
        name = f"{step}{_ASIDE}"
        name += f"-{uuid.uuid4().hex[:6]}" * (name in storage.names_in(self._folder))
        (self._folder / str(step)).rename(self._folder / name)
        storage.remove_folder(self._folder / str(step))  # A rename in a bucket may leave empty folders.
        return name

    def _clear_unfinished(self) -> list[int]:
        """Removes what a killed save left behind, and returns the steps that are whole."""
        self._folder.mkdir(parents=True, exist_ok=True)
        whole, unfinished = survey(self._folder)
        for name in unfinished:
            storage.remove_folder(self._folder / name)
        return whole

    def _finish(self) -> None:
        """Older checkpoints go only once the new one is whole. The two latest each keep their best."""
        self._orbax.wait_until_finished()
        if not hosts.is_first():
            return
        try:
            steps = whole_steps(self._folder)
            best = [read_progress(self._folder / str(step)).best_step for step in steps[-2:]]
        except Exception:  # With one of them damaged or out of reach, the older ones may be needed.
            return
        policies = ocp.checkpoint_managers
        policy = policies.AnyPreservationPolicy([policies.LatestN(self._keep), policies.CustomSteps(best)])
        saved = [types.SimpleNamespace(step=step, time=datetime.datetime.min, metrics=None) for step in steps]
        for step, kept in zip(
            steps, policy.should_preserve(saved, context=policies.PreservationContext()), strict=True
        ):
            if not kept:
                remove(self._folder / str(step))

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_crash(error):
                raise
            raise (TransientError if is_transient(error) else OSError)(
                f"Saving a checkpoint in {self._folder} failed: {first_line(error)} Earlier checkpoints are "
                "intact. Mend the cause, and run the same command to resume."
            ) from None


def _checksums(items: dict[str, Any]) -> dict[str, int]:
    parts = hosts.gather({name: checksum(tree) for name, tree in items.items()})
    return {name: sum(part[name] for part in parts) % 2**64 for name in items}


def _key(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").replace("/", ".")


def _items(state: State) -> dict[str, dict[str, Any]]:
    """Flat trees with plain names. Plain SGD has no state, and Orbax refuses an empty item."""
    items = {
        name: {_key(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        for name, tree in (("weights", state.weights), ("optimizer", state.optimizer))
    }
    return {name: tree for name, tree in items.items() if tree}
