"""Keeps two jobs from writing one run."""

import contextlib
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kh_jax import storage
from kh_jax.devices import hosts
from kh_jax.errors import UserError
from kh_jax.storage import locks
from kh_jax.storage.locks import LOCK, Lease


@contextlib.contextmanager
def hold(run: storage.PathLike, wait: bool = True) -> Iterator[Callable[[], None]]:
    """Holds the run's lock during the block, or raises `LockHeld`.

    It yields a function to call before each write, which raises if another job has taken over the run. A
    local run uses a file lock, and a remote run uses a lease.

    Args:
        wait: whether to wait and see if the holder of a lease is still alive. If False, `LockHeld` is
            raised at once, and a later attempt succeeds if the lease has expired without being renewed.
    """
    folder = storage.path(run)
    if storage.is_remote(folder):
        with Lease(f"{folder}/", hosts.heartbeat_timeout_seconds(), wait) as lease:
            yield lease.renew
        return
    Path(folder).mkdir(parents=True, exist_ok=True)
    # On a disk, LOCK only marks the folder as a run's. DISK_LOCK is the file that is locked.
    (folder / LOCK).touch()
    with locks.file_lock(Path(folder, locks.DISK_LOCK), folder):
        yield lambda: None  # A file lock cannot be lost while its holder is alive.


def check_all_hosts_see(run: storage.PathLike, file: str = LOCK) -> None:
    """Raises unless every host sees `file` in the run's folder. Each host writes its own shards of a
    checkpoint, so a folder on one host's local disk would miss the other hosts' shards."""

    def wait_for_file() -> None:
        deadline = time.monotonic() + hosts.heartbeat_timeout_seconds()  # NFS may show a new file late.
        while file not in storage.names_in(run):
            if time.monotonic() > deadline:
                raise UserError(
                    f"The host {socket.gethostname()} does not see the run that the first host made in "
                    f"{storage.path(run)}. Put --out on a shared file system, or on gs:// or s3://."
                )
            time.sleep(0.5)

    hosts.on_all(wait_for_file)
