"""A run's status.json, which the first host rewrites while it trains, and which `kh-jax status` reads.

A job that is killed cannot say so. It shows as a file that says "running" and has stopped changing.
"""

import contextlib
import json
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from kh_jax import storage
from kh_jax.config.sections import Training
from kh_jax.devices import hosts
from kh_jax.storage.file_names import STATUS
from kh_jax.training.checkpoint_folder import Progress

RUNNING, STOPPED, FAILED, FINISHED = "running", "stopped", "failed", "finished"
# The file is written this many times in the period after which its job counts as dead.
_BEATS = 10
_RECENT_STEPS = 50


class StepSummary:
    """What the rows of metrics.jsonl add up to. The loss and the rates are means over the latest steps."""

    def __init__(self) -> None:
        self.step, self._seconds = 0, 0.0
        self._recent: deque[dict[str, Any]] = deque(maxlen=_RECENT_STEPS)

    def add(self, row: dict[str, Any]) -> None:
        self.step, self._seconds = row["step"], self._seconds + row["seconds"]
        self._recent.append(row)

    def to_json(self) -> dict[str, Any]:
        recent = list(self._recent)
        seconds = sum(row["seconds"] for row in recent)
        losses = [row["loss"] for row in recent if row["loss"] is not None]

        def over_time(name: str) -> float | None:
            if not seconds or any(row.get(name) is None for row in recent):
                return None
            return sum(row[name] * row["seconds"] for row in recent) / seconds

        return {
            "step": self.step,
            "loss": sum(losses) / len(losses) if losses else None,
            **{name: over_time(name) for name in ("examples_per_second", "tokens_per_second", "mfu")},
            "step_seconds": seconds / len(recent) if recent else None,
            "kept_seconds": self._seconds,
        }


def read_status(run: storage.PathLike, tries: int = 3) -> dict[str, Any]:
    """Empty if the run has no such file, or a damaged one."""
    try:
        status = json.loads((storage.path(run) / STATUS).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    except OSError:  # In a bucket, a read fails if the file is replaced while it lasts.
        if tries == 1:
            raise
        return read_status(run, tries - 1)
    return status if isinstance(status, dict) and "state" in status else {}


def heartbeat_in(folder: storage.PathLike) -> "Heartbeat":
    """For work that is no run, such as scoring. It has the folder to itself."""
    storage.path(folder).mkdir(parents=True, exist_ok=True)
    return Heartbeat(folder, lambda: None)


class Heartbeat:
    """Keeps the file current for as long as its block lasts. A failure to write it never stops the run.
    `check_lock` raises if the run is no longer this job's to write."""

    def __init__(self, run: storage.PathLike, check_lock: Callable[[], None]) -> None:
        self._file, self._check_lock, self._before = storage.path(run) / STATUS, check_lock, read_status(run)
        self._summary, self._started, self._first_step = StepSummary(), time.time(), 0
        self._training: Training | None = None
        self._progress = Progress()
        self._done = threading.Event()
        self._beating = threading.Thread(target=self._keep_writing, daemon=True)
        self.add, self.is_finished = self._summary.add, False

    def begin(self, training: Training, progress: Progress) -> None:
        """Call when the run's checkpoint has been restored. `progress` is the one that the loop updates."""
        self._training, self._progress, self._first_step = training, progress, progress.step

    def __enter__(self) -> "Heartbeat":
        self._write(self._status(RUNNING))
        self._beating.start()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        self._done.set()
        self._beating.join()
        if (
            self.is_finished
            and self._before.get("state") == FINISHED
            and self._progress.step == self._first_step
        ):
            self._write(self._before)  # Nothing was left to do, so this was no restart.
        elif isinstance(error, Exception):
            self._write(self._status(FAILED) | {"error": str(error) or repr(error)})
        else:
            self._write(self._status(FINISHED if self.is_finished else STOPPED))

    def _keep_writing(self) -> None:
        while not self._done.wait(hosts.patience_seconds() / _BEATS):
            self._write(self._status(RUNNING))

    def _status(self, state: str) -> dict[str, Any]:
        now, before = time.time(), self._before
        status = {name: value for name, value in before.items() if name != "error"} | {
            "state": state,
            "updated": now,
            "stale_after_seconds": hosts.patience_seconds(),
            "starts": before.get("starts", 0) + 1,
            "job_seconds": before.get("job_seconds", 0) + now - self._started,
        }
        if not (training := self._training):
            return status
        best = self._progress.best_value
        return (
            status
            | self._summary.to_json()
            | {
                "steps": training.steps,
                # The steps up to here were taken by jobs that kept no account of their time.
                "uncounted_steps": before.get("uncounted_steps", self._first_step),
                "best_metric": training.best_metric,
                "best_step": self._progress.best_step,
                "best_score": None if best is None else training.best_sign * best,
            }
        )

    def _write(self, status: dict[str, Any]) -> None:
        with contextlib.suppress(Exception):
            self._check_lock()
            storage.write_json(self._file, status)
