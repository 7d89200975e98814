"""A run's status.json, which the first host keeps rewriting during training and `kh-jax status` reads.

A killed job cannot record that it died. It is recognised by a file that says "running" but is no longer being
updated.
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
# A job counts as dead if the file is not updated within the heartbeat timeout. A live job writes it this many
# times in that period.
_WRITES_PER_TIMEOUT = 10
_RECENT_STEPS = 50


class StepSummary:
    """Summarises the rows of metrics.jsonl. The loss and the throughput are means over the latest steps."""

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

        def time_weighted_mean(name: str) -> float | None:
            if not seconds or any(row.get(name) is None for row in recent):
                return None
            return sum(row[name] * row["seconds"] for row in recent) / seconds

        return {
            "step": self.step,
            "loss": sum(losses) / len(losses) if losses else None,
            **{
                name: time_weighted_mean(name) for name in ("examples_per_second", "tokens_per_second", "mfu")
            },
            "step_seconds": seconds / len(recent) if recent else None,
            # The total time of all steps, except those whose work was lost when a job restarted.
            "kept_seconds": self._seconds,
        }


def read_status(run: storage.PathLike, tries: int = 3) -> dict[str, Any]:
    """Returns the contents of status.json, or {} if the file is missing or damaged."""
    try:
        status = json.loads((storage.path(run) / STATUS).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    except OSError:  # In a bucket, a read fails if the file is replaced during the read.
        if tries == 1:
            raise
        return read_status(run, tries - 1)
    return status if isinstance(status, dict) and "state" in status else {}


def heartbeat_in(folder: storage.PathLike) -> "Heartbeat":
    """Returns a heartbeat for work other than training, such as scoring. It takes no lock, so the caller
    must make sure that no other job uses the folder."""
    storage.path(folder).mkdir(parents=True, exist_ok=True)
    return Heartbeat(folder, lambda: None)


class Heartbeat:
    """A context manager that keeps status.json up to date from a background thread.

    A failed write never stops the run. `check_lock` is called before each write, and raises if another job
    has taken over the run.
    """

    def __init__(self, run: storage.PathLike, check_lock: Callable[[], None]) -> None:
        self._file, self._check_lock, self._previous_status = (
            storage.path(run) / STATUS,
            check_lock,
            read_status(run),
        )
        self._summary, self._started, self._first_step = StepSummary(), time.time(), 0
        self._training: Training | None = None
        self._progress = Progress()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self.add, self.is_finished = self._summary.add, False

    def begin(self, training: Training, progress: Progress) -> None:
        """Starts reporting training progress. Call it once the checkpoint is restored, with the `progress`
        object that the training loop updates."""
        self._training, self._progress, self._first_step = training, progress, progress.step

    def __enter__(self) -> "Heartbeat":
        self._write(self._status(RUNNING))
        self._thread.start()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        self._stop.set()
        self._thread.join()
        if (
            self.is_finished
            and self._previous_status.get("state") == FINISHED
            and self._progress.step == self._first_step
        ):
            # The run had already finished, so this job does not count as a restart.
            self._write(self._previous_status)
        elif isinstance(error, Exception):
            self._write(self._status(FAILED) | {"error": str(error) or repr(error)})
        else:
            self._write(self._status(FINISHED if self.is_finished else STOPPED))

    def _keep_writing(self) -> None:
        while not self._stop.wait(hosts.heartbeat_timeout_seconds() / _WRITES_PER_TIMEOUT):
            self._write(self._status(RUNNING))

    def _status(self, state: str) -> dict[str, Any]:
        now, previous = time.time(), self._previous_status
        status = {name: value for name, value in previous.items() if name != "error"} | {
            "state": state,
            "updated": now,
            "stale_after_seconds": hosts.heartbeat_timeout_seconds(),
            "starts": previous.get("starts", 0) + 1,
            "job_seconds": previous.get("job_seconds", 0) + now - self._started,
        }
        if not (training := self._training):
            return status
        # `best_value` is negated for a metric where higher is better. Multiplying by `best_sign` undoes that.
        best = self._progress.best_value
        return (
            status
            | self._summary.to_json()
            | {
                "steps": training.steps,
                # The number of steps that were trained before the run had a status file, whose time is not in
                # "job_seconds".
                "uncounted_steps": previous.get("uncounted_steps", self._first_step),
                "best_metric": training.best_metric,
                "best_step": self._progress.best_step,
                "best_score": None if best is None else training.best_sign * best,
            }
        )

    def _write(self, status: dict[str, Any]) -> None:
        with contextlib.suppress(Exception):
            self._check_lock()
            storage.write_json(self._file, status)
