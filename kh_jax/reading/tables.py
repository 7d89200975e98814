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
from kh_jax.reading.columns import find_columns, header_strength, row_of
from kh_jax.reading.rows import MAX_LINE_CHARACTERS, ReadOptions, Row
from kh_jax.reading.streams import Stream, check_unpacked_size

log = logging.getLogger(__name__)

HEADER_SEARCH_ROWS, _DELIMITERS, _LINES_OF_A_ROW = 50, ",\t;|", 100_000
_SHIFTED = "more cells than the header; quote cells that hold the delimiter"
_BLANK = re.compile(r"\s*+(:?--+:?\s*)?")  # Or a rule under the header.
_NAME = re.compile(r"(?s).{0,60}(?<![.!?])")
_CR = "\ud80d"  # Stands for a carriage return inside a row, where `csv` would end the row.
_QUOTED = re.compile(r'"(.*"|[^"]*)')
# Of quotation marks: the standard one, Spark's backslash, and spaces typed after the closing mark.
_SPELLINGS: list[Callable[[str], str]] = [
    str,
    lambda line: re.sub(r'\\([\\"])', lambda match: match[1].replace('"', '""'), line),
    lambda line: re.sub(r'" +(?=[,\t;|\n]|$)', '"', line),
]


class _Grid:
    """The first row is the header. Exports that were joined each bring their own."""

    def __init__(self, file: str, options: ReadOptions) -> None:
        self.file, self.options, self.header = file, options, list[Any]()
        self.columns: dict[Any, Any] = {}

    def row(self, where: str, cells: list[Any]) -> Row | None:
        """None for a header or a blank."""
        if _blank(cells):
            return None
        named = dict(itertools.zip_longest(self.header, cells))
        # A column of labels may say "text" or "id", so the article's cell must be no sentence.
        may_name = self.header and _NAME.fullmatch(str(named[self.columns["article"]]))
        if self.header in ([], cells) or (may_name and header_strength(cells, self.options.columns) > 1):
            self.columns = find_columns(cells, self.options.columns, where if self.header else self.file)
            self.header = cells
            return None
        return row_of(where, named, self.columns, self.options)


def _blank(cells: Iterable[Any]) -> bool:
    return all(cell is None or (isinstance(cell, str) and _BLANK.fullmatch(cell)) for cell in cells)


def _parsed(lines: Iterable[str], delimiter: str, strict: bool = True) -> tuple[list[str], int]:
    """One row's cells, or none if its quoting is broken, and the number of lines that were read."""
    lines = (line.replace("\r", _CR) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    with contextlib.suppress(csv.Error):
        return [cell.replace(_CR, "\n") for cell in next(reader, [])], reader.line_num
    return [], reader.line_num


def find_header(lines: Sequence[str], options: ReadOptions) -> tuple[int, int, str]:
    """The strength, place and delimiter of the first line that names two fields, or else one. Titles and
    notes may stand above it."""
    candidates = [
        (header_strength(_parsed([line[:20_000]], delimiter, False)[0], options.columns), place, delimiter)
        for place, line in enumerate(lines[:HEADER_SEARCH_ROWS])
        for delimiter in "\t" * (options.format == "tsv") + _DELIMITERS
    ]
    return max(candidates, key=lambda each: (min(each[0], 2), -each[1], each[0]), default=(0, 0, ","))


def read_delimited(stream: Stream, options: ReadOptions) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines, grid, padded, spaced = stream.lines(has_header=True), _Grid(stream.name, options), True, False
    top = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    strength, place, delimiter = find_header(top, options)
    if not strength and (filled := list(filter(str.strip, top))):
        headers = (_parsed([line], each, False)[0] for line in filled[:5] for each in _DELIMITERS)
        likeliest = max(headers, key=lambda names: sum(len(name) < 30 for name in names))
        find_columns(likeliest, options.columns, stream.name)
    for number, line, cells in _split(itertools.chain(top[place:], lines), place + 1, delimiter, grid):
        where, width = f"{stream.name}, line {number}", len(grid.header)
        if not cells:
            yield Row(where, fault="a quotation mark is not closed or not doubled")
        elif row := grid.row(where, cells):
            # Empty cells past the header are harmless if every row has them, and no comma is the text's.
            padded, has_more = padded and len(cells) != width, len(cells) > width
            is_shifted = has_more and not (padded and _blank(cells[width:]))
            if not spaced and (has_more or (not grid.header[-1] and not _blank(cells[width - 1 :]))):
                is_shifted |= f"{delimiter} " in re.sub(r'"[^"]*"?', "", line)
            yield Row(where, fault=_SHIFTED) if is_shifted else row
        elif cells is grid.header:
            padded, spaced = True, f"{delimiter} " in line


def _split(source: Iterator[str], number: int, delimiter: str, grid: _Grid) -> Iterator[tuple[int, str, Any]]:
    """Each row's number, first line and cells. It parses strictly, or a stray quotation mark would swallow
    the rows after it. Lines that a broken row has run over stand alone, so time is linear."""
    (lines,), run_over, is_tsv = itertools.tee(source, 1), 0, delimiter == "\t"
    for line in lines:
        width, tries = len(grid.header), []
        for spelling in _SPELLINGS if '"' in line else ():
            more = itertools.islice(copy.copy(lines), _LINES_OF_A_ROW * (number >= run_over))
            tries.append(_parsed(map(spelling, itertools.chain([line], more)), delimiter, strict=width > 0))
            if len(tries[-1][0]) == width:
                break
        literal = line.removesuffix("\n").split(delimiter, 0 if width == 1 else -1)
        cells, count = max(tries or [(literal, 1)], key=lambda each: (len(each[0]) == width, bool(each[0])))
        # Most programs that write TSV quote nothing, so a quotation mark there is part of the text.
        spanned = [line, *itertools.islice(copy.copy(lines), count - 1)] if is_tsv and count > 1 else []
        are_rows = spanned and all(each.count("\t") == width - 1 > 0 for each in spanned)
        if are_rows or not cells or (len(cells) != width == len(literal) and (is_tsv or width == 1)):
            run_over = max(run_over, number + max(taken for _, taken in tries) - 1)
            # A row whose every cell is quoted, or that the file's end cuts short, is broken instead.
            quoted = [_QUOTED.fullmatch(cell) for cell in literal]
            is_broken = count > 1 or (width > 1 and (all(quoted) or (quoted[-1] and line[-1] not in '"\n')))
            is_literal = len(literal) == width and (is_tsv or not is_broken)
            cells, count = literal if is_literal else [], 1
        yield number, line, cells
        number += 1 + sum(1 for _ in itertools.islice(lines, count - 1))


@contextlib.contextmanager
def _seekable(stream: Stream, kind: str, *faults: type[Exception]) -> Iterator[IO[bytes]]:
    """These files keep their index at the end. `faults` are what their library raises for a damaged one."""
    is_plain = not stream.packed and storage.path(stream.name).is_file()
    with storage.path(stream.name).open("rb") if is_plain else tempfile.TemporaryFile() as file:
        if not is_plain:
            shutil.copyfileobj(stream, file)
        try:
            yield file
        except faults as error:
            if status_of(error) == UNAVAILABLE or isinstance(error, UserError):
                raise
            fix = "Save it again, or unpack it if it is an archive."
            raise UserError(f"{stream.name} is not a sound {kind} file ({error}). {fix}") from None


def read_arrow(stream: Stream, options: ReadOptions) -> Iterator[Row]:
    """Parquet, or the Arrow files that `datasets` saves."""
    import pyarrow.parquet

    with _seekable(stream, str(options.format).title(), pyarrow.ArrowException, OSError) as file:
        if options.format == "parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            schema = table.schema_arrow
        else:
            file.seek(8 * stream.head.startswith(b"ARROW1"))  # The file format holds the stream format.
            batches = pyarrow.ipc.open_stream(file)
            schema = batches.schema
        ranges = _range_index(schema)
        if options.format == "parquet":  # A slice of a table keeps the whole table's description.
            ranges = {name: ids for name, ids in ranges.items() if len(ids) == table.metadata.num_rows}
        columns = find_columns([*schema.names, *ranges], options.columns, stream.name)
        if options.format == "parquet":
            wanted = None if options.reads_whole_rows else {*columns.values()} - {*ranges}
            batches = table.iter_batches(256, columns=wanted)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            row |= {name: ids.start + number * ids.step for name, ids in ranges.items()}
            yield row_of(f"{stream.name}, row {number + 1}", row, columns, options)


def _range_index(schema: Any) -> dict[str, range]:
    """pandas stores an index of evenly spaced numbers as a description, and not as a column."""
    return {
        index["name"]: range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] not in (None, *schema.names)
    }


def read_xlsx(stream: Stream, options: ReadOptions) -> Iterator[Row]:
    """Reads every sheet that has an article column. openpyxl parses through defusedxml."""
    import openpyxl

    with _seekable(stream, "xlsx", zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as file:
        parts, passed_over, found = zipfile.ZipFile(file).infolist(), {}, False
        check_unpacked_size(stream.name, sum(p.file_size for p in parts), sum(p.compress_size for p in parts))
        with warnings.catch_warnings(action="ignore"):  # They concern styles, which are not read.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs declare a size that would cut the rows short.
            rows = ([None if cell.data_type == "e" else cell.value for cell in row] for row in sheet.rows)
            top, grid = list(itertools.islice(rows, HEADER_SEARCH_ROWS)), _Grid(stream.name, options)
            strengths = [min(header_strength(cells, options.columns), 2) for cells in top]
            if any(strengths) and sheet.sheet_state == "visible":
                found, place = True, strengths.index(max(strengths))
                for number, cells in enumerate(itertools.chain(top[place:], rows), place + 1):
                    row = grid.row(f"{stream.name}, sheet {sheet.title}, row {number}", cells)
                    if row and not _blank(cells[: len(grid.header)]):  # Else it is a note beside the table.
                        yield row
            elif filled := [cells for cells in top if not _blank(cells)]:
                passed_over[sheet.title] = max(filled, key=len)
        for title, header in passed_over.items():
            if not found:
                find_columns(header, options.columns, stream.name)
            log.warning("%s: left out sheet %r, which is hidden or has no articles.", stream.name, title)
