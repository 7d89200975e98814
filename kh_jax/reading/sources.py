"""The entry point for reading: streams raw rows or clean records from any supported source."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.reading import benchmarks, json_rows, ldc, tables
from kh_jax.reading.ambiguous_columns import resolve_candidates
from kh_jax.reading.cells import to_record
from kh_jax.reading.columns import MissingColumn
from kh_jax.reading.extra_columns import pick_extra_columns
from kh_jax.reading.formats import find_format
from kh_jax.reading.generated import is_generate_output, row_per_headline
from kh_jax.reading.locations import Source, find_sources, walk
from kh_jax.reading.pages import is_page
from kh_jax.reading.record import Record
from kh_jax.reading.rows import MAX_LINE_CHARACTERS, BadRow, ReadOptions, Row, Tally, WholeRecord
from kh_jax.reading.streams import Stream, open_stream


def _read_lines(stream: Stream, options: ReadOptions) -> Iterator[Row]:
    return (Row(f"{stream.name}, line {n}", {"article": line}) for n, line in enumerate(stream.lines(), 1))


def _read_text(stream: Stream, options: ReadOptions) -> Iterator[Row]:
    text, cells = stream.text().read(MAX_LINE_CHARACTERS + 1), {}
    if text.startswith("<table"):
        raise UserError(f"{stream.name} is a table from an HTML page. Save it as CSV.")
    if options.format == "titled" and not is_page(text):
        cells["headline"], _, text = text.lstrip().partition("\n")
    yield Row(stream.name, cells | {"article": text})


_READERS: dict[str, Callable[[Stream, ReadOptions], Iterator[Row]]] = {
    **dict.fromkeys(("csv", "tsv"), tables.read_delimited),
    **dict.fromkeys(("parquet", "arrow"), tables.read_arrow),
    **dict.fromkeys(("json", "jsonl"), json_rows.read_json),
    **dict.fromkeys(("text", "titled"), _read_text),
    "lines": _read_lines,
    "xlsx": tables.read_xlsx,
    "gigaword": ldc.read_gigaword,
    "nyt": ldc.read_nyt,
}


def _source_rows(location: str, options: ReadOptions) -> Iterator[Row]:
    if location.startswith(benchmarks.TFDS_PREFIX):
        yield from benchmarks.read_tfds(location, options)
    elif location != "-" and storage.path(location).is_dir():
        yield from benchmarks.read_duc(location, list(walk(location)), options)
    elif not options.format and benchmarks.aligned_headline_files(location):
        yield from benchmarks.read_aligned(location, options)
    else:
        with open_stream(location, options.encoding) as stream:
            kind = find_format(stream, options)
            yield from _READERS[kind](stream, dataclasses.replace(options, format=kind))


def _rows_with_fallback_names(
    source: Source, options: ReadOptions, fallback_fields: frozenset[str]
) -> Iterator[Row]:
    """Returns the rows of one file, trying other names if the file lacks a column that the user named.

    The user's further names for the field, in `options.other_names`, are tried first. Then, for the fields in
    `fallback_fields`, come the column names that are recognised by default.
    """
    while True:
        try:
            # Readers are lazy, so a missing column shows only once a row is read.
            first = list(itertools.islice(rows := _source_rows(source.location, options), 1))
            return itertools.chain(first, rows)
        except MissingColumn as error:
            field, names = error.field, options.other_names.get(error.field, ())
            if source.location == "-" or not (names or field in fallback_fields):
                raise
        columns = {key: name for key, name in options.columns.items() if key != field}
        columns |= {field: names[0]} if names else {}
        others = options.other_names | {field: names[1:]}
        options = dataclasses.replace(options, columns=columns, other_names=others)


def _some_file_has(field: str, group: Sequence[str], options: ReadOptions) -> bool:
    """Whether any file has the column that the user named for `field`. If none has, the user mistyped it.

    `group` holds the paths, folders and patterns that the user gave together.
    """
    for source in find_sources(group, options.format):
        with contextlib.suppress(UserError):
            rows = _rows_with_fallback_names(source, options, frozenset(options.columns) - {field})
            if any(field in row.names for row in itertools.islice(rows, 100)):
                return True
    return False


def read_rows(sources: Iterable[Source], options: ReadOptions, tally: Tally) -> Iterator[Row]:
    """Streams raw rows, and counts them in `tally`. A row with no id gets its number in its file, from 1.

    If a column's name is ambiguous, such as "keywords", a sample of its cells decides whether it is read.
    """
    return resolve_candidates(_numbered_rows(sources, options, tally), options, tally.changed)


def _numbered_rows(sources: Iterable[Source], options: ReadOptions, tally: Tally) -> Iterator[Row]:
    fallback_fields = frozenset[str]()
    for source in sources:
        while True:
            try:
                rows = _rows_with_fallback_names(source, options, fallback_fields)
                break
            except MissingColumn as error:
                if not _some_file_has(error.field, source.group, options):
                    raise
                fallback_fields |= {error.field}
        if options.extra_columns:
            rows = pick_extra_columns(rows, options, source.location)
        for number, row in enumerate(rows, 1):
            tally.rows += 1
            # An id that differs from itself is NaN.
            if (row_id := row.cells.get("id")) is None or row_id == "" or row_id != row_id:
                # The label is the file's path relative to the other files. A row that is a whole file needs
                # no number after it.
                labelled_id = source.label if row.where == source.location else f"{source.label}:{number}"
                row.cells["id"] = labelled_id if source.label else str(number)
                row.has_own_id = False
            yield row


def _training_rows(rows: Iterable[Row], options: ReadOptions, tally: Tally) -> Iterator[Row]:
    """Expands each row that `generate` wrote into one row for each of its headlines."""
    for row in rows:
        expanded = (
            row_per_headline(row)
            if is_generate_output(row.cells) and "headline" not in options.columns
            else [row]
        )
        tally.rows += len(expanded) - 1
        yield from expanded


def read_records(
    sources: Iterable[Source], options: ReadOptions, tally: Tally, *, need_headline: bool = False
) -> Iterator[Record | BadRow]:
    """Streams a clean record, or a `BadRow`, for each row of `sources`.

    KeyAware News, the dataset of Liu et al. (2020), has a row for each predicted keyphrase of an article,
    with no id. Consecutive rows of that kind are merged into one record. With `need_headline`, a row without
    a headline is bad, and a row that `generate` wrote gives a record for each of its headlines.
    """
    pending: list[Record] = []  # At most one record, which the next row may be merged into.
    rows = read_rows(sources, options, tally)
    for row in _training_rows(rows, options, tally) if need_headline else rows:
        record = to_record(row, tally.changed, need_headline=need_headline)
        if options.all_columns:
            kind: Any = WholeRecord if isinstance(record, Record) else BadRow
            record = kind(**vars(record) | {"whole": row.whole})
        if isinstance(record, Record) and not row.has_own_id and {"keyphrases", "queries"} <= set(row.cells):
            if pending and (pending[0].article, pending[0].headline) == (record.article, record.headline):
                record, tally.merged = _merged(pending.pop(), record), tally.merged + 1
            yield from pending
            pending = [record]
        elif isinstance(record, BadRow) and row.incomplete_by_design:
            # Unusable rows are expected in some sources, such as Gigaword, and are not reported as bad.
            tally.dropped[record.reason] += 1
        else:
            yield from (*pending, record)
            pending = []
    yield from pending


def _merged(first: Record, second: Record) -> Record:
    keyphrases = tuple(dict.fromkeys(first.keyphrases + second.keyphrases))
    queries = tuple(dict.fromkeys(first.queries + second.queries))
    return dataclasses.replace(first, keyphrases=keyphrases, queries=queries)
