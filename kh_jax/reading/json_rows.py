"""Rows from JSON Lines, and from JSON documents that hold a list of articles."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from kh_jax.errors import UserError
from kh_jax.reading.columns import find_columns, header_strength, names_for, plain, row_of
from kh_jax.reading.generated import is_generated
from kh_jax.reading.rows import MAX_JSON_NESTING, MAX_LINE_CHARACTERS, ReadOptions, Row
from kh_jax.reading.streams import Stream

_DECODER = json.JSONDecoder(strict=False)  # Lets a raw tab or line break stand inside a string.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\x1a\ufeff]+|(?://|#|```).*\n|```\Z)*")  # With comments and fences.
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|,(?=\s*[]}])', re.DOTALL)
_TOO_DEEP = f"JSON nested deeper than {MAX_JSON_NESTING} levels"
# One article may have these as lists: its paragraphs, and so on.
_LISTS = ("article", "keyphrases", "queries", "clicks", "references")


def read_json(stream: Stream, options: ReadOptions) -> Iterator[Row]:
    """Objects may differ in their keys, so a column is missing only if the first hundred all lack it."""
    values = _line_values(stream) if options.format == "jsonl" else _document_values(stream)
    objects = (item for where, value in values for item in _unwrapped(where, value, options.columns))
    first = list(itertools.islice(objects, 100))
    keys = list({key: 0 for _, value in first if isinstance(value, dict) for key in value})
    if keys and (options.columns or not header_strength(keys, options.columns)):
        find_columns(keys, options.columns, stream.name)
    keys, columns = [], {}
    for where, value in itertools.chain(first, objects):
        if isinstance(value, dict):
            if list(value) != keys:
                columns = find_columns(keys := list(value), options.columns, where, required=False)
            yield row_of(where, value, columns, options)
        elif isinstance(value, str):
            yield Row(where, {"article": value})
        else:
            yield value if isinstance(value, Row) else Row(where, fault="not a JSON object")


def _unwrapped(where: str, value: Any, given: Mapping[str, str]) -> list[tuple[str, Any]]:
    if _deeper(value, MAX_JSON_NESTING):
        return [(where, Row(where, fault=_TOO_DEEP))]
    is_nested = isinstance(value, dict) and _deeper(value, 1) and not is_generated(value)
    rows = _rows_in(value, given) if is_nested else []
    return [(f"{where}, item {n}", row) for n, row in enumerate(rows, 1)] or [(where, value)]


def _deeper(value: Any, levels: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return inner is not None and (
        not levels or any(_deeper(x, levels - 1) for x in inner if type(x) is not str)
    )


def _rows_in(value: dict[str, Any], given: Mapping[str, str]) -> list[Any]:
    """The rows of an object that is a whole table: in a layout of pandas, or as in {"articles": [...]}."""
    parts, first = list(value.values()), next(iter(value.values()))
    if isinstance(names := value.get("columns"), list) and isinstance(data := value.get("data"), list):
        return [dict(zip(map(str, names), x, strict=False)) if isinstance(x, list) else x for x in data]
    if all(isinstance(part, dict) for part in parts):
        if header_strength(first, given):
            has_ids = any(plain(name) in names_for("id", given) for name in first)
            return [row if has_ids or key.isdecimal() else {"id": key} | row for key, row in value.items()]
        if all(part.keys() == first.keys() for part in parts) and (len(parts) > 1 or "0" in first):
            return [{name: part[key] for name, part in value.items()} for key in first]
    lists = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
    if first not in lists and all(isinstance(part, list) and len(part) == len(first) for part in parts):
        is_one = set(map(plain, value)) <= {name for field in _LISTS for name in names_for(field, given)}
        return [] if is_one else [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    if header_strength([name for name, part in value.items() if part not in lists], given):
        return []
    others = lists if header_strength(value, given) < 2 else []
    lists = [rows for rows in lists if header_strength(rows[0], given)] or others
    return lists[0] if len(lists) == 1 else []


def _without_trailing_commas(text: str) -> str:
    return _STRING_OR_TRAILING_COMMA.sub(r"\1", text)


def _decoded(line: str) -> Any:
    try:
        return _DECODER.decode(line)
    except ValueError:
        return _DECODER.decode(_without_trailing_commas(line))


def _line_values(stream: Stream) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(stream.lines(), 1):
        where = f"{stream.name}, line {number}"
        try:
            if line := line.rstrip().removesuffix(","):
                yield where, _decoded(line)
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
            is_long = (held := len(buffer) - start) > MAX_LINE_CHARACTERS
            if len(rest := _without_trailing_commas(buffer[start:])) < held:
                buffer, start = rest, 0
            elif not is_long and (more := text.read(max(1 << 18, held))):
                buffer, start = buffer[start:] + more, 0
            elif not held and not in_list:
                return
            else:
                line += buffer.count("\n", start, getattr(error, "pos", start))
                fault = (
                    f"or over {MAX_LINE_CHARACTERS:,} characters" if is_long else getattr(error, "msg", error)
                )
                raise UserError(
                    f"{stream.name}, line {line}: not valid JSON ({fault}). Mend it, or give one object a "
                    "line with --format jsonl, where a bad line costs only itself."
                ) from None
