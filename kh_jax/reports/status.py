"""Works out the progress of a run or a sweep from the files in its folder, for `kh-jax status`."""

import dataclasses
import re
import statistics
import time
from dataclasses import dataclass
from typing import Any

from kh_jax import storage
from kh_jax.config.sections import Training
from kh_jax.devices.threads import map_in_threads
from kh_jax.storage.file_names import CHECKPOINTS, RUN_CONFIG, RUN_MANIFEST, STATUS
from kh_jax.sweeps.folder import NOT_RUN, SweepFolder
from kh_jax.sweeps.tuning import is_decided
from kh_jax.training.checkpoint_folder import Progress, complete_steps, read_progress
from kh_jax.training.heartbeat import FAILED, FINISHED, RUNNING, STOPPED, StepSummary, read_status
from kh_jax.training.logs import read_metrics

WAITING = "waiting"


@dataclass
class RunStatus:
    """The progress of one run. A field that is not known is None.

    Attributes:
        state: running, stopped, failed or finished; or waiting, for a sweep's row that has not started.
        step: the current step. For a run that is not running, it is the step of the latest checkpoint.
        seconds_left: the time to the last step, at the latest speed.
        goodput: the fraction of the jobs' wall time that went into steps that were kept. The rest went into
            starting, compiling, validating and saving, and into steps that were lost in a crash. Time between
            jobs, as in a queue, does not count.
    """

    state: str
    error: str | None = None
    step: int = 0
    steps: int | None = None
    loss: float | None = None
    best_metric: str | None = None
    best_score: float | None = None
    best_step: int | None = None
    examples_per_second: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    step_seconds: float | None = None
    seconds_left: float | None = None
    restarts: int | None = None
    job_seconds: float | None = None
    goodput: float | None = None


def has_started(run: storage.PathLike) -> bool:
    return bool(storage.names_in(run) & {RUN_MANIFEST, STATUS})


def _failed_if_stale(status: dict[str, Any]) -> dict[str, Any]:
    """Returns the status, marked as failed if it says "running" but its heartbeat is too old."""
    age = time.time() - status.get("updated", 0)
    if status.get("state") != RUNNING or age <= status["stale_after_seconds"]:
        return status
    return status | {
        "state": FAILED,
        "error": f"Its job has been silent for {age:,.0f} s, and was probably killed.",
    }


def run_status(run: storage.PathLike) -> RunStatus:
    if not has_started(run):
        return RunStatus(WAITING)
    stored = _failed_if_stale(read_status(run))
    if RUN_MANIFEST in storage.names_in(run) and (
        stored.get("state") not in (RUNNING, FINISHED) or "steps" not in stored
    ):
        stored |= _status_at_checkpoint(storage.path(run))
    is_complete = stored.get("steps") is not None and stored["step"] >= stored["steps"]
    stored.setdefault("state", FINISHED if is_complete else STOPPED)
    status = RunStatus(**{name: stored[name] for name in RunStatus.__dataclass_fields__ if name in stored})
    if status.state == FINISHED:
        status.seconds_left = 0
    elif status.steps and status.step_seconds:
        status.seconds_left = (status.steps - status.step) * status.step_seconds
    if "starts" in stored:
        status.restarts = stored["starts"] - 1
    # "uncounted_steps" were trained before the run had a status file, so their time is unknown.
    if status.job_seconds and stored.get("uncounted_steps") == 0:
        # A killed job's time is known only up to its last heartbeat.
        status.goodput = stored["kept_seconds"] / max(status.job_seconds, stored["kept_seconds"])
    return status


def _status_at_checkpoint(run: Any) -> dict[str, Any]:
    """Returns the run's status at its latest checkpoint, from which it would resume.

    Loading its config would import the user's modules, so the three settings needed are read from the text.
    """
    saved_steps = complete_steps(run / CHECKPOINTS)
    progress = read_progress(run / CHECKPOINTS / str(saved_steps[-1])) if saved_steps else Progress()
    summary = StepSummary()
    for row in read_metrics(run):
        if row["step"] <= progress.step:
            summary.add(row)
    bindings = dict(
        re.findall(r"^Training\.(\w+) = ['\"]?(.*?)['\"]?$", (run / RUN_CONFIG).read_text(), re.MULTILINE)
    )
    metric, best = bindings.get("best_metric", Training.best_metric), progress.best_value
    mode: Any = bindings.get("best_mode", Training.best_mode)
    sign = Training(best_metric=metric, best_mode=mode, decode_examples=1).best_sign
    return summary.to_json() | {
        "step": progress.step,
        "steps": int(bindings["steps"]),
        "best_metric": metric,
        "best_step": progress.best_step,
        "best_score": None if best is None else sign * best,
    }


@dataclass
class SweepStatus:
    """The progress of a sweep, and of each of its `rows` by name.

    `seconds_left` counts training only. It assumes that as many runs train at once as do now, and that a run
    which has not started will take the average time of the others.
    """

    state: str
    rows: dict[str, RunStatus]
    seconds_left: float | None


def _seconds_to_fraction(run: RunStatus, fraction: float, mean_run_seconds: float | None) -> float | None:
    """Estimates the time until the run has done `fraction` of its steps, or returns None if it cannot."""
    if run.seconds_left is None:
        return None if mean_run_seconds is None else mean_run_seconds * fraction
    return max(0, run.seconds_left - (1 - fraction) * (run.steps or 0) * (run.step_seconds or 0))


def sweep_status(folder: SweepFolder) -> SweepStatus:
    """Returns the progress of a sweep, including the trials of its hyperparameter searches.

    A search runs in stages, each of which trains the best trials further. A trial is decided once it is
    scored or has diverged. The sweep's jobs, and rows that are being scored, have heartbeats of their own.
    """
    contents, runs_folder = folder.read(), storage.path(folder.location) / "runs"
    results = list({result["name"]: result for result in (*contents.results, *contents.trials)}.values())
    ended = {result["name"] for result in results if "scores" in result}
    ended |= {trial["name"] for trial in contents.trials if is_decided(trial)}
    # The folder is listed too, because no result refers to the run that trains the sweep's keyphrase model.
    names = sorted({result["run"] for result in results} | storage.names_in(runs_folder))
    runs = dict(zip(names, map_in_threads(lambda name: run_status(runs_folder / name), names), strict=True))
    heartbeat_names = sorted(storage.names_in(folder.heartbeat()))
    heartbeats = dict(
        zip(
            heartbeat_names,
            map_in_threads(lambda n: _failed_if_stale(read_status(folder.heartbeat(n))), heartbeat_names),
            strict=True,
        )
    )
    rows = {}
    for result in results:
        run, scoring = runs[result["run"]], heartbeats.get(result["name"], {})
        if result["name"] in ended:
            state, error = FINISHED, result.get("error")
        elif RUNNING in (run.state, scoring.get("state")):
            state, error = RUNNING, None
        elif result["error"] != NOT_RUN:
            state, error = FAILED, result["error"]
        elif run.state == FINISHED:
            state, error = scoring.get("state", WAITING), scoring.get("error")
        else:
            state, error = run.state, run.error
        seconds = 0 if state == FINISHED else _seconds_to_fraction(run, result["fraction"], None)
        rows[result["name"]] = dataclasses.replace(run, state=state, error=error, seconds_left=seconds)

    running_count = sum(run.state == RUNNING for run in runs.values())
    run_seconds = [run.steps * run.step_seconds for run in runs.values() if run.steps and run.step_seconds]
    mean_run_seconds = statistics.mean(run_seconds) if run_seconds else None
    # The fraction of its steps that each unfinished run has to reach. A trial may pause before its last step.
    fractions = {name: 1.0 for name, run in runs.items() if run.state == RUNNING}
    fractions |= {result["run"]: result["fraction"] for result in results if result["name"] not in ended}
    estimates = [
        _seconds_to_fraction(runs[name], fraction, mean_run_seconds) for name, fraction in fractions.items()
    ]
    known = [seconds for seconds in estimates if seconds is not None]
    later_stage_seconds = (mean_run_seconds or 0) * sum(
        search.runs_to_come for search in contents.searches.values()
    )
    seconds_left = (
        max([(sum(known) + later_stage_seconds) / max(1, running_count), *known])
        if known == estimates
        else None
    )
    states = {row.state for row in rows.values()} | {FAILED for s in contents.searches.values() if s.error}
    if states == {FINISHED}:
        state = FINISHED
    elif running_count or any(heartbeat.get("state") == RUNNING for heartbeat in heartbeats.values()):
        state = RUNNING
    else:
        state = FAILED if FAILED in states else STOPPED
    return SweepStatus(state, rows, seconds_left)
