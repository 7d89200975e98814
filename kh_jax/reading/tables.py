"""Rows from CSV, TSV, Excel, Parquet and Arrow files."""

import contextlib
import copy
import csv
import itertools
import logging
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from kh_jax import storage
from kh_jax.errors import UNAVAILABLE, UserError, status_of
from kh_jax.reading import streams
from kh_jax.reading.columns import header_strength, require_columns, row_of
from kh_jax.reading.rows import MAX_LINE_CHARACTERS, BadRow, ReadOptions, Row

log = logging.getLogger(__name__)

HEADER_SEARCH_ROWS, _DELIMITERS, _LINES_OF_A_ROW = 50, ",\t;|", 100_000
Cells = Sequence[Any]


def _parsed(lines: Iterable[str], delimiter: str, strict: bool = True) -> tuple[list[str], int]:
    """One row's cells, or none if its quoting is broken, and the number of lines that were read."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    with contextlib.suppress(csv.Error):
        return next(reader, []), reader.line_num
    return [], reader.line_num


def find_header(lines: Sequence[str], options: ReadOptions) -> tuple[int, int, str]:
    """The strength, place and delimiter of the likeliest header. Titles and notes may stand above it."""
    candidates = [
        (header_strength(_parsed([line[:20_000]], delimiter, False)[0], options.columns), place, delimiter)
        for place, line in enumerate(lines[:HEADER_SEARCH_ROWS])
        for delimiter in "\t" * (options.format == "tsv") + _DELIMITERS
    ]
    return max(candidates, key=lambda candidate: candidate[0], default=(0, 0, ","))


def read_delimited(stream: streams.Stream, options: ReadOptions) -> Iterator[Row | BadRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = streams.lines(stream, options.encoding)
    top = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    strength, place, delimiter = find_header(top, options)
    if not strength and (filled := list(filter(str.strip, top))):
        headers = (_parsed([line], each, False)[0] for line in filled[:5] for each in _DELIMITERS)
        require_columns(
            max(headers, key=lambda names: sum(len(name) < 30 for name in names)),
            options.columns,
            stream.name,
        )
    rows = _split(itertools.chain(top[place:], lines), place + 1, delimiter, options)
    yield from _table_rows(
        ((f"{stream.name}, line {number}", cells) for number, cells in rows), stream.name, options
    )


def _split(
    source: Iterator[str], number: int, delimiter: str, options: ReadOptions
) -> Iterator[tuple[int, Cells | str]]:
    """Each row's first line, and its cells or its fault. It parses strictly, since a lenient parser lets one
    stray quotation mark swallow the rows after it. Lines that a broken row has run over stand alone, so time
    is linear."""
    # As the standard has it; as Spark writes a quotation mark; and with spaces typed after the closing one.
    spellings: list[Callable[[str], str]] = [
        str,
        lambda line: re.sub(r'\\([\\"])', lambda m: m[1] * (1 + (m[1] == '"')), line),
    ]
    spellings.append(lambda line: re.sub(rf'" +(?=[{delimiter}\n]|$)', '"', line))
    (lines,), width, run_over, trailing, spaced = itertools.tee(source, 1), 0, 0, True, False
    for line in lines:
        tries: list[tuple[list[str], int]] = []
        for spelling in spellings if '"' in line else ():
            more = itertools.islice(copy.copy(lines), _LINES_OF_A_ROW * (number >= run_over))
            tries.append(_parsed(map(spelling, itertools.chain([line], more)), delimiter, strict=width > 0))
            if len(tries[-1][0]) == width:
                break
        # Most programs that write TSV quote nothing, so a quotation mark there is part of the text.
        literal = [line] if width == 1 else line.removesuffix("\n").split(delimiter)
        cells, count = next((t for t in (*tries[-1:], *tries) if len(t[0]) == width), None) or max(
            tries or [(literal, 1)], key=lambda t: bool(t[0])
        )
        spanned = [line, *itertools.islice(copy.copy(lines), count - 1)] if count > 1 else []
        are_rows = (
            delimiter == "\t" and spanned and all(each.count("\t") == width - 1 > 0 for each in spanned)
        )
        if (
            are_rows
            or not cells
            or (len(cells) != width == len(literal) and (delimiter == "\t" or width == 1))
        ):
            run_over = max(run_over, number + max((taken for _, taken in tries), default=1) - 1)
            cells, count = literal if len(literal) == width and (delimiter == "\t" or count == 1) else [], 1
        if not _blank(cells) and (not width or _is_header(cells, options)):
            width, trailing, spaced = len(cells), True, f"{delimiter} " in line
        elif len(cells) == width and not _blank(cells):
            trailing = False
        # Empty cells past the header are harmless if every row has them, and else may hide a comma of the
        # text.
        shifted = len(cells) > width and (
            not trailing
            or not _blank(cells[width:])
            or (not spaced and f"{delimiter} " in re.sub(r'"[^"]*"?', "", line))
        )
        if shifted and not _blank(cells):
            yield number, "more cells than the header; quote cells that hold the delimiter"
        else:
            yield number, cells or "a quotation mark is not closed or not doubled"
        number += 1 + sum(1 for _ in itertools.islice(lines, count - 1))


def _is_header(cells: Cells, options: ReadOptions) -> bool:
    return all(len(str(cell)) < 100 for cell in cells) and header_strength(cells, options.columns) > 1


def _blank(cells: Cells) -> bool:
    return all(cell is None or (isinstance(cell, str) and not cell.strip()) for cell in cells)


def _table_rows(
    rows: Iterable[tuple[str, Cells | str]], file: str, options: ReadOptions
) -> Iterator[Row | BadRow]:
    """The first row is the header. Exports that were joined each bring their own."""
    header: Cells = ()
    for where, cells in rows:
        if isinstance(cells, str):
            yield BadRow("", where, cells)
        elif not _blank(cells) and (not header or cells == header or _is_header(cells, options)):
            header, columns = cells, require_columns(cells, options.columns, where if header else file)
        elif not _blank(cells):
            yield row_of(where, header, cells, columns, options)


@contextlib.contextmanager
def _seekable(stream: streams.Stream, kind: str, *faults: type[Exception]) -> Iterator[IO[bytes]]:
    """These files keep their index at the end. `faults` are what their library raises for a damaged one."""
    is_plain = not stream.packed and storage.path(stream.name).is_file()
    with storage.path(stream.name).open("rb") if is_plain else tempfile.TemporaryFile() as file:
        if not is_plain:
            shutil.copyfileobj(stream, file)
            file.seek(0)
        try:
            yield file
        except faults as error:
            if status_of(error) == UNAVAILABLE or isinstance(error, UserError):
                raise
            raise UserError(
                f"{stream.name} is not a sound {kind} file ({error}). Save it again, or unpack it if it is "
                f"an archive."
            ) from None


def read_arrow(stream: streams.Stream, options: ReadOptions) -> Iterator[Row]:
    """Parquet, or the Arrow files that `datasets` saves."""
    import pyarrow.parquet

    with _seekable(stream, str(options.format).title(), pyarrow.ArrowException, OSError) as file:
        if options.format == "parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
            wanted = {names[at] for at in require_columns(names, options.columns, stream.name).values()}
            batches = table.iter_batches(256, columns=None if options.all_columns else list(wanted))
        else:
            file.seek(8 * stream.head.startswith(b"ARROW1"))  # The file format holds the stream format.
            batches = pyarrow.ipc.open_stream(file)
        columns: dict[str, int] = {}
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            columns = columns or require_columns(list(row), options.columns, stream.name)
            yield row_of(f"{stream.name}, row {number}", list(row), list(row.values()), columns, options)


def read_xlsx(stream: streams.Stream, options: ReadOptions) -> Iterator[Row | BadRow]:
    """Reads every sheet that has an article column. openpyxl parses through defusedxml."""
    import openpyxl

    with _seekable(stream, "xlsx", zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as file:
        members, passed_over, found = zipfile.ZipFile(file).infolist(), {}, False
        streams.check_unpacked_size(
            stream.name, sum(m.file_size for m in members), sum(m.compress_size for m in members)
        )
        with warnings.catch_warnings(action="ignore"):  # They concern styles, which are not read.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs declare a size that would cut the rows short.
            rows = (
                (f"{stream.name}, sheet {sheet.title}, row {n}", row) for n, row in enumerate(sheet.values, 1)
            )
            top = list(itertools.islice(rows, HEADER_SEARCH_ROWS))
            strengths = [header_strength(row, options.columns) for _, row in top]
            if any(strengths) and sheet.sheet_state == "visible":
                found, place = True, strengths.index(max(strengths))
                # A note typed beside the table does not shift any cell, as a stray comma would.
                body = (
                    (where, row[: len(top[place][1])]) for where, row in itertools.chain(top[place:], rows)
                )
                yield from _table_rows(body, stream.name, options)
            elif filled := [row for _, row in top if not _blank(row)]:
                passed_over[sheet.title] = max(filled, key=len)
        for title, header in passed_over.items():
            if not found:
                require_columns(header, options.columns, stream.name)
            log.warning(
                "%s: left out sheet %r, which is hidden or has no article column.", stream.name, title
            )
