"""Paths that may be local or in an object store, and writes that appear whole or not at all."""

import contextlib
import functools
import importlib.util
import json
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Without this, epath reaches `gs://` through TensorFlow.
os.environ.setdefault("EPATH_USE_TF", "0")

from etils import epath

from kh_jax.errors import UserError

PathLike = str | os.PathLike[str]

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
        if os.fspath(location).startswith("gs://"):
            _keep_no_listings()
        return epath.Path(location)
    return epath.Path(os.path.abspath(os.path.expanduser(location)))


@functools.cache
def _keep_no_listings() -> None:
    """gcsfs would remember a folder's listing for ever, and so miss what Orbax and other hosts write."""
    if importlib.util.find_spec("gcsfs") is None:
        raise MissingClient("Reading gs:// needs gcsfs. Install the extra: pip install 'kh_jax[gcs]'.")
    import fsspec.config

    fsspec.config.conf.setdefault("gs", {})["use_listings_cache"] = False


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
        return {entry.name for entry in path(location).iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def write_bytes(location: PathLike, data: bytes) -> None:
    """Replaces a file in one move. Object stores do that by themselves."""
    target = path(location)
    if is_remote(target):
        target.write_bytes(data)
        return
    target = path(os.path.realpath(target))  # A link stays a link.
    partial = Path(target.parent / f".{target.name}.{uuid.uuid4().hex}.partial")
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
def scratch_folder(within: PathLike) -> Iterator[Path]:
    """A local folder that lasts for the block: inside `within` if that is local, so that files can be
    moved."""
    parent = cache_folder("staging") if is_remote(within) else Path(within)
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", parent) as folder:
        yield Path(folder)


def check_writable(location: PathLike) -> None:
    """That a folder could be written there. In an object store only a try can tell."""
    target = path(location)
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
    """What a killed try left there, and the folder that a new file system comes with, do not count."""
    target = path(location if is_remote(location) else os.path.realpath(path(location)))
    if target.is_file() or any(
        not name.endswith(".partial") and name != "lost+found" for name in names_in(target)
    ):
        raise UserError(
            f"{path(location)} already exists and is not empty. Choose another place, or remove it."
        )
    check_local_folder(target)
    return target


@contextlib.contextmanager
def new_folder(location: PathLike, last: str) -> Iterator[Path]:
    """Yields a local scratch folder whose files become `location` if the block succeeds.

    A new local folder appears by one rename. One that is there may be a mount point or the current folder,
    and an object store has no rename. So into those, the file named `last`, which readers look for first,
    goes last.
    """
    target = check_new_folder(location)
    remote, is_there = is_remote(target), not is_remote(target) and target.is_dir()
    if remote:
        check_writable(target)
    parent = cache_folder("staging") if remote else Path(target if is_there else target.parent)
    scratch = parent / f".{target.name}.{uuid.uuid4().hex}.partial"
    try:
        scratch.mkdir(parents=True)
        yield scratch
        if not remote and not is_there:
            scratch.replace(target)
            return
        entries = filter(Path.is_file, scratch.rglob("*")) if remote else scratch.iterdir()
        for entry in sorted(entries, key=lambda entry: entry == scratch / last):
            (copy_file if remote else os.replace)(entry, target / entry.relative_to(scratch))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def copy_file(source: PathLike, target: PathLike) -> None:
    """Streams one file, in either direction between this machine and an object store."""
    if not is_remote(target):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
    with path(source).open("rb") as reader, path(target).open("wb") as writer:
        shutil.copyfileobj(reader, writer, 1 << 23)
