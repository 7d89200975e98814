"""Detects damage to stored files.

A folder lists its files' SHA-256 hashes in the format of `sha256sum`, so that tool can check them too.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping

from kh_jax import storage
from kh_jax.errors import UserError

FILE = "SHA256SUMS"


def digest(file: storage.PathLike) -> str:
    with storage.path(file).open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest()


def write(folder: storage.PathLike, names: Iterable[str], known: Mapping[str, str] = {}) -> None:
    """Writes the folder's checksum file for the files `names`, and for those whose digests are `known`."""
    sums = {name: digest(storage.path(folder) / name) for name in names} | dict(known)
    storage.write_text(
        storage.path(folder) / FILE, "".join(f"{sums[name]}  {name}\n" for name in sorted(sums))
    )


def read(folder: storage.PathLike) -> dict[str, str]:
    """Returns each listed file's digest by name, or {} if the folder has no checksum file."""
    try:
        text = (storage.path(folder) / FILE).read_bytes().decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    lines = [
        re.fullmatch(r"([0-9a-f]{64})  (\w[\w.-]*(?:/\w[\w.-]*)*)", line)
        for line in text.removesuffix("\n").split("\n")
    ]
    if not all(lines):
        raise UserError(
            f"{storage.path(folder) / FILE} is damaged. Restore it, or remove it to go on unchecked."
        )
    return {line[2]: line[1] for line in lines if line}


def matches(file: storage.PathLike, expected: str | None) -> bool:
    """Whether the file has the `expected` digest. It is true if `expected` is None, which means that the file
    has no checksum."""
    try:
        return expected is None or digest(file) == expected
    except FileNotFoundError:
        return False


def damaged(folder: storage.PathLike, name: str) -> UserError:
    """Returns the error to raise for a file that fails its checksum."""
    return UserError(
        f"{storage.path(folder) / name} is missing or damaged: it does not match its line in {FILE}. "
        "Restore the folder from a copy, or make it again."
    )


def verify(folder: storage.PathLike, skip: Iterable[str] = ()) -> None:
    """Raises if any listed file is missing or damaged. The files named in `skip` are skipped."""
    sums = read(folder)
    for name in sorted(sums.keys() - set(skip)):
        if not matches(storage.path(folder) / name, sums[name]):
            raise damaged(folder, name)


def is_intact(folder: storage.PathLike) -> bool:
    """Whether the folder has checksums and its files match them. A cache that fails this check is rebuilt."""
    try:
        verify(folder)
        return bool(read(folder))
    except UserError:
        return False


def with_checksum(content: bytes, key: bytes = b"") -> bytes:
    """Returns `content` after a line that holds its checksum, for a small file that checks itself.

    The checksum also covers `key`, so `verified_content` needs the same key.
    """
    return hashlib.sha256(key + content).hexdigest().encode() + b"\n" + content


def verified_content(data: bytes, key: bytes = b"") -> bytes | None:
    """Returns the content that was given to `with_checksum`, or None if the data is damaged or has another
    key."""
    content = data.partition(b"\n")[2]
    return content if with_checksum(content, key) == data else None
