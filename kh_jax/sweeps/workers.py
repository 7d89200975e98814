"""Calls in processes of their own, so that a crash or a lack of memory ends one call and no more."""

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
from kh_jax.errors import Diverged, UserError, of_status, status_of
from kh_jax.text.escaping import TerminalFormatter


class Stopped(Exception):
    """A signal asked for the work to end."""


class Workers:
    """`call` may be used from `jobs` threads. `signal` is the one that stopped the work, if any has."""

    def __init__(self, jobs: int = 1) -> None:
        self.signal: int | None = None
        self._running: set[Any] = set()
        # Each call gets cores of its own. Else each would start a thread per core, and they would contend.
        cores = sorted(os.sched_getaffinity(0))
        self._free_cores: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
        for job in range(jobs):
            self._free_cores.put(cores[job::jobs] if jobs <= len(cores) else cores)

    def call(self, label: str, function: Callable[..., None], *arguments: Any) -> None:
        """Raises a UserError or a PassingFault that says why the call failed."""
        cores = self._free_cores.get()
        try:
            self._call(label, cores, function, arguments)
        finally:
            self._free_cores.put(cores)

    def _call(self, label: str, cores: list[int], function: Callable[..., None], arguments: tuple) -> None:
        if self.signal:
            raise Stopped
        context = multiprocessing.get_context("spawn")
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(sender, label, cores, function, arguments))
        process.start()
        self._running.add(process)
        sender.close()
        try:
            outcome = receiver.recv()
        except EOFError:
            process.join()
            outcome = UserError(
                f"Its process ended with status {process.exitcode}. If that is -9, memory ran out."
            )
        process.join()
        self._running.discard(process)
        if outcome and (self.signal or isinstance(outcome, Stopped)):
            self.signal = self.signal or signal.SIGTERM
            raise Stopped
        if outcome:
            raise outcome

    def passing_signals_on(self) -> contextlib.AbstractContextManager[None]:
        """SIGTERM and Ctrl-C reach each worker as SIGTERM, at which training saves and returns."""

        def catch(number: int) -> None:
            self.signal = number
            for process in list(self._running):
                process.terminate()

        return signals.catching(catch)


def _work(sender: Any, label: str, cores: list[int], function: Callable[..., None], arguments: tuple) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)  # Else it would keep its run locked against the sweep that starts next.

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
        with signals.unwinding():
            function(*arguments)
    except (Stopped, signals.Terminated):
        outcome = Stopped()
    except Diverged as error:
        outcome = error
    except Exception as error:
        if (status := status_of(error)) is None:
            traceback.print_exc()
        outcome = of_status(status, str(error) if status else f"{type(error).__name__}: {str(error)[:500]}")
    sender.send(outcome)
