"""The subprocess that talks to Weights & Biases. wandb_log.py starts it, and explains why it is separate.

It reads JSON lines from standard input. The first holds the arguments of `wandb.init`, and each later one
holds one step's metrics as "row", and pairs of a reference and the model's output as "samples".
"""

import json
import os
import signal
import sys
import time
from typing import Any

_SECONDS_BETWEEN_TRIES = 60


def _warn(error: Exception, consequence: str) -> None:
    print(f"Weights & Biases failed, and {consequence}. {' '.join(str(error).split())}", file=sys.stderr)


def _connect(arguments: dict[str, Any]) -> Any:
    """Starts the wandb run. During an outage it retries for as long as the trainer is alive, and the rows
    wait in the trainer's queue."""
    import wandb

    # wandb's system monitoring may query a cloud metadata server. The trainer logs its own system metrics.
    settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_machine_info=True)
    trainer_pid = os.getppid()
    while True:
        try:
            return wandb.init(**arguments, resume="allow", allow_val_change=True, settings=settings)
        except wandb.errors.CommError as error:
            if isinstance(error, wandb.errors.AuthenticationError) or os.getppid() != trainer_pid:
                raise
            _warn(error, "is tried again in a minute")
            time.sleep(_SECONDS_BETWEEN_TRIES)


def main() -> None:
    # Slurm signals every process of a job. This one ends when the trainer closes the pipe.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        import wandb

        run = _connect(json.loads(sys.stdin.readline()))
        # wandb's built-in step can never decrease, but ours does when a run resumes from an earlier
        # checkpoint.
        run.define_metric("*", step_metric="step")
        for message in map(json.loads, sys.stdin):
            values = {name: value for name, value in message["row"].items() if value is not None}
            if message["samples"]:
                values["samples"] = wandb.Table(["reference", "model"], message["samples"])
            run.log(values)
        run.finish()
    except Exception as error:
        _warn(error, "the run goes on without it")
        sys.stderr.flush()
        os._exit(1)  # Skip wandb's exit handlers, which would fail in the same way.


if __name__ == "__main__":
    main()
