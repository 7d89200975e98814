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

from kh_jax.errors import TransientError, UserError, exit_status_of, is_transient
from kh_jax.storage import s3

# The name of a folder's lock file is LOCK in an object store, and DISK_LOCK on a disk. LOCK is also the
# suffix of a lock file that lies beside what it locks.
LOCK, DISK_LOCK = ".lock", ".lock.held"

# How many times a holder renews its lease within one expiry period.
_RENEWALS_PER_PERIOD = 8

# For each lease that another job holds: the version that this process last saw, and when it first saw it.
_LAST_SEEN: dict[str, tuple[Any, float]] = {}

log = logging.getLogger(__name__)


class LockHeld(UserError):
    """Another job holds the lock on an output."""

    def __init__(self, output: Any) -> None:
        super().__init__(f"Another job is writing {output}. Wait for it, or choose another --out.")


@contextlib.contextmanager
def file_lock(file: Path, output: Any) -> Iterator[None]:
    """Locks `file` for the block, or raises `LockHeld` with the name `output`.

    The file exists only while it is locked. The operating system releases the lock if the process dies.
    """
    with file.open("ab") as opened:
        try:
            lock = filelock.FileLock(file).acquire(timeout=0)
        except filelock.Timeout:
            raise LockHeld(output) from None
        with lock:
            # A holder deletes the file on release, and a lock on a deleted file would keep nobody out.
            if not (file.exists() and os.path.samestat(os.fstat(opened.fileno()), file.stat())):
                raise LockHeld(output)
            try:
                yield
            finally:
                file.unlink(missing_ok=True)


def _open_store(folder_url: str) -> Any:
    import tensorstore

    return tensorstore.KvStore.open(folder_url).result()


class _GoogleStore:
    """`s3.ConditionalStore` for Google Cloud Storage, through TensorStore."""

    def __init__(self, folder_url: str) -> None:
        self._store = _open_store(folder_url)

    def read(self, name: str) -> tuple[bytes, Any]:
        result = self._store.read(name).result()
        return result.value, result.stamp.generation

    def write(self, name: str, content: bytes | None, version: Any) -> bool:
        return bool(self._store.write(name, content, if_equal=version).result().generation)


def _conditional_store(folder_url: str) -> _GoogleStore | s3.ConditionalStore:
    """Opens the folder for conditional writes, which epath does not offer."""
    if not folder_url.startswith("s3://"):
        return _GoogleStore(folder_url)
    store = s3.ConditionalStore(folder_url)
    store.check_server()
    return store


class Lease:
    """A lock in an object store, as a context manager.

    The lock is an object that its holder keeps rewriting, and that is empty or absent when free. A job that
    sees it unchanged for `seconds` may take it over. Each write is conditional on the version that was just
    read, so the machines' clocks need not agree.

    Args:
        folder_url: the folder to lock, ending in a slash.
        seconds: how long the lease lasts without renewal.
        wait: whether to wait and see if a current holder is alive. If False, `LockHeld` is raised at once,
            unless earlier calls in this process have seen the same version for the whole period.
        file: the name of one file in the folder, to lock only that file.
        keep_object: whether releasing the lease leaves an empty object, instead of deleting it.
    """

    def __init__(
        self, folder_url: str, seconds: float, wait: bool = True, file: str = "", keep_object: bool = True
    ) -> None:
        self._folder_url, self._seconds, self._wait = folder_url, seconds, wait
        self._url, self._name = folder_url + file, f".{file}{LOCK}" if file else LOCK
        self._released_content = b"" if keep_object else None
        self._owner = uuid.uuid4().hex
        self._renew_lock, self._released = threading.Lock(), threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> "Lease":
        with self._translating_errors():
            self._store = _conditional_store(self._folder_url)
        holder, version = self._read()
        if holder and not self._wait:
            if _LAST_SEEN.get(self._url, (b"", 0))[0] != version:
                _LAST_SEEN[self._url] = version, time.monotonic()
            if time.monotonic() - _LAST_SEEN[self._url][1] < holder["seconds"]:
                raise LockHeld(self._url)
        elif holder:
            log.info("A job on %s held %s. Waiting to see whether it is alive.", holder["host"], self._url)
            deadline = time.monotonic() + holder["seconds"]
            while holder and time.monotonic() < deadline:
                time.sleep(holder["seconds"] / _RENEWALS_PER_PERIOD / 2)
                before, (holder, version) = version, self._read()
                if holder and version != before:
                    raise LockHeld(self._url)
        self._write(self._holder_record(), version)
        if self._read()[0].get("owner") != self._owner:
            raise LockHeld(self._url)
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(OSError):  # A lease that cannot be released expires.
            holder, version = self._read()
            if holder.get("owner") == self._owner:
                self._write(self._released_content, version)

    def renew(self) -> None:
        """Extends the lease, or raises if another job has taken it over."""
        with self._renew_lock:
            # A write that was retried may report a conflict with itself, so a second read decides.
            for _ in range(2):
                holder, version = self._read()
                if holder.get("owner") != self._owner:
                    raise UserError(
                        f"Another job took over {self._url} while this one was silent. This one stops, and "
                        "writes nothing more."
                    )
                if self._write(self._holder_record(), version):
                    return

    def _keep_renewing(self) -> None:
        while not self._released.wait(self._seconds / _RENEWALS_PER_PERIOD):
            with contextlib.suppress(OSError, UserError):  # The holder's next call of `renew` raises them.
                self.renew()

    def _holder_record(self) -> bytes:
        claim = {"owner": self._owner, "host": socket.gethostname(), "seconds": self._seconds}
        return json.dumps(claim | {"renewed": time.time()}).encode()

    def _read(self) -> tuple[dict[str, Any], Any]:
        with self._translating_errors():
            content, version = self._store.read(self._name)
        return json.loads(content or b"{}"), version

    def _write(self, content: bytes | None, version: Any) -> bool:
        with self._translating_errors():
            return self._store.write(self._name, content, version)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # TensorStore raises ValueError for everything.
            if isinstance(error, UserError) or not (isinstance(error, ValueError) or exit_status_of(error)):
                raise
            kind = TransientError if is_transient(error) else OSError
            raise kind(f"Cannot lock {self._url}: {str(error).split(' [source locations')[0]}") from None
