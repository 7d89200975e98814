"""Trains and scores the rows of a sweep that are not finished."""

import concurrent.futures
import contextlib
import functools
import logging
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from kh_jax import signals
from kh_jax.config.sweeps import Plan, Row
from kh_jax.data.dataset import Dataset
from kh_jax.devices import hosts, process
from kh_jax.errors import UserError
from kh_jax.experiments.preflight import Preflight
from kh_jax.experiments.sweep_folder import SweepFolder
from kh_jax.experiments.sweep_rows import train_and_score, train_row
from kh_jax.experiments.workers import Stopped, Workers
from kh_jax.training import run_lock
from kh_jax.training.heartbeat import heartbeat_in

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """The rows that failed, with why, and the signal that ended the sweep early."""

    failed: dict[str, str]
    signal: int | None


def run_sweep(plan: Plan, data: Dataset, out: str, jobs: int = 1) -> Outcome:
    """`jobs` runs go at once, each in its own process. In a launched job, every host takes part in each run,
    so they go in turn, in this process."""
    folder, workers, launched = SweepFolder(out), Workers(jobs), process.is_launched()
    if launched and jobs > 1:
        raise UserError("A launched sweep gives each run all its hosts. Leave --jobs out.")
    if launched:
        process.start()
    # Asking which host this is would take hold of the accelerator that the workers need.
    on_first: Callable[[Callable[[], Any]], Any] = hosts.on_first if launched else lambda action: action()
    call = call_here if launched else workers.call
    failed: dict[str, str] = {}

    def finish(rows: list[Row], finder: concurrent.futures.Future | None) -> None:
        """The rows share a run. It can train while the keyphrase model does, but is scored after."""
        for row in rows:
            try:
                if finder and plan.keyphrase_model and not finder.done():
                    call(row.run, train_row, plan, row, data, folder)
                if finder:
                    finder.result()
                call(row.name, train_and_score, plan, row, data, folder)
                log.info("%s is finished.", row.name)
            except UserError as error:
                failed[row.name] = str(error)
                log.error("%s failed, and the sweep goes on: %s", row.name, error)
                on_first(functools.partial(folder.write_result, row, {"error": str(error)}))

    with contextlib.ExitStack() as stack:
        on_first(folder.check_is_free)
        try:
            if not launched:
                stack.enter_context(workers.passing_signals_on())
            call("check", check, plan, data, folder, True)
            on_first(lambda: bool(stack.enter_context(run_lock.hold(out))))
            on_first(lambda: folder.write_manifest(plan, data.name))
            on_first(lambda: bool(stack.enter_context(heartbeat_in(folder.heartbeat("job")))))
            by_run: dict[str, list[Row]] = {}
            finished = on_first(lambda: [folder.is_finished(row) for row in plan.rows])
            for row, done in zip(plan.rows, finished, strict=True):
                if not done:
                    by_run.setdefault(row.run, []).append(row)
            log.info("%d of %d rows are finished already.", sum(finished), len(plan.rows))

            def train_finder() -> None:
                if plan.keyphrase_model and by_run:
                    call(plan.keyphrase_model.run, train_row, plan, plan.keyphrase_model, data, folder)

            if launched:
                train_finder()
                for rows in by_run.values():
                    finish(rows, None)
            else:
                with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
                    finder = pool.submit(train_finder)
                    list(pool.map(lambda rows: finish(rows, finder), by_run.values()))
        except Stopped:
            return Outcome(failed, workers.signal or signal.SIGTERM)
    return Outcome(failed, None)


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
