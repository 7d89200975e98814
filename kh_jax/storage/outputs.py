"""Output files and folders that have one writer at a time, and appear complete or not at all."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from etils import epath

from kh_jax.errors import UserError
from kh_jax.storage import locks
from kh_jax.storage.paths import (
    PathLike,
    cache_folder,
    check_local_folder,
    copy_file,
    is_remote,
    names_in,
    partial_name,
    path,
    remove_folder,
    write_bytes,
    write_json,
)

# How long a killed command keeps its output in an object store locked.
_LEASE_SECONDS = 60
# Lists the files that are being moved into a folder, and the one whose arrival completes it.
_JOURNAL = ".moving.partial"
_PARTIAL = re.compile(r"\.(.*)\.[0-9a-f]{32}\.partial")
_SCRATCH = "kh_jax-scratch"


def _partials(folder: PathLike, name: str | None = None) -> list[epath.Path]:
    """The unfinished work in a folder: all of it, or that on one output."""
    matches = filter(None, map(_PARTIAL.fullmatch, names_in(folder)))
    return [path(folder) / match[0] for match in matches if name in (None, match[1])]


def _remove(*entries: epath.Path) -> None:
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):
            remove_folder(entry) if entry.is_dir() else entry.unlink()


@contextlib.contextmanager
def lock_output(location: PathLike) -> Iterator[Callable[[], None]]:
    """Locks a file, or a local folder that is not there yet, and removes what a killed job left beside it.
    Yields a check to call before writing, which raises if the lock has passed to another job."""
    target = _resolved(location)
    if is_remote(target):
        with locks.Lease(f"{target.parent}/", _LEASE_SECONDS, file=target.name, stays=False) as lease:
            yield lease.renew
        return
    with locks.file_lock(Path(target.parent, f".{target.name}{locks.LOCK}"), path(location)):
        _remove(*_partials(target.parent, target.name))
        yield lambda: None


def write_output(location: PathLike, data: bytes) -> None:
    """Writes a small file that a user named, under its lock."""
    with lock_output(location):
        write_bytes(location, data)


def _resolved(location: PathLike) -> epath.Path:
    return path(location if is_remote(location) else os.path.realpath(path(location)))


@contextlib.contextmanager
def scratch_folder(within: PathLike) -> Iterator[Path]:
    """A local folder that lasts for the block: inside `within` if that is local, so that files can be
    moved. Those that killed jobs left in the same place are removed."""
    parent = cache_folder("staging") if is_remote(within) else Path(within)
    parent.mkdir(parents=True, exist_ok=True)
    for left in _partials(parent, _SCRATCH):
        with contextlib.suppress(locks.Taken, OSError), locks.file_lock(Path(f"{left}{locks.LOCK}"), left):
            _remove(left)
    folder = parent / partial_name(_SCRATCH)
    with locks.file_lock(Path(f"{folder}{locks.LOCK}"), folder):
        try:
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def check_new_folder(location: PathLike) -> epath.Path:
    """What a killed job left there, and the folder that a new file system comes with, do not count."""
    target = _resolved(location)
    names = names_in(target) - {
        "lost+found",
        _JOURNAL,
        locks.LOCK if is_remote(target) else locks.FOLDER_LOCK,
    }
    if target.is_file() or any(not _PARTIAL.fullmatch(name) for name in names - _half_moved(target)):
        raise UserError(
            f"{path(location)} already exists and is not empty. Choose another place, or remove it."
        )
    check_local_folder(target)
    return target


def _half_moved(target: epath.Path) -> set[str]:
    """What a job has moved into `target`, if it has not finished."""
    if _JOURNAL in (present := names_in(target)):
        with contextlib.suppress(FileNotFoundError):
            journal = json.loads((target / _JOURNAL).read_bytes())
            return set() if journal["last"] in present else present & set(journal["names"])
    return set()


def begin_move(location: PathLike, names: Iterable[str], last: str) -> None:
    """Call before putting files straight into a `new_folder`. They are removed unless `last` follows."""
    target = path(location)
    write_json(target / _JOURNAL, {"names": sorted({*_half_moved(target), *names}), "last": last})


def _clear_unfinished(target: epath.Path) -> None:
    _remove(*(target / name for name in _half_moved(target)), *_partials(target), target / _JOURNAL)


@contextlib.contextmanager
def new_folder(location: PathLike, last: str) -> Iterator[Path]:
    """Locks `location`, and yields a local scratch folder whose files become it if the block succeeds.

    A new local folder appears by one rename. One that is there may be a mount point or the current folder,
    and an object store has no rename. So into those, the file named `last`, which readers look for first,
    goes last, and a journal lets the next job undo a move that was cut short.
    """
    target = check_new_folder(location)
    remote, is_there = is_remote(target), not is_remote(target) and target.is_dir()
    with _lock_folder(target, is_there) as check_lock, contextlib.ExitStack() as stack:
        check_new_folder(location)  # Another job may have finished since the first look.
        _clear_unfinished(target)
        try:
            if remote:
                scratch = stack.enter_context(scratch_folder(target))
            else:
                scratch = Path(target if is_there else target.parent, partial_name(target.name))
                stack.callback(shutil.rmtree, scratch, ignore_errors=True)
                scratch.mkdir()
            yield scratch
            if not remote and not is_there:
                scratch.replace(target)
                return
            check_lock()
            begin_move(target, os.listdir(scratch), last)
            entries = filter(Path.is_file, scratch.rglob("*")) if remote else scratch.iterdir()
            for entry in sorted(entries, key=lambda entry: entry == scratch / last):
                if entry == scratch / last:
                    check_lock()
                (copy_file if remote else os.replace)(entry, target / entry.relative_to(scratch))
        finally:
            if remote or is_there:
                with contextlib.suppress(OSError, UserError):  # Then it falls to the next holder of the lock.
                    check_lock()
                    _clear_unfinished(target)


@contextlib.contextmanager
def _lock_folder(target: epath.Path, is_there: bool) -> Iterator[Callable[[], None]]:
    """A folder that is there is locked from inside, as a run is, since its parent may be read-only."""
    with contextlib.ExitStack() as stack:
        if is_remote(target):
            yield stack.enter_context(locks.Lease(f"{target}/", _LEASE_SECONDS, stays=False)).renew
            return
        if is_there:
            stack.enter_context(locks.file_lock(Path(target, locks.FOLDER_LOCK), target))
        # It is locked from outside too, against a job that began before the folder was made.
        if not is_there or os.access(target.parent, os.R_OK | os.W_OK):
            target.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_output(target))
        yield lambda: None
