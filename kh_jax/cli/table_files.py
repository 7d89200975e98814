"""Rows as a JSON Lines, CSV or Parquet file, which appears whole or not at all."""

import contextlib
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
Parts = Callable[[], Iterator[list[Row]]]
_ROWS_AT_ONCE = 512
# In the folder of parts, it says that the output file is this job's own, and may be written again.
_PUBLISHING = "publishing"


def kind_of(out: str) -> str:
    suffix = Path(out).suffix.lower()
    if suffix not in _WRITERS:
        raise UserError(f"--out {out}: the name must end in one of {', '.join(_WRITERS)}.")
    return suffix


def parts_folder(out: str) -> Any:
    """Where unfinished work on `out` waits."""
    return storage.path(f"{storage.path(out)}.unfinished")


def check_is_new(out: str) -> None:
    if storage.path(out).exists() and _PUBLISHING not in storage.names_in(parts_folder(out)):
        raise UserError(f"{out} already exists. Choose another --out, or remove it.")


def write_table(rows: Iterable[Row], out: str, last: dict[str, type]) -> None:
    """Writes `out`, and removes its `parts_folder`. `last` are the columns that a table ends in, with their
    types. It is read, and the other columns are known, only once every row has been seen."""
    parts = parts_folder(out)
    with storage.scratch_folder(parts) as scratch:
        _write_local(rows, file := scratch / f"whole{kind_of(out)}", last)
        storage.write_bytes(parts / _PUBLISHING, b"")
        if storage.is_remote(out):
            storage.copy_file(file, out)
        else:
            shutil.move(file, os.path.realpath(storage.path(out)))
    storage.remove_folder(parts)


def _write_local(rows: Iterable[Row], file: Path, last: dict[str, type]) -> None:
    names: dict[str, Any] = {}
    rows, count = iter(rows), 0
    with tempfile.TemporaryFile(dir=file.parent) as waiting:
        while part := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            names |= dict.fromkeys(name for row in part for name in row)
            pickle.dump(part, waiting)
            count += 1

        def parts() -> Iterator[list[Row]]:
            waiting.seek(0)
            return (pickle.load(waiting) for _ in range(count))

        _WRITERS[file.suffix](
            file, parts, {name: None for name in names or ["id"] if name not in last} | last
        )


def _json(value: Any) -> str:
    """JSON has no NaN."""

    def finite(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: finite(item) for key, item in each.items()}
        if isinstance(each, list | tuple):
            return list(map(finite, each))
        return None if isinstance(each, float) and not math.isfinite(each) else each

    return json.dumps(finite(value), ensure_ascii=False, default=str)


def _text(value: Any) -> str | None:
    return None if value is None else _json(value) if isinstance(value, list | tuple | dict) else str(value)


def _write_json_lines(file: Path, parts: Parts, columns: dict[str, Any]) -> None:
    with file.open("w", encoding="utf-8", errors="backslashreplace") as lines:
        lines.writelines(_json(row) + "\n" for part in parts() for row in part)


def _write_csv(file: Path, parts: Parts, columns: dict[str, Any]) -> None:
    """Excel takes a file for UTF-8 only if it begins with the mark."""
    with file.open("w", encoding="utf-8-sig", errors="replace", newline="") as lines:
        writer = csv.writer(lines)
        writer.writerow(map(for_spreadsheet, columns))
        for row in itertools.chain.from_iterable(parts()):
            writer.writerow(for_spreadsheet(_text(row.get(name)) or "") for name in columns)


def _write_parquet(file: Path, parts: Parts, columns: dict[str, Any]) -> None:
    """A column keeps its type, unless its rows disagree. Then it is text."""
    import pyarrow
    import pyarrow.parquet

    types = {
        name: {str: pyarrow.string(), float: pyarrow.float64()}.get(kind, pyarrow.null())
        for name, kind in columns.items()
    }
    mixed: set[str] = set()
    for part in parts():
        for name in columns.keys() - mixed:
            mixed.add(name)
            with contextlib.suppress(pyarrow.ArrowException, OverflowError):
                both = (types[name], pyarrow.array([row.get(name) for row in part]).type)
                schemas = [pyarrow.schema({name: each}) for each in both]
                types[name] = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
                mixed.remove(name)
    schema = pyarrow.schema(types | dict.fromkeys(mixed, pyarrow.string()))
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for part in parts():
            rows = [row | {name: _text(row.get(name)) for name in mixed} for row in part]
            writer.write_table(pyarrow.Table.from_pylist(rows, schema))


_WRITERS = {".jsonl": _write_json_lines, ".csv": _write_csv, ".parquet": _write_parquet}
