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
from kh_jax.storage.locks import LOCK, Lease, Taken

__all__ = ["Lease", "Taken", "check_all_hosts_see", "hold"]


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
    with locks.file_lock(Path(folder, locks.FOLDER_LOCK), folder):
        yield lambda: None  # The system frees the lock when its holder dies, and not before.


def check_all_hosts_see(run: storage.PathLike, file: str = LOCK) -> None:
    """Each host writes its part of a checkpoint, so a folder on one host's disk would lose the rest."""

    def look() -> None:
        deadline = time.monotonic() + hosts.patience_seconds()  # NFS may show a new file late.
        while file not in storage.names_in(run):
            if time.monotonic() > deadline:
                raise UserError(
                    f"The host {socket.gethostname()} does not see the run that the first host made in "
                    f"{storage.path(run)}. Put --out on a shared file system, or on gs:// or s3://."
                )
            time.sleep(0.5)

    hosts.together(look)
