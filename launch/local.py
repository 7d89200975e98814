"""Several processes on this machine, joined into one JAX cluster over loopback."""

import contextlib
import ctypes
import functools
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from kh_jax import signals
from kh_jax.launch import shell
from kh_jax.launch.status import FINISHED, INTERRUPTED, START_AGAIN, job_status

log = logging.getLogger(__name__)

CLUSTER_VARIABLES = ("KH_JAX_CLUSTER", "KH_JAX_COORDINATOR", "KH_JAX_PROCESSES", "KH_JAX_PROCESS_ID")
# How long the others may outlive a process that failed, or that saved and left.
SECONDS_AFTER_FAILURE = 10.0
SECONDS_AFTER_SAVE = 120.0
_PR_SET_PDEATHSIG = 1


def describe(command: Sequence[str], processes: int) -> str:
    lines = [shell.HEADER + "unset " + " ".join(CLUSTER_VARIABLES)]
    for index, variables in enumerate(_variables(processes)):
        settings = "".join(f"{name}={value} " for name, value in variables.items())
        quiet = " >/dev/null" if index else ""
        lines.append(f"{settings}{shell.join(_words(command))}{quiet} &")
    return "\n".join([*lines, "wait"])


def launch(command: Sequence[str], processes: int) -> int:
    """Runs the command in every process, and returns the job's exit status."""
    inherited = {name: value for name, value in os.environ.items() if name not in CLUSTER_VARIABLES}
    children: list[subprocess.Popen[bytes]] = []
    try:
        for index, variables in enumerate(_variables(processes)):
            child = subprocess.Popen(
                _words(command),
                env=inherited | variables,
                stdout=subprocess.DEVNULL if index else None,
                # Otherwise Ctrl-C would arrive twice: from the terminal, and from the launcher.
                start_new_session=True,
                preexec_fn=_die_with_parent(),
            )
            children.append(child)
        with _forwarding_signals(children):
            return _wait(children)
    finally:
        _kill(children)
        for child in children:
            child.wait()


def _words(command: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "kh_jax", *command]


def _variables(processes: int) -> list[dict[str, str]]:
    if processes == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        {
            "KH_JAX_COORDINATOR": f"127.0.0.1:{port}",
            "KH_JAX_PROCESSES": str(processes),
            "KH_JAX_PROCESS_ID": str(index),
            # Without this, every process would claim every GPU. CPU devices are not affected.
            "JAX_LOCAL_DEVICE_IDS": str(index),
        }
        for index in range(processes)
    ]


def _die_with_parent() -> Callable[[], object] | None:
    """Keeps a launcher that is killed outright from leaving trainers that still write to the run."""
    if sys.platform != "linux":
        return None
    return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _forwarding_signals(
    children: Sequence[subprocess.Popen[bytes]],
) -> contextlib.AbstractContextManager[None]:
    interrupted = False

    def forward(number: int) -> None:
        nonlocal interrupted
        # Only a second Ctrl-C kills. Schedulers may well send SIGTERM twice during one save.
        if number == signal.SIGINT and interrupted:
            raise KeyboardInterrupt
        interrupted |= number == signal.SIGINT
        for child in children:
            child.send_signal(number)

    return signals.catching(forward)


def _wait(children: Sequence[subprocess.Popen[bytes]]) -> int:
    statuses: dict[int, int] = {}
    deadline = math.inf
    while len(statuses) < len(children):
        if time.monotonic() > deadline:
            log.warning("Killing %d process(es) left waiting for it.", len(children) - len(statuses))
            break
        time.sleep(0.05)
        for index, child in enumerate(children):
            if index in statuses or (code := child.poll()) is None:
                continue
            statuses[index] = status = code if code >= 0 else 128 - code
            if status != FINISHED:
                log.info("Process %d exited with status %d.", index, status)
                saved = status in (START_AGAIN, INTERRUPTED)
                grace = SECONDS_AFTER_SAVE if saved else SECONDS_AFTER_FAILURE
                deadline = min(deadline, time.monotonic() + grace)
    return job_status(list(statuses.values()))


def _kill(children: Sequence[subprocess.Popen[bytes]]) -> None:
    for child in children:
        if child.returncode != FINISHED:
            # The whole group, as a process may have started another to build its token cache.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
