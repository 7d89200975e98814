"""Rows from JSON Lines, and from JSON documents that hold a list of articles."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from kh_jax.errors import UserError
from kh_jax.reading.columns import (
    column_names_for,
    count_named_fields,
    find_columns,
    make_row,
    normalize_column_name,
)
from kh_jax.reading.generated import is_generate_output
from kh_jax.reading.rows import MAX_JSON_NESTING, MAX_LINE_CHARACTERS, ReadOptions, Row
from kh_jax.reading.streams import Stream

_DECODER = json.JSONDecoder(strict=False)  # Lets a raw tab or line break stand inside a string.
# What may separate two values: white space, commas, Ctrl-Z, byte-order marks, comments and Markdown fences.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\x1a\ufeff]+|(?://|#|```).*\n|```\Z)*")
# Matches the comma of `[1, 2,]`. Strings are matched too (group 1), so that commas inside them are skipped.
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|,(?=\s*[]}])', re.DOTALL)
_TOO_DEEP = f"JSON nested deeper than {MAX_JSON_NESTING} levels"
# Fields that can be lists within a single row. An article, for example, can be a list of paragraphs.
_LIST_FIELDS = ("article", "keyphrases", "queries", "clicks", "references")


def read_json(stream: Stream, options: ReadOptions) -> Iterator[Row]:
    """Yields a row for each object or string in the file.

    Objects may differ in their keys, so a column counts as missing only if the first 100 all lack it.
    """
    values = _line_values(stream) if options.format == "jsonl" else _document_values(stream)
    objects = (item for where, value in values for item in _unwrap_table(where, value, options.columns))
    first_objects = list(itertools.islice(objects, 100))
    keys = list({key: 0 for _, value in first_objects if isinstance(value, dict) for key in value})
    # `count_named_fields` counts the keys' known fields, such as the headline. Without an article it is 0.
    if keys and (options.columns or not count_named_fields(keys, options.columns)):
        find_columns(keys, options.columns, stream.name)  # Raises if a needed column is missing.
    keys, columns = [], {}
    for where, value in itertools.chain(first_objects, objects):
        if isinstance(value, dict):
            if list(value) != keys:
                columns = find_columns(keys := list(value), options.columns, where, required=False)
            yield make_row(where, value, columns, options)
        elif isinstance(value, str):
            yield Row(where, {"article": value})
        else:
            yield value if isinstance(value, Row) else Row(where, fault="not a JSON object")


def _unwrap_table(where: str, value: Any, chosen_columns: Mapping[str, str]) -> list[tuple[str, Any]]:
    """Returns the rows of `value` if it is a whole table, or else `value` itself, each with its location.

    `chosen_columns` maps a field to the column that the user chose for it. A line of `kh-jax generate`'s
    output holds a list of headlines, but is a single row.
    """
    if _is_deeper_than(value, MAX_JSON_NESTING):
        return [(where, Row(where, fault=_TOO_DEEP))]
    is_nested = isinstance(value, dict) and _is_deeper_than(value, 1) and not is_generate_output(value)
    rows = _table_rows(value, chosen_columns) if is_nested else []
    return [(f"{where}, item {n}", row) for n, row in enumerate(rows, 1)] or [(where, value)]


def _is_deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(
        _is_deeper_than(child, levels - 1) for child in children if type(child) is not str
    )


def _table_rows(value: dict[str, Any], chosen_columns: Mapping[str, str]) -> list[Any]:
    """Returns the rows of an object that holds a whole table, or [] if the object is a single row."""
    parts, first = list(value.values()), next(iter(value.values()))
    # The "split" layout of pandas: {"columns": [...], "data": [[...], ...]}.
    if isinstance(names := value.get("columns"), list) and isinstance(data := value.get("data"), list):
        return [
            dict(zip(map(str, names), row, strict=False)) if isinstance(row, list) else row for row in data
        ]
    if all(isinstance(part, dict) for part in parts):
        # One object for each row: {"row key": {"article": ...}, ...}.
        if count_named_fields(first, chosen_columns):
            has_ids = any(
                normalize_column_name(name) in column_names_for("id", chosen_columns) for name in first
            )
            return [row if has_ids or key.isdecimal() else {"id": key} | row for key, row in value.items()]
        # One object for each column: {"article": {"0": ..., "1": ...}, ...}.
        if all(part.keys() == first.keys() for part in parts) and (len(parts) > 1 or "0" in first):
            return [{name: part[key] for name, part in value.items()} for key in first]
    lists = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
    # One list for each column: {"article": [...], "headline": [...]}.
    if first not in lists and all(isinstance(part, list) and len(part) == len(first) for part in parts):
        is_single_row = set(map(normalize_column_name, value)) <= {
            name for field in _LIST_FIELDS for name in column_names_for(field, chosen_columns)
        }
        return (
            [] if is_single_row else [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
        )
    # What remains is a single row, or a wrapper around a list of rows: {"articles": [{...}, ...]}.
    if count_named_fields([name for name, part in value.items() if part not in lists], chosen_columns):
        return []
    # Prefer a list whose objects have an article. Failing that, take any list of objects, unless the outer
    # keys name the article and another field, as those of a single row do.
    fallback = lists if count_named_fields(value, chosen_columns) < 2 else []
    lists = [rows for rows in lists if count_named_fields(rows[0], chosen_columns)] or fallback
    return lists[0] if len(lists) == 1 else []


def _without_trailing_commas(text: str) -> str:
    return _STRING_OR_TRAILING_COMMA.sub(r"\1", text)


def _decode_line(line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except ValueError:
        return _DECODER.decode(_without_trailing_commas(line))


def _line_values(stream: Stream) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(stream.lines(), 1):
        where = f"{stream.name}, line {number}"
        try:
            if line := line.rstrip().removesuffix(","):
                yield where, _decode_line(line)
        except (ValueError, RecursionError) as error:
            yield where, Row(where, fault="not valid JSON" if isinstance(error, ValueError) else _TOO_DEEP)


def _document_values(stream: Stream) -> Iterator[tuple[str, Any]]:
    """Streams the items of a top-level list, or a run of top-level values, one at a time."""
    text, buffer, start, line, in_list = stream.text(), "", 0, 1, False
    while True:
        end = _BETWEEN_VALUES.match(buffer, start).end()  # type: ignore[union-attr]
        line, start = line + buffer.count("\n", start, end), end
        if buffer.startswith("]" if in_list else "[", start):
            in_list, start = not in_list, start + 1
            continue
        try:
            value, end = _DECODER.raw_decode(buffer, start)
            yield f"{stream.name}, line {line}", value
            line, start = line + buffer.count("\n", start, end), end
        except RecursionError:
            raise UserError(f"{stream.name}, line {line}: {_TOO_DEEP}. Keep only the articles.") from None
        except ValueError as error:
            # The value may only be incomplete. Retry without trailing commas, and then with more of the file.
            is_too_long = (buffered := len(buffer) - start) > MAX_LINE_CHARACTERS
            if len(rest := _without_trailing_commas(buffer[start:])) < buffered:
                buffer, start = rest, 0
            elif not is_too_long and (more := text.read(max(1 << 18, buffered))):
                buffer, start = buffer[start:] + more, 0
            elif not buffered and not in_list:
                return
            else:
                line += buffer.count("\n", start, getattr(error, "pos", start))
                fault = (
                    f"or over {MAX_LINE_CHARACTERS:,} characters"
                    if is_too_long
                    else getattr(error, "msg", error)
                )
                raise UserError(
                    f"{stream.name}, line {line}: not valid JSON ({fault}). Mend it, or put one object on "
                    "each line and pass --format jsonl, which skips bad lines."
                ) from None
