"""The types that all readers share: their options, the rows that they yield, and their size limits."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kh_jax.reading.record import Record

MAX_ARTICLE_CHARACTERS = 1_000_000
MAX_LINE_CHARACTERS = 16_000_000
MAX_JSON_NESTING = 100
# A compressed file is refused once it exceeds both of these limits.
MAX_UNPACKED_BYTES = 128 << 20
MAX_COMPRESSION_RATIO = 500
_MAX_LISTED_BAD_ROWS = 10

FORMATS = ("csv", "tsv", "json", "jsonl", "text", "titled", "lines")


@dataclass(frozen=True)
class ReadOptions:
    """How to read a user's files.

    Attributes:
        format: one of `FORMATS`, or None to detect it.
        encoding: the text encoding, or None to detect it.
        columns: maps a field of `Record` to the file's column that holds it, such as {"article": "story"}.
        all_columns: keep every cell of each row in `Row.whole`, and yield `WholeRecord`s.
        extra_columns: further columns to read, such as an example's weight. It maps a key of
            `Record.columns` to the file's column that holds it.
        needs_extra_columns: refuse a file that lacks one of `extra_columns`.
        other_names: for a field, further column names to try in files that lack the one in `columns`.
        logged_column_choices: if this is a set, the reader logs which column it takes for each field. The set
            collects those messages, so that each is logged once.
    """

    format: str | None = None
    encoding: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    all_columns: bool = False
    extra_columns: dict[str, str] = field(default_factory=dict)
    needs_extra_columns: bool = True
    other_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    logged_column_choices: set[str] | None = field(default=None, compare=False, repr=False)

    @property
    def reads_whole_rows(self) -> bool:
        return self.all_columns or bool(self.extra_columns)


@dataclass
class Row:
    """A row as a reader yields it, before cleaning.

    Attributes:
        where: its file and line, for messages.
        cells: its raw values, keyed by the field names in `kh_jax.reading.columns.USUAL_NAMES`.
        fault: why it could not be read, or "".
        verbatim: it comes from a benchmark. Cleaning removes a copy of the headline from the top of other
            articles, but not from this one.
        incomplete_by_design: it comes from a source in which many rows are not complete stories. If it is
            unusable, it is dropped without counting as a bad row.
        has_own_id: its id comes from the file, and not from its position.
        whole: all its cells by the file's column names, if `ReadOptions.reads_whole_rows`.
        extra: the cells of `ReadOptions.extra_columns`.
        names: the file's column name for each key of `cells`.
    """

    where: str
    cells: dict[Any, Any] = field(default_factory=dict)
    fault: str = ""
    verbatim: bool = False
    incomplete_by_design: bool = False
    has_own_id: bool = True
    whole: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    names: Mapping[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class WholeRecord(Record):
    """A record that also has all its raw cells in `whole`, by the file's column names."""

    whole: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BadRow:
    """A row that cannot be used. `where` is its file and line. Bad rows are counted by their `reason`."""

    id: str
    where: str
    reason: str
    whole: dict[str, Any] = field(default_factory=dict)


@dataclass
class Tally:
    """Counts what happened to the rows: `rows` = records kept + `merged` + the total of `dropped`.

    Attributes:
        merged: rows that were merged into another row of the same article.
        bad: those of the dropped rows that were unreadable. `first_bad` has the first few.
        dropped: rows that were left out, by reason.
        changed: repairs and other changes, by kind.
    """

    rows: int = 0
    merged: int = 0
    bad: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)
    first_bad: list[BadRow] = field(default_factory=list)

    def drop_bad(self, row: BadRow) -> None:
        self.bad += 1
        self.dropped[row.reason] += 1
        if len(self.first_bad) < _MAX_LISTED_BAD_ROWS:
            self.first_bad.append(row)

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.merged += other.merged
        self.bad += other.bad
        self.dropped.update(other.dropped)
        self.changed.update(other.changed)
        self.first_bad = (self.first_bad + other.first_bad)[:_MAX_LISTED_BAD_ROWS]
