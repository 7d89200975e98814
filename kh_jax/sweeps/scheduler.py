"""Trains and scores the rows of a sweep that are not finished.

Rows are shared out in one way, whether between the processes of `--jobs` or the jobs of `launch --parallel`:
whoever is free claims a run by locking a file in the sweep's folder. A claim ends with its holder, so a dead
job's run is taken again, from its last checkpoint.
"""

import concurrent.futures
import contextlib
import json
import logging
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from kh_jax import storage
from kh_jax.config.sweep_plan import Plan, Row
from kh_jax.data.dataset import Dataset
from kh_jax.devices import hosts, process, signals
from kh_jax.errors import Diverged, UserError, is_transient
from kh_jax.sweeps.folder import SweepFolder, manifest_of
from kh_jax.sweeps.preflight import Preflight
from kh_jax.sweeps.rows import train_and_score, train_row
from kh_jax.sweeps.workers import Stopped, Workers
from kh_jax.training import run_lock
from kh_jax.training.heartbeat import heartbeat_in

POLL_SECONDS = 0.5
POLL_BUCKET_SECONDS = 5.0
# A run that has ended this many jobs is given up, or it would end them all.
MOST_DEATHS = 3
_REPORT = "report"

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """The rows that failed, with why, and the signal that ended the sweep early."""

    failed: dict[str, str]
    signal: int | None = None


class Scheduler:
    """One job's part in a sweep.

    Args:
        jobs: how many runs go at once, each in a process of its own. In a launched job every host takes part
            in each run, so they go in turn, in this process.
        share: a name that all the jobs started together have, or None if this job is alone. A row that has
            failed is tried again only under another name, or by a later job that is alone.
    """

    def __init__(
        self, plan: Plan, data: Dataset, folder: SweepFolder, jobs: int = 1, share: str | None = None
    ) -> None:
        self._plan, self._data, self._folder, self._jobs = plan, data, folder, jobs
        self._is_alone, self._launch = not share, share or uuid.uuid4().hex
        self._workers = None if share or process.is_launched() else Workers(jobs)
        if jobs > 1 and not self._workers:
            raise UserError(
                "A launched or shared sweep gives each run all of a job's hosts. Leave --jobs out."
            )
        self._manifest, self._rows = manifest_of(plan), {row.name: row for row in plan.rows}
        self._claims = storage.path(folder.location) / "claims"
        self._ended: dict[str, dict[str, Any]] = {}
        self._finder_is_trained = plan.keyphrase_model is None

    def run(self, report: Callable[[], None]) -> Outcome:
        """One job stays until every row has ended. It calls `report`, and returns the failures."""
        with contextlib.ExitStack() as stack:
            try:
                self._begin(stack)
                if self._workers:
                    with concurrent.futures.ThreadPoolExecutor(self._jobs) as pool:
                        list(pool.map(self._work, [True] * self._jobs))
                else:
                    self._work(to_the_end=self._is_alone)
                if not self._is_alone:
                    if not stack.enter_context(self._claim(_REPORT)) or self._notes(_REPORT).get("reported"):
                        log.info("No row is left for this job. Another reports.")
                        return Outcome({})
                    self._work(to_the_end=True)
            except Stopped:
                return Outcome({}, (self._workers and self._workers.signal) or signal.SIGTERM)
            self._on_first(report)
            if not self._is_alone:
                self._note(_REPORT, reported=True)
            return Outcome(self._on_first(self._folder.failures))

    def _begin(self, stack: contextlib.ExitStack) -> None:
        folder = self._folder
        if self._workers:
            stack.enter_context(self._workers.passing_signals_on())
        else:
            process.start()
        self._on_first(folder.check_is_free)
        self._call("check", check, self._plan, self._data, folder, True)

        def open_folder() -> None:
            if self._is_alone:
                stack.enter_context(run_lock.hold(folder.location))
            folder.write_manifest(self._plan, self._data.name)
            name = "job" if self._is_alone else f"job-{uuid.uuid4().hex[:8]}"
            stack.enter_context(heartbeat_in(folder.heartbeat(name)))
            due = folder.due(self._manifest, self._result)
            finished = sum(self._result(name) != {} for name in due)
            log.info("%d of %d rows are finished already.", finished, len(due))

        self._on_first(open_folder)

    def _on_first(self, action: Callable[[], Any]) -> Any:
        """Asking which host this is would take hold of the accelerator that the workers need."""
        return action() if self._workers else hosts.on_first(action)

    def _call(self, label: str, function: Callable[..., None], *arguments: Any) -> None:
        (self._workers.call if self._workers else call_here)(label, function, *arguments)

    def _result(self, name: str) -> dict[str, Any]:
        """A row's result once it has ended, and until then {}. A failure in an earlier launch is no end."""
        if name not in self._ended:
            result = self._folder.result(name)
            is_lost_trial = result.get("diverged") and name in self._plan.trials
            if "scores" in result or is_lost_trial or result.get("launch") == self._launch:
                self._ended[name] = {
                    key: result[key] for key in result.keys() & {"scores", "compared", "error", "diverged"}
                }
        return self._ended.get(name, {})

    def _open_rows(self) -> list[Row]:
        def names() -> list[str]:
            # A row that ends between these two steps would hide the rows that its result makes due.
            while True:
                ended = len(self._ended)
                found = [
                    name for name in self._folder.due(self._manifest, self._result) if not self._result(name)
                ]
                if len(self._ended) == ended:
                    return found

        return [self._rows[name] for name in self._on_first(names)]

    def _work(self, to_the_end: bool) -> None:
        """A job that finds nothing to claim leaves, and frees its devices. It stays while a trial is open,
        since that will make more rows due."""
        if self._open_rows():
            with contextlib.suppress(UserError):  # Each row that needs it will say so.
                self._train_finder()
        while rows := self._open_rows():
            if not self._take_one(rows):
                if not to_the_end and not any(row.name in self._plan.trials for row in rows):
                    return
                self._wait()

    def _wait(self) -> None:
        if self._workers and self._workers.signal:
            raise Stopped
        time.sleep(POLL_BUCKET_SECONDS if storage.is_remote(self._claims) else POLL_SECONDS)

    def _take_one(self, rows: list[Row]) -> bool:
        """Claims one run of these rows, and finishes the open rows that share it."""
        for run in dict.fromkeys(row.run for row in rows):
            with self._claim(run) as is_mine:
                if is_mine:
                    for row in self._open_rows():
                        if row.run == run:
                            self._finish(row)
                    return True
        return False

    def _finish(self, row: Row) -> None:
        """It can train while the keyphrase model does, but is scored after."""
        try:
            if not self._train_finder():
                self._try(row, train_row)
            while not self._train_finder():
                self._wait()
            self._try(row, train_and_score)
            log.info("%s is finished.", row.name)
        except UserError as error:
            result = {"error": str(error), "diverged": isinstance(error, Diverged), "launch": self._launch}
            if result["diverged"] and row.name in self._plan.trials:
                log.info("The trial %s diverged, and is out.", row.name)
            else:
                log.error("%s failed, and the sweep goes on: %s", row.name, error)
            self._on_first(lambda: self._folder.write_result(row, result))

    def _train_finder(self) -> bool:
        """Whether the keyphrase model is trained. It is False while another job is at it."""
        if self._finder_is_trained or not (finder := self._plan.keyphrase_model):
            return True
        with self._claim(finder.run) as is_mine:
            if not is_mine:
                return False
            notes = self._notes(finder.run)
            if not notes.keys() & {"trained", "error"}:
                try:
                    self._try(finder, train_row)
                    notes = {"trained": True}
                except UserError as error:
                    notes = {"error": f"The keyphrase model failed: {error}"}
                self._note(finder.run, **notes)
        if "error" in notes:
            raise UserError(notes["error"])
        self._finder_is_trained = True
        return True

    def _try(self, row: Row, work: Callable[..., None]) -> None:
        """A try counts as a death until it is known to have ended otherwise."""
        deaths = self._notes(row.run).get("deaths", 0)
        if deaths >= MOST_DEATHS:
            raise UserError(f"{deaths} jobs died while they ran {row.run}. Memory may have run out.")
        self._note(row.run, deaths=deaths + 1)
        try:
            self._call(row.name, work, self._plan, row, self._data, self._folder)
        except Exception as error:
            # The other hosts may be gone, so this waits for none of them.
            is_first = self._workers or hosts.is_first()
            if is_first and (isinstance(error, Stopped | UserError) or is_transient(error)):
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
            yield self._on_first(take)

    def _notes(self, name: str) -> dict[str, Any]:
        """What holders of this claim have written in this launch."""

        def read() -> dict[str, Any]:
            try:
                notes = json.loads((self._claims / name / "notes.json").read_bytes())
            except (FileNotFoundError, ValueError):
                return {}
            return notes if notes.get("launch") == self._launch else {}

        return self._on_first(read)

    def _note(self, name: str, **notes: Any) -> None:
        self._on_first(lambda: self._write_notes(name, notes))

    def _write_notes(self, name: str, notes: dict[str, Any]) -> None:
        storage.write_json(self._claims / name / "notes.json", {"launch": self._launch, **notes})


def call_here(label: str, function: Callable[..., None], *arguments: Any) -> None:
    log.info("[%s]", label)
    try:
        function(*arguments)
    except UserError:
        hosts.recover()
        raise
    except signals.Terminated:
        raise Stopped from None
    finally:
        jax.clear_caches()


def check(plan: Plan, data: Dataset, folder: SweepFolder, on_these_devices: bool = False) -> None:
    """A dry run leaves the devices out, since it may be for other ones."""
    if on_these_devices:
        process.start()
    Preflight(reads_weights=True, is_the_job=on_these_devices).sweep(plan, data, folder.location)
