"""The preflight of a job that will run on other machines, before any of them is asked for.

What cannot be checked from here, such as a bucket that only the job may read, is said and let through.
"""

import concurrent.futures
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from kh_jax import storage
from kh_jax.config.gin_files import SHIPPED
from kh_jax.data.dataset import Dataset
from kh_jax.errors import UserError, status_of
from kh_jax.launch.cloud import CloudJob
from kh_jax.sweeps.preflight import Preflight

# A client's own retries take minutes, and the job will make them itself.
PATIENCE_SECONDS = 15.0
# About an hour of one core.
_ROWS_WORTH_CACHING = 5_000_000
Result = TypeVar("Result")

log = logging.getLogger(__name__)


@dataclass
class LaunchPreflight(Preflight):
    """`cloud` is the job, if its hosts have other disks than this one. It `ships_files` unless they come in
    an image of the user's own. `env` are its further variables."""

    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cloud: CloudJob | None = None
    ships_files: bool = False
    _out_of_reach: set[str] = field(default_factory=set)

    def at(self, location: str, check: Callable[[], Result]) -> Result | None:
        remote, cloud = storage.is_remote(location), self.cloud
        if (
            cloud
            and not remote
            and (cloud.is_mounted(location) or not (self.ships_files or os.path.exists(location)))
        ):
            log.warning("Not checked: %s, which only the hosts have.", location)
            return None
        return self.across("/".join(location.split("/")[:3]), check) if remote else check()

    def on_hub(self, check: Callable[[], Result]) -> Result | None:
        return self.across("the Hugging Face Hub", check)

    def across(self, place: str, check: Callable[[], Result]) -> Result | None:
        """A check that may need the network. Once a place has failed, it is not asked again."""
        if place in self._out_of_reach:
            return None
        future: concurrent.futures.Future[Result] = concurrent.futures.Future()

        def run() -> None:
            try:
                future.set_result(check())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            return future.result(PATIENCE_SECONDS)
        except Exception as error:
            # Cloud hosts always have Google's client. They get S3's only if this machine has it.
            hosts_have_it = self.cloud and not (self.ships_files and place.startswith("s3://"))
            lacks_client = isinstance(error, storage.MissingClient) and hosts_have_it
            if not lacks_client and (
                isinstance(error, UserError | FileNotFoundError) or status_of(error) is None
            ):
                raise
            self._out_of_reach.add(place)
            reason = str(error).partition("\n")[0] or "No answer came in time."
            log.warning("Not checked: whatever needs %s, which cannot be used from here. %s", place, reason)
            return None

    def sent(self, locations: Iterable[str]) -> None:
        for location in locations if self.cloud and self.ships_files else ():
            if not Path(location).is_relative_to(SHIPPED):
                self.cloud.check_input(location)  # type: ignore[union-attr]

    def gin_files(self, files: Iterable[str]) -> None:
        own = (
            file for file in files if not storage.is_remote(file) and not Path(file).is_relative_to(SHIPPED)
        )
        self.sent(map(os.path.relpath, own))

    def advise_cache(self, data: Dataset) -> None:
        """A `$KH_JAX_CACHE` that is given to the job shows that the user knows of this."""
        corpus = None if data.is_task or "KH_JAX_CACHE" in self.env else self.corpus(data.corpus)
        if corpus and corpus.splits["train"] >= _ROWS_WORTH_CACHING:
            log.warning(
                "Unless they are cached, the job's accelerators will wait while %s rows are tokenised. To do "
                "that on cheaper machines, run `kh-jax cache` with the same configs and $KH_JAX_CACHE first.",
                f"{corpus.splits['train']:,}",
            )
