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
