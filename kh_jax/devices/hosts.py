"""Coordination between the hosts of one job: gathering small values, and sharing errors.

Every host must make the same calls in the same order. With a single host, nothing is communicated.
"""

import contextlib
import itertools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils

from kh_jax.devices.signals import Terminated
from kh_jax.errors import UserError, error_from_status, exit_status_of

_BARRIER_TIMEOUT_MS = 7 * 24 * 3600 * 1000
_EXIT_DELAY_SECONDS = 5.0
_BARRIER_IDS = itertools.count()
_EXIT_TIMERS: list[threading.Timer] = []


def heartbeat_timeout_seconds() -> int:
    """How long a host may go without a heartbeat before it counts as lost."""
    return _seconds_from_environment("KH_JAX_HEARTBEAT_SECONDS", 100)


def join_timeout_seconds() -> int:
    """How long to wait for all hosts to join the cluster. A node may still have to boot and pull its image,
    which can take longer than JAX's default of five minutes."""
    return _seconds_from_environment("KH_JAX_JOIN_SECONDS", 1800)


def _seconds_from_environment(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal() or not int(text):
        raise UserError(f"{variable} must be a whole number above 0, not {text!r}.")
    return int(text)


def is_first() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Returns every host's `value`, ordered by process index. The value must be JSON-serialisable."""
    if jax.process_count() == 1:
        return [value]
    # One host may arrive hours late, because it was building a cache. A device collective would time out, but
    # the coordinator's barrier can wait that long and still notices a lost host. JAX has no public API for
    # this barrier.
    global_state.client.wait_at_barrier(f"kh_jax {next(_BARRIER_IDS)}", _BARRIER_TIMEOUT_MS)  # type: ignore[union-attr]
    encoded = json.dumps(value).encode()
    max_length = int(multihost_utils.process_allgather(np.int32(len(encoded))).max())
    # Padding to a power of two keeps the number of compiled shapes small.
    padded = encoded.ljust(1 << max_length.bit_length())
    return [
        json.loads(row.tobytes())
        for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    ]


def on_all(action: Callable[[], Any]) -> list[Any]:
    """Runs `action` on every host, and returns all their results. If it raises a user error or a transient
    error on one host, that error is raised on all of them."""
    if jax.process_count() == 1:
        return [action()]
    try:
        outcome = {"result": action()}
    except Exception as error:
        if (status := exit_status_of(error)) is None:
            raise
        outcome = {"error": (status, str(error))}
    outcomes = gather(outcome)
    for outcome in outcomes:
        if "error" in outcome:
            raise error_from_status(*outcome["error"])
    return [outcome["result"] for outcome in outcomes]


def on_first(action: Callable[[], Any]) -> Any:
    """Runs `action` on the first host while the others wait, and gives all of them its result."""
    return on_all(lambda: action() if is_first() else None)[0]


@contextlib.contextmanager
def exit_on_failure() -> Iterator[None]:
    """In a multi-host job, an error in this block makes the process exit within seconds.

    A clean shutdown waits for the other hosts, which may themselves be blocked waiting for this one. Once
    this process is gone, they stop too.
    """
    try:
        yield
    except BaseException as error:
        if jax.process_count() > 1:
            status = exit_status_of(error) or {KeyboardInterrupt: 130, Terminated: 143}.get(type(error), 1)
            timer = threading.Timer(_EXIT_DELAY_SECONDS, _exit_now, (str(error) or repr(error), status))
            timer.daemon = True
            timer.start()
            _EXIT_TIMERS.append(timer)
        raise


def cancel_exit() -> None:
    """Cancels the exit that `exit_on_failure` scheduled. Call it after catching the error. It first waits
    for all hosts, so the exit is cancelled only if every host caught the error in time."""
    gather(None)
    while _EXIT_TIMERS:
        _EXIT_TIMERS.pop().cancel()


def _exit_now(reason: str, status: int) -> None:
    with contextlib.suppress(OSError):  # The log may be on the disk that is full.
        print(f"kh-jax: leaving without waiting for the other hosts: {reason}", file=sys.stderr, flush=True)
    os._exit(status)
