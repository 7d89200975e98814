"""What a process's exit status tells a launcher."""

import logging
import time
from collections.abc import Sequence

from kh_jax import errors

FINISHED = 0
CRASHED = 1  # And any status not named here.
MISTAKE = errors.MISTAKE  # The same command would fail in the same way, so it is never retried.
UNAVAILABLE = errors.UNAVAILABLE  # Storage or the Hub failed. After a pause it may work.
START_AGAIN = 75  # EX_TEMPFAIL: the process got SIGTERM and saved its work.
OUT_OF_TIME = 124  # The launcher's own: the job reached --max-hours.
INTERRUPTED = 130  # It got SIGINT: someone wants it to stop.
MOST_FAULTS, SECONDS_AFTER_FAULT = errors.MOST_FAULTS, 15

log = logging.getLogger(__name__)


def job_status(statuses: Sequence[int]) -> int:
    """One status for a job, from those of its processes in the order in which they ended.

    A mistake or a passing fault outranks a crash, because a process that reports one and leaves makes its
    peers crash.
    """
    for reported in (MISTAKE, UNAVAILABLE):
        if reported in statuses:
            return reported
    crashes = [status for status in statuses if status not in (FINISHED, START_AGAIN)]
    return crashes[0] if crashes else max(statuses)


class Restarts:
    """Counts a job's failures."""

    def __init__(self, after_crashes: int) -> None:
        self._most, self._crashes, self._faults = after_crashes, 0, 0

    def allow(self, status: int) -> bool:
        """Whether to start again after this failure. It waits first, if that may help."""
        if status == UNAVAILABLE and self._faults < MOST_FAULTS:
            self._faults += 1
            log.warning(
                "That was passing fault %d of at most %d. Starting again shortly.", self._faults, MOST_FAULTS
            )
            time.sleep(SECONDS_AFTER_FAULT)
            return True
        self._crashes += 1
        if self._crashes <= self._most:
            log.warning(
                "The job crashed with status %d. Restart %d of %d.", status, self._crashes, self._most
            )
        elif self._most:
            log.error("The job crashed with status %d, and has no restarts left.", status)
        return self._crashes <= self._most
