"""Maps a function over jobs in worker processes, one for each core.

loky starts fresh interpreters. A fork can deadlock under JAX's threads, and multiprocessing's "spawn" runs
the caller's script again in each worker, with its imports.
"""

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# A worker uses one thread, and leaves the accelerators to the parent process.
_WORKER_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "TOKENIZERS_PARALLELISM": "false",
    "JAX_PLATFORMS": "cpu",
}


def map_on_cores(function: Callable[[Any], Any], jobs: Iterable[Any], workers: int | None) -> Iterator[Any]:
    """Yields the results in the jobs' order, and reads only a few jobs ahead.

    Args:
        function: it must be importable by name, and the jobs and results must pickle.
        workers: the most processes to start, or None for no limit but the cores. With fewer than two, the
            jobs run in this process.
    """
    import loky

    workers = loky.cpu_count() if workers is None else min(workers, loky.cpu_count())
    if workers <= 1:
        yield from map(function, jobs)
        return
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_exit_with_parent, initargs=(os.getpid(),), env=_WORKER_ENVIRONMENT
    )
    pending: deque[Any] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(function, job))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(kill_workers=True)


def _exit_with_parent(parent: int) -> None:
    """Makes this worker leave Ctrl-C to its parent, and exit if the parent is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
