"""Matches a file's column names to the fields of a record, such as "article" and "headline".

Throughout, `chosen_columns` maps a field to the column that the user chose for it with a flag such as
`--article-column`. Other fields are looked up under their `USUAL_NAMES`.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kh_jax.errors import UserError, did_you_mean
from kh_jax.reading.generated import generated_columns
from kh_jax.reading.rows import ReadOptions, Row

# The column names that are recognised for each field, most usual first, as `normalize_column_name` writes
# them.
USUAL_NAMES = {
    "article": (
        *("article", "text", "body", "content", "document"),
        *("articletext", "articlebody", "fulltext", "maintext", "bodytext"),
    ),
    "headline": ("headline", "title"),
    "id": ("id", "articleid", "docid", "documentid"),
    "keyphrases": ("keyphrases", "keyphrase", "keywords", "keyword", "key"),
    "queries": ("queries", "query"),
    "clicks": ("clicks", "click", "clickcount"),
    "references": ("references",),
    "date": (
        "date",
        "publishedat",
        "datepublished",
        "publishdate",
        "publicationdate",
        "pubdate",
        "published",
    ),
}
_SINGULAR = {"keyphrases": "keyphrase", "queries": "query", "references": "reference"}
FLAGS = {field: f"--{_SINGULAR.get(field, field)}-column" for field in USUAL_NAMES}
# Columns with these names often hold something else: a database key, a site's tags, or citations.
_AMBIGUOUS_NAMES = {"keywords", "keyword", "key", "references"}
# The header of the KeyAware News data set (Liu et al., 2020), in which "key" does hold the keyphrase.
_KEYAWARE_NEWS_COLUMNS = {"key", "query", "title", "article", "click"}


class Candidate(NamedTuple):
    """A column whose name does not prove that it holds `field`.

    It is the key of the column's cell in a `Row` until `ambiguous_columns.resolve_candidates` has checked
    the content.
    """

    field: str
    name: Any


class MissingColumn(UserError):
    """A file lacks the column that the user named for `field`."""

    field = ""


@functools.lru_cache(1024)
def normalize_column_name(name: Any) -> str:
    """Normalises a column name: "Article Text", "article_text" and "articleText" all give "articletext"."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def column_names_for(field: str, chosen_columns: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the normalised column names under which `field` is looked up."""
    if field in chosen_columns:
        return (normalize_column_name(chosen_columns[field]),)
    taken = {normalize_column_name(name) for name in chosen_columns.values()}
    return tuple(name for name in USUAL_NAMES[field] if name not in taken)


def count_named_fields(cells: Iterable[object], chosen_columns: Mapping[str, str]) -> int:
    """Counts the fields that `cells` would name as a header row, or returns 0 if none names the article."""
    names = {normalize_column_name(cell) for cell in cells if isinstance(cell, str) and len(cell) < 200}
    if names.isdisjoint(column_names_for("article", chosen_columns)):
        return 0
    return sum(not names.isdisjoint(column_names_for(field, chosen_columns)) for field in USUAL_NAMES)


def find_columns(
    header: Sequence[Any], chosen_columns: Mapping[str, str], file: str, *, required: bool = True
) -> dict[Any, Any]:
    """Maps each field that is present, or each `Candidate` for it, to its column name in `header`.

    The columns that `generate --out` writes, such as "headline_1", are included under their own names.

    Raises:
        UserError: if two columns could hold one field. With `required`, also if the article or a column that
            the user named is missing.
    """
    listed = [repr(str(name)[:40]) for name in header if name not in (None, "")]
    available = f"Its columns are: {', '.join(listed[:40])}{', ...' if len(listed) > 40 else ''}."
    columns: dict[Any, Any] = {}
    ambiguous = (
        _AMBIGUOUS_NAMES - {"key"}
        if set(map(normalize_column_name, header)) >= _KEYAWARE_NEWS_COLUMNS
        else _AMBIGUOUS_NAMES
    )
    for field, usual in USUAL_NAMES.items():
        matches = [
            name for name in header if normalize_column_name(name) in column_names_for(field, chosen_columns)
        ]
        # Prefer the user's exact spelling, then the field's most usual name, then its alternative names.
        exact = [name for name in matches if name == chosen_columns.get(field)]
        alternatives = [name for name in matches if normalize_column_name(name) != usual[0]]
        matches = exact or [name for name in matches if name not in alternatives] or matches
        if field not in chosen_columns:
            candidates = [name for name in matches if normalize_column_name(name) in ambiguous]
            matches = [name for name in matches if name not in candidates]
            # Beside "article" or "headline", a column such as "text" or "title" may be the real one.
            if field in ("article", "headline") and matches != alternatives:
                candidates = alternatives
            elif matches:
                candidates = []
            columns |= {Candidate(field, name): name for name in candidates}
        if field == "date":  # Files often have several, and most commands need none.
            matches = sorted(
                matches,
                key=lambda name: column_names_for(field, chosen_columns).index(normalize_column_name(name)),
            )[:1]
        if len(matches) > 1:
            fix = f"Choose one with {FLAGS[field]}." if len(set(matches)) > 1 else "Rename one."
            names = " and ".join(map(repr, matches))
            raise UserError(f"{file}: the columns {names} could each hold the {field}. {available} {fix}")
        if matches:
            columns[field] = matches[0]
        elif required and field in chosen_columns:
            hint = did_you_mean(chosen_columns[field], map(str, header))
            error = MissingColumn(
                f"{file} has no column {chosen_columns[field]!r} ({FLAGS[field]}). {available}{hint}"
            )
            error.field = field
            raise error
    generated = generated_columns(header)
    if required and "article" not in columns:
        fix = "Name the right one with --article-column, or add a header row if there is none."
        fix += " If `generate --out` wrote this file, run that with --keep-article." if generated else ""
        raise UserError(
            f"{file} has no column called article, text, body, content or document. {available} {fix}"
        )
    return columns | {name: name for name in generated}


def make_row(where: str, cells: Mapping[Any, Any], columns: Mapping[Any, Any], options: ReadOptions) -> Row:
    """Makes a `Row` from `cells`, which are keyed by column name. `columns` comes from `find_columns`."""
    whole = {str(k): v for k, v in cells.items() if k not in (None, "")} if options.reads_whole_rows else {}
    return Row(where, {field: cells[name] for field, name in columns.items()}, whole=whole, names=columns)
