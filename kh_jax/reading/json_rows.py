"""Rows from JSON Lines, and from JSON documents that hold a list of articles."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from kh_jax.errors import UserError
from kh_jax.reading import streams
from kh_jax.reading.columns import find_columns, header_strength, names_for, plain, require_columns, row_of
from kh_jax.reading.rows import MAX_JSON_NESTING, MAX_LINE_CHARACTERS, BadRow, ReadOptions, Row

_DECODER = json.JSONDecoder(strict=False)  # Lets a raw tab or line break stand inside a string.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\x1a\ufeff]+|(?://|#|```).*\n|```\Z)*")  # With comments and fences.
_TOO_DEEP = f"JSON nested deeper than {MAX_JSON_NESTING} levels"
_LISTS = ("article", "keyphrases", "queries", "clicks", "references")


def read_json(stream: streams.Stream, options: ReadOptions) -> Iterator[Row | BadRow]:
    """Objects may differ in their keys, so a column is missing only if the first hundred all lack it."""
    values = (_line_values if options.format == "jsonl" else _document_values)(stream, options.encoding)
    objects = (item for where, value in values for item in _unwrapped(where, value, options))
    first = list(itertools.islice(objects, 100))
    keys = list(dict.fromkeys(key for _, value in first if isinstance(value, dict) for key in value))
    if keys and (options.columns or not header_strength(keys, options.columns)):
        require_columns(keys, options.columns, stream.name)
    keys, columns = [], {}
    for where, value in itertools.chain(first, objects):
        if isinstance(value, dict):
            if list(value) != keys:
                keys, columns = list(value), find_columns(list(value), options.columns, where)
            yield row_of(where, keys, list(value.values()), columns, options)
        elif isinstance(value, str):
            yield Row(where, {"article": value})
        else:
            yield value if isinstance(value, BadRow) else BadRow("", where, "not a JSON object")


def _unwrapped(where: str, value: Any, options: ReadOptions) -> list[tuple[str, Any]]:
    if _too_deep(value):
        return [(where, BadRow("", where, _TOO_DEEP))]
    rows = _rows_in(value, options) if isinstance(value, dict) and value else None
    return [(f"{where}, item {n}", row) for n, row in enumerate(rows, 1)] if rows else [(where, value)]


def _rows_in(value: dict[str, Any], options: ReadOptions) -> list[Any] | None:
    """An object that is a whole table: in one of pandas' layouts, or an envelope such as {"articles":
    [...]}."""
    parts, first = list(value.values()), next(iter(value.values()))
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [
            dict(zip(map(str, value["columns"]), row, strict=False)) if isinstance(row, list) else row
            for row in value["data"]
        ]
    if all(isinstance(part, dict) for part in parts):
        if header_strength(list(first), options.columns):
            has_ids = any(plain(name) in names_for("id", options.columns) for name in first)
            return [row if has_ids or key.isdecimal() else {"id": key} | row for key, row in value.items()]
        if all(part.keys() == first.keys() for part in parts) and (len(parts) > 1 or "0" in first):
            return [{name: part[key] for name, part in value.items()} for key in first]
    # One article may have lists too: its paragraphs, keyphrases, queries, clicks and references.
    is_one = set(map(plain, value)) <= {
        name for field in _LISTS for name in names_for(field, options.columns)
    }
    if (
        not is_one
        and all(isinstance(part, list) and len(part) == len(first) for part in parts)
        and not any(isinstance(x, dict) for x in first)
    ):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    lists = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
    if header_strength([name for name, part in value.items() if part not in lists], options.columns):
        return None
    lists = [rows for rows in lists if header_strength(list(rows[0]), options.columns)] or lists
    return lists[0] if len(lists) == 1 else None


def _line_values(stream: streams.Stream, encoding: str | None) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(streams.lines(stream, encoding), 1):
        where = f"{stream.name}, line {number}"
        try:
            if line.strip():
                yield where, _DECODER.decode(line.rstrip().removesuffix(","))
        except (ValueError, RecursionError) as error:
            yield where, BadRow("", where, "not valid JSON" if isinstance(error, ValueError) else _TOO_DEEP)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_JSON_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return True


def _document_values(stream: streams.Stream, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Streams the items of a top-level list, or a run of top-level values, one at a time."""
    text, file = streams.open_text(stream, encoding), stream.name
    buffer, start, line, in_list, ended = "", 0, 1, False, False
    while True:
        end = _BETWEEN_VALUES.match(buffer, start).end()  # type: ignore[union-attr]
        line, start = line + buffer.count("\n", start, end), end
        if buffer.startswith("]" if in_list else "[", start):
            in_list, start = not in_list, start + 1
            continue
        try:
            value, end = _DECODER.raw_decode(buffer, start)
        except RecursionError:
            raise UserError(f"{file}, line {line}: {_TOO_DEEP}. Keep only the articles' fields.") from None
        except ValueError as error:
            if ended and start == len(buffer) and not in_list:
                return
            if ended or len(buffer) - start > MAX_LINE_CHARACTERS:
                line += buffer.count("\n", start, getattr(error, "pos", start))
                fault = (
                    getattr(error, "msg", error) if ended else f"or over {MAX_LINE_CHARACTERS:,} characters"
                )
                raise UserError(
                    f"{file}, line {line}: not valid JSON ({fault}). Mend it, or give one object a line "
                    "with --format jsonl, where a bad line costs only itself."
                ) from None
            more = text.read(max(1 << 18, len(buffer) - start))
            buffer, start, ended = buffer[start:] + more, 0, not more
            continue
        yield f"{file}, line {line}", value
        line, start = line + buffer.count("\n", start, end), end
