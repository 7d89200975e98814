"""Errors that a user can mend."""

import difflib
from collections.abc import Iterable
from typing import Any


class UserError(ValueError):
    """A mistake in the input or the settings. The message names the cause and the fix.

    The command line prints it without a traceback and exits with status 2.
    """


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the known name nearest to `name`, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[near[0]]!r}?" if near else ""


def require_between(section: Any, names: str, least: float, most: float = float("inf")) -> None:
    """Checks the settings of a section, whose `names` are separated by spaces. None always passes."""
    for name in names.split():
        value = getattr(section, name)
        if value is not None and not least <= value <= most:
            bounds = f"at least {least}" if most == float("inf") else f"between {least} and {most}"
            raise UserError(f"{type(section).__name__}.{name} must be {bounds}, not {value}.")
