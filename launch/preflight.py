"""Finds a job's mistakes on this machine, before any other is asked for.

What cannot be checked from here, such as a bucket that only the job may read, is said and let through.
"""

import concurrent.futures
import logging
import os
import threading
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from kh_jax import storage
from kh_jax.config.bindings import from_json
from kh_jax.config.gin_files import SHIPPED
from kh_jax.config.resolve import resolve
from kh_jax.config.sections import Config
from kh_jax.corpus.store import Corpus
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.devices.hardware import Hardware
from kh_jax.devices.mesh import check_rows, mesh_shape
from kh_jax.errors import UserError, status_of
from kh_jax.inference.saved_model import read_settings
from kh_jax.launch.cloud import CloudJob
from kh_jax.stored import EXPORT_MANIFEST, RUN_MANIFEST
from kh_jax.training import run_folder
from kh_jax.training.checking import check_buildable, check_keyphrases
from kh_jax.training.plan import memory_warning
from kh_jax.training.teacher import check_fit
from kh_jax.training.train import settled

# A client's own retries take minutes, and the job will make them itself.
PATIENCE_SECONDS = 15.0
# About an hour of one core.
_ROWS_WORTH_CACHING = 5_000_000
Result = TypeVar("Result")

log = logging.getLogger(__name__)


@dataclass
class Preflight:
    """`devices` counts those of all hosts, if it is known. `cloud` is the job, if its hosts have other disks
    than this one. It `ships_files` unless they come in an image of the user's own."""

    devices: int | None
    hosts: int = 1
    hardware: Hardware | None = None
    cloud: CloudJob | None = None
    ships_files: bool = False
    _out_of_reach: set[str] = field(default_factory=set)

    def at(self, location: str, check: Callable[[], Result]) -> Result | None:
        """A check that reads `location`. None, if that cannot be done from here."""
        remote, cloud = storage.is_remote(location), self.cloud
        if (
            cloud
            and not remote
            and (cloud.is_mounted(location) or not (self.ships_files or os.path.exists(location)))
        ):
            log.warning("Not checked: %s, which only the hosts have.", location)
            return None
        return self.across("/".join(location.split("/")[:3]), check) if remote else check()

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
            lacks_client = isinstance(error, storage.MissingClient) and self.cloud
            if not lacks_client and (
                isinstance(error, UserError | FileNotFoundError) or status_of(error) is None
            ):
                raise
            self._out_of_reach.add(place)
            reason = str(error).partition("\n")[0] or "No answer came in time."
            log.warning("Not checked: whatever needs %s, which cannot be used from here. %s", place, reason)
            return None

    def sent(self, locations: Iterable[str]) -> None:
        """Files of this machine that the job reads must go with it."""
        for location in locations if self.cloud and self.ships_files else ():
            if not Path(location).is_relative_to(SHIPPED):
                self.cloud.check_input(location)  # type: ignore[union-attr]

    def gin_files(self, files: Iterable[str]) -> None:
        own = (
            file for file in files if not storage.is_remote(file) and not Path(file).is_relative_to(SHIPPED)
        )
        self.sent(map(os.path.relpath, own))

    def model(self, location: str) -> None:
        def check() -> None:
            if not storage.names_in(location) & {RUN_MANIFEST, EXPORT_MANIFEST}:
                raise UserError(f"There is no run or export at {storage.path(location)}.")

        self.at(location, check)

    def corpus(self, location: str | None) -> Corpus | None:
        return self.at(location, lambda: Corpus.open(location)) if location else None

    def config(self, config: Config, before: Config | None = None) -> Config | None:
        """The config as resolved, if its backbone can be read from here."""
        self._check_devices(config)
        name = config.backbone.name if config.backbone else ""
        own = [
            name,
            config.words.glove if config.words else "",
            config.decoding.checker * config.decoding.check,
        ]
        self.sent(location for location in own if os.path.exists(location))
        if name.startswith((".", "/", "~")):
            resolved = self.at(name, lambda: resolve(config, before))
        else:
            resolved = (
                self.across("the Hugging Face Hub", lambda: resolve(config, before))
                if name
                else resolve(config)
            )
        if resolved:
            check_buildable(resolved)
        return resolved

    def _check_devices(self, config: Config) -> None:
        training = config.training
        if config.mesh.pmap and self.hosts > 1:
            raise UserError("Mesh.pmap runs on one host. Leave it out to train on several.")
        if self.devices:
            setting = "row_multiple" if training.batch_tokens else "batch_size"
            mesh_shape(config.mesh, self.devices, self.cloud.slices if self.cloud else 1)
            rows = getattr(training, setting) // training.microbatches
            check_rows(self.devices // config.mesh.tensor, training.microbatches, rows, setting)

    def memory(self, config: Config, teacher: Config | None = None) -> None:
        if self.hardware and (
            warning := memory_warning(config, self.hardware, self.cloud.slices if self.cloud else 1, teacher)
        ):
            log.warning("It may not fit. %s", warning)

    def training(
        self,
        config: Config,
        out: str,
        data: str | None,
        task: str,
        init_from: str | None,
        teacher: str | None,
        imports: Collection[str],
    ) -> None:
        self._check_devices(config)
        if config.backbone and not config.backbone.name:
            resolve(config)  # It says so without the wait for a bucket.
        stored = self.at(
            out, lambda: run_folder.read_to_resume(out, config) if run_folder.is_run(out) else None
        )
        resolved, corpus = self.config(config, stored.config if stored else None), self.corpus(data)
        if init_from and not stored:
            self.model(init_from)
        if not stored:
            self.at(out, lambda: run_folder.check_is_free(out))
        self.at(out, lambda: storage.check_writable(out))
        if resolved and (corpus or not data):
            began, taught = (storage.path(place).name if place else None for place in (init_from, teacher))
            self.at(out, lambda: settled(resolved, out, bool(stored), corpus, task, began, taught))
            if corpus and task == CORPUS_TASK:
                check_keyphrases(resolved, corpus.keyphrase_source != "none")
                if not stored:
                    self._advise_cache(corpus)
        if resolved and stored:
            self.memory(
                resolved, from_json(stored.teacher_config, imports) if stored.teacher_config else None
            )
        elif resolved:
            self.memory(resolved, self.teacher(teacher, resolved, imports) if teacher else None)

    def _advise_cache(self, corpus: Corpus) -> None:
        """A `$KH_JAX_CACHE` that is given to the job shows that the user knows of this."""
        if corpus.splits["train"] >= _ROWS_WORTH_CACHING and not (
            self.cloud and "KH_JAX_CACHE" in self.cloud.env
        ):
            log.warning(
                "Unless they are cached, the job's accelerators will wait while %s rows are tokenised. To do "
                "that on cheaper machines, run `kh-jax cache` with the same configs and $KH_JAX_CACHE first.",
                f"{corpus.splits['train']:,}",
            )

    def teacher(self, location: str, student: Config, imports: Collection[str]) -> Config | None:
        """The teacher's config, if it can be read from here. `student` is resolved."""
        if (found := self.at(location, lambda: read_settings(location, imports))) is None:
            return None
        check_fit(storage.path(location).name, found[0], student)
        return found[0]
