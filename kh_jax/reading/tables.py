"""Rows from CSV, TSV, Excel and Parquet files."""

import collections
import contextlib
import csv
import itertools
import logging
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.reading import streams
from kh_jax.reading.columns import header_strength, require_columns
from kh_jax.reading.rows import MAX_LINE_CHARACTERS, BadRow, ReadOptions, Row

logger = logging.getLogger(__name__)

HEADER_SEARCH_ROWS = 50
_DELIMITERS = ",\t;|"


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def find_header(lines: Sequence[str], options: ReadOptions) -> tuple[int, int, str]:
    """The strength, place and delimiter of the likeliest header. Titles and notes may stand above it."""
    delimiters = "\t" + _DELIMITERS if options.format == "tsv" else _DELIMITERS
    candidates = [
        (header_strength(_split(line, delimiter), options.columns), place, delimiter)
        for place, line in enumerate(lines)
        if len(line) < 20_000
        for delimiter in delimiters
    ]
    return max(candidates, key=lambda candidate: candidate[0], default=(0, 0, ","))


def read_delimited(stream: streams.Stream, options: ReadOptions) -> Iterator[Row | BadRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = streams.lines(stream, options.encoding)
    top = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    filled = [line for line in top if line.strip()]
    if not filled:
        return
    strength, place, delimiter = find_header(top, options)
    if not strength:
        require_columns(
            _split(filled[0], max(_DELIMITERS, key=filled[0].count)), options.columns, stream.name
        )
    header = _split(top[place], delimiter)
    body = enumerate(itertools.chain(top[place + 1 :], lines), place + 2)
    yield from _table_rows(header, _parse(body, delimiter, len(header), stream.name), stream.name, options)


def _parse(
    lines: Iterator[tuple[int, str]], delimiter: str, width: int, file: str
) -> Iterator[tuple[str, list[str] | BadRow]]:
    """Parses strictly, since a lenient parser lets one stray quotation mark swallow the rows after it."""
    again: collections.deque[tuple[int, str]] = collections.deque()
    taken: list[tuple[int, str]] = []

    def next_line() -> str | None:
        line = again.popleft() if again else next(lines, None)
        if line is None:
            return None
        taken.append(line)
        return line[1]

    while True:
        taken.clear()
        try:
            cells = next(
                csv.reader(iter(next_line, None), delimiter=delimiter, skipinitialspace=True, strict=True)
            )
        except StopIteration:
            return
        except csv.Error:
            cells = None
        number, line = taken[0]
        where = f"{file}, line {number}"
        if (
            delimiter == "\t"
            and len(taken) > 1
            and all(text.count("\t") == width - 1 > 0 for _, text in taken)
        ):
            cells = None  # Whole rows, which two stray quotation marks made to look like one.
        if cells is not None and (len(cells) == width or (len(taken) == 1 and width > 1) or not cells):
            yield where, cells
            continue
        # Most programs that write TSV quote nothing, so a quotation mark there is part of the text.
        literal = [line] if width == 1 else line.split(delimiter)
        if len(literal) == width and (delimiter == "\t" or len(taken) == 1):
            yield where, literal
        elif cells is not None:
            yield where, cells
            continue
        elif len(padded := _split_padded(line, delimiter)) == width:
            yield where, padded
        else:
            yield where, BadRow("", where, "a quotation mark is not closed or not doubled")
        again.extendleft(reversed(taken[1:]))


def _split_padded(line: str, delimiter: str) -> list[str]:
    """Reads a line typed with spaces after its closing quotation marks."""
    closing = '"' + delimiter
    return (
        _split(line.rstrip().replace('" ' + delimiter, closing), delimiter)
        if line.count('"') % 2 == 0
        else []
    )


def _table_rows(
    header: Sequence[Any], body: Iterable[tuple[str, Sequence[Any] | BadRow]], file: str, options: ReadOptions
) -> Iterator[Row | BadRow]:
    columns = require_columns(header, options.columns, file)
    for where, cells in body:
        if isinstance(cells, BadRow):
            yield cells
        elif _blank(cells) or cells == header:  # Joined files repeat their header.
            continue
        elif not _blank(cells[len(header) :]):
            yield BadRow("", where, "more cells than the header; quote cells that hold the delimiter")
        else:
            yield Row(
                where,
                {field: cells[at] if at < len(cells) else None for field, at in columns.items()},
                whole=dict(zip(map(str, header), cells, strict=False)),
            )


def _blank(cells: Sequence[Any]) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


@contextlib.contextmanager
def _seekable(stream: streams.Stream) -> Iterator[IO[bytes]]:
    """Excel and Parquet files keep their index at the end."""
    if not stream.was_packed and storage.path(stream.name).is_file():
        with storage.path(stream.name).open("rb") as file:
            yield file
    else:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def read_parquet(stream: streams.Stream, options: ReadOptions) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    with _seekable(stream) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            header = table.schema_arrow.names
            columns = require_columns(header, options.columns, stream.name)
            batches = table.iter_batches(
                256, columns=None if options.all_columns else list({header[at] for at in columns.values()})
            )
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                cells = {field: row[header[at]] for field, at in columns.items()}
                yield Row(f"{stream.name}, row {number}", cells, whole=row)
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{stream.name} is not a sound Parquet file ({error}). Save it again.") from None


def read_xlsx(stream: streams.Stream, options: ReadOptions) -> Iterator[Row | BadRow]:
    """Reads every sheet that has an article column. openpyxl parses through defusedxml."""
    import openpyxl

    with _seekable(stream) as file:
        try:
            members = zipfile.ZipFile(file).infolist()
            sizes = sum(m.file_size for m in members), sum(m.compress_size for m in members)
            streams.check_unpacked_size(stream.name, *sizes)
            with warnings.catch_warnings(action="ignore"):  # They concern styles, which are not read.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            yield from _sheet_rows(book.worksheets, stream.name, options)
        except UserError:
            raise
        except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
            raise UserError(
                f"{stream.name} is not a sound xlsx file ({error}). If it is a zip archive, unpack it; "
                "otherwise save it again."
            ) from None


def _sheet_rows(sheets: Sequence[Any], file: str, options: ReadOptions) -> Iterator[Row | BadRow]:
    passed_over: dict[str, Sequence[Any]] = {}
    found = False
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs declare a size that would cut the rows short.
        rows = sheet.iter_rows(values_only=True)
        top = list(itertools.islice(rows, HEADER_SEARCH_ROWS))
        strengths = [header_strength(row, options.columns) for row in top]
        if any(strengths) and sheet.sheet_state == "visible":
            found, place = True, strengths.index(max(strengths))
            numbered = enumerate(itertools.chain(top[place + 1 :], rows), place + 2)
            # A note typed beside the table does not shift any cell, as a stray comma would.
            body = ((f"{file}, sheet {sheet.title}, row {n}", row[: len(top[place])]) for n, row in numbered)
            yield from _table_rows(top[place], body, file, options)
        elif filled := [row for row in top if not _blank(row)]:
            passed_over[sheet.title] = max(filled, key=len)
    for title, header in passed_over.items():
        if not found:
            require_columns(header, options.columns, file)
        logger.warning("%s: left out sheet %r, which is hidden or has no article column.", file, title)
