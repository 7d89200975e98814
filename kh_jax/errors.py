"""Errors that a user can mend, and those that time does."""

import difflib
import errno
import os
import re
import sys
from collections.abc import Iterable
from typing import Any

MISTAKE, UNAVAILABLE = 2, os.EX_UNAVAILABLE
# A launcher restarts a job after so many passing faults without counting them as crashes.
MOST_FAULTS = 20
_NEAR = 0.7
_TRANSIENT_CODES = (
    errno.EIO,
    errno.ESTALE,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
)
# TensorStore raises ValueError for everything, and begins its message with the kind.
_TRANSIENT_KINDS = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED): |retry attempts failed")


class UserError(ValueError):
    """A mistake in the input or the settings. The message names the cause and the fix.

    The command line prints it without a traceback and exits with status 2.
    """


class Diverged(UserError):
    """A run's loss is no longer finite. To a sweep that tunes, this is a trial's result and no failure."""


class TransientError(OSError):
    """Storage or the network failed, even after its client's own retries. The same command may work later."""


def status_of(error: BaseException) -> int | None:
    """The exit status for an error that one message explains, or None for a crash."""
    if isinstance(error, UserError):
        return MISTAKE
    if is_transient(error):
        return UNAVAILABLE
    from_client = type(error).__module__.startswith(("gcsfs", "botocore"))
    return MISTAKE if isinstance(error, OSError) or from_client else None


def http_status(error: BaseException | None) -> int | None:
    """What an S3 server answered, if that caused the error."""
    if error is None:
        return None
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return http_status(error.__cause__)


def is_transient(error: BaseException | None) -> bool:
    """By the error or one of its causes. A client's own rule for what to retry decides for its errors."""
    if error is None or isinstance(error, UserError | BrokenPipeError):
        return False
    bucket, cloud = sys.modules.get("gcsfs.retry"), sys.modules.get("google.api_core.retry")
    if status := http_status(error):
        return status in (408, 429, 500, 502, 503, 504) or isinstance(error, TimeoutError)
    aws, http = sys.modules.get("botocore.exceptions"), sys.modules.get("aiohttp")
    return bool(
        isinstance(error, TransientError | ConnectionError | TimeoutError)
        or getattr(error, "errno", None) in _TRANSIENT_CODES
        or (isinstance(error, ValueError) and _TRANSIENT_KINDS.search(str(error)))
        or (aws and isinstance(error, aws.ConnectionError | aws.HTTPClientError | aws.IncompleteReadError))
        or (http and isinstance(error, http.ClientPayloadError | http.ClientConnectionError))
        or (bucket and bucket.is_retriable(error))
        or (cloud and cloud.if_transient_error(error))
        or is_transient(error.__cause__)
    )


def of_status(status: int | None, message: str) -> Exception:
    """An error again, from what another process reported."""
    return (TransientError if status == UNAVAILABLE else UserError)(message)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the known name nearest to `name`, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    for near in difflib.get_close_matches(name.lower(), by_lower_case, cutoff=_NEAR):
        # A section or folder that both begin with says nothing.
        prefix = re.sub(r"[^./]*$", "", near)
        shared = len(prefix) * name.lower().startswith(prefix)
        if difflib.SequenceMatcher(None, name.lower()[shared:], near[shared:]).ratio() >= _NEAR:
            return f" Did you mean {by_lower_case[near]!r}?"
    return ""


def require_between(section: Any, names: str, least: float, most: float = float("inf")) -> None:
    """Checks the settings of a section, whose `names` are separated by spaces. None always passes."""
    for name in names.split():
        value = getattr(section, name)
        if value is not None and not least <= value <= most:
            bounds = f"at least {least}" if most == float("inf") else f"between {least} and {most}"
            raise UserError(f"{type(section).__name__}.{name} must be {bounds}, not {value}.")
