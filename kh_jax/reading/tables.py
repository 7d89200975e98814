"""Reads rows from CSV, TSV, Excel, Parquet and Arrow files.

A field is a part of a record, such as its article or headline. A header names a field if one of its cells
is a column name that is accepted for that field.
"""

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
from kh_jax.errors import UNAVAILABLE, UserError, exit_status_of
from kh_jax.reading.columns import count_named_fields, find_columns, make_row
from kh_jax.reading.rows import MAX_LINE_CHARACTERS, ReadOptions, Row
from kh_jax.reading.streams import Stream, check_unpacked_size

log = logging.getLogger(__name__)

HEADER_SEARCH_ROWS = 50
_DELIMITERS = ",\t;|"
_MAX_LINES_PER_ROW = 100_000
_TOO_MANY_CELLS = "more cells than the header; quote cells that hold the delimiter"
# An empty cell, or a rule under the header, such as "---" or ":--:".
_BLANK = re.compile(r"\s*+(:?--+:?\s*)?")
# Text that could be a column's name: at most 60 characters, with no ".", "!" or "?" at the end.
_COLUMN_NAME = re.compile(r"(?s).{0,60}(?<![.!?])")
_CR = "\ud80d"  # Stands for a carriage return inside a row, where `csv` would end the row.
# A cell that opens with a quotation mark, and either ends with one or has no other: `"a"` or `"a`.
_QUOTED = re.compile(r'"(.*"|[^"]*)')
# Each rewrites a line from one style of quoting to standard CSV. The styles are the standard one, Spark's
# backslash escapes (\"), and spaces typed after the closing mark.
_QUOTING_STYLES: list[Callable[[str], str]] = [
    str,
    lambda line: re.sub(r'\\([\\"])', lambda match: match[1].replace('"', '""'), line),
    lambda line: re.sub(r'" +(?=[,\t;|\n]|$)', '"', line),
]


class _Table:
    """Turns lists of cells into rows. The first list is the header.

    A later list can be a new header, because files that were concatenated each bring their own.
    """

    def __init__(self, file: str, options: ReadOptions) -> None:
        self.file, self.options, self.header = file, options, list[Any]()
        self.columns: dict[Any, Any] = {}

    def row(self, where: str, cells: list[Any]) -> Row | None:
        """Returns the cells as a `Row`, or None if they are blank or a header."""
        if _is_blank(cells):
            return None
        cells_by_name = dict(itertools.zip_longest(self.header, cells))
        # Data cells can also say "text" or "id". So a row counts as a new header only if its cell in the
        # article's column looks like a column's name, and not like prose.
        may_be_header = self.header and _COLUMN_NAME.fullmatch(str(cells_by_name[self.columns["article"]]))
        if self.header in ([], cells) or (
            may_be_header and count_named_fields(cells, self.options.columns) > 1
        ):
            self.columns = find_columns(cells, self.options.columns, where if self.header else self.file)
            self.header = cells
            return None
        return make_row(where, cells_by_name, self.columns, self.options)


def _is_blank(cells: Iterable[Any]) -> bool:
    return all(cell is None or (isinstance(cell, str) and _BLANK.fullmatch(cell)) for cell in cells)


def _parse_row(lines: Iterable[str], delimiter: str, strict: bool = True) -> tuple[list[str], int]:
    """Parses one row. Returns its cells ([] if its quoting is broken) and the number of lines read."""
    lines = (line.replace("\r", _CR) for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    with contextlib.suppress(csv.Error):
        return [cell.replace(_CR, "\n") for cell in next(reader, [])], reader.line_num
    return [], reader.line_num


def find_header(lines: Sequence[str], options: ReadOptions) -> tuple[int, int, str]:
    """Finds the most likely header, and returns how many fields it names, its line index and its delimiter.

    The header is the first line that names the article and another field, or else the first that names the
    article. Titles and notes may come before it.
    """
    delimiters = "\t" + _DELIMITERS if options.format == "tsv" else _DELIMITERS  # The first wins a tie.
    candidates = [
        (count_named_fields(cells, options.columns), index, delimiter)
        for index, line in enumerate(lines[:HEADER_SEARCH_ROWS])
        for delimiter in delimiters
        for cells, _ in [_parse_row([line[:20_000]], delimiter, strict=False)]
    ]
    return max(candidates, key=lambda each: (min(each[0], 2), -each[1], each[0]), default=(0, 0, ","))


def read_delimited(stream: Stream, options: ReadOptions) -> Iterator[Row]:
    """Reads CSV or TSV. A row with broken quoting or too many cells is yielded with a `fault`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines, table, no_row_fits_header, header_has_spaces = (
        stream.lines(has_header=True),
        _Table(stream.name, options),
        True,
        False,
    )
    top_lines = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    num_known_columns, header_index, delimiter = find_header(top_lines, options)
    if not num_known_columns and (non_blank := list(filter(str.strip, top_lines))):
        # No line names the article. Let `find_columns` report that, with the likeliest header's names.
        headers = (
            _parse_row([line], each, strict=False)[0] for line in non_blank[:5] for each in _DELIMITERS
        )
        likeliest = max(headers, key=lambda names: sum(len(name) < 30 for name in names))
        find_columns(likeliest, options.columns, stream.name)
    for number, line, cells in _split_rows(
        itertools.chain(top_lines[header_index:], lines), header_index + 1, delimiter, table
    ):
        where, width = f"{stream.name}, line {number}", len(table.header)
        if not cells:
            yield Row(where, fault="a quotation mark is not closed or not doubled")
        elif row := table.row(where, cells):
            # Extra cells usually mean that the text has an unquoted delimiter. They are harmless if they are
            # empty, every row so far has had them, and no delimiter is followed by a space as in prose.
            no_row_fits_header, has_extra_cells = (
                no_row_fits_header and len(cells) != width,
                len(cells) > width,
            )
            has_stray_delimiter = has_extra_cells and not (no_row_fits_header and _is_blank(cells[width:]))
            if not header_has_spaces and (
                has_extra_cells or (not table.header[-1] and not _is_blank(cells[width - 1 :]))
            ):
                has_stray_delimiter |= f"{delimiter} " in re.sub(r'"[^"]*"?', "", line)
            yield Row(where, fault=_TOO_MANY_CELLS) if has_stray_delimiter else row
        elif cells is table.header:
            no_row_fits_header, header_has_spaces = True, f"{delimiter} " in line


def _split_rows(
    source: Iterator[str], number: int, delimiter: str, table: _Table
) -> Iterator[tuple[int, str, Any]]:
    """Yields each row's line number, first line and cells ([] if its quoting is broken).

    `number` is the line number at which `source` starts. Parsing is strict, or a stray quotation mark would
    swallow the rows after it. If a row turns out to be broken, each later line that was read in search of its
    closing mark is then parsed as a one-line row, which keeps the time linear.
    """
    (lines,), lookahead_end, is_tsv = itertools.tee(source, 1), 0, delimiter == "\t"
    for line in lines:
        width, attempts = len(table.header), []
        for to_standard_quoting in _QUOTING_STYLES if '"' in line else ():
            max_lines = _MAX_LINES_PER_ROW if number >= lookahead_end else 0
            next_lines = itertools.islice(copy.copy(lines), max_lines)
            attempts.append(
                _parse_row(
                    map(to_standard_quoting, itertools.chain([line], next_lines)), delimiter, strict=width > 0
                )
            )
            if len(attempts[-1][0]) == width:
                break
        unquoted = line.removesuffix("\n").split(delimiter, 0 if width == 1 else -1)
        cells, num_lines = max(
            attempts or [(unquoted, 1)], key=lambda each: (len(each[0]) == width, bool(each[0]))
        )
        # Most programs that write TSV quote nothing, so a quotation mark there is part of the text.
        spanned = (
            [line, *itertools.islice(copy.copy(lines), num_lines - 1)] if is_tsv and num_lines > 1 else []
        )
        each_line_is_a_row = spanned and all(each.count("\t") == width - 1 > 0 for each in spanned)
        if (
            each_line_is_a_row
            or not cells
            or (len(cells) != width == len(unquoted) and (is_tsv or width == 1))
        ):
            lookahead_end = max(lookahead_end, number + max(lines_read for _, lines_read in attempts) - 1)
            # Fall back on treating quotation marks as text. But a CSV row is broken if it spans lines, has
            # every cell quoted, or is cut short by the end of the file.
            quoted = [_QUOTED.fullmatch(cell) for cell in unquoted]
            is_broken = num_lines > 1 or (
                width > 1 and (all(quoted) or (quoted[-1] and line[-1] not in '"\n'))
            )
            use_unquoted = len(unquoted) == width and (is_tsv or not is_broken)
            cells, num_lines = unquoted if use_unquoted else [], 1
        yield number, line, cells
        number += 1 + sum(1 for _ in itertools.islice(lines, num_lines - 1))


@contextlib.contextmanager
def _seekable(stream: Stream, kind: str, *library_errors: type[Exception]) -> Iterator[IO[bytes]]:
    """Opens the stream as a seekable file, through a temporary copy if necessary.

    Parquet and xlsx keep their index at the end. `library_errors` are the exceptions that the library raises
    for a damaged file, and become a `UserError`.
    """
    # `stream.packed` is set if the stream is being decompressed.
    is_regular_file = not stream.packed and storage.path(stream.name).is_file()
    with storage.path(stream.name).open("rb") if is_regular_file else tempfile.TemporaryFile() as file:
        if not is_regular_file:
            shutil.copyfileobj(stream, file)
        try:
            yield file
        except library_errors as error:
            if exit_status_of(error) == UNAVAILABLE or isinstance(error, UserError):
                raise
            fix = "Save it again, or unpack it if it is an archive."
            raise UserError(f"{stream.name} is not a valid {kind} file ({error}). {fix}") from None


def read_arrow(stream: Stream, options: ReadOptions) -> Iterator[Row]:
    """Parquet, or the Arrow files that `datasets` saves."""
    import pyarrow.parquet

    with _seekable(stream, str(options.format).title(), pyarrow.ArrowException, OSError) as file:
        if options.format == "parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            ranges = _range_index(table.schema_arrow)
            # A slice of a table still has the whole table's index metadata, which no longer fits.
            ranges = {name: ids for name, ids in ranges.items() if len(ids) == table.metadata.num_rows}
            columns = find_columns([*table.schema_arrow.names, *ranges], options.columns, stream.name)
            wanted = None if options.reads_whole_rows else {*columns.values()} - {*ranges}
            batches = table.iter_batches(256, columns=wanted)
        else:
            # Arrow's file format is its stream format after eight magic bytes.
            file.seek(8 if stream.head.startswith(b"ARROW1") else 0)
            batches = pyarrow.ipc.open_stream(file)
            ranges = _range_index(batches.schema)
            columns = find_columns([*batches.schema.names, *ranges], options.columns, stream.name)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            row |= {name: ids.start + number * ids.step for name, ids in ranges.items()}
            yield make_row(f"{stream.name}, row {number + 1}", row, columns, options)


def _range_index(schema: Any) -> dict[str, range]:
    """Returns the table's named `RangeIndex`, which pandas stores in the metadata and not as a column."""
    return {
        index["name"]: range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] not in (None, *schema.names)
    }


def read_xlsx(stream: Stream, options: ReadOptions) -> Iterator[Row]:
    """Reads every sheet that has an article column. openpyxl parses through defusedxml."""
    import openpyxl

    with _seekable(stream, "xlsx", zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as file:
        parts, skipped_sheets, has_articles = zipfile.ZipFile(file).infolist(), {}, False
        check_unpacked_size(stream.name, sum(p.file_size for p in parts), sum(p.compress_size for p in parts))
        with warnings.catch_warnings(action="ignore"):  # They concern styles, which are not read.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs declare a size that would cut the rows short.
            rows = ([None if cell.data_type == "e" else cell.value for cell in row] for row in sheet.rows)
            top_rows, table = list(itertools.islice(rows, HEADER_SEARCH_ROWS)), _Table(stream.name, options)
            field_counts = [min(count_named_fields(cells, options.columns), 2) for cells in top_rows]
            if any(field_counts) and sheet.sheet_state == "visible":
                has_articles, header_index = True, field_counts.index(max(field_counts))
                for number, cells in enumerate(
                    itertools.chain(top_rows[header_index:], rows), header_index + 1
                ):
                    row = table.row(f"{stream.name}, sheet {sheet.title}, row {number}", cells)
                    # A row that is blank under the header holds only a note beside the table.
                    if row and not _is_blank(cells[: len(table.header)]):
                        yield row
            elif non_blank := [cells for cells in top_rows if not _is_blank(cells)]:
                skipped_sheets[sheet.title] = max(non_blank, key=len)
        for title, header in skipped_sheets.items():
            if not has_articles:
                # If the header has no article column, this raises an error that lists its columns.
                find_columns(header, options.columns, stream.name)
            log.warning("%s: left out sheet %r, which is hidden or has no articles.", stream.name, title)
