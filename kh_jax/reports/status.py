"""How far a run or a sweep has come, from its folder alone."""

import dataclasses
import re
import statistics
import time
from dataclasses import dataclass
from typing import Any

from kh_jax import storage
from kh_jax.config.sections import Training
from kh_jax.data.cache_store import in_parallel
from kh_jax.storage.file_names import CHECKPOINTS, RUN_CONFIG, RUN_MANIFEST, STATUS
from kh_jax.sweeps.folder import NOT_RUN, SweepFolder
from kh_jax.sweeps.tuning import is_decided
from kh_jax.training.checkpoint_folder import Progress, read_progress, whole_steps
from kh_jax.training.heartbeat import FAILED, FINISHED, RUNNING, STOPPED, StepSummary, read_status
from kh_jax.training.logs import read_metrics

WAITING = "waiting"


@dataclass
class RunStatus:
    """`state` is running, stopped, failed or finished; or waiting, for a sweep's row whose turn has not come.
    What is not known is None. For a run that is not running, `step` is that of its latest checkpoint.

    `goodput` is the share of its jobs' wall time that went into steps that were kept. The rest went into
    starting, compiling, validating and saving, and into steps that a crash undid. Time between jobs, as in a
    queue, does not count. `seconds_left` assumes that steps go on at their latest pace.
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


def is_begun(run: storage.PathLike) -> bool:
    return bool(storage.names_in(run) & {RUN_MANIFEST, STATUS})


def _judged(status: dict[str, Any]) -> dict[str, Any]:
    """A job that says that it runs, and has not said so lately, has failed."""
    silence = time.time() - status.get("updated", 0)
    if status.get("state") != RUNNING or silence <= status["stale_after_seconds"]:
        return status
    return status | {
        "state": FAILED,
        "error": f"Its job has been silent for {silence:,.0f} s, and was probably killed.",
    }


def run_status(run: storage.PathLike) -> RunStatus:
    if not is_begun(run):
        return RunStatus(WAITING)
    found = _judged(read_status(run))
    if RUN_MANIFEST in storage.names_in(run) and (
        found.get("state") not in (RUNNING, FINISHED) or "steps" not in found
    ):
        found |= _as_saved(storage.path(run))
    is_complete = found.get("steps") is not None and found["step"] >= found["steps"]
    found.setdefault("state", FINISHED if is_complete else STOPPED)
    status = RunStatus(**{name: found[name] for name in RunStatus.__dataclass_fields__ if name in found})
    if status.state == FINISHED:
        status.seconds_left = 0
    elif status.steps and status.step_seconds:
        status.seconds_left = (status.steps - status.step) * status.step_seconds
    if "starts" in found:
        status.restarts = found["starts"] - 1
    if status.job_seconds and found.get("uncounted_steps") == 0:
        # A killed job's time is known only up to its last heartbeat.
        status.goodput = found["kept_seconds"] / max(status.job_seconds, found["kept_seconds"])
    return status


def _as_saved(run: Any) -> dict[str, Any]:
    """The run at its latest checkpoint, where it would resume. Reading its config in full would import the
    user's own modules, so three settings are read as text."""
    saved = whole_steps(run / CHECKPOINTS)
    progress = read_progress(run / CHECKPOINTS / str(saved[-1])) if saved else Progress()
    summary = StepSummary()
    for row in read_metrics(run):
        if row["step"] <= progress.step:
            summary.add(row)
    bound = dict(
        re.findall(r"^Training\.(\w+) = ['\"]?(.*?)['\"]?$", (run / RUN_CONFIG).read_text(), re.MULTILINE)
    )
    metric, best = bound.get("best_metric", Training.best_metric), progress.best_value
    mode: Any = bound.get("best_mode", Training.best_mode)
    sign = Training(best_metric=metric, best_mode=mode, decode_examples=1).best_sign
    return summary.to_json() | {
        "step": progress.step,
        "steps": int(bound["steps"]),
        "best_metric": metric,
        "best_step": progress.best_step,
        "best_score": None if best is None else sign * best,
    }


@dataclass
class SweepStatus:
    """`rows` are by name. `seconds_left` is of training alone, with as many runs at a time as there are now.
    A run that has not begun is taken to last as long as the others do on average."""

    state: str
    rows: dict[str, RunStatus]
    seconds_left: float | None


def _seconds_to(run: RunStatus, share: float, usual: float | None) -> float | None:
    """Until it has done this share of its steps. `usual` is the time that a whole run takes."""
    if run.seconds_left is None:
        return usual and usual * share
    return max(0, run.seconds_left - (1 - share) * (run.steps or 0) * (run.step_seconds or 0))


def sweep_status(folder: SweepFolder) -> SweepStatus:
    contents, place = folder.read(), storage.path(folder.location) / "runs"
    results = list({result["name"]: result for result in (*contents.results, *contents.trials)}.values())
    ended = {result["name"] for result in results if "scores" in result}
    ended |= {trial["name"] for trial in contents.trials if is_decided(trial)}
    # A keyphrase model has a run and no row.
    names = sorted({result["run"] for result in results} | storage.names_in(place))
    runs = dict(zip(names, in_parallel(lambda name: run_status(place / name), names), strict=True))
    beating = sorted(storage.names_in(folder.heartbeat()))
    beats = dict(
        zip(beating, in_parallel(lambda n: _judged(read_status(folder.heartbeat(n))), beating), strict=True)
    )
    rows = {}
    for result in results:
        run, scoring = runs[result["run"]], beats.get(result["name"], {})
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
        seconds = 0 if state == FINISHED else _seconds_to(run, result["fraction"], None)
        rows[result["name"]] = dataclasses.replace(run, state=state, error=error, seconds_left=seconds)

    running = sum(run.state == RUNNING for run in runs.values())
    lengths = [run.steps * run.step_seconds for run in runs.values() if run.steps and run.step_seconds]
    usual = statistics.mean(lengths) if lengths else None
    # The share of its steps that each open run has to reach. A trial may pause before its last step.
    shares = {name: 1.0 for name, run in runs.items() if run.state == RUNNING}
    shares |= {result["run"]: result["fraction"] for result in results if result["name"] not in ended}
    left = [_seconds_to(runs[name], share, usual) for name, share in shares.items()]
    known = [seconds for seconds in left if seconds is not None]
    later = (usual or 0) * sum(search.runs_to_come for search in contents.searches.values())
    seconds_left = max([(sum(known) + later) / max(1, running), *known]) if known == left else None
    states = {row.state for row in rows.values()} | {FAILED for s in contents.searches.values() if s.error}
    if states == {FINISHED}:
        state = FINISHED
    else:
        is_alive = running or any(beat.get("state") == RUNNING for beat in beats.values())
        state = RUNNING if is_alive else FAILED if FAILED in states else STOPPED
    return SweepStatus(state, rows, seconds_left)
