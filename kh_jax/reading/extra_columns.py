"""Reads the columns that a corpus stores for a training objective.

These are the example's weight, the rejected headline of a preference pair, and any named with `--keep`.
"""

import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from kh_jax.errors import UserError, did_you_mean
from kh_jax.reading.cleaning import clean, clean_line
from kh_jax.reading.columns import normalize_column_name
from kh_jax.reading.record import REJECTED, WEIGHT
from kh_jax.reading.rows import MAX_ARTICLE_CHARACTERS, ReadOptions, Row

_FLAGS = {WEIGHT: "--weight-column", REJECTED: "--rejected-column"}
# JSON objects may differ in their keys, so a column counts as missing only if this many rows all lack it.
_ROWS_SEARCHED = 100


class BadCell(ValueError):
    """A cell that makes its row unusable. The message gives the reason."""


def pick_extra_columns(rows: Iterator[Row], options: ReadOptions, file: str) -> Iterator[Row]:
    """Fills in the `extra` cells of one file's rows from `Row.whole`, which has every cell by column name."""
    first_rows = list(itertools.islice(rows, _ROWS_SEARCHED))
    header = list(dict.fromkeys(name for row in first_rows for name in row.whole))
    present = {}
    # One held-out file may have weights while another has none. The rows of the latter get weight 1.
    defaults = {WEIGHT: 1} if WEIGHT in options.extra_columns else {}
    for feature, column in options.extra_columns.items():
        if normalize_column_name(column) in map(normalize_column_name, header):
            present[feature] = column
        elif options.needs_extra_columns and not all(row.fault for row in first_rows):
            raise UserError(
                f"{file} has no column {column!r} ({_FLAGS.get(feature, '--keep')}). Its columns are: "
                f"{', '.join(map(repr, header[:40])) or 'none'}.{did_you_mean(column, header)}"
            )
    for row in itertools.chain(first_rows, rows):
        cells = {normalize_column_name(name): value for name, value in row.whole.items()}
        row.extra = defaults | {
            name: row.whole.get(column, cells.get(normalize_column_name(column)))
            for name, column in present.items()
        }
        yield row


def clean_extra_columns(cells: Mapping[str, Any], headline: str, changed: Counter[str]) -> dict[str, str]:
    columns = {name: cell_text(value) for name, value in cells.items()}
    for name, text in columns.items():
        if len(text) > MAX_ARTICLE_CHARACTERS:
            raise BadCell(f"longer than {MAX_ARTICLE_CHARACTERS:,} characters")
        columns[name] = (clean_line if name == REJECTED else clean)(text, changed)
    if WEIGHT in columns:
        columns[WEIGHT] = repr(parse_weight(columns[WEIGHT]))
    if columns.get(REJECTED) == "":
        raise BadCell("no rejected headline")
    if columns.get(REJECTED) == headline:
        raise BadCell("the rejected headline is the headline")
    return columns


def cell_text(value: Any) -> str:
    """Converts any cell to text. Lists and objects become JSON, and None and NaN become ""."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return "" if value is None or value != value else str(value)


def parse_number(text: str, name: str) -> float:
    """Parses a finite number, or raises `BadCell` with `name` in the message.

    "0,5" is 0.5 and "1,234,567" has thousands separators, but "1,234" could be either and is refused.
    """
    if not (text := text.strip().replace("−", "-")):
        raise BadCell(f"no {name}")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise BadCell(f"the {name} has a comma that may be a decimal point or separate thousands")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):
        text = text.replace(",", "")
    with contextlib.suppress(ValueError):
        number = float({"true": "1", "false": "0"}.get(text.lower(), text.replace(",", ".")))
        if abs(number) < 1e30:  # A batch's sum must fit in float32.
            return number
    raise BadCell(f"the {name} is not a finite number")


def parse_weight(text: str) -> float:
    if (weight := parse_number(text, WEIGHT)) < 0:
        raise BadCell("the weight is negative")
    return weight
