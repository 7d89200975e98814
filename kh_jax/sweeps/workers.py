"""Runs each call in its own process, so that a crash or running out of memory ends only that call."""

import contextlib
import logging
import multiprocessing
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from kh_jax.devices import signals
from kh_jax.devices.process import keep_freed_memory
from kh_jax.errors import Diverged, UserError, error_from_status, exit_status_of
from kh_jax.text.escaping import TerminalFormatter


class Stopped(Exception):
    """The work was stopped by a signal."""


class Workers:
    """Starts a process for each `call`. Up to `jobs` threads may be in `call` at once.

    `signal` is the signal that stopped the work, or None.
    """

    def __init__(self, jobs: int = 1) -> None:
        self.signal: int | None = None
        self._running: set[Any] = set()
        # Each process is pinned to its own cores. Otherwise each would start a thread for every core.
        cores = sorted(os.sched_getaffinity(0))
        self._free_cores: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
        for job in range(jobs):
            self._free_cores.put(cores[job::jobs] if jobs <= len(cores) else cores)

    def call(self, label: str, function: Callable[..., None], *arguments: Any) -> None:
        """Calls `function` in a new process, whose log lines start with `label`, and waits for it.

        Raises `Stopped` after a signal, and a `UserError` or a `TransientError` if the call failed.
        """
        cores = self._free_cores.get()
        try:
            if self.signal:
                raise Stopped
            context = multiprocessing.get_context("spawn")
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_worker_main, args=(sender, label, cores, function, arguments))
            process.start()
            self._running.add(process)
            sender.close()
            try:
                error = receiver.recv()
            except EOFError:
                process.join()
                error = UserError(
                    f"Its process ended with status {process.exitcode}. If that is -9, memory ran out."
                )
            process.join()
            self._running.discard(process)
        finally:
            self._free_cores.put(cores)
        if error and (self.signal or isinstance(error, Stopped)):
            self.signal = self.signal or signal.SIGTERM
            raise Stopped
        if error:
            raise error

    def forwarding_signals(self) -> contextlib.AbstractContextManager[None]:
        """Forwards SIGTERM and Ctrl-C to each worker as SIGTERM, on which training saves and returns."""

        def catch(number: int) -> None:
            self.signal = number
            for process in list(self._running):
                process.terminate()

        return signals.call_on_signal(catch)


def _worker_main(
    sender: Any, label: str, cores: list[int], function: Callable[..., None], arguments: tuple
) -> None:
    """Calls `function` in a worker process, and sends the parent None or the exception to raise."""

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)  # An orphan would keep its run locked, and block the next sweep.

    os.sched_setaffinity(0, cores)
    keep_freed_memory()
    threading.Thread(target=end_with_parent, daemon=True).start()
    os.setpgrp()  # Ctrl-C goes to the parent alone.
    handler, log = logging.StreamHandler(sys.stderr), logging.getLogger("kh_jax")
    handler.setFormatter(TerminalFormatter("[%(label)s] %(message)s", defaults={"label": label}))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    outcome: Exception | None = None
    try:
        with signals.raise_on_sigterm():
            function(*arguments)
    except (Stopped, signals.Terminated):
        outcome = Stopped()
    except Diverged as error:
        outcome = error
    except Exception as error:
        if (status := exit_status_of(error)) is None:
            traceback.print_exc()
        outcome = error_from_status(
            status, str(error) if status else f"{type(error).__name__}: {str(error)[:500]}"
        )
    sender.send(outcome)
