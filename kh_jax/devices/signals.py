"""Signal handlers for work that must shut down cleanly on SIGTERM or Ctrl-C.

SIGHUP, which a closed terminal sends, is treated as SIGTERM, unless it is being ignored, as under `nohup`.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def _handling(numbers: list[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Installs `handler` for these signals during the block. It does nothing outside the main thread, since
    only that thread can handle signals."""
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers = [*numbers, signal.SIGHUP]

    def handle(number: int, _: object) -> None:
        handler(signal.SIGTERM if number == signal.SIGHUP else number)

    on_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if on_main}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)


def call_on_signal(handler: Callable[[int], None]) -> contextlib.AbstractContextManager[None]:
    """In the block, SIGTERM and Ctrl-C call `handler` with the signal's number."""
    return _handling([signal.SIGTERM, signal.SIGINT], handler)


class Terminated(BaseException):
    """Raised on SIGTERM, as KeyboardInterrupt is on Ctrl-C, so that clean-up code removes partial outputs."""


def raise_on_sigterm() -> contextlib.AbstractContextManager[None]:
    """In the block, SIGTERM raises `Terminated`. Further ones are ignored, so that the clean-up can
    finish."""
    raised = False

    def terminate(_: int) -> None:
        nonlocal raised
        if not raised:
            raised = True
            raise Terminated

    return _handling([signal.SIGTERM], terminate)
