"""SIGTERM and Ctrl-C, for work that must end in its own time. SIGHUP, which a closed terminal sends, counts
as SIGTERM unless `nohup` has it ignored."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def _handling(numbers: list[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Only the main thread can catch signals."""
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers = [*numbers, signal.SIGHUP]

    def handle(number: int, _: object) -> None:
        handler(signal.SIGTERM if number == signal.SIGHUP else number)

    on_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if on_main}
    try:
        yield
    finally:
        for number, each in previous.items():
            signal.signal(number, each)


def catching(handler: Callable[[int], None]) -> contextlib.AbstractContextManager[None]:
    """In the block, SIGTERM and Ctrl-C call `handler` with their number."""
    return _handling([signal.SIGTERM, signal.SIGINT], handler)


class Terminated(BaseException):
    """SIGTERM, as Ctrl-C is KeyboardInterrupt: the stack unwinds, and what is half written is cleared
    away."""


def unwinding() -> contextlib.AbstractContextManager[None]:
    """In the block, SIGTERM raises `Terminated`. A second one does not cut the clearing up short."""
    raised = False

    def terminate(_: int) -> None:
        nonlocal raised
        if not raised:
            raised = True
            raise Terminated

    return _handling([signal.SIGTERM], terminate)
