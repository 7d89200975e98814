"""Rows from JSON Lines, and from JSON documents that hold a list of articles."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from kh_jax.errors import UserError
from kh_jax.reading import streams
from kh_jax.reading.columns import find_columns, header_strength, require_columns
from kh_jax.reading.rows import MAX_JSON_NESTING, MAX_LINE_CHARACTERS, BadRow, ReadOptions, Row

_DECODER = json.JSONDecoder(strict=False)  # Lets a raw tab or line break stand inside a string.
_BETWEEN_VALUES = re.compile(r"(?:[\s,\x1a\ufeff]+|(?://|#|```).*\n|```\Z)*")  # With comments and fences.
_TOO_DEEP = f"JSON nested deeper than {MAX_JSON_NESTING} levels"
_LOOK_AHEAD = 100


def read_json_lines(stream: streams.Stream, options: ReadOptions) -> Iterator[Row | BadRow]:
    def values() -> Iterator[tuple[str, Any]]:
        for number, line in enumerate(streams.lines(stream, options.encoding), 1):
            if not line or line.isspace():
                continue
            where = f"{stream.name}, line {number}"
            try:
                value = _DECODER.decode(line.rstrip().removesuffix(","))
                yield where, BadRow("", where, _TOO_DEEP) if _too_deep(value) else value
            except RecursionError:
                yield where, BadRow("", where, _TOO_DEEP)
            except ValueError:
                yield where, BadRow("", where, "not valid JSON")

    return object_rows(values(), stream.name, options)


def read_json(stream: streams.Stream, options: ReadOptions) -> Iterator[Row | BadRow]:
    values = _document_values(streams.open_text(stream, options.encoding), stream.name)
    return object_rows(values, stream.name, options)


def object_rows(values: Iterable[tuple[str, Any]], file: str, options: ReadOptions) -> Iterator[Row | BadRow]:
    """Objects may differ in their keys, so a column is missing only if the first hundred all lack it."""
    objects = (item for where, value in values for item in _unwrapped(where, value, options))
    first = list(itertools.islice(objects, _LOOK_AHEAD))
    keys = list(dict.fromkeys(key for _, value in first if isinstance(value, dict) for key in value))
    if keys and (options.columns or not header_strength(keys, options.columns)):
        require_columns(keys, options.columns, file)

    known: tuple[str, ...] = ()
    columns: dict[str, int] = {}
    for where, value in itertools.chain(first, objects):
        if isinstance(value, BadRow):
            yield value
        elif isinstance(value, str):
            yield Row(where, {"article": value})
        elif not isinstance(value, dict):
            yield BadRow("", where, "not a JSON object")
        else:
            if tuple(value) != known:
                known = tuple(value)
                columns = find_columns(known, options.columns, where)
            yield Row(where, {field: value[known[place]] for field, place in columns.items()}, whole=value)


def _unwrapped(where: str, value: Any, options: ReadOptions) -> list[tuple[str, Any]]:
    """Opens an envelope such as {"status": "ok", "articles": [...]}."""
    if not isinstance(value, dict):
        return [(where, value)]
    lists = [
        items
        for items in value.values()
        if isinstance(items, list)
        and items
        and isinstance(items[0], dict)
        and header_strength(list(items[0]), options.columns)
    ]
    if len(lists) != 1 or header_strength(
        [k for k, v in value.items() if v is not lists[0]], options.columns
    ):
        return [(where, value)]
    return [(f"{where}, item {number}", item) for number, item in enumerate(lists[0], 1)]


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_JSON_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return True


def _document_values(text: IO[str], file: str) -> Iterator[tuple[str, Any]]:
    """Streams the items of a top-level list, or a run of top-level values, one at a time."""
    buffer, start, line, in_list, ended = "", 0, 1, False, False
    while True:
        gap = _BETWEEN_VALUES.match(buffer, start)
        assert gap is not None
        line += buffer.count("\n", start, gap.end())
        start = gap.end()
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
        where = f"{file}, line {line}"
        yield where, BadRow("", where, _TOO_DEEP) if _too_deep(value) else value
        line += buffer.count("\n", start, end)
        start = end
