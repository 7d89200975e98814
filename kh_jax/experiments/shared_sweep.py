"""One of several jobs that share a sweep. They meet only in its folder, where each claims a run at a time.

A claim ends with its holder, so a dead job's run is taken again, from its last checkpoint. A job that finds
nothing to claim leaves, and frees its devices. One stays until every row has ended, and reports.
"""

import contextlib
import json
import logging
import signal
import time
import uuid
from collections.abc import Callable, Iterator

from kh_jax import storage
from kh_jax.config.sweeps import Plan, Row
from kh_jax.data.dataset import Dataset
from kh_jax.devices import hosts, process
from kh_jax.errors import UserError, is_passing
from kh_jax.experiments.sweep import Outcome, call_here, check
from kh_jax.experiments.sweep_folder import SweepFolder
from kh_jax.experiments.sweep_rows import train_and_score, train_row
from kh_jax.experiments.workers import Stopped
from kh_jax.training import run_lock
from kh_jax.training.heartbeat import heartbeat_in

POLL_SECONDS = 2.0
# A run that has ended this many jobs is given up, or it would end them all.
MOST_DEATHS = 3
_LAST = "report"

log = logging.getLogger(__name__)


class Share:
    """`launch` is the same for all the jobs that were started together. A row that has failed in one launch
    is tried again only in another."""

    def __init__(self, plan: Plan, data: Dataset, folder: SweepFolder, launch: str) -> None:
        self._plan, self._data, self._folder, self._launch = plan, data, folder, launch
        self._claims = storage.path(folder.location) / "claims"
        self._ended: set[str] = set()
        self._finder_is_trained = plan.keyphrase_model is None

    def run(self, report: Callable[[], None]) -> Outcome:
        """Only the job that calls `report` returns the failures."""
        process.start()
        stack = contextlib.ExitStack()
        try:
            call_here("check", check, self._plan, self._data, self._folder, True)
            hosts.on_first(lambda: self._folder.write_manifest(self._plan, self._data.name))
            if hosts.is_first():
                stack.enter_context(heartbeat_in(self._folder.heartbeat(f"job-{uuid.uuid4().hex[:8]}")))
            if self._open():
                with contextlib.suppress(UserError):  # Each row that needs it will say so.
                    self._train_finder()
            while self._take_one():
                pass
            with self._claim(_LAST) as is_last:
                if not is_last or self._notes(_LAST).get("reported"):
                    log.info("No row is left for this job. Another reports.")
                    return Outcome({}, None)
                while self._open():
                    if not self._take_one():
                        time.sleep(POLL_SECONDS)
                hosts.on_first(report)
                self._note(_LAST, reported=True)
        except Stopped:
            return Outcome({}, signal.SIGTERM)
        finally:
            stack.close()
        results = hosts.on_first(
            lambda: {row.name: self._folder.result(row.name).get("error") for row in self._plan.rows}
        )
        return Outcome({name: error for name, error in results.items() if error}, None)

    def _open(self) -> list[Row]:
        def ended() -> list[str]:
            results = {
                row.name: self._folder.result(row.name)
                for row in self._plan.rows
                if row.name not in self._ended
            }
            return [
                name
                for name, result in results.items()
                if "scores" in result or result.get("launch") == self._launch
            ]

        self._ended.update(hosts.on_first(ended))
        return [row for row in self._plan.rows if row.name not in self._ended]

    def _take_one(self) -> bool:
        for run in dict.fromkeys(row.run for row in self._open()):
            with self._claim(run) as mine:
                for row in self._open() if mine else ():
                    if row.run == run:
                        self._finish(row)
                if mine:
                    return True
        return False

    def _finish(self, row: Row) -> None:
        """It can train while the keyphrase model does, but is scored after."""
        try:
            if not self._train_finder():
                self._try(row, train_row)
            while not self._train_finder():
                time.sleep(POLL_SECONDS)
            self._try(row, train_and_score)
            log.info("%s is finished.", row.name)
        except UserError as error:
            log.error("%s failed, and the sweep goes on: %s", row.name, error)
            result = {"error": str(error), "launch": self._launch}
            hosts.on_first(lambda: self._folder.write_result(row, result))

    def _train_finder(self) -> bool:
        """False while another job is at it."""
        if not self._finder_is_trained and (finder := self._plan.keyphrase_model):
            with self._claim(finder.run) as mine:
                if mine and not self._notes(finder.run).get("trained"):
                    self._try(finder, train_row)
                    self._note(finder.run, trained=True)
                self._finder_is_trained = mine
        return self._finder_is_trained

    def _try(self, row: Row, work: Callable[..., None]) -> None:
        """A try counts as a death until it is known to have ended otherwise."""
        deaths = self._notes(row.run).get("deaths", 0)
        if deaths >= MOST_DEATHS:
            raise UserError(f"{deaths} jobs died while they ran {row.run}. Memory may have run out.")
        self._note(row.run, deaths=deaths + 1)
        try:
            call_here(row.name, work, self._plan, row, self._data, self._folder)
        except Exception as error:
            if hosts.is_first() and (isinstance(error, Stopped | UserError) or is_passing(error)):
                self._write_notes(row.run, {"deaths": deaths})
            raise
        self._note(row.run, deaths=deaths)

    @contextlib.contextmanager
    def _claim(self, name: str) -> Iterator[bool]:
        def take() -> bool:
            try:
                stack.enter_context(run_lock.hold(self._claims / name, patient=False))
            except run_lock.Taken:
                return False
            return True

        with contextlib.ExitStack() as stack:
            yield hosts.on_first(take)

    def _notes(self, name: str) -> dict[str, int]:
        """What holders of this claim have written in this launch."""

        def read() -> dict[str, int]:
            try:
                notes = json.loads((self._claims / name / "notes.json").read_bytes())
            except (FileNotFoundError, ValueError):
                return {}
            return notes if notes.get("launch") == self._launch else {}

        return hosts.on_first(read)

    def _note(self, name: str, **notes: int) -> None:
        hosts.on_first(lambda: self._write_notes(name, notes))

    def _write_notes(self, name: str, notes: dict[str, int]) -> None:
        storage.write_json(self._claims / name / "notes.json", {"launch": self._launch, **notes})
