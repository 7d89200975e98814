"""Logs a run's metrics and samples to Weights & Biases, which is an optional extra.

A tracker must never stop, fail or delay a run. But the wandb client can block on the network, raise after a
scheduler has signalled its helper process, and hang at exit. So it runs in a separate process,
wandb_process.py, and the trainer only puts messages in a queue.
"""

import contextlib
import importlib.util
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kh_jax import storage
from kh_jax.config.bindings import to_bindings
from kh_jax.config.sections import Config
from kh_jax.errors import UserError

_ID_FILE = "wandb_id.txt"
# After the last checkpoint is complete, the wandb process has this long to upload the remaining rows.
SECONDS_TO_FINISH = 15.0

log = logging.getLogger(__name__)


def require_wandb() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise UserError("Logging to Weights & Biases needs an extra: pip install 'kh_jax[wandb]'.")


class WandbLog:
    """Sends rows to the wandb process. A resumed run keeps its wandb id. The entity, the API key and the mode
    come from wandb's own environment variables."""

    def __init__(self, run: storage.PathLike, config: Config) -> None:
        folder = storage.path(run)
        if _ID_FILE not in storage.names_in(folder):
            storage.write_text(folder / _ID_FILE, uuid.uuid4().hex)
        settings = {
            name: value if isinstance(value, int | float | str | None) else repr(value)
            for name, value in to_bindings(config).items()
        }
        init_arguments = {
            "project": config.training.wandb_project,
            "id": (folder / _ID_FILE).read_text(),
            "name": folder.name,
            "dir": str(storage.cache_folder("wandb") if storage.is_remote(run) else folder),
            "config": settings,
        }
        self._messages: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._messages.put(init_arguments)
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("wandb_process.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must reach only the trainer.
        )
        threading.Thread(target=self._forward_messages, daemon=True).start()

    def _forward_messages(self) -> None:
        assert self._process.stdin
        # If the pipe breaks, the wandb process has already printed why it exited.
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            for message in iter(self._messages.get, None):
                pipe.write(json.dumps(message).encode() + b"\n")
                pipe.flush()

    def write(self, row: dict[str, Any], samples: Sequence[tuple[str, str]]) -> None:
        if self._process.poll() is None:
            self._messages.put({"row": row, "samples": list(samples)})

    def close(self) -> None:
        self._messages.put(None)
        try:
            # After an error, a multi-host job has only seconds to clean up before it exits.
            self._process.wait(1 if sys.exception() else SECONDS_TO_FINISH)
        except subprocess.TimeoutExpired:
            log.warning("Weights & Biases may lack this run's last rows. metrics.jsonl has them all.")
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
