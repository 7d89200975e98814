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
