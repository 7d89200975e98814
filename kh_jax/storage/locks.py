"""Keeps two jobs from writing one output: a file lock on a disk, and a lease in an object store."""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from kh_jax.errors import TransientError, UserError, is_transient, status_of
from kh_jax.storage import s3

# What locks a folder from inside: in an object store, and on a disk.
LOCK, FOLDER_LOCK = ".lock", ".lock.held"

# A holder renews its lease this many times in the period after which it would lapse.
_RENEWALS = 8

# The version of each lease that this process last saw in another's hands, and since when.
_SEEN: dict[str, tuple[Any, float]] = {}

log = logging.getLogger(__name__)


class Taken(UserError):
    def __init__(self, output: Any) -> None:
        super().__init__(f"Another job is writing {output}. Wait for it, or choose another --out.")


@contextlib.contextmanager
def file_lock(file: Path, output: Any) -> Iterator[None]:
    """Holds `file`, which is there only meanwhile, or raises `Taken`. A process that dies frees its locks."""
    lock = filelock.FileLock(file)
    with file.open("ab") as opened:
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise Taken(output) from None
        try:
            # A holder removes the file as it leaves, and a lock on a removed file would keep nobody out.
            if not (file.exists() and os.path.samestat(os.fstat(opened.fileno()), file.stat())):
                raise Taken(output)
            try:
                yield
            finally:
                file.unlink(missing_ok=True)
        finally:
            lock.release()


def _open_store(folder_url: str) -> Any:
    import tensorstore

    return tensorstore.KvStore.open(folder_url).result()


class _GoogleStore:
    """`s3.ConditionalStore` for Google Cloud Storage, through TensorStore."""

    def __init__(self, folder_url: str) -> None:
        self._store = _open_store(folder_url)

    def read(self, name: str) -> tuple[bytes, Any]:
        found = self._store.read(name).result()
        return found.value, found.stamp.generation

    def write(self, name: str, content: bytes | None, version: Any) -> bool:
        return bool(self._store.write(name, content, if_equal=version).result().generation)


def _conditional_store(folder_url: str) -> _GoogleStore | s3.ConditionalStore:
    """epath has no conditional writes."""
    if not folder_url.startswith("s3://"):
        return _GoogleStore(folder_url)
    store = s3.ConditionalStore(folder_url)
    store.check_server()
    return store


class Lease:
    """An object that its holder keeps rewriting, and that is empty when free. Whoever sees it unchanged for
    `seconds` may take it. Each write is conditional on the version just read, so no clocks need agree.

    Args:
        file: lease this file of the folder, and not the whole folder.
        stays: whether the empty object stays after the lease ends.
    """

    def __init__(
        self, folder_url: str, seconds: float, patient: bool = True, file: str = "", stays: bool = True
    ) -> None:
        self._folder_url, self._seconds, self._patient = folder_url, seconds, patient
        self._url, self._name = folder_url + file, f".{file}{LOCK}" if file else LOCK
        self._when_free = b"" if stays else None
        self._owner = uuid.uuid4().hex
        self._renewing, self._done = threading.Lock(), threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> "Lease":
        with self._reporting_failure():
            self._store = _conditional_store(self._folder_url)
        holder, version = self._read()
        if holder and not self._patient:
            if _SEEN.get(self._url, (b"", 0))[0] != version:
                _SEEN[self._url] = version, time.monotonic()
            if time.monotonic() - _SEEN[self._url][1] < holder["seconds"]:
                raise Taken(self._url)
        elif holder:
            log.info("A job on %s held %s. Waiting to see whether it is alive.", holder["host"], self._url)
            deadline = time.monotonic() + holder["seconds"]
            while holder and time.monotonic() < deadline:
                time.sleep(holder["seconds"] / _RENEWALS / 2)
                before, (holder, version) = version, self._read()
                if holder and version != before:
                    raise Taken(self._url)
        self._write(self._claim(), version)
        if self._read()[0].get("owner") != self._owner:
            raise Taken(self._url)
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._renewer.join()
        with contextlib.suppress(OSError):  # Then it lapses.
            holder, version = self._read()
            if holder.get("owner") == self._owner:
                self._write(self._when_free, version)

    def renew(self) -> None:
        with self._renewing:
            # A write that was retried may report a conflict with itself, so a second read decides.
            for _ in range(2):
                holder, version = self._read()
                if holder.get("owner") != self._owner:
                    raise UserError(
                        f"Another job took over {self._url} while this one was silent. This one stops, and "
                        "writes nothing more."
                    )
                if self._write(self._claim(), version):
                    return

    def _keep_renewing(self) -> None:
        while not self._done.wait(self._seconds / _RENEWALS):
            with contextlib.suppress(OSError, UserError):  # The holder's own call reports these.
                self.renew()

    def _claim(self) -> bytes:
        claim = {"owner": self._owner, "host": socket.gethostname(), "seconds": self._seconds}
        return json.dumps(claim | {"renewed": time.time()}).encode()

    def _read(self) -> tuple[dict[str, Any], Any]:
        with self._reporting_failure():
            content, version = self._store.read(self._name)
        return json.loads(content or b"{}"), version

    def _write(self, content: bytes | None, version: Any) -> bool:
        with self._reporting_failure():
            return self._store.write(self._name, content, version)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # TensorStore raises ValueError for everything.
            if isinstance(error, UserError) or not (isinstance(error, ValueError) or status_of(error)):
                raise
            kind = TransientError if is_transient(error) else OSError
            raise kind(f"Cannot lock {self._url}: {str(error).split(' [source locations')[0]}") from None
