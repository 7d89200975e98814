"""Exit statuses, and the rules for restarting a job after each.

Two more statuses are defined in `kh_jax.errors`. `USER_ERROR` is never retried, because the same command
would fail in the same way. `UNAVAILABLE` means that storage or the Hugging Face Hub failed, and is retried
after a pause.
"""

import logging
import time
from collections.abc import Sequence

from kh_jax.errors import MAX_TRANSIENT_ERRORS, UNAVAILABLE, USER_ERROR

FINISHED = 0
CRASHED = 1  # Any status that has no name of its own also counts as a crash.
START_AGAIN = 75  # EX_TEMPFAIL: the process got SIGTERM and saved its work.
OUT_OF_TIME = 124  # Only a launcher returns this: the job reached --max-hours.
INTERRUPTED = 130  # The process got SIGINT, so the user wants it to stop.
RETRY_DELAY_SECONDS = 15

log = logging.getLogger(__name__)


def job_status(statuses: Sequence[int]) -> int:
    """Returns a job's exit status, from those of its processes in the order in which they ended.

    A user error or a transient error takes priority over a crash, because a process that exits with one makes
    its peers crash.
    """
    for reported in (USER_ERROR, UNAVAILABLE):
        if reported in statuses:
            return reported
    crashes = [status for status in statuses if status not in (FINISHED, START_AGAIN)]
    return crashes[0] if crashes else max(statuses)


class RestartPolicy:
    """Counts a job's crashes and transient errors separately, and decides whether to restart it."""

    def __init__(self, max_crashes: int) -> None:
        self._max_crashes, self._crashes, self._transient_errors = max_crashes, 0, 0

    def should_restart(self, status: int) -> bool:
        """Records a failure, and returns whether to restart. After a transient error it sleeps first."""
        if status == UNAVAILABLE and self._transient_errors < MAX_TRANSIENT_ERRORS:
            self._transient_errors += 1
            log.warning(
                "That was transient error %d of at most %d. Starting again shortly.",
                self._transient_errors,
                MAX_TRANSIENT_ERRORS,
            )
            time.sleep(RETRY_DELAY_SECONDS)
            return True
        self._crashes += 1
        if self._crashes <= self._max_crashes:
            log.warning(
                "The job crashed with status %d. Restart %d of %d.", status, self._crashes, self._max_crashes
            )
        elif self._max_crashes:
            log.error("The job crashed with status %d, and has no restarts left.", status)
        return self._crashes <= self._max_crashes
