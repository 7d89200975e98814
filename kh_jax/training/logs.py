"""Writes a run's metrics to metrics.jsonl, TensorBoard, a progress bar and, optionally, Weights & Biases.
Only the first host does this."""

import contextlib
import importlib
import json
import logging
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import tqdm

from kh_jax import storage
from kh_jax.config.sections import Config
from kh_jax.text.escaping import for_markdown
from kh_jax.training.wandb_log import WandbLog

METRICS = "metrics.jsonl"
EVENTS = "tensorboard"
_SECONDS_BETWEEN_LINES = 15

log = logging.getLogger(__name__)


class RunLog:
    """The metric writers of one run.

    An object store cannot append to a file, so for a remote run the files grow in a local folder and `flush`
    uploads them.

    Args:
        steps_done: the number of steps already trained. Rows of later steps were written after the last
            checkpoint. They are dropped, because those steps will be trained again.
        check_lock: raises if another job has taken over the run.
        on_row: called with each row that is kept from earlier jobs, and then with each new row.
    """

    def __init__(
        self,
        run: storage.PathLike,
        steps_done: int,
        config: Config,
        check_lock: Callable[[], None],
        on_row: Callable[[dict[str, Any]], None],
    ) -> None:
        self._check_lock, steps = check_lock, config.training.steps or 0
        self._run, self._steps, self._events_every = storage.path(run), steps, config.training.log_every
        self._is_remote = storage.is_remote(run)
        self._local_folder = Path(
            tempfile.mkdtemp(dir=storage.cache_folder("staging")) if self._is_remote else self._run
        )
        self._on_row, kept = on_row, []
        for row in read_metrics(run):
            if row["step"] <= steps_done:
                kept.append(json.dumps(row) + "\n")
                on_row(row)
        storage.write_text(self._local_folder / METRICS, "".join(kept))
        self._file = (self._local_folder / METRICS).open("a", buffering=1)
        self._events = _import_tensorboardx().SummaryWriter(
            str(self._local_folder / EVENTS), purge_step=steps_done + 1
        )
        self._wandb = WandbLog(run, config) if config.training.wandb_project else None
        # Without a terminal there is no progress bar, and `write` logs a line periodically instead.
        self._bar = tqdm.tqdm(
            total=steps, initial=steps_done, unit="step", dynamic_ncols=True, disable=not sys.stderr.isatty()
        )
        self._last_line_time = time.monotonic()
        self._moving_averages: dict[str, float] = {}
        self._uploaded_sizes: dict[Path, int] = {}

    def write(self, row: dict[str, Any], samples: Sequence[tuple[str, str]] = ()) -> None:
        """Logs one step's metrics. `samples` are pairs of a reference and the model's output."""
        row = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._file.write(json.dumps(row) + "\n")
        self._on_row(row)
        step = row["step"]
        validation_metrics = {
            name: x for name, x in row.items() if name.startswith("validation_") and x is not None
        }
        if validation_metrics or step % self._events_every == 0:
            for name, value in row.items():
                if name != "step" and value is not None:
                    self._events.add_scalar(name, value, step)
            if samples:
                lines = (f"{for_markdown(reference)} | {for_markdown(text)}" for reference, text in samples)
                self._events.add_text("samples", "\n".join(["Reference | Model", "---|---", *lines]), step)
            if self._wandb:
                self._wandb.write(row, samples)

        for name in ("loss", "seconds", "examples"):
            if row[name] is not None:
                self._moving_averages[name] = (
                    0.9 * self._moving_averages.get(name, row[name]) + 0.1 * row[name]
                )
        seconds = self._moving_averages["seconds"]
        rate = self._moving_averages["examples"] / seconds
        status = f"loss {self._moving_averages.get('loss', math.nan):.3f}, {rate:.1f} examples/s"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if self._bar.disable and time.monotonic() - self._last_line_time > _SECONDS_BETWEEN_LINES:
            self._last_line_time = time.monotonic()
            time_left = tqdm.tqdm.format_interval(seconds * (self._steps - step))
            log.info("Step %d of %d: %s, %s left", step, self._steps, status, time_left)
        if validation_metrics:
            self._bar.clear()
            scores = (
                f"{name.removeprefix('validation_')} {value:.3f}"
                for name, value in validation_metrics.items()
            )
            log.info("Step %d: validation %s", step, ", ".join(scores))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Records a profiler trace of the block, for TensorBoard."""
        with jax.profiler.trace(self._local_folder / EVENTS):
            yield
        log.info("The profiler's trace is under %s.", self._run / EVENTS / "plugins" / "profile")

    def flush(self) -> None:
        """Makes the logs durable. It is called before each save, so no checkpoint is ahead of its metrics."""
        self._check_lock()
        os.fsync(self._file.fileno())
        self._events.flush()
        if self._is_remote:
            for file in filter(Path.is_file, self._local_folder.rglob("*")):
                # Logs are only appended to, so a file of the same size has not changed.
                if self._uploaded_sizes.get(file) != (size := file.stat().st_size):
                    storage.copy_file(file, self._run / file.relative_to(self._local_folder))
                    self._uploaded_sizes[file] = size

    def close(self) -> None:
        self._bar.close()
        self._events.close()
        try:
            self.flush()
        finally:
            if self._wandb:
                self._wandb.close()
            self._file.close()
            if self._is_remote:
                shutil.rmtree(self._local_folder)


def _import_tensorboardx() -> Any:
    """Imports tensorboardX with PyTorch hidden. It would otherwise spend seconds importing PyTorch, only to
    name a type."""
    hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        return importlib.import_module("tensorboardX")
    finally:
        if hidden:
            del sys.modules["torch"]


def read_metrics(run: storage.PathLike) -> Iterator[dict[str, Any]]:
    """Yields the rows of metrics.jsonl. It skips partial or garbled lines, which a power failure can
    leave."""
    file = storage.path(run) / METRICS
    for line in file.read_bytes().split(b"\n")[:-1] if METRICS in storage.names_in(run) else []:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and "step" in row:
            yield row
