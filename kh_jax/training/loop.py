"""The training loop: steps, validation, checkpoints, and when to stop."""

import contextlib
import enum
import signal
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from kh_jax.config.sections import Config
from kh_jax.data.batches import PREFETCH, Batches
from kh_jax.devices import hosts, signals
from kh_jax.devices.prefetch import prefetch
from kh_jax.errors import Diverged
from kh_jax.models.interface import Shapes
from kh_jax.training.checkpoint_folder import Progress
from kh_jax.training.checkpoints import Checkpoints
from kh_jax.training.engine import Engine
from kh_jax.training.logs import RunLog
from kh_jax.training.schedules import learning_rate
from kh_jax.training.step import Controls, State, StepMetrics
from kh_jax.training.throughput import Meter
from kh_jax.training.validation import Validation

# When a vote to stop is cast, three steps are still to end: the one in flight, its own, and the one that
# starts before it is read.
_STEPS_TO_STOP = 3
# A shorter run has no curve worth the validations.
_GLANCE_STEPS = 5
_TRACED_STEPS = 3


class Ending(enum.IntEnum):
    """Why a loop returned. Hosts vote with these, and the highest wins."""

    FINISHED = 0
    OUT_OF_PATIENCE = 1
    OUT_OF_TIME = 2
    INTERRUPTED = 3
    TERMINATED = 4


class _Pending(NamedTuple):
    step: int
    rate: float
    wait: float
    shapes: Shapes
    report: StepMetrics
    vote: Any


class Loop:
    """Every host runs this in step. `run_log` is None on all but the first.

    A step's results are read only after the next has been dispatched, so that the devices never wait.
    """

    def __init__(
        self,
        config: Config,
        engine: Engine,
        batches: Batches,
        validation: Validation,
        checkpoints: Checkpoints,
        progress: Progress,
        run_log: RunLog | None,
    ) -> None:
        self.engine, self.batches, self.validation = engine, batches, validation
        self.checkpoints, self.progress, self.run_log = checkpoints, progress, run_log
        self.training, self.schedule = config.training, config.schedule
        self.config = config
        self._own_vote = self._ending = Ending.FINISHED
        self._clock = self._step_seconds = 0.0
        self._saved_at, self._save_is_due = time.monotonic(), False
        self.meter = Meter(engine, batches.array_shapes(range(1))[0])

    def run(self, state: State, until: int, minutes: float | None, profile: int | None = None) -> Ending:
        """Trains up to step `until`. If the run is longer, it pauses there as when its time is up, but
        without a validation, which could change its best checkpoint."""
        steps, training, layout = self.training.steps or 0, self.training, self.engine.layout
        own_rows = layout.own_rows
        remaining = range(self.progress.step, self.progress.step if self._out_of_patience() else until)
        batches = prefetch(
            lambda step: layout.to_devices(self.batches.batch(step, own_rows)), remaining, PREFETCH
        )
        self._clock = time.monotonic()
        deadline = self._clock + 60 * minutes if minutes is not None else float("inf")
        pending, glances = None, self._glances()
        trace = contextlib.ExitStack()
        with self._catching_signals(), contextlib.closing(batches), trace:
            for step in range(remaining.start + 1, remaining.stop + 1):
                if step == profile and self.run_log:
                    trace.enter_context(self.run_log.tracing())
                elif profile and step == profile + _TRACED_STEPS + 1:
                    trace.close()
                asked = time.monotonic()
                batch = next(batches)
                wait = time.monotonic() - asked
                late = asked + (_STEPS_TO_STOP + 1) * self._step_seconds > deadline
                unsaved = (
                    training.save_minutes is not None and asked - self._saved_at > 60 * training.save_minutes
                )
                # The lowest bit asks for a checkpoint.
                vote = 2 * max(self._own_vote, Ending.OUT_OF_TIME * late) + unsaved
                rate = learning_rate(self.config, step - 1) * 0.5**self.progress.halvings
                controls = Controls.at(training.seed, step, rate)
                state, report, vote = self.engine.step(state, batch, controls, int(vote))
                if pending:
                    self._write(self._read(pending))
                pending = _Pending(step, rate, wait, layout.flat_shapes(batch), report, vote)
                if (
                    self._ending
                    or self._save_is_due
                    or step == until
                    or not (step % training.validate_every and step % training.save_every)
                ):
                    self._pause(state, self._read(pending), last=step == steps)
                    pending = None
                    if self._ending:
                        break
                elif step in glances:
                    self._write(self._read(pending) | self.validation.losses(state))
                    pending, self._clock = None, time.monotonic()
            if self.checkpoints.latest_step is None:
                self.checkpoints.save(state, self.progress)
            # Inside the block, since a scheduler may send its signal again during the save.
            self.checkpoints.wait()
        if self.progress.step >= steps:
            return Ending.FINISHED
        return self._ending or (Ending.OUT_OF_PATIENCE if self._out_of_patience() else Ending.OUT_OF_TIME)

    def _glances(self) -> range:
        """A run that would validate only at its end measures the loss after each quarter too, for its curve,
        if that costs little. These steps are not saved, and cannot be the best."""
        steps, examples = self.training.steps or 0, self.validation.examples
        quarter = steps // 4
        is_cheap = 0 < 2 * examples <= quarter * self.training.rows(self.config.features.source_length)
        return (
            range(quarter, 4 * quarter, quarter)
            if is_cheap and quarter >= _GLANCE_STEPS and steps <= self.training.validate_every
            else range(0)
        )

    def _read(self, pending: _Pending) -> dict[str, Any]:
        """Waits for a step, and returns its line of metrics."""
        report, vote = jax.device_get((pending.report, pending.vote))
        self._ending = max(self._ending, Ending(int(vote) // 2))
        self._save_is_due |= bool(vote % 2)
        now, progress = time.monotonic(), self.progress
        seconds, self._clock = now - self._clock, now
        self._step_seconds += (seconds - self._step_seconds) / min(10, self.meter.steps + 1)
        progress.step = pending.step
        progress.skipped += not report.finite
        progress.bad_streak = 0 if report.finite else progress.bad_streak + 1
        if progress.bad_streak >= self.training.max_bad_steps:
            raise Diverged(
                f"The loss or its gradient was not finite for {progress.bad_streak} steps in a row, up to "
                f"step {pending.step}. None of them was applied. Train anew with a lower "
                "Schedule.learning_rate."
            )
        self.checkpoints.check()
        scale = self.schedule.pretrained_scale
        return {
            "step": pending.step,
            "loss": float(report.loss),
            **{name: float(value) for name, value in report.metrics.items()},
            "learning_rate": pending.rate,
            **({} if scale == 1 else {"pretrained_learning_rate": scale * pending.rate}),
            "gradient_norm": float(report.gradient_norm),
            **self.meter.add(pending.shapes, report, seconds, pending.wait),
            "skipped_steps": progress.skipped,
        }

    def _write(self, row: dict[str, Any], samples: Sequence[tuple[str, str]] = ()) -> None:
        if self.run_log:
            self.run_log.write(row, samples)

    def _pause(self, state: State, row: dict[str, Any], last: bool) -> None:
        """Validates if that is due, and saves. A signal leaves no time for a validation of its own."""
        regular = self.progress.step % self.training.validate_every == 0
        samples: list[tuple[str, str]] = []
        if regular or last or self._ending == Ending.OUT_OF_TIME:
            scores, samples = self.validation(state)
            row |= scores
            if self.training.best_metric in row:
                self._note(row, regular)
        elif self.progress.step in self._glances() and not self._ending:
            row |= self.validation.losses(state)
        self._write(row, samples)
        hosts.on_first(lambda: self.run_log.flush() if self.run_log else None)
        self.checkpoints.save(state, self.progress)
        if self._out_of_patience():
            self._ending = max(self._ending, Ending.OUT_OF_PATIENCE)
        self._clock = self._saved_at = time.monotonic()
        self._save_is_due = False

    def _note(self, row: dict[str, Any], regular: bool) -> None:
        progress, loss = self.progress, self.training.best_sign * row[self.training.best_metric]
        if progress.stale_scores and self.training.best_metric in self.validation.decoded_names:
            progress.best_value = progress.plateau_loss = None
        progress.stale_scores = False
        if loss < (float("inf") if progress.best_value is None else progress.best_value):
            progress.best_step, progress.best_value = progress.step, loss
            progress.best_loss = row.get("validation_loss")
        if not regular:
            return
        if loss < (float("inf") if progress.plateau_loss is None else progress.plateau_loss):
            progress.plateau_loss, progress.stalls = loss, 0
        else:
            progress.stalls += 1
            progress.halvings += bool(
                self.schedule.halve_after and progress.stalls % self.schedule.halve_after == 0
            )

    def _out_of_patience(self) -> bool:
        return self.training.patience is not None and self.progress.stalls >= self.training.patience

    def _catching_signals(self) -> contextlib.AbstractContextManager[None]:
        """SIGTERM and a first Ctrl-C ask for a checkpoint. A second Ctrl-C stops at once."""

        def catch(number: int) -> None:
            if number == signal.SIGINT and self._own_vote:
                raise KeyboardInterrupt
            self._own_vote = Ending.TERMINATED if number == signal.SIGTERM else Ending.INTERRUPTED

        return signals.catching(catch)
