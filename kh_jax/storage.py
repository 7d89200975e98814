"""Paths that may be local or in an object store, and outputs that have one writer and appear whole or not
at all."""

import contextlib
import functools
import importlib.util
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

# Without this, epath reaches `gs://` through TensorFlow.
os.environ.setdefault("EPATH_USE_TF", "0")

from etils import epath

from kh_jax import locks, s3
from kh_jax.errors import UserError

PathLike = str | os.PathLike[str]

# How long a killed command keeps its output in an object store locked.
_LEASE_SECONDS = 60
# Lists the files that are being moved into a folder, and the one whose arrival completes it.
_JOURNAL = ".moving.partial"
_PARTIAL = re.compile(r"\.(.*)\.[0-9a-f]{32}\.partial")
_SCRATCH = "kh_jax-scratch"
# The client of each scheme, and the extra that installs it.
_CLIENTS = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3")}

log = logging.getLogger(__name__)
# It logs a traceback of each error that it raises, and those are reported here in a line.
logging.getLogger("gcsfs").setLevel(logging.CRITICAL)


class MissingClient(UserError):
    """This machine lacks the client of an object store. Another may have it."""


def is_remote(location: PathLike) -> bool:
    return "://" in os.fspath(location)


def path(location: PathLike) -> epath.Path:
    """An absolute path, local or remote."""
    if is_remote(location):
        _set_up_client(os.fspath(location).partition("://")[0])
        return epath.Path(location)
    return epath.Path(os.path.abspath(os.path.expanduser(location)))


@functools.cache
def _set_up_client(scheme: str) -> None:
    if scheme not in _CLIENTS:
        raise UserError(f"{scheme}:// is not supported. Give a local path, or one on gs:// or s3://.")
    client, extra = _CLIENTS[scheme]
    if importlib.util.find_spec(client) is None:
        raise MissingClient(f"{scheme}:// needs {client}. Install the extra: pip install 'kh_jax[{extra}]'.")
    import fsspec.config

    # It would remember a folder's listing for ever, and so miss what Orbax and other hosts write.
    fsspec.config.conf.setdefault(scheme, {})["use_listings_cache"] = False


def remote_cache(name: str) -> epath.Path | None:
    """The folder through which machines share that cache, if `$KH_JAX_CACHE` is in an object store."""
    chosen = os.environ.get("KH_JAX_CACHE", "")
    return path(chosen) / name if is_remote(chosen) else None


def cache_folder(name: str) -> Path:
    """A local folder for things that can be made again, under `$KH_JAX_CACHE` or the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kh_jax"
    chosen = os.environ.get("KH_JAX_CACHE", "")
    folder = Path(chosen if chosen and not is_remote(chosen) else default).absolute() / name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        folder = Path(_passing_cache(str(folder).removesuffix(name)).name) / name
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def _passing_cache(in_place_of: str) -> tempfile.TemporaryDirectory[str]:
    log.warning(
        "%s cannot be written, so nothing is kept for next time. Set KH_JAX_CACHE to a folder that can.",
        in_place_of,
    )
    return tempfile.TemporaryDirectory(prefix="kh_jax-")


def names_in(location: PathLike) -> set[str]:
    """What a folder holds, or nothing if it is not there. `exists` and `is_dir` answer False when the storage
    fails; this raises, so it is safe to act on."""
    try:
        # S3's console makes a folder as an empty object, which a listing gives as the folder itself.
        return {entry.name for entry in path(location).iterdir() if entry != path(location)}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def partial_name(name: str) -> str:
    """A fresh name for unfinished work on the output `name`. The next job to lock that output removes it."""
    return f".{name}.{uuid.uuid4().hex}.partial"


def _partials(folder: PathLike, name: str | None = None) -> list[epath.Path]:
    """The unfinished work in a folder: all of it, or that on one output."""
    matches = filter(None, map(_PARTIAL.fullmatch, names_in(folder)))
    return [path(folder) / match[0] for match in matches if name in (None, match[1])]


def _remove(*entries: epath.Path) -> None:
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):
            remove_folder(entry) if entry.is_dir() else entry.unlink()


def remove_folder(location: PathLike) -> None:
    """With all that it holds, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        path(location).rmtree()
    if os.fspath(location).startswith("s3://"):
        s3.remove_empty_folders(os.fspath(location))


def write_bytes(location: PathLike, data: bytes) -> None:
    """Replaces a file in one move. Object stores do that by themselves."""
    target = path(location)
    if is_remote(target):
        target.write_bytes(data)
        return
    target = path(os.path.realpath(target))  # A link stays a link.
    partial = Path(target.parent / partial_name(target.name))
    try:
        partial.write_bytes(data)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(location: PathLike, text: str) -> None:
    write_bytes(location, text.encode())


def write_json(location: PathLike, value: Any) -> None:
    write_text(location, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def check_file(flag: str, location: PathLike) -> None:
    """Before the work, that its result can be written there."""
    if is_remote(location):
        return
    target = path(location)
    if target.is_dir():
        raise UserError(f"{flag} {location} is a folder. Name a file.")
    if not target.parent.is_dir():
        raise UserError(f"{flag} {location}: its folder does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise UserError(f"{flag} {location}: its folder cannot be written.")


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


def check_writable(location: PathLike) -> None:
    """That a folder could be written there. In an object store only a try can tell."""
    target = path(location)
    if os.fspath(target).startswith("s3://"):
        s3.ConditionalStore(f"{target}/").check_server()
    if is_remote(target):
        probe = target / f".lock-{uuid.uuid4().hex}"
        probe.write_bytes(b"")
        probe.unlink()
    check_local_folder(location)


def check_local_folder(location: PathLike) -> None:
    if is_remote(target := path(location)):
        return
    nearest = next(place for place in (target, *target.parents) if os.path.lexists(place))
    if not os.path.isdir(nearest):
        raise UserError(f"{target} cannot be written, since {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"{target} cannot be written, since {nearest} is read-only for you.")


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


def copy_file(source: PathLike, target: PathLike) -> None:
    """Streams one file, in either direction between this machine and an object store."""
    if not is_remote(target):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
    with path(source).open("rb") as reader, path(target).open("wb") as writer:
        try:
            shutil.copyfileobj(reader, writer, 1 << 23)
        except BaseException:
            from fsspec.spec import AbstractBufferedFile

            if isinstance(writer, AbstractBufferedFile):  # Closing would publish the first part.
                writer.closed = True
            raise
