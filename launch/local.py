"""Launches a job as processes on this machine: either one JAX cluster over loopback, or independent jobs."""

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
from kh_jax.errors import USER_ERROR, UserError
from kh_jax.launch import shell
from kh_jax.launch.exit_status import FINISHED, INTERRUPTED, START_AGAIN, RestartPolicy, job_status

log = logging.getLogger(__name__)

CLUSTER_VARIABLES = ("KH_JAX_CLUSTER", "KH_JAX_COORDINATOR", "KH_JAX_PROCESSES", "KH_JAX_PROCESS_ID")
# How long the other processes may keep running after one has failed, or has saved and exited.
SECONDS_AFTER_FAILURE = 10.0
SECONDS_AFTER_SAVE = 120.0
_PR_SET_PDEATHSIG = 1


def gpus() -> list[str]:
    """Returns the GPUs that a process on this machine may use, by their ids in CUDA_VISIBLE_DEVICES."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in visible.split(",") if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    listed = shell.Command(["nvidia-smi", "-L"]).run(capture_output=True).stdout
    return re.findall(r"^GPU (\d+):", listed, re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class LocalJob:
    """A kh-jax command that runs as `processes` local processes.

    They join into one JAX cluster, unless they are `independent`. Then each has a GPU to itself, if there are
    GPUs.
    """

    command: Sequence[str]
    processes: int = 1
    independent: bool = False
    restarts: int = 0
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.independent and 0 < len(gpus()) < self.processes:
            raise UserError(f"--parallel {self.processes} needs that many GPUs, and there are {len(gpus())}.")

    def _process_variables(self) -> list[dict[str, str]]:
        """Returns the environment variables to add for each process."""
        if not self.independent:
            return _cluster_variables(self.processes)
        return [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus()[: self.processes]] or [{}] * self.processes

    def describe(self) -> str:
        """Returns a Bash script that starts the same processes as `launch`."""
        lines = [shell.HEADER + shell.required_variables(self.env) + "unset " + " ".join(CLUSTER_VARIABLES)]
        for index, variables in enumerate(self._process_variables()):
            settings = "".join(f"{name}={shell.quote(value)} " for name, value in variables.items())
            quiet = " >/dev/null" if index > 0 and not self.independent else ""
            lines.append(f"{settings}{shell.join(_argv(self.command))}{quiet} &")
        return "\n".join([*lines, "wait"])

    def launch(self) -> int:
        """Runs the job, with restarts, and returns its final exit status."""
        policy = RestartPolicy(self.restarts)
        received_signals: list[int] = []
        while True:
            status = self._attempt(received_signals)
            if (
                received_signals
                or status in (FINISHED, USER_ERROR, START_AGAIN, INTERRUPTED)
                or not policy.should_restart(status)
            ):
                return status

    def _attempt(self, received_signals: list[int]) -> int:
        inherited = {name: value for name, value in os.environ.items() if name not in CLUSTER_VARIABLES}
        children: list[subprocess.Popen[bytes]] = []
        # The checks before the launch have imported JAX, which warns at every fork, even one that is followed
        # at once by exec.
        warnings.filterwarnings("ignore", "os.fork")
        try:
            for index, variables in enumerate(self._process_variables()):
                child = subprocess.Popen(
                    _argv(self.command),
                    env={**inherited, **self.env, **variables},
                    stdout=subprocess.DEVNULL if index > 0 and not self.independent else None,
                    # Otherwise Ctrl-C would arrive twice: from the terminal, and from the launcher.
                    start_new_session=True,
                    preexec_fn=_die_with_parent(),
                )
                children.append(child)
            with _forwarding_signals(children, received_signals):
                return (
                    job_status([_exit_status(child.wait()) for child in children])
                    if self.independent
                    else _wait_for_cluster(children)
                )
        finally:
            _kill_unfinished(children)
            for child in children:
                child.wait()


def _exit_status(code: int) -> int:
    """Converts a `subprocess` return code to a shell's exit status, in which signal N is 128 + N."""
    return code if code >= 0 else 128 - code


def _argv(command: Sequence[str]) -> list[str]:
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
    """Returns a `preexec_fn` that makes Linux kill the child when the launcher dies.

    Otherwise a launcher that got SIGKILL would leave trainers that still write to the run.
    """
    if sys.platform != "linux":
        return None
    return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _forwarding_signals(
    children: Sequence[subprocess.Popen[bytes]], received_signals: list[int]
) -> contextlib.AbstractContextManager[None]:
    def forward(number: int) -> None:
        # Only a second Ctrl-C kills. Schedulers may well send SIGTERM twice during one save.
        if number == signal.SIGINT and number in received_signals:
            raise KeyboardInterrupt
        received_signals.append(number)
        for child in children:
            child.send_signal(number)

    return signals.call_on_signal(forward)


def _wait_for_cluster(children: Sequence[subprocess.Popen[bytes]]) -> int:
    """Waits for the processes, and returns the job's exit status.

    Once one has exited with a status other than 0, the rest get only a grace period, because they may be
    blocked on it.
    """
    statuses: dict[int, int] = {}
    deadline = math.inf
    while len(statuses) < len(children):
        if time.monotonic() > deadline:
            log.warning("Killing %d process(es) that did not exit in time.", len(children) - len(statuses))
            break
        time.sleep(0.05)
        for index, child in enumerate(children):
            if index in statuses or (code := child.poll()) is None:
                continue
            statuses[index] = status = _exit_status(code)
            if status != FINISHED:
                log.info("Process %d exited with status %d.", index, status)
                saved = status in (START_AGAIN, INTERRUPTED)
                grace = SECONDS_AFTER_SAVE if saved else SECONDS_AFTER_FAILURE
                deadline = min(deadline, time.monotonic() + grace)
    return job_status(list(statuses.values()))


def _kill_unfinished(children: Sequence[subprocess.Popen[bytes]]) -> None:
    for child in children:
        if child.returncode != FINISHED:
            # Kill the whole process group, because the child may have started a subprocess to build its token
            # cache.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
