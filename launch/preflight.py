"""Checks a job before any machines are requested for it.

The checks are those of sweeps/preflight.py. Some cannot be made from this machine, for example on a bucket
that only the job may read. Those are skipped with a warning.
"""

import concurrent.futures
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kh_jax import storage
from kh_jax.config.gin_files import SHIPPED_CONFIGS_FOLDER
from kh_jax.data.dataset import Dataset
from kh_jax.errors import UserError, exit_status_of
from kh_jax.launch.cloud import CloudJob
from kh_jax.sweeps.preflight import Preflight, Result

# How long to wait for a check over the network. A storage client's retries can take minutes, and the job will
# repeat the check anyway.
TIMEOUT_SECONDS = 15.0
# Tokenising this many rows takes about an hour on one core.
_MIN_ROWS_TO_ADVISE_CACHE = 5_000_000

log = logging.getLogger(__name__)


@dataclass
class LaunchPreflight(Preflight):
    """A `Preflight` for a job that may see other files and buckets than this machine does.

    Args:
        env: the environment variables that `--env` adds for the job.
        cloud: the job, if it runs on cloud hosts, which do not share this machine's disks.
        ships_files: whether the launcher sends local files to those hosts. If not, the files are expected in
            the user's own image.
    """

    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cloud: CloudJob | None = None
    ships_files: bool = False
    _unreachable: set[str] = field(default_factory=set)

    def check_at(self, location: str, check: Callable[[], Result]) -> Result | None:
        remote, cloud = storage.is_remote(location), self.cloud
        if (
            cloud
            and not remote
            and (cloud.is_mounted(location) or not (self.ships_files or os.path.exists(location)))
        ):
            log.warning("Not checked: %s, which only the hosts have.", location)
            return None
        return self._check_over_network("/".join(location.split("/")[:3]), check) if remote else check()

    def on_hub(self, check: Callable[[], Result]) -> Result | None:
        return self._check_over_network("the Hugging Face Hub", check)

    def _check_over_network(self, service: str, check: Callable[[], Result]) -> Result | None:
        """Runs `check` with a timeout, and returns its result, or None if `service` cannot be reached.

        `service` names a bucket or the Hub. After one failure to reach it, later checks that need it are
        skipped.
        """
        if service in self._unreachable:
            return None
        future: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def run() -> None:
            try:
                future.set_result(check())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            return future.result(TIMEOUT_SECONDS)
        except Exception as error:
            # Cloud hosts always have Google's client. They get S3's only if this machine has it.
            hosts_have_client = self.cloud and not (self.ships_files and service.startswith("s3://"))
            only_hosts_have_client = isinstance(error, storage.MissingClient) and hosts_have_client
            # A user's mistake is raised, and so is an unexpected crash, for which `exit_status_of` is None.
            if not only_hosts_have_client and (
                isinstance(error, UserError | FileNotFoundError) or exit_status_of(error) is None
            ):
                raise
            self._unreachable.add(service)
            reason = str(error).partition("\n")[0] or "No answer came in time."
            log.warning("Not checked: whatever needs %s, which cannot be used from here. %s", service, reason)
            return None

    def check_job_has(self, locations: Iterable[str]) -> None:
        for location in locations:
            if self.cloud and self.ships_files and not Path(location).is_relative_to(SHIPPED_CONFIGS_FOLDER):
                self.cloud.check_input(location)

    def gin_files(self, files: Iterable[str]) -> None:
        """Checks that the hosts will have the local gin files that are not shipped with kh_jax."""
        user_files = (
            file
            for file in files
            if not storage.is_remote(file) and not Path(file).is_relative_to(SHIPPED_CONFIGS_FOLDER)
        )
        self.check_job_has(map(os.path.relpath, user_files))

    def advise_cache(self, data: Dataset) -> None:
        """Suggests `kh-jax cache` if the corpus is large.

        It stays quiet if the job is given `$KH_JAX_CACHE`, which shows that the user knows about the cache.
        """
        corpus = None if data.is_task or "KH_JAX_CACHE" in self.env else self.corpus(data.corpus)
        if corpus and corpus.splits["train"] >= _MIN_ROWS_TO_ADVISE_CACHE:
            log.warning(
                "Unless they are cached, the job's accelerators will wait while %s rows are tokenised. To do "
                "that on cheaper machines, run `kh-jax cache` with the same configs and $KH_JAX_CACHE first.",
                f"{corpus.splits['train']:,}",
            )
