"""Parses dates in the many ways that people write them.

Whether 03/04/2021 has the day or the month first is decided once for the whole column, from its other dates.
"""

import contextlib
import datetime
import functools
import math
import re
import warnings
from collections.abc import Iterable
from typing import Any

import dateutil.parser

from kh_jax.errors import UserError

DATE_ORDERS = ("DMY", "MDY", "YMD")
# Three numbers with the same separator (group 2), such as "03/04/2021", "3.4.21" or "3 - 4 - 2021".
_NUMERIC_DATE = re.compile(r"(?<![\d:./-])(\d\d?)( ?[./-] ?| )(\d\d?)\2(\d{4}|\d\d)(?![\d:])")
# Unix time in seconds, milliseconds, microseconds or nanoseconds. Group 1 is the seconds.
_UNIX_TIME = re.compile(r"(\d{9,10})(?:\d{3}){0,3}(?:\.\d+)?")
# A year, or a date and perhaps a time without separators: "2021", "20210403" or "202104031530".
_COMPACT_DATE = re.compile(r"\d{4}|(?:1[89]|20)\d{6}(?:\d{4}|\d{6})?")
# Four digits that are not a time zone's offset, such as "+0200".
_YEAR = re.compile(r"\b\d{4}\b(?<![+-]\d{4})")
# Supplies the parts that a date leaves out. A date without a year gets the year 4, so that `_parse` can
# recognise it and refuse it.
_DEFAULTS = datetime.datetime(4, 1, 1)


def read_dates(texts: Iterable[str], order: str | None, language: str) -> dict[str, float]:
    """Maps each text to its seconds since 1970, or to NaN if it is not a date.

    `order` is one of `DATE_ORDERS`, or None to infer it. A time without a zone counts as UTC.
    """
    numeric = {text: _numeric_date(text) for text in texts}
    order = order or _infer_order([match for match in numeric.values() if match])
    times = {}
    for text, match in numeric.items():
        if not match:
            moment = _parse(text, language)
        elif day := _date_in_order(match[1], match[3], match[4], order):
            moment = _parse(f"{day} {text[: match.start()]} {text[match.end() :]}", language)
            moment = moment or datetime.datetime.combine(day, datetime.time())
        else:
            moment = None
        times[text] = moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp() if moment else math.nan
    return times


def _numeric_date(text: str) -> re.Match[str] | None:
    """Finds an all-numeric date in `text`. "3 May 2021 10.05.11" has none: its three numbers are a time."""
    match = _NUMERIC_DATE.search(text)
    return match if match and (len(match[4]) == 4 or not _YEAR.search(text)) else None


@functools.lru_cache(1 << 16)
def _date_in_order(first: str, second: str, third: str, order: str) -> datetime.date | None:
    year = "%Y" if len(third) == 4 else "%y"
    pattern = {"DMY": f"%d %m {year}", "MDY": f"%m %d {year}", "YMD": "%y %m %d"}[order]
    with contextlib.suppress(ValueError):
        return datetime.datetime.strptime(f"{first} {second} {third}", pattern).date()
    return None


def _infer_order(matches: list[re.Match[str]]) -> str:
    """Returns the order of day, month and year that makes every date valid.

    Dates that are invalid in all orders are ignored. It raises `UserError` if no order fits, or if several
    fit and give different dates.
    """
    days = {m[0]: {order: _date_in_order(m[1], m[3], m[4], order) for order in DATE_ORDERS} for m in matches}
    days = {text: readings for text, readings in days.items() if any(readings.values())}
    possible_orders = [order for order in DATE_ORDERS if all(readings[order] for readings in days.values())]
    # Nearly every date with a two-digit year is also valid as YMD. Years vary less than days do, so rule YMD
    # out unless the first number takes fewer values than the last.
    if len(possible_orders) > 1 and len({m[1] for m in matches}) >= len({m[4] for m in matches}):
        possible_orders = [order for order in possible_orders if order != "YMD"]
    if not possible_orders:
        day_first, month_first = (next(t for t in days if not days[t][order]) for order in ("MDY", "DMY"))
        raise UserError(
            f"The dates {day_first!r} and {month_first!r} put day and month in different orders. Write all "
            "dates one way, or give --date-order DMY or MDY to drop the rows that do not fit it."
        )
    for text, readings in days.items():
        if len({readings[order] for order in possible_orders}) > 1:
            choices = " or ".join(
                f"{readings[order]:%d %B %Y} (--date-order {order})" for order in possible_orders
            )
            raise UserError(
                f"The order of day and month is ambiguous, and no row settles it: {text!r} may be {choices}."
            )
    return possible_orders[0]


def _parse(text: str, language: str) -> datetime.datetime | None:
    """Tries the parsers from the fastest to the one that knows most languages and time zones."""
    if re.fullmatch(r"\d*(\.\d+)?", text) and not _COMPACT_DATE.fullmatch(text):
        unix = _UNIX_TIME.fullmatch(text)
        return datetime.datetime.fromtimestamp(int(unix[1]), datetime.UTC) if unix else None
    with contextlib.suppress(ValueError):
        if "-" in text[:5] or "T" in text:
            return datetime.datetime.fromisoformat(text.strip())
    # dateutil would take "GMT+0200" for two hours behind, as POSIX does.
    text = re.sub(r"(?:GMT|UTC)([+-][\d:]+)(?: \(.*\))?", r"\1", text)
    with warnings.catch_warnings(), contextlib.suppress(ValueError, OverflowError, Warning):
        warnings.simplefilter("error", dateutil.parser.UnknownTimezoneWarning)
        moment = dateutil.parser.parse(text, default=_DEFAULTS)
        moment.utcoffset()  # This call raises `ValueError` if the zone's offset is out of range.
        return moment if moment.year >= 1000 else None
    with contextlib.suppress(ValueError, OverflowError):
        return _multilingual_parser(language).get_date_data(text).date_obj
    return None


@functools.cache
def _multilingual_parser(language: str) -> Any:
    """Returns a parser that refuses "yesterday" and "3 May", whose meaning would depend on today's date."""
    import dateparser.data
    import dateparser.date

    settings = {
        "PARSERS": ["absolute-time"],
        "REQUIRE_PARTS": ["month", "year"],
        "PREFER_DAY_OF_MONTH": "first",
    }
    languages = [code for code in dict.fromkeys([language, "en"]) if code in dateparser.data.language_order]
    return dateparser.date.DateDataParser(languages, use_given_order=True, settings=settings)
