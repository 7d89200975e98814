"""Stores the files of one token cache, in a local folder and optionally in a folder that machines share.

There are two kinds of file. A data file is named by its SHA-256, so it never changes, and a process verifies
it on first use. A "note" (NAME.note) is a small JSON file that includes its own checksum: either the
manifest, or the summary of a finished shard.
"""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kh_jax import storage
from kh_jax.storage import checksums


@dataclass(frozen=True)
class Store:
    """Writes each file to both folders. `local` is None on a Beam worker, which only writes."""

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
        """Stores a data file, and returns its name."""
        self._write(name := hashlib.sha256(data).hexdigest(), data)
        return name

    def get(self, name: str) -> Path | None:
        """Returns the verified local file, downloading it if needed, or None if no copy is intact."""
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

    def write_json(self, name: str, value: Any) -> None:
        self._write(f"{name}.note", checksums.with_checksum(json.dumps(value, sort_keys=True).encode()))

    def read_json(self, name: str) -> Any:
        """Returns a note's value, or None if the note is missing or damaged.

        If there is a shared folder, only that is read, since other machines cannot see the local one.
        """
        try:
            content = checksums.verified_content((self._folders()[-1] / f"{name}.note").read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        return json.loads(content) if content else None
