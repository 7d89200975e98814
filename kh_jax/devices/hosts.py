"""Small agreements between the hosts of one job. With one host, each is a plain call."""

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
from kh_jax.errors import UserError, of_status, status_of

_LONGEST_WAIT_MS = 7 * 24 * 3600 * 1000
_SECONDS_TO_LEAVE = 5.0
_MEETINGS = itertools.count()
_LEAVING: list[threading.Timer] = []


def patience_seconds() -> int:
    """How long a host may be silent before it counts as lost."""
    return _seconds("KH_JAX_HEARTBEAT_SECONDS", 100)


def joining_seconds() -> int:
    """How long the first host waits for the last. A node may still have to start and pull its image, which
    can outlast JAX's own five minutes."""
    return _seconds("KH_JAX_JOIN_SECONDS", 1800)


def _seconds(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal() or not int(text):
        raise UserError(f"{variable} must be a whole number above 0, not {text!r}.")
    return int(text)


def is_first() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every host's JSON-like value, in the order of the hosts."""
    if jax.process_count() == 1:
        return [value]
    # One host may come hours late, from building a cache. The devices' collectives would time out, where
    # the coordinator waits, and still notices a lost host. JAX has no public way to its barrier.
    global_state.client.wait_at_barrier(f"kh_jax {next(_MEETINGS)}", _LONGEST_WAIT_MS)  # type: ignore[union-attr]
    own = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(own))).max())
    padded = own.ljust(1 << longest.bit_length())  # Few sizes, so few compilations.
    return [
        json.loads(row.tobytes())
        for row in multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    ]


def together(action: Callable[[], Any]) -> list[Any]:
    """Runs `action` on each host and gathers the results. A mistake or a passing fault on one host is raised
    on all."""
    if jax.process_count() == 1:
        return [action()]
    try:
        outcome = {"result": action()}
    except Exception as error:
        if (status := status_of(error)) is None:
            raise
        outcome = {"error": (status, str(error))}
    outcomes = gather(outcome)
    for outcome in outcomes:
        if "error" in outcome:
            raise of_status(*outcome["error"])
    return [outcome["result"] for outcome in outcomes]


def on_first(action: Callable[[], Any]) -> Any:
    """Runs `action` on the first host while the others wait, and gives all of them its result."""
    return together(lambda: action() if is_first() else None)[0]


@contextlib.contextmanager
def leaving_on_failure() -> Iterator[None]:
    """On one of several hosts, an error in this block ends the process within seconds.

    A tidy exit waits for the other hosts, which may be waiting for this one. Once it is gone, they stop too.
    """
    try:
        yield
    except BaseException as error:
        if jax.process_count() > 1:
            status = status_of(error) or {KeyboardInterrupt: 130, Terminated: 143}.get(type(error), 1)
            timer = threading.Timer(_SECONDS_TO_LEAVE, _leave, (str(error) or repr(error), status))
            timer.daemon = True
            timer.start()
            _LEAVING.append(timer)
        raise


def recover() -> None:
    """Call after catching such an error. If every host caught it too, they meet here in time and stay."""
    gather(None)
    while _LEAVING:
        _LEAVING.pop().cancel()


def _leave(reason: str, status: int) -> None:
    with contextlib.suppress(OSError):  # The log may be on the disk that is full.
        print(f"kh-jax: leaving without waiting for the other hosts: {reason}", file=sys.stderr, flush=True)
    os._exit(status)
