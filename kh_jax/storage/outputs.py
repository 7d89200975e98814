"""Output files and folders that have one writer at a time, and appear complete or not at all.

While an output is being written, it is a partial file or folder, with a temporary name from `partial_name`.
"""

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
# A JSON file that lists the "names" being moved into a folder, and the "last" one, which completes the move.
_JOURNAL = ".moving.partial"
_PARTIAL = re.compile(r"\.(.*)\.[0-9a-f]{32}\.partial")
_SCRATCH = "kh_jax-scratch"


def _partial_entries(folder: PathLike, name: str | None = None) -> list[epath.Path]:
    """Returns the partial files and folders in `folder`: all of them, or those of the output `name`."""
    matches = filter(None, map(_PARTIAL.fullmatch, names_in(folder)))
    return [path(folder) / match[0] for match in matches if name in (None, match[1])]


def _remove(*entries: epath.Path) -> None:
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):
            if entry.is_dir():
                remove_folder(entry)
            else:
                entry.unlink()


@contextlib.contextmanager
def lock_output(location: PathLike) -> Iterator[Callable[[], None]]:
    """Locks a file, or a local folder that may not exist yet, during the `with` block.

    If the output is local, the partial files that a killed job left for it are removed. Call the yielded
    function before writing: it raises if another job has taken over the lock.
    """
    target = _real_path(location)
    if is_remote(target):
        with locks.Lease(f"{target.parent}/", _LEASE_SECONDS, file=target.name, keep_object=False) as lease:
            yield lease.renew
        return
    with locks.file_lock(Path(target.parent, f".{target.name}{locks.LOCK}"), path(location)):
        _remove(*_partial_entries(target.parent, target.name))
        yield lambda: None


def write_output(location: PathLike, data: bytes) -> None:
    """Writes a small file that a user named, under its lock."""
    with lock_output(location):
        write_bytes(location, data)


def _real_path(location: PathLike) -> epath.Path:
    return path(location if is_remote(location) else os.path.realpath(path(location)))


@contextlib.contextmanager
def scratch_folder(within: PathLike) -> Iterator[Path]:
    """Yields a local temporary folder, and removes it after the block.

    If `within` is local the folder is made inside it, so that files can be moved there by a rename. Scratch
    folders that killed jobs left in the same parent are removed first.
    """
    parent = cache_folder("staging") if is_remote(within) else Path(within)
    parent.mkdir(parents=True, exist_ok=True)
    for leftover in _partial_entries(parent, _SCRATCH):
        with (
            contextlib.suppress(locks.LockHeld, OSError),
            locks.file_lock(Path(f"{leftover}{locks.LOCK}"), leftover),
        ):
            _remove(leftover)
    folder = parent / partial_name(_SCRATCH)
    with locks.file_lock(Path(f"{folder}{locks.LOCK}"), folder):
        try:
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def check_new_folder(location: PathLike) -> epath.Path:
    """Raises unless a new folder can be written at `location`, and returns its path with links resolved.

    An existing folder must be empty, apart from lock files, a killed job's leftovers and `lost+found`.
    """
    target = _real_path(location)
    names = names_in(target) - {
        "lost+found",
        _JOURNAL,
        locks.LOCK if is_remote(target) else locks.DISK_LOCK,
    }
    if target.is_file() or any(not _PARTIAL.fullmatch(name) for name in names - _partly_moved_names(target)):
        raise UserError(
            f"{path(location)} already exists and is not empty. Choose another place, or remove it."
        )
    check_local_folder(target)
    return target


def _partly_moved_names(target: epath.Path) -> set[str]:
    """Returns the names that an unfinished move has put into `target`."""
    if _JOURNAL in (present := names_in(target)):
        with contextlib.suppress(FileNotFoundError):
            journal = json.loads((target / _JOURNAL).read_bytes())
            return set() if journal["last"] in present else present & set(journal["names"])
    return set()


def begin_move(location: PathLike, names: Iterable[str], last: str) -> None:
    """Records that the files `names` are about to be put directly into the folder `location`.

    Call it inside `with new_folder(location, ...)`. Unless the file named `last` arrives too, `new_folder`
    removes the recorded files: when the block ends or, if this job is killed, in the next job.
    """
    target = path(location)
    write_json(target / _JOURNAL, {"names": sorted({*_partly_moved_names(target), *names}), "last": last})


def _clear_unfinished(target: epath.Path) -> None:
    _remove(
        *(target / name for name in _partly_moved_names(target)), *_partial_entries(target), target / _JOURNAL
    )


@contextlib.contextmanager
def new_folder(location: PathLike, last: str) -> Iterator[Path]:
    """Locks `location`, and yields a local scratch folder whose files move there if the block succeeds.

    A new local folder appears by one atomic rename. That is not possible for an existing folder, which may be
    a mount point or the working directory, nor in an object store. There the files move one by one, ending
    with the file named `last`, which readers look for first. A journal lets the next job undo an interrupted
    move.
    """
    target = check_new_folder(location)
    remote, is_local_dir = is_remote(target), not is_remote(target) and target.is_dir()
    with _lock_folder(target, is_local_dir) as check_lock, contextlib.ExitStack() as stack:
        check_new_folder(location)  # Another job may have finished since the first check.
        _clear_unfinished(target)
        try:
            if remote:
                scratch = stack.enter_context(scratch_folder(target))
            else:
                scratch = Path(target if is_local_dir else target.parent, partial_name(target.name))
                stack.callback(shutil.rmtree, scratch, ignore_errors=True)
                scratch.mkdir()
            yield scratch
            if not remote and not is_local_dir:
                scratch.replace(target)
                return
            check_lock()
            begin_move(target, os.listdir(scratch), last)
            entries = filter(Path.is_file, scratch.rglob("*")) if remote else scratch.iterdir()
            move = copy_file if remote else os.replace
            for entry in sorted(entries, key=lambda entry: entry == scratch / last):
                if entry == scratch / last:
                    check_lock()
                move(entry, target / entry.relative_to(scratch))
        finally:
            if remote or is_local_dir:
                with contextlib.suppress(OSError, UserError):  # The lock's next holder will clean up.
                    check_lock()
                    _clear_unfinished(target)


@contextlib.contextmanager
def _lock_folder(target: epath.Path, is_local_dir: bool) -> Iterator[Callable[[], None]]:
    """Locks an output folder, and yields a function that raises if another job has taken over the lock.

    An existing local folder gets a lock file inside it, since its parent may be read-only.
    """
    with contextlib.ExitStack() as stack:
        if is_remote(target):
            yield stack.enter_context(locks.Lease(f"{target}/", _LEASE_SECONDS, keep_object=False)).renew
            return
        if is_local_dir:
            stack.enter_context(locks.file_lock(Path(target, locks.DISK_LOCK), target))
        # A lock in the parent also excludes a job that started before the folder existed.
        if not is_local_dir or os.access(target.parent, os.R_OK | os.W_OK):
            target.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_output(target))
        yield lambda: None
