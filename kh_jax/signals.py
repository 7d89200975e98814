"""SIGTERM and Ctrl-C, for work that must end in its own time."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def catching(handler: Callable[[int], None]) -> Iterator[None]:
    """In the block, either signal calls `handler` with its number. Only the main thread can catch them."""
    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if on_main else ()
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, each in previous.items():
            signal.signal(number, each)


class Terminated(BaseException):
    """SIGTERM, as Ctrl-C is KeyboardInterrupt: the stack unwinds, and what is half written is cleared
    away."""


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """In the block, SIGTERM raises `Terminated`. A second one does not cut the clearing up short."""

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise Terminated

    on_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, terminate) if on_main else None
    try:
        yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
