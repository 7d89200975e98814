"""The files of one token cache, on this machine and in a folder that machines share.

A data file is named by its SHA-256, so it never changes, and it is checked when a process first uses it. A
note is a small JSON file that carries its own checksum: the manifest, or the summary of a finished shard.
"""

import concurrent.futures
import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kh_jax import storage
from kh_jax.storage import checksums

_TRANSFERS = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Store:
    """What is written goes to both folders. `local` is None on a worker that only writes."""

    local: Path | None
    shared: str | None = None

    def _folders(self) -> list[Any]:
        return [storage.path(folder) for folder in (self.local, self.shared) if folder]

    def _write(self, name: str, data: bytes) -> None:
        for folder in self._folders():
            if not storage.is_remote(folder):
                folder.mkdir(parents=True, exist_ok=True)
            storage.write_bytes(folder / name, data)

    def put(self, data: bytes) -> str:
        self._write(name := hashlib.sha256(data).hexdigest(), data)
        return name

    def get(self, name: str) -> Path | None:
        """The file on this machine, fetched if need be, or None if no sound copy is left."""
        assert self.local
        if checksums.matches(file := self.local / name, name):
            return file
        if self.shared:
            with contextlib.suppress(FileNotFoundError), storage.scratch_folder(self.local) as scratch:
                storage.copy_file(storage.path(self.shared) / name, scratch / name)
                if checksums.matches(scratch / name, name):
                    os.replace(scratch / name, file)
                    return file
        return None

    def write_note(self, name: str, value: Any) -> None:
        self._write(f"{name}.note", checksums.sealed(json.dumps(value, sort_keys=True).encode()))

    def read_note(self, name: str) -> Any:
        """From the shared folder if there is one, since only what is there reaches other machines. None, if
        the note is missing or damaged."""
        try:
            content = checksums.unsealed((self._folders()[-1] / f"{name}.note").read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        return content and json.loads(content)


def in_parallel(transfer: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map` in threads, which suits copying and hashing files."""
    pool = concurrent.futures.ThreadPoolExecutor(_TRANSFERS)
    try:
        return list(pool.map(transfer, items))
    finally:
        pool.shutdown(cancel_futures=True)
