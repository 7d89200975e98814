"""What the readers yield, how they are steered, and the limits they keep."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kh_jax.reading.record import Record

MAX_ARTICLE_CHARACTERS = 1_000_000
MAX_LINE_CHARACTERS = 16_000_000
MAX_JSON_NESTING = 100
# A compressed file is refused once it has passed both of these.
MAX_UNPACKED_BYTES = 128 << 20
MAX_PACKING_RATIO = 500
_LISTED_BAD_ROWS = 10

FORMATS = ("csv", "tsv", "json", "jsonl", "text", "titled", "lines")


@dataclass(frozen=True)
class ReadOptions:
    """`None` means: find it out. `columns` maps a field, such as "article", to the user's name for it.
    With `all_columns`, a row keeps every cell of its file, by the file's own names, as `whole`.
    `extra_columns` maps a name in `Record.columns` to the user's name for it. A file that lacks one of those
    is refused, unless `needs_extra_columns` is off. `other_names` are tried, for a field, in files that lack
    its name in `columns`. With a set as `reported_headers`, each new header's columns are logged."""

    format: str | None = None
    encoding: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    all_columns: bool = False
    extra_columns: dict[str, str] = field(default_factory=dict)
    needs_extra_columns: bool = True
    other_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    reported_headers: set[str] | None = field(default=None, compare=False, repr=False)

    @property
    def reads_whole_rows(self) -> bool:
        return self.all_columns or bool(self.extra_columns)


@dataclass
class Row:
    """A row before cleaning: its `cells`, by the fields of `columns.USUAL_NAMES`, or else its `fault`.

    A `verbatim` row is a benchmark's, and keeps a headline at the top of its article. A row that is
    `incomplete_by_design` comes from an archive where many are no whole story, so it is dropped without
    blame. `names` has the file's own name for each cell.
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
    whole: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BadRow:
    """A row that cannot be used. `where` is its file and line; rows with one fault share one `reason`."""

    id: str
    where: str
    reason: str
    whole: dict[str, Any] = field(default_factory=dict)


@dataclass
class Tally:
    """What became of the rows: `rows` = records kept + `merged` + all of `dropped`."""

    rows: int = 0
    merged: int = 0
    bad: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)
    first_bad: list[BadRow] = field(default_factory=list)

    def drop_bad(self, row: BadRow) -> None:
        self.bad += 1
        self.dropped[row.reason] += 1
        if len(self.first_bad) < _LISTED_BAD_ROWS:
            self.first_bad.append(row)

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.merged += other.merged
        self.bad += other.bad
        self.dropped.update(other.dropped)
        self.changed.update(other.changed)
        self.first_bad = (self.first_bad + other.first_bad)[:_LISTED_BAD_ROWS]
