"""Shows how far a long task has come."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import tqdm

_SECONDS_BETWEEN_LINES = 15

Item = TypeVar("Item")

log = logging.getLogger(__name__)


def with_progress(items: Iterable[Item], unit: str, total: int | None = None) -> Iterator[Item]:
    """Where there is no terminal to redraw a bar in, a line is logged now and then."""
    last = time.monotonic()
    for count, item in enumerate(
        tqdm.tqdm(items, total=total, unit=f" {unit}", leave=False, disable=None), 1
    ):
        if not sys.stderr.isatty() and time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            log.info("%s %s are done.", f"{count:,} of {total:,}" if total else f"{count:,}", unit)
        yield item
