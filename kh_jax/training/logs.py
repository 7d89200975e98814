"""A run's metrics.jsonl, TensorBoard events, progress bar and, if asked for, Weights & Biases. One host
writes them."""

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
    """Lines past `first_step` were written after the last checkpoint. They are dropped, and will come again.

    An object store cannot append, so its files grow in a local folder and `flush` uploads them.
    `check_lock` raises if the run is no longer this job's to write. `on_row` is given each row that counts,
    from the run's first step on.
    """

    def __init__(
        self,
        run: storage.PathLike,
        first_step: int,
        config: Config,
        check_lock: Callable[[], None],
        on_row: Callable[[dict[str, Any]], None],
    ) -> None:
        self._check_lock, steps = check_lock, config.training.steps or 0
        self._run, self._steps, self._events_every = storage.path(run), steps, config.training.log_every
        self._remote = storage.is_remote(run)
        self._local = Path(
            tempfile.mkdtemp(dir=storage.cache_folder("staging")) if self._remote else self._run
        )
        self._on_row, kept = on_row, []
        for row in read_metrics(run):
            if row["step"] <= first_step:
                kept.append(json.dumps(row) + "\n")
                on_row(row)
        storage.write_text(self._local / METRICS, "".join(kept))
        self._file = (self._local / METRICS).open("a", buffering=1)
        self._events = _tensorboardx().SummaryWriter(str(self._local / EVENTS), purge_step=first_step + 1)
        self._wandb = WandbLog(run, config) if config.training.wandb_project else None
        # Where there is no terminal to redraw a bar in, a line is logged now and then.
        self._bar = tqdm.tqdm(
            total=steps, initial=first_step, unit="step", dynamic_ncols=True, disable=not sys.stderr.isatty()
        )
        self._last_line = time.monotonic()
        self._smooth: dict[str, float] = {}
        self._uploaded: dict[Path, int] = {}

    def write(self, row: dict[str, Any], samples: Sequence[tuple[str, str]] = ()) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in row.items()}
        self._file.write(json.dumps(row) + "\n")
        self._on_row(row)
        step = row["step"]
        validated = {name: x for name, x in row.items() if name.startswith("validation_") and x is not None}
        if validated or step % self._events_every == 0:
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
                self._smooth[name] = 0.9 * self._smooth.get(name, row[name]) + 0.1 * row[name]
        seconds = self._smooth["seconds"]
        rate = self._smooth["examples"] / seconds
        status = f"loss {self._smooth.get('loss', math.nan):.3f}, {rate:.1f} examples/s"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update()
        if self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            left = tqdm.tqdm.format_interval(seconds * (self._steps - step))
            log.info("Step %d of %d: %s, %s left", step, self._steps, status, left)
        if validated:
            self._bar.clear()
            shown = (f"{name.removeprefix('validation_')} {value:.3f}" for name, value in validated.items())
            log.info("Step %d: validation %s", step, ", ".join(shown))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with jax.profiler.trace(self._local / EVENTS):
            yield
        log.info("The profiler's trace is under %s.", self._run / EVENTS / "plugins" / "profile")

    def flush(self) -> None:
        """Comes before each checkpoint, so that no checkpoint is ahead of its metrics."""
        self._check_lock()
        os.fsync(self._file.fileno())
        self._events.flush()
        if self._remote:
            for file in filter(Path.is_file, self._local.rglob("*")):
                if self._uploaded.get(file) != (size := file.stat().st_size):  # They only grow.
                    storage.copy_file(file, self._run / file.relative_to(self._local))
                    self._uploaded[file] = size

    def close(self) -> None:
        self._bar.close()
        self._events.close()
        try:
            self.flush()
        finally:
            if self._wandb:
                self._wandb.close()
            self._file.close()
            if self._remote:
                shutil.rmtree(self._local)


def _tensorboardx() -> Any:
    """Where PyTorch is installed, tensorboardX spends seconds on importing it, only to name a type."""
    hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        return importlib.import_module("tensorboardX")
    finally:
        if hidden:
            del sys.modules["torch"]


def read_metrics(run: storage.PathLike) -> Iterator[dict[str, Any]]:
    """The lines that are whole. A machine that lost power may leave a garbled one."""
    file = storage.path(run) / METRICS
    for line in file.read_bytes().split(b"\n")[:-1] if METRICS in storage.names_in(run) else []:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and "step" in row:
            yield row
