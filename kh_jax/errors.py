"""The errors that end a command with one message and no traceback, and their exit statuses.

A user error needs a change to the command or its input. A transient error, such as a network outage, may go
away if the command is run again. Launchers tell the two from a crash by the exit status.
"""

import difflib
import errno
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

# The exit statuses for a user error and for a transient error.
USER_ERROR, UNAVAILABLE = 2, os.EX_UNAVAILABLE
# A launcher restarts a job after this many transient errors before it starts to count them as crashes.
MAX_TRANSIENT_ERRORS = 20
_MIN_SIMILARITY = 0.7
_TRANSIENT_ERRNOS = (
    errno.EIO,
    errno.ESTALE,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
)
# TensorStore raises ValueError for every failure, so only the message shows whether it is transient.
_TRANSIENT_MESSAGE = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED): |retry attempts failed")


class UserError(ValueError):
    """A mistake in the input or the settings. The message names the cause and the fix.

    The command line prints it without a traceback and exits with status 2.
    """


class Diverged(UserError):
    """A run's loss is no longer finite. A tuning sweep records this as a trial's result, not as a failure."""


class TransientError(OSError):
    """Storage or the network failed, even after its client's own retries. The same command may work later."""


def exit_status_of(error: BaseException) -> int | None:
    """Returns the exit status for a user error or a transient error, or None for an unexpected crash."""
    if isinstance(error, UserError):
        return USER_ERROR
    if is_transient(error):
        return UNAVAILABLE
    from_storage_client = type(error).__module__.startswith(("gcsfs", "botocore"))
    return USER_ERROR if isinstance(error, OSError) or from_storage_client else None


def http_status(error: BaseException | None) -> int | None:
    """Returns the HTTP status of the S3 response that caused the error, or None if there was none."""
    if error is None:
        return None
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return http_status(error.__cause__)


def is_transient(error: BaseException | None) -> bool:
    """Returns whether a retry may help, judging by the error and its chain of causes.

    An error from one of Google's clients is judged by that client's retry rule.
    """
    if error is None or isinstance(error, UserError | BrokenPipeError):
        return False
    # A client that was never imported cannot have raised the error, so none is imported here.
    gcsfs, google_api = sys.modules.get("gcsfs.retry"), sys.modules.get("google.api_core.retry")
    if status := http_status(error):
        return status in (408, 429, 500, 502, 503, 504) or isinstance(error, TimeoutError)
    botocore, aiohttp = sys.modules.get("botocore.exceptions"), sys.modules.get("aiohttp")
    return bool(
        isinstance(error, TransientError | ConnectionError | TimeoutError)
        or getattr(error, "errno", None) in _TRANSIENT_ERRNOS
        or (isinstance(error, ValueError) and _TRANSIENT_MESSAGE.search(str(error)))
        or (
            botocore
            and isinstance(
                error, botocore.ConnectionError | botocore.HTTPClientError | botocore.IncompleteReadError
            )
        )
        or (aiohttp and isinstance(error, aiohttp.ClientPayloadError | aiohttp.ClientConnectionError))
        or (gcsfs and gcsfs.is_retriable(error))
        or (google_api and google_api.if_transient_error(error))
        or is_transient(error.__cause__)
    )


def error_from_status(status: int | None, message: str) -> Exception:
    """Rebuilds an error from the exit status and the message that another process reported."""
    return (TransientError if status == UNAVAILABLE else UserError)(message)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the known name nearest to `name`, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    for match in difflib.get_close_matches(name.lower(), by_lower_case, cutoff=_MIN_SIMILARITY):
        # A shared section or folder prefix would make any two names look alike, so compare only the rest.
        prefix = re.sub(r"[^./]*$", "", match)
        start = len(prefix) if name.lower().startswith(prefix) else 0
        if difflib.SequenceMatcher(None, name.lower()[start:], match[start:]).ratio() >= _MIN_SIMILARITY:
            return f" Did you mean {by_lower_case[match]!r}?"
    return ""


def require_between(section: Any, names: str, minimum: float, maximum: float = float("inf")) -> None:
    """Raises `UserError` if a field of the config section is outside the inclusive bounds.

    `names` are the fields to check, separated by spaces. A field that is None always passes.
    """
    for name in names.split():
        value = getattr(section, name)
        if value is not None and not minimum <= value <= maximum:
            bounds = f"at least {minimum}" if maximum == float("inf") else f"between {minimum} and {maximum}"
            raise UserError(f"{type(section).__name__}.{name} must be {bounds}, not {value}.")
