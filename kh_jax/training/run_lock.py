"""Keeps two jobs from writing one run: a file lock on a disk, and a lease in an object store."""

import contextlib
import json
import logging
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import tensorstore

from kh_jax import storage
from kh_jax.devices import hosts
from kh_jax.errors import PassingFault, UserError, is_passing
from kh_jax.training.run_folder import LOCK

# A holder renews its lease this many times in the period after which it would lapse.
_RENEWALS = 8

# The version of each lease that this process last saw in another's hands, and since when.
_SEEN: dict[str, tuple[bytes, float]] = {}

log = logging.getLogger(__name__)


class Taken(UserError):
    def __init__(self, folder: Any) -> None:
        super().__init__(f"Another job is writing {folder}. Wait for it, or choose another --out.")


@contextlib.contextmanager
def hold(run: storage.PathLike, patient: bool = True) -> Iterator[Callable[[], None]]:
    """Yields a check to call before writing. It raises if the run has passed to another job. One who is not
    `patient` does not wait to see whether a holder is alive, and finds that out by trying again later."""
    folder = storage.path(run)
    if storage.is_remote(folder):
        with Lease(f"{folder}/", hosts.patience_seconds(), patient) as lease:
            yield lease.renew
        return
    Path(folder).mkdir(parents=True, exist_ok=True)
    (folder / LOCK).touch()
    lock = filelock.FileLock(str(folder / f"{LOCK}.held"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise Taken(folder) from None
    try:
        yield lambda: None  # The system frees the lock when its holder dies, and not before.
    finally:
        lock.release()


class Lease:
    """An object that its holder keeps rewriting, and that is empty when free. Whoever sees it unchanged for
    `seconds` may take it. Each write is conditional on the version just read, so no clocks need agree.

    It goes through TensorStore, because epath has no conditional writes.
    """

    def __init__(self, folder_url: str, seconds: float, patient: bool = True) -> None:
        self._url, self._seconds, self._patient = folder_url, seconds, patient
        self._owner = uuid.uuid4().hex
        self._renewing, self._done = threading.Lock(), threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> "Lease":
        with self._reporting_failure():
            self._store = tensorstore.KvStore.open(self._url).result()
        holder, version = self._read()
        if holder and not self._patient:
            if _SEEN.get(self._url, (b"", 0))[0] != version:
                _SEEN[self._url] = version, time.monotonic()
            if time.monotonic() - _SEEN[self._url][1] < holder["seconds"]:
                raise Taken(self._url)
        elif holder:
            log.info("A job on %s held this run. Waiting to see whether it is still alive.", holder["host"])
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
                self._write(b"", version)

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
            with contextlib.suppress(OSError, UserError):  # The trainer's own call reports these.
                self.renew()

    def _claim(self) -> bytes:
        claim = {"owner": self._owner, "host": socket.gethostname(), "seconds": self._seconds}
        return json.dumps(claim | {"renewed": time.time()}).encode()

    def _read(self) -> tuple[dict[str, Any], bytes]:
        with self._reporting_failure():
            found = self._store.read(LOCK).result()
        return json.loads(found.value or b"{}"), found.stamp.generation

    def _write(self, content: bytes, version: bytes) -> bool:
        with self._reporting_failure():
            return bool(self._store.write(LOCK, content, if_equal=version).result().generation)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # TensorStore's one kind of error.
            kind = PassingFault if is_passing(error) else OSError
            raise kind(f"Cannot lock {self._url}: {str(error).split(' [source locations')[0]}") from None


def check_all_hosts_see(run: storage.PathLike, file: str = LOCK) -> None:
    """Each host writes its part of a checkpoint, so a folder on one host's disk would lose the rest."""

    def look() -> None:
        deadline = time.monotonic() + hosts.patience_seconds()  # NFS may show a new file late.
        while file not in storage.names_in(run):
            if time.monotonic() > deadline:
                raise UserError(
                    f"The host {socket.gethostname()} does not see the run that the first host made in "
                    f"{storage.path(run)}. Put --out on a shared file system, or on gs://."
                )
            time.sleep(0.5)

    hosts.together(look)
