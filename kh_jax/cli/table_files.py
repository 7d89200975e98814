"""Writes rows to a JSON Lines, CSV or Parquet file, atomically.

CSV and Parquet need all column names before the first row. So the rows are first spooled to a temporary file,
in chunks, and the writers read them back from there.
"""

import csv
import itertools
import json
import math
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.text.escaping import for_spreadsheet

Row = dict[str, Any]
ReadChunks = Callable[[], Iterator[list[Row]]]
_CHUNK_ROWS = 512
# This file is put in `parts_folder` just before the output is moved into place. If it remains, the command
# was killed before it cleaned up, so running the command again may overwrite the output.
_PUBLISHING_MARKER = "publishing"


def format_of(out: str) -> str:
    """Returns the file's suffix, or raises `UserError` if it is not a supported format."""
    suffix = Path(out).suffix.lower()
    if suffix not in _WRITERS:
        raise UserError(f"--out {out}: the name must end in one of {', '.join(_WRITERS)}.")
    return suffix


def parts_folder(out: str) -> Any:
    """Returns the working folder that exists beside `out` until `out` is complete.

    `kh_jax.inference.resumable` saves partial results there, so that a killed command can resume.
    """
    return storage.path(f"{storage.path(out)}.unfinished")


def check_is_new(out: str) -> None:
    if storage.path(out).exists() and _PUBLISHING_MARKER not in storage.names_in(parts_folder(out)):
        raise UserError(f"{out} already exists. Choose another --out, or remove it.")


def write_table(rows: Iterable[Row], out: str, last_columns: dict[str, type]) -> None:
    """Writes the rows to `out`, and removes its `parts_folder`.

    `last_columns` maps the names of the table's final columns to their types. It is read only after `rows` is
    exhausted, so a generator of rows may fill it in.
    """
    parts = parts_folder(out)
    with storage.scratch_folder(parts) as scratch:
        _write_local(rows, file := scratch / f"whole{format_of(out)}", last_columns)
        storage.write_bytes(parts / _PUBLISHING_MARKER, b"")
        if storage.is_remote(out):
            storage.copy_file(file, out)
        else:
            shutil.move(file, os.path.realpath(storage.path(out)))
    storage.remove_folder(parts)


def _write_local(rows: Iterable[Row], file: Path, last_columns: dict[str, type]) -> None:
    names: dict[str, Any] = {}
    rows, chunk_count = iter(rows), 0
    with tempfile.TemporaryFile(dir=file.parent) as spool:
        while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
            names |= dict.fromkeys(name for row in chunk for name in row)
            pickle.dump(chunk, spool)
            chunk_count += 1

        def read_chunks() -> Iterator[list[Row]]:
            spool.seek(0)
            return (pickle.load(spool) for _ in range(chunk_count))

        _WRITERS[file.suffix](
            file,
            read_chunks,
            {name: None for name in names or ["id"] if name not in last_columns} | last_columns,
        )


def _to_json(value: Any) -> str:
    """Returns the value as JSON. NaN and infinities become null, because JSON does not allow them."""

    def without_non_finite(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: without_non_finite(item) for key, item in each.items()}
        if isinstance(each, list | tuple):
            return list(map(without_non_finite, each))
        return None if isinstance(each, float) and not math.isfinite(each) else each

    return json.dumps(without_non_finite(value), ensure_ascii=False, default=str)


def _to_text(value: Any) -> str | None:
    if value is None:
        return None
    return _to_json(value) if isinstance(value, list | tuple | dict) else str(value)


def _write_json_lines(file: Path, read_chunks: ReadChunks, columns: dict[str, Any]) -> None:
    with file.open("w", encoding="utf-8", errors="backslashreplace") as lines:
        lines.writelines(_to_json(row) + "\n" for chunk in read_chunks() for row in chunk)


def _write_csv(file: Path, read_chunks: ReadChunks, columns: dict[str, Any]) -> None:
    """Writes CSV with a byte order mark, without which Excel does not read the file as UTF-8."""
    with file.open("w", encoding="utf-8-sig", errors="replace", newline="") as lines:
        writer = csv.writer(lines)
        writer.writerow(map(for_spreadsheet, columns))
        for row in itertools.chain.from_iterable(read_chunks()):
            writer.writerow(for_spreadsheet(_to_text(row.get(name)) or "") for name in columns)


def _write_parquet(file: Path, read_chunks: ReadChunks, columns: dict[str, Any]) -> None:
    """Writes Parquet. A column whose values have no common type is written as text."""
    import pyarrow
    import pyarrow.parquet

    types = {
        name: {str: pyarrow.string(), float: pyarrow.float64()}.get(kind, pyarrow.null())
        for name, kind in columns.items()
    }
    text_columns: set[str] = set()
    for chunk in read_chunks():
        for name in columns.keys() - text_columns:
            try:
                both = (types[name], pyarrow.array([row.get(name) for row in chunk]).type)
                schemas = [pyarrow.schema({name: each}) for each in both]
                types[name] = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
            except (pyarrow.ArrowException, OverflowError):
                text_columns.add(name)
    schema = pyarrow.schema(types | dict.fromkeys(text_columns, pyarrow.string()))
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for chunk in read_chunks():
            rows = [row | {name: _to_text(row.get(name)) for name in text_columns} for row in chunk]
            writer.write_table(pyarrow.Table.from_pylist(rows, schema))


_WRITERS = {".jsonl": _write_json_lines, ".csv": _write_csv, ".parquet": _write_parquet}
