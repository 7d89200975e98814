"""Several processes on this machine, joined into one JAX cluster over loopback."""

import contextlib
import ctypes
import dataclasses
import functools
import logging
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence

from kh_jax.devices import signals
from kh_jax.errors import UserError
from kh_jax.launch import shell
from kh_jax.launch.status import FINISHED, INTERRUPTED, MISTAKE, START_AGAIN, Restarts, job_status

log = logging.getLogger(__name__)

CLUSTER_VARIABLES = ("KH_JAX_CLUSTER", "KH_JAX_COORDINATOR", "KH_JAX_PROCESSES", "KH_JAX_PROCESS_ID")
# How long the others may outlive a process that failed, or that saved and left.
SECONDS_AFTER_FAILURE = 10.0
SECONDS_AFTER_SAVE = 120.0
_PR_SET_PDEATHSIG = 1


def gpus() -> list[str]:
    """Those that a process here may use, as CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name not in ("", "-1")]
    listed = (
        shell.Command(["nvidia-smi", "-L"]).run(capture_output=True).stdout
        if shutil.which("nvidia-smi")
        else ""
    )
    return re.findall(r"^GPU (\d+):", listed, re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class LocalJob:
    """Its processes join into one cluster, unless they are `apart`."""

    command: Sequence[str]
    processes: int = 1
    apart: bool = False
    restarts: int = 0
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.apart and 0 < len(gpus()) < self.processes:
            raise UserError(f"--parallel {self.processes} needs that many GPUs, and there are {len(gpus())}.")

    def _variables(self) -> list[dict[str, str]]:
        if self.apart:
            return ([{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus()] or [{}] * self.processes)[
                : self.processes
            ]
        return _cluster_variables(self.processes)

    def describe(self) -> str:
        lines = [shell.HEADER + shell.required_variables(self.env) + "unset " + " ".join(CLUSTER_VARIABLES)]
        for index, variables in enumerate(self._variables()):
            settings = "".join(f"{name}={shell.quote(value)} " for name, value in variables.items())
            quiet = " >/dev/null" if index and not self.apart else ""
            lines.append(f"{settings}{shell.join(_words(self.command))}{quiet} &")
        return "\n".join([*lines, "wait"])

    def launch(self) -> int:
        """Returns the job's exit status once it has ended for good."""
        restarts = Restarts(self.restarts)
        signalled: list[int] = []
        while True:
            status = self._attempt(signalled)
            if (
                signalled
                or status in (FINISHED, MISTAKE, START_AGAIN, INTERRUPTED)
                or not restarts.allow(status)
            ):
                return status

    def _attempt(self, signalled: list[int]) -> int:
        inherited = {name: value for name, value in os.environ.items() if name not in CLUSTER_VARIABLES}
        children: list[subprocess.Popen[bytes]] = []
        # The checks have loaded JAX, which warns of any fork, even one that goes straight on to exec.
        warnings.filterwarnings("ignore", "os.fork")
        try:
            for index, variables in enumerate(self._variables()):
                child = subprocess.Popen(
                    _words(self.command),
                    env={**inherited, **self.env, **variables},
                    stdout=subprocess.DEVNULL if index and not self.apart else None,
                    # Otherwise Ctrl-C would arrive twice: from the terminal, and from the launcher.
                    start_new_session=True,
                    preexec_fn=_die_with_parent(),
                )
                children.append(child)
            with _forwarding_signals(children, signalled):
                return (
                    job_status([_status(child.wait()) for child in children])
                    if self.apart
                    else _wait(children)
                )
        finally:
            _kill(children)
            for child in children:
                child.wait()


def _status(code: int) -> int:
    return code if code >= 0 else 128 - code


def _words(command: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "kh_jax", *command]


def _cluster_variables(processes: int) -> list[dict[str, str]]:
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
    children: Sequence[subprocess.Popen[bytes]], signalled: list[int]
) -> contextlib.AbstractContextManager[None]:
    def forward(number: int) -> None:
        # Only a second Ctrl-C kills. Schedulers may well send SIGTERM twice during one save.
        if number == signal.SIGINT and number in signalled:
            raise KeyboardInterrupt
        signalled.append(number)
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
            statuses[index] = status = _status(code)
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
