"""The training loop: it runs steps, validates, saves checkpoints, and decides when to stop.

All hosts must stop or save at the same step, although a signal or a deadline may reach only one of them. So
each host passes an integer vote to the train step, which returns the maximum over all hosts. A vote is twice
the `StopReason`, plus 1 if the host asks for a checkpoint.
"""

import contextlib
import enum
import signal
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from kh_jax.config.sections import Config
from kh_jax.data.batches import PREFETCH_BATCHES, Batches
from kh_jax.devices import hosts, signals
from kh_jax.devices.threads import prefetch
from kh_jax.errors import Diverged
from kh_jax.models.interface import Shapes
from kh_jax.training.checkpoint_folder import Progress
from kh_jax.training.checkpoints import Checkpoints
from kh_jax.training.engine import Engine
from kh_jax.training.logs import RunLog
from kh_jax.training.schedules import learning_rate
from kh_jax.training.step import State, StepMetrics, StepScalars
from kh_jax.training.throughput import ThroughputMeter
from kh_jax.training.validation import Validation

# After a host votes to stop, three steps still finish: the one in flight, the one that carries the vote, and
# the one that is dispatched before the vote is read.
_STEPS_TO_STOP = 3
# With fewer steps than this between them, intermediate evaluations are not worth their cost.
_MIN_INTERMEDIATE_EVAL_INTERVAL = 5
_TRACED_STEPS = 3


class StopReason(enum.IntEnum):
    """Why the training loop returned. If the hosts have different reasons, the highest applies. As a vote,
    `FINISHED` means that the host does not ask to stop."""

    FINISHED = 0
    EARLY_STOPPING = 1
    PAUSED = 2
    INTERRUPTED = 3
    TERMINATED = 4


class _PendingStep(NamedTuple):
    """A step that has been dispatched, and whose results have not been read from the devices yet."""

    step: int
    learning_rate: float
    input_wait_seconds: float
    shapes: Shapes
    step_metrics: StepMetrics
    vote: Any


class Loop:
    """The training loop, which all hosts run in lockstep. `run_log` is None on all hosts but the first.

    A step's results are read only after the next step has been dispatched, so that the devices never wait.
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
        self._local_stop_reason = self._stop_reason = StopReason.FINISHED
        self._step_start = self._step_seconds = 0.0
        self._saved_at, self._save_is_due = time.monotonic(), False
        self.meter = ThroughputMeter(engine, batches.array_shapes(range(1))[0])

    def run(self, state: State, until: int, minutes: float | None, profile: int | None = None) -> StopReason:
        """Trains up to step `until`, and returns why it stopped.

        Args:
            until: if this is before the run's last step, the loop saves there and returns `PAUSED`. It
                adds no validation there, since that could change the run's best checkpoint.
            minutes: the time limit, or None for no limit.
            profile: the step at which a profiler trace starts, or None for no trace.
        """
        steps, training, layout = self.training.steps or 0, self.training, self.engine.layout
        remaining = range(self.progress.step, self.progress.step if self._out_of_patience() else until)
        batches = prefetch(
            lambda step: layout.to_devices(self.batches.batch(step, layout.local_rows)),
            remaining,
            PREFETCH_BATCHES,
        )
        self._step_start = time.monotonic()
        deadline = self._step_start + 60 * minutes if minutes is not None else float("inf")
        pending, intermediate_eval_steps = None, self._intermediate_eval_steps()
        trace = contextlib.ExitStack()
        with self._handling_signals(), contextlib.closing(batches), trace:
            for step in range(remaining.start + 1, remaining.stop + 1):
                if step == profile and self.run_log:
                    trace.enter_context(self.run_log.tracing())
                elif profile and step == profile + _TRACED_STEPS + 1:
                    trace.close()
                wait_start = time.monotonic()
                batch = next(batches)
                wait = time.monotonic() - wait_start
                vote = self._vote(wait_start, deadline)
                rate = learning_rate(self.config, step - 1) * 0.5**self.progress.halvings
                scalars = StepScalars.at(training.seed, step, rate)
                state, step_metrics, vote = self.engine.step(state, batch, scalars, vote)
                if pending:
                    self._write(self._read(pending))
                pending = _PendingStep(step, rate, wait, layout.flat_shapes(batch), step_metrics, vote)
                if (
                    self._stop_reason
                    or self._save_is_due
                    or step == until
                    or step % training.validate_every == 0
                    or step % training.save_every == 0
                ):
                    self._validate_and_save(state, self._read(pending), last=step == steps)
                    pending = None
                    if self._stop_reason:
                        break
                elif step in intermediate_eval_steps:
                    self._write(self._read(pending) | self.validation.losses(state))
                    pending, self._step_start = None, time.monotonic()
            if self.checkpoints.latest_step is None:
                self.checkpoints.save(state, self.progress)
            # Wait while the signal handlers are still installed, since a scheduler may send its signal again
            # during the save.
            self.checkpoints.wait()
        if self.progress.step >= steps:
            return StopReason.FINISHED
        return self._stop_reason or (
            StopReason.EARLY_STOPPING if self._out_of_patience() else StopReason.PAUSED
        )

    def _vote(self, now: float, deadline: float) -> int:
        """Returns this host's vote for the next step, encoded as the module's docstring describes."""
        reason, save_minutes = self._local_stop_reason, self.training.save_minutes
        if now + (_STEPS_TO_STOP + 1) * self._step_seconds > deadline:
            reason = max(reason, StopReason.PAUSED)
        wants_save = save_minutes is not None and now - self._saved_at > 60 * save_minutes
        return 2 * reason + (1 if wants_save else 0)

    def _intermediate_eval_steps(self) -> range:
        """Returns the extra steps at which to measure the validation loss.

        A run that would validate only at its end also measures the loss after each quarter, if that is cheap,
        so that it has a learning curve. These evaluations save no checkpoint, and cannot be the best step.
        """
        steps, examples = self.training.steps or 0, self.validation.examples
        quarter = steps // 4
        is_cheap = 0 < 2 * examples <= quarter * self.training.rows(self.config.features.source_length)
        return (
            range(quarter, 4 * quarter, quarter)
            if is_cheap
            and quarter >= _MIN_INTERMEDIATE_EVAL_INTERVAL
            and steps <= self.training.validate_every
            else range(0)
        )

    def _read(self, pending: _PendingStep) -> dict[str, Any]:
        """Waits for a dispatched step, applies its vote, updates `progress`, and returns its row of
        metrics."""
        step_metrics, vote = jax.device_get((pending.step_metrics, pending.vote))
        self._stop_reason = max(self._stop_reason, StopReason(int(vote) // 2))
        self._save_is_due |= bool(vote % 2)
        now, progress = time.monotonic(), self.progress
        seconds, self._step_start = now - self._step_start, now
        self._step_seconds += (seconds - self._step_seconds) / min(10, self.meter.steps + 1)
        progress.step = pending.step
        progress.skipped += 0 if step_metrics.finite else 1
        progress.bad_streak = 0 if step_metrics.finite else progress.bad_streak + 1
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
            "loss": float(step_metrics.loss),
            **{name: float(value) for name, value in step_metrics.metrics.items()},
            "learning_rate": pending.learning_rate,
            **({} if scale == 1 else {"pretrained_learning_rate": scale * pending.learning_rate}),
            "gradient_norm": float(step_metrics.gradient_norm),
            **self.meter.add(pending.shapes, step_metrics, seconds, pending.input_wait_seconds),
            "skipped_steps": progress.skipped,
        }

    def _write(self, row: dict[str, Any], samples: Sequence[tuple[str, str]] = ()) -> None:
        if self.run_log:
            self.run_log.write(row, samples)

    def _validate_and_save(self, state: State, row: dict[str, Any], last: bool) -> None:
        """Validates if that is due, and saves a checkpoint. Running out of time adds a validation, but a
        signal does not, since the process may be killed soon."""
        regular = self.progress.step % self.training.validate_every == 0
        samples: list[tuple[str, str]] = []
        if regular or last or self._stop_reason == StopReason.PAUSED:
            scores, samples = self.validation(state)
            row |= scores
            if self.training.best_metric in row:
                self._update_best(row, regular)
        elif self.progress.step in self._intermediate_eval_steps() and not self._stop_reason:
            row |= self.validation.losses(state)
        self._write(row, samples)
        hosts.on_first(lambda: self.run_log.flush() if self.run_log else None)
        self.checkpoints.save(state, self.progress)
        if self._out_of_patience():
            self._stop_reason = max(self._stop_reason, StopReason.EARLY_STOPPING)
        self._step_start = self._saved_at = time.monotonic()
        self._save_is_due = False

    def _update_best(self, row: dict[str, Any], regular: bool) -> None:
        """Updates the best step from a validation's metrics. A `regular` validation, at a multiple of
        `Training.validate_every`, also counts towards early stopping and halving the learning rate."""
        progress, value = self.progress, self.training.best_sign * row[self.training.best_metric]
        # `stale_scores` marks a checkpoint in an older format, whose validation headlines were decoded with
        # the reference headline's keyphrase. That leak makes their scores too high to compare with new ones.
        if progress.stale_scores and self.training.best_metric in self.validation.decoded_names:
            progress.best_value = progress.plateau_loss = None
        progress.stale_scores = False
        if value < (float("inf") if progress.best_value is None else progress.best_value):
            progress.best_step, progress.best_value = progress.step, value
            progress.best_loss = row.get("validation_loss")
        if not regular:
            return
        # `plateau_loss` is the best `value` of the regular validations, and `stalls` counts those since then.
        if value < (float("inf") if progress.plateau_loss is None else progress.plateau_loss):
            progress.plateau_loss, progress.stalls = value, 0
        else:
            progress.stalls += 1
            if self.schedule.halve_after and progress.stalls % self.schedule.halve_after == 0:
                progress.halvings += 1

    def _out_of_patience(self) -> bool:
        return self.training.patience is not None and self.progress.stalls >= self.training.patience

    def _handling_signals(self) -> contextlib.AbstractContextManager[None]:
        """In the block, SIGTERM or a first Ctrl-C makes the loop save and stop. A second Ctrl-C stops at
        once."""

        def handle(number: int) -> None:
            if number == signal.SIGINT and self._local_stop_reason:
                raise KeyboardInterrupt
            self._local_stop_reason = (
                StopReason.TERMINATED if number == signal.SIGTERM else StopReason.INTERRUPTED
            )

        return signals.call_on_signal(handle)
