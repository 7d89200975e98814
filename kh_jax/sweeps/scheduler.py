"""Trains and scores the unfinished rows of a sweep.

A row is one training run, scored in one way, so rows that differ only in decoding share a run. A trial is a
row of a hyperparameter search, and its result decides which further rows are due to run. A sweep may also
train one keyphrase model, which supplies the keyphrases with which its rows are scored.

Rows are distributed in the same way between the processes of `--jobs` and between the jobs of `launch
--parallel`: whichever is idle claims a run by taking a lock in the sweep's folder. A lock does not outlive
its holder, so the run of a job that died is claimed again, and resumes from its last checkpoint.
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
from kh_jax.storage.locks import LockHeld
from kh_jax.sweeps.folder import SweepFolder, manifest_of
from kh_jax.sweeps.preflight import Preflight
from kh_jax.sweeps.rows import train_and_score, train_row
from kh_jax.sweeps.workers import Stopped, Workers
from kh_jax.training import run_lock
from kh_jax.training.heartbeat import heartbeat_in

POLL_SECONDS = 0.5
POLL_BUCKET_SECONDS = 5.0
# A run is abandoned once this many jobs have died while running it. Otherwise it could kill every job.
MAX_CRASHES = 3
# The job that holds this claim waits for the last row, and writes the report.
_REPORT_CLAIM = "report"

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """The error of each failed row, by name, and the signal that ended the sweep early, if any."""

    failed: dict[str, str]
    signal: int | None = None


class Scheduler:
    """Runs one job's share of a sweep.

    Args:
        jobs: the value of `--jobs`: how many worker processes this one job uses, each training one run. In a
            launched job all hosts take part in each run, so runs train one after another, in this process.
        share: an id common to all jobs that were launched together, or None if this job is the only one. A
            failed row is retried only by a later launch: one with another id, or a job that runs alone.
    """

    def __init__(
        self, plan: Plan, data: Dataset, folder: SweepFolder, jobs: int = 1, share: str | None = None
    ) -> None:
        self._plan, self._data, self._folder, self._jobs = plan, data, folder, jobs
        self._is_alone, self._launch_id = not share, share or uuid.uuid4().hex
        self._workers = None if share or process.is_launched() else Workers(jobs)
        if jobs > 1 and not self._workers:
            raise UserError(
                "A launched or shared sweep gives each run all of a job's hosts. Leave --jobs out."
            )
        self._call: Callable[..., None] = self._workers.call if self._workers else call_here
        self._manifest, self._rows = manifest_of(plan), {row.name: row for row in plan.rows}
        self._claims = storage.path(folder.location) / "claims"
        self._final_results: dict[str, dict[str, Any]] = {}
        self._keyphrase_model_is_trained = False

    def run(self, report: Callable[[], None]) -> Outcome:
        """Runs rows until none is left for this job.

        Exactly one job stays until every row has ended. That job calls `report`, and returns the failures.
        """
        with contextlib.ExitStack() as stack:
            try:
                self._set_up(stack)
                if self._workers:
                    with concurrent.futures.ThreadPoolExecutor(self._jobs) as pool:
                        list(pool.map(self._work, [True] * self._jobs))
                else:
                    self._work(until_all_end=self._is_alone)
                if not self._is_alone:
                    if not stack.enter_context(self._claim(_REPORT_CLAIM)) or self._read_notes(
                        _REPORT_CLAIM
                    ).get("reported"):
                        log.info("No row is left for this job. Another job writes the report.")
                        return Outcome({})
                    self._work(until_all_end=True)
            except Stopped:
                received = self._workers.signal if self._workers else None
                return Outcome({}, received or signal.SIGTERM)
            self._on_first(report)
            if not self._is_alone:
                self._set_notes(_REPORT_CLAIM, reported=True)
            return Outcome(self._on_first(self._folder.failures))

    def _set_up(self, stack: contextlib.ExitStack) -> None:
        folder = self._folder
        if self._workers:
            stack.enter_context(self._workers.forwarding_signals())
        else:
            process.start()
        self._on_first(folder.check_is_free)
        # True is `on_these_devices`: the checks include this job's devices.
        self._call("check", check, self._plan, self._data, folder, True)

        def open_folder() -> None:
            if self._is_alone:
                stack.enter_context(run_lock.hold(folder.location))
            folder.write_manifest(self._plan, self._data.name)
            name = "job" if self._is_alone else f"job-{uuid.uuid4().hex[:8]}"
            stack.enter_context(heartbeat_in(folder.heartbeat(name)))
            due = folder.due(self._manifest, self._final_result)
            finished = sum(self._final_result(name) != {} for name in due)
            log.info("%d of %d rows are finished already.", finished, len(due))

        self._on_first(open_folder)

    def _on_first(self, action: Callable[[], Any]) -> Any:
        """Runs `action` on the first host, and returns its result on every host.

        With worker processes it is called directly: asking JAX for the host's index would take hold of the
        accelerator, which the workers need.
        """
        return action() if self._workers else hosts.on_first(action)

    def _final_result(self, name: str) -> dict[str, Any]:
        """Returns a row's result once it has ended, and {} until then.

        A row that failed in an earlier launch has not ended, since this launch retries it.
        """
        if name not in self._final_results:
            result = self._folder.result(name)
            is_diverged_trial = result.get("diverged") and name in self._plan.trials
            if "scores" in result or is_diverged_trial or result.get("launch") == self._launch_id:
                self._final_results[name] = {
                    key: result[key] for key in result.keys() & {"scores", "compared", "error", "diverged"}
                }
        return self._final_results.get(name, {})

    def _pending_rows(self) -> list[Row]:
        def names() -> list[str]:
            # A row may end after `due` has looked at it, and its result can make further rows due. So the
            # listing is repeated until no row ends during it.
            while True:
                ended_before = len(self._final_results)
                pending = [
                    name
                    for name in self._folder.due(self._manifest, self._final_result)
                    if not self._final_result(name)
                ]
                if len(self._final_results) == ended_before:
                    return pending

        return [self._rows[name] for name in self._on_first(names)]

    def _work(self, until_all_end: bool) -> None:
        """Claims and runs rows until all have ended.

        Without `until_all_end`, it returns as soon as there is nothing to claim, so that the job can free its
        devices. It still waits while a trial is pending, since the trial's result will make more rows due.
        """
        if self._pending_rows():
            with contextlib.suppress(UserError):  # Each row that needs the model reports the error.
                self._ensure_keyphrase_model()
        while rows := self._pending_rows():
            if not self._claim_and_run(rows):
                if not until_all_end and not any(row.name in self._plan.trials for row in rows):
                    return
                self._wait()

    def _wait(self) -> None:
        if self._workers and self._workers.signal:
            raise Stopped
        time.sleep(POLL_BUCKET_SECONDS if storage.is_remote(self._claims) else POLL_SECONDS)

    def _claim_and_run(self, rows: list[Row]) -> bool:
        """Claims the run of one of these rows, and runs its pending rows. Returns whether a run was free."""
        for run in dict.fromkeys(row.run for row in rows):
            with self._claim(run) as claimed:
                if claimed:
                    for row in self._pending_rows():
                        if row.run == run:
                            self._run_row(row)
                    return True
        return False

    def _run_row(self, row: Row) -> None:
        """Trains and scores a row, or records its failure.

        The row can train while another job trains the keyphrase model, but scoring waits for that model.
        """
        try:
            if not self._ensure_keyphrase_model():
                self._call_counting_crashes(row, train_row)
            while not self._ensure_keyphrase_model():
                self._wait()
            self._call_counting_crashes(row, train_and_score)
            log.info("%s is finished.", row.name)
        except UserError as error:
            result = {"error": str(error), "diverged": isinstance(error, Diverged), "launch": self._launch_id}
            if result["diverged"] and row.name in self._plan.trials:
                log.info("The trial %s diverged, and is out.", row.name)
            else:
                log.error("%s failed, and the sweep goes on: %s", row.name, error)
            self._on_first(lambda: self._folder.write_result(row, result))

    def _ensure_keyphrase_model(self) -> bool:
        """Trains the sweep's keyphrase model if that is needed. Returns False while another job trains it."""
        if self._keyphrase_model_is_trained or not (row := self._plan.keyphrase_model):
            return True
        with self._claim(row.run) as claimed:
            if not claimed:
                return False
            notes = self._read_notes(row.run)
            if not notes.keys() & {"trained", "error"}:
                try:
                    self._call_counting_crashes(row, train_row)
                    notes = {"trained": True}
                except UserError as error:
                    notes = {"error": f"The keyphrase model failed: {error}"}
                self._set_notes(row.run, **notes)
        if "error" in notes:
            raise UserError(notes["error"])
        self._keyphrase_model_is_trained = True
        return True

    def _call_counting_crashes(self, row: Row, work: Callable[..., None]) -> None:
        """Calls `work` on the row, unless too many jobs have died on its run.

        A job that dies cannot record that. So the count goes up before the call, and is restored when the
        call returns, is stopped, or raises a user error or a transient one.
        """
        deaths = self._read_notes(row.run).get("deaths", 0)
        if deaths >= MAX_CRASHES:
            raise UserError(f"{deaths} jobs died while they ran {row.run}. Memory may have run out.")
        self._set_notes(row.run, deaths=deaths + 1)
        try:
            self._call(row.name, work, self._plan, row, self._data, self._folder)
        except Exception as error:
            # The other hosts may have died, so this avoids `_on_first`, which waits for them.
            is_first = self._workers or hosts.is_first()
            if is_first and (isinstance(error, Stopped | UserError) or is_transient(error)):
                self._write_notes(row.run, {"deaths": deaths})
            raise
        self._set_notes(row.run, deaths=deaths)

    @contextlib.contextmanager
    def _claim(self, name: str) -> Iterator[bool]:
        """Tries to lock `name` for the block, without waiting, and yields whether it got the lock."""

        def take() -> bool:
            try:
                stack.enter_context(run_lock.hold(self._claims / name, wait=False))
            except LockHeld:
                return False
            return True

        with contextlib.ExitStack() as stack:
            yield self._on_first(take)

    def _read_notes(self, name: str) -> dict[str, Any]:
        """Returns what holders of the claim `name` have recorded in this launch, such as its crash count."""

        def read() -> dict[str, Any]:
            try:
                notes = json.loads((self._claims / name / "notes.json").read_bytes())
            except (FileNotFoundError, ValueError):
                return {}
            return notes if notes.get("launch") == self._launch_id else {}

        return self._on_first(read)

    def _set_notes(self, name: str, **notes: Any) -> None:
        self._on_first(lambda: self._write_notes(name, notes))

    def _write_notes(self, name: str, notes: dict[str, Any]) -> None:
        storage.write_json(self._claims / name / "notes.json", {"launch": self._launch_id, **notes})


def call_here(label: str, function: Callable[..., None], *arguments: Any) -> None:
    """Calls `function` in this process, as `Workers.call` does in a new one."""
    log.info("[%s]", label)
    try:
        function(*arguments)
    except UserError:
        # In a multi-host job, the error has scheduled the process's exit, but the sweep should go on.
        hosts.cancel_exit()
        raise
    except signals.Terminated:
        raise Stopped from None
    finally:
        jax.clear_caches()


def check(plan: Plan, data: Dataset, folder: SweepFolder, on_these_devices: bool = False) -> None:
    """Runs the sweep's preflight checks. A dry run skips the devices, since the real job may have others."""
    if on_these_devices:
        process.start()
    Preflight(reads_weights=True, is_the_job=on_these_devices).sweep(plan, data, folder.location)
