"""Shows the progress of a long loop."""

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
    """Yields `items` while showing a progress bar. Without a terminal, it logs a line periodically
    instead."""
    logged_at = time.monotonic()
    for count, item in enumerate(
        tqdm.tqdm(items, total=total, unit=f" {unit}", leave=False, disable=None), 1
    ):
        if not sys.stderr.isatty() and time.monotonic() - logged_at > _SECONDS_BETWEEN_LINES:
            logged_at = time.monotonic()
            log.info("%s %s are done.", f"{count:,} of {total:,}" if total else f"{count:,}", unit)
        yield item
