"""The one way in: streams the rows and records of any source."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.reading import benchmarks, json_rows, ldc, tables
from kh_jax.reading.candidates import settle
from kh_jax.reading.columns import MissingColumn
from kh_jax.reading.extra_columns import pick_extra_columns
from kh_jax.reading.fields import to_record
from kh_jax.reading.formats import find_format
from kh_jax.reading.generated import is_generated, row_per_headline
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


def _rows_by_any_name(source: Source, options: ReadOptions, usual: frozenset[str]) -> Iterator[Row]:
    """A file that lacks a named column is read by the user's other names for it, and then, if the field is
    among `usual`, by the usual names."""
    while True:
        try:
            first = list(itertools.islice(rows := _source_rows(source.location, options), 1))
            return itertools.chain(first, rows)
        except MissingColumn as error:
            field, names = error.field, options.other_names.get(error.field, ())
            if source.location == "-" or not (names or field in usual):
                raise
        columns = {key: name for key, name in options.columns.items() if key != field}
        columns |= {field: names[0]} if names else {}
        others = options.other_names | {field: names[1:]}
        options = dataclasses.replace(options, columns=columns, other_names=others)


def _some_file_has(field: str, group: Sequence[str], options: ReadOptions) -> bool:
    """Whether the user's name for `field` fits any file at these locations. If not, it is a mistake."""
    for source in find_sources(group, options.format):
        with contextlib.suppress(UserError):
            rows = _rows_by_any_name(source, options, frozenset(options.columns) - {field})
            if any(field in row.names for row in itertools.islice(rows, 100)):
                return True
    return False


def read_rows(sources: Iterable[Source], options: ReadOptions, tally: Tally) -> Iterator[Row]:
    """Streams raw rows. One with no id gets its number in its file, from 1."""
    return settle(_numbered_rows(sources, options, tally), options, tally.changed)


def _numbered_rows(sources: Iterable[Source], options: ReadOptions, tally: Tally) -> Iterator[Row]:
    usual = frozenset[str]()
    for source in sources:
        while True:
            try:
                rows = _rows_by_any_name(source, options, usual)
                break
            except MissingColumn as error:
                if not _some_file_has(error.field, source.group, options):
                    raise
                usual |= {error.field}
        if options.extra_columns:
            rows = pick_extra_columns(rows, options, source.location)
        for number, row in enumerate(rows, 1):
            tally.rows += 1
            if (given := row.cells.get("id")) is None or given == "" or given != given:
                labelled = source.label if row.where == source.location else f"{source.label}:{number}"
                row.cells["id"], row.has_own_id = labelled if source.label else str(number), False
            yield row


def _training_rows(rows: Iterable[Row], options: ReadOptions, tally: Tally) -> Iterator[Row]:
    for row in rows:
        expanded = (
            row_per_headline(row) if is_generated(row.cells) and "headline" not in options.columns else [row]
        )
        tally.rows += len(expanded) - 1
        yield from expanded


def read_records(
    sources: Iterable[Source], options: ReadOptions, tally: Tally, *, need_headline: bool = False
) -> Iterator[Record | BadRow]:
    """Streams clean records. KeyAware News gives an article's predicted keyphrases a row each, with no id;
    those rows become one record. With `need_headline`, a row that `generate` wrote gives a record for each of
    its headlines."""
    held: list[Record] = []
    rows = read_rows(sources, options, tally)
    for row in _training_rows(rows, options, tally) if need_headline else rows:
        record = to_record(row, tally.changed, need_headline=need_headline)
        if options.all_columns:
            kind: Any = WholeRecord if isinstance(record, Record) else BadRow
            record = kind(**vars(record) | {"whole": row.whole})
        if isinstance(record, Record) and not row.has_own_id and {"keyphrases", "queries"} <= set(row.cells):
            if held and (held[0].article, held[0].headline) == (record.article, record.headline):
                record, tally.merged = _merged(held.pop(), record), tally.merged + 1
            yield from held
            held = [record]
        elif isinstance(record, BadRow) and row.incomplete_by_design:
            tally.dropped[record.reason] += 1
        else:
            yield from (*held, record)
            held = []
    yield from held


def _merged(first: Record, second: Record) -> Record:
    keyphrases = tuple(dict.fromkeys(first.keyphrases + second.keyphrases))
    queries = tuple(dict.fromkeys(first.queries + second.queries))
    return dataclasses.replace(first, keyphrases=keyphrases, queries=queries)
