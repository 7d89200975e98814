"""Notices damage to stored files. A folder lists their hashes as `sha256sum` does, so that tool checks them
too."""

import hashlib
import re
from collections.abc import Iterable, Mapping

from kh_jax import storage
from kh_jax.errors import UserError

FILE = "SHA256SUMS"


def digest(file: storage.PathLike) -> str:
    with storage.path(file).open("rb") as data:
        found = hashlib.sha256()
        while block := data.read(1 << 22):
            found.update(block)
    return found.hexdigest()


def write(folder: storage.PathLike, names: Iterable[str], known: Mapping[str, str] = {}) -> None:
    """`known` are the digests of files that need not be read again."""
    sums = {name: digest(storage.path(folder) / name) for name in names} | dict(known)
    storage.write_text(
        storage.path(folder) / FILE, "".join(f"{sums[name]}  {name}\n" for name in sorted(sums))
    )


def read(folder: storage.PathLike) -> dict[str, str]:
    """A folder without the file is read unchecked."""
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
    try:
        return expected is None or digest(file) == expected
    except FileNotFoundError:
        return False


def damaged(folder: storage.PathLike, name: str) -> UserError:
    return UserError(
        f"{storage.path(folder) / name} is missing or damaged: it does not match its line in {FILE}. "
        f"Restore the "
        "folder from a copy, or make it again."
    )


def verify(folder: storage.PathLike, but: Iterable[str] = ()) -> None:
    sums = read(folder)
    for name in sorted(sums.keys() - set(but)):
        if not matches(storage.path(folder) / name, sums[name]):
            raise damaged(folder, name)


def is_sound(folder: storage.PathLike) -> bool:
    """For a cache, which always has checksums, and is made again if it fails them."""
    try:
        verify(folder)
        return bool(read(folder))
    except UserError:
        return False


def sealed(content: bytes, key: bytes = b"") -> bytes:
    """For a small file that carries its own checksum, on its first line. `key` must be given again to read
    it."""
    return hashlib.sha256(key + content).hexdigest().encode() + b"\n" + content


def unsealed(data: bytes, key: bytes = b"") -> bytes | None:
    """None, if the data is damaged or was sealed with another key."""
    content = data.partition(b"\n")[2]
    return content if sealed(content, key) == data else None
