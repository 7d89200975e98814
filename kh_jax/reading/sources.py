"""The one way in: streams the rows and records of any source."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.reading import benchmarks, json_rows, ldc, streams, tables
from kh_jax.reading.fields import to_record
from kh_jax.reading.formats import find_format
from kh_jax.reading.locations import Source, walk
from kh_jax.reading.record import Record
from kh_jax.reading.rows import MAX_ARTICLE_CHARACTERS, BadRow, ReadOptions, Row, Skipped, Tally, WholeRecord


def _read_text(stream: streams.Stream, options: ReadOptions) -> Iterator[Row]:
    if options.format == "lines":
        for number, line in enumerate(streams.lines(stream, options.encoding), 1):
            yield Row(f"{stream.name}, line {number}", {"article": line})
        return
    text = streams.open_text(stream, options.encoding).read(MAX_ARTICLE_CHARACTERS + 1)
    is_page = re.match(r"\W*<(!doctype )?html", text, re.I)
    if (
        is_page
        and not re.search(r"<(article|main)\b", text, re.I)
        and len(re.findall(r"<a\s", text, re.I)) > 4
    ):
        raise UserError(
            f"{stream.name} is an HTML page that does not mark its article. Save the article's text."
        )
    if options.format == "titled" and len(text) <= MAX_ARTICLE_CHARACTERS:
        headline, _, text = text.lstrip().partition("\n")
        yield Row(stream.name, {"headline": headline, "article": text})
    else:
        yield Row(stream.name, {"article": text})


_READERS: dict[str, Callable[[streams.Stream, ReadOptions], Iterable[Row | BadRow | Skipped]]] = {
    **dict.fromkeys(("csv", "tsv"), tables.read_delimited),
    **dict.fromkeys(("parquet", "arrow"), tables.read_arrow),
    **dict.fromkeys(("json", "jsonl"), json_rows.read_json),
    **dict.fromkeys(("text", "titled", "lines"), _read_text),
    "xlsx": tables.read_xlsx,
    "gigaword": ldc.read_gigaword,
    "nyt": ldc.read_nyt,
}


def _source_rows(location: str, options: ReadOptions) -> Iterator[Row | BadRow | Skipped]:
    if location.startswith(benchmarks.TFDS_PREFIX):
        yield from benchmarks.read_tfds(location, options)
    elif location != "-" and storage.path(location).is_dir():
        yield from benchmarks.read_duc(location, list(walk(location)), options)
    elif not options.format and benchmarks.aligned_headline_files(location):
        yield from benchmarks.read_aligned(location, options)
    else:
        with streams.open_stream(location) as stream:
            kind = find_format(stream, options)
            yield from _READERS[kind](stream, dataclasses.replace(options, format=kind))


def read_rows(sources: Iterable[Source], options: ReadOptions, tally: Tally) -> Iterator[Row | BadRow]:
    """Streams raw rows. One with no id gets its number in its file, from 1."""
    for source in sources:
        for number, row in enumerate(_source_rows(source.location, options), 1):
            tally.rows += 1
            if isinstance(row, Skipped):
                tally.dropped[row.reason] += 1
                continue
            whole_file = row.where == source.location
            identifier = (
                (source.label if whole_file else f"{source.label}:{number}") if source.label else str(number)
            )
            if isinstance(row, BadRow):
                yield dataclasses.replace(row, id=row.id or identifier)
                continue
            given = row.cells.get("id")
            if given is None or given == "" or given != given:
                row.cells["id"], row.has_own_id = identifier, False
            yield row


def read_records(
    sources: Iterable[Source], options: ReadOptions, tally: Tally, *, need_headline: bool = False
) -> Iterator[Record | BadRow]:
    """Streams clean records. KeyAware News gives an article's predicted keyphrases a row each, with no id;
    those rows become one record."""
    held: Record | None = None
    for row in read_rows(sources, options, tally):
        record = (
            row if isinstance(row, BadRow) else to_record(row, tally.changed, need_headline=need_headline)
        )
        if options.all_columns:
            kind: Any = WholeRecord if isinstance(record, Record) else BadRow
            record = kind(**vars(record) | {"whole": row.whole})
        joins = isinstance(row, Row) and not row.has_own_id and {"keyphrases", "queries"} <= row.cells.keys()
        if held and joins and isinstance(record, Record) and (merged := _merged(held, record)):
            held = merged
            tally.merged += 1
            continue
        if held:
            yield held
        held = record if joins and isinstance(record, Record) else None
        if isinstance(record, BadRow) and isinstance(row, Row) and row.incomplete_by_design:
            tally.dropped[record.reason] += 1
        elif held is None:
            yield record
    if held:
        yield held


def _merged(first: Record, second: Record) -> Record | None:
    if (first.article, first.headline) != (second.article, second.headline):
        return None
    keyphrases = tuple(dict.fromkeys(first.keyphrases + second.keyphrases))
    return dataclasses.replace(
        first, keyphrases=keyphrases, queries=tuple(dict.fromkeys(first.queries + second.queries))
    )
