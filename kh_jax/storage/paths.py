"""Paths on a disk or in an object store, and small files that are replaced atomically."""

import contextlib
import functools
import importlib.util
import json
import logging
import os
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import Any

from etils import epath

from kh_jax.errors import UserError
from kh_jax.storage import s3

PathLike = str | os.PathLike[str]

# For each URL scheme: the client's package, and the extra of kh_jax that installs it.
_CLIENTS = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3")}

log = logging.getLogger(__name__)
# gcsfs logs a traceback for every error that it raises, and kh_jax already reports those in one line.
logging.getLogger("gcsfs").setLevel(logging.CRITICAL)


class MissingClient(UserError):
    """An object store's client package is not installed here. The machines of a launched job may have it."""


def is_remote(location: PathLike) -> bool:
    return "://" in os.fspath(location)


def path(location: PathLike) -> epath.Path:
    """Returns an absolute path, local or remote, and sets up the object store's client if one is needed."""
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

    # fsspec would cache directory listings for ever, and so miss the files that Orbax and other hosts write.
    fsspec.config.conf.setdefault(scheme, {})["use_listings_cache"] = False


def remote_cache(name: str) -> epath.Path | None:
    """Returns the cache folder `name` that machines share, or None unless `$KH_JAX_CACHE` is remote."""
    root = os.environ.get("KH_JAX_CACHE", "")
    return path(root) / name if is_remote(root) else None


def cache_folder(name: str) -> Path:
    """Returns the local cache folder `name`, under `$KH_JAX_CACHE` or else the user's cache directory.

    If that is not writable, it returns a temporary folder that lasts as long as this process.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kh_jax"
    root = os.environ.get("KH_JAX_CACHE", "")
    folder = Path(root if root and not is_remote(root) else default).absolute() / name
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        folder = Path(_temporary_cache(str(folder).removesuffix(name)).name) / name
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def _temporary_cache(unwritable_root: str) -> tempfile.TemporaryDirectory[str]:
    log.warning(
        "%s cannot be written, so nothing is kept for next time. Set KH_JAX_CACHE to a folder that can.",
        unwritable_root,
    )
    return tempfile.TemporaryDirectory(prefix="kh_jax-")


def names_in(location: PathLike) -> set[str]:
    """Returns the names in a folder, or an empty set if there is no such folder.

    This raises on a storage error, whereas `exists` and `is_dir` return False. Prefer it wherever a wrong
    answer would do harm.
    """
    try:
        # The S3 console creates a folder as an empty object, which then appears in the folder's own listing.
        return {entry.name for entry in path(location).iterdir() if entry != path(location)}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def partial_name(name: str) -> str:
    """Returns a unique temporary name for the output `name` while it is being written.

    If the writer is killed, the next job that locks the output removes the leftover.
    """
    return f".{name}.{uuid.uuid4().hex}.partial"


def remove_folder(location: PathLike) -> None:
    """Removes a folder and its contents, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        path(location).rmtree()
    if os.fspath(location).startswith("s3://"):
        s3.remove_empty_folders(os.fspath(location))


def write_bytes(location: PathLike, data: bytes) -> None:
    """Replaces a file atomically: by a rename on a disk, and by a plain write in an object store."""
    target = path(location)
    if is_remote(target):
        target.write_bytes(data)
        return
    target = path(os.path.realpath(target))  # Writes through a symbolic link, instead of replacing it.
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


def check_output_file(flag: str, location: PathLike) -> None:
    """Raises if the local output file that `flag` names could not be written. Call it before the work."""
    if is_remote(location):
        return
    target = path(location)
    if target.is_dir():
        raise UserError(f"{flag} {location} is a folder. Name a file.")
    if not target.parent.is_dir():
        raise UserError(f"{flag} {location}: its folder does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise UserError(f"{flag} {location}: its folder cannot be written.")


def check_writable(location: PathLike) -> None:
    """Raises if a folder could not be written at `location`. In an object store this writes a probe file."""
    target = path(location)
    if os.fspath(target).startswith("s3://"):
        s3.ConditionalStore(f"{target}/").check_server()
    if is_remote(target):
        probe = target / f".lock-{uuid.uuid4().hex}"
        probe.write_bytes(b"")
        probe.unlink()
    check_local_folder(location)


def check_local_folder(location: PathLike) -> None:
    """Raises if a local folder could not be created or written. A remote location is not checked."""
    if is_remote(target := path(location)):
        return
    nearest = next(folder for folder in (target, *target.parents) if os.path.lexists(folder))
    if not os.path.isdir(nearest):
        raise UserError(f"{target} cannot be written, since {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"{target} cannot be written, since {nearest} is read-only for you.")


def copy_file(source: PathLike, target: PathLike) -> None:
    """Streams one file, in either direction between this machine and an object store."""
    if not is_remote(target):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
    with path(source).open("rb") as reader, path(target).open("wb") as writer:
        try:
            shutil.copyfileobj(reader, writer, 1 << 23)
        except BaseException:
            from fsspec.spec import AbstractBufferedFile

            if isinstance(writer, AbstractBufferedFile):  # Closing it would upload a truncated file.
                writer.closed = True
            raise
