"""Which of a file's columns holds which field."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kh_jax.errors import UserError, suggestion
from kh_jax.reading.generated import generated_columns
from kh_jax.reading.rows import ReadOptions, Row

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
# These often hold something else: a database's key, a site's tags, citations.
_GENERAL_NAMES = {"keywords", "keyword", "key", "references"}
_KEYAWARE_NEWS = {"key", "query", "title", "article", "click"}


class Candidate(NamedTuple):
    """A column whose name leaves open whether it holds `field`. It stands in a row's cells in the place of a
    field, until `candidates.settle` has judged its content."""

    field: str
    name: Any


class MissingColumn(UserError):
    """A file lacks the column that the user named for `field`."""

    field = ""


@functools.lru_cache(1024)
def plain(name: Any) -> str:
    """ "Article Text", "article_text" and "articleText" are one name."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def names_for(field: str, given: Mapping[str, str]) -> tuple[str, ...]:
    if field in given:
        return (plain(given[field]),)
    taken = {plain(name) for name in given.values()}
    return tuple(name for name in USUAL_NAMES[field] if name not in taken)


def header_strength(cells: Iterable[object], given: Mapping[str, str]) -> int:
    """How many fields these cells name, or 0 if the article is not among them."""
    names = {plain(cell) for cell in cells if isinstance(cell, str) and len(cell) < 200}
    if names.isdisjoint(names_for("article", given)):
        return 0
    return sum(not names.isdisjoint(names_for(field, given)) for field in USUAL_NAMES)


def find_columns(
    header: Sequence[Any], given: Mapping[str, str], file: str, *, required: bool = True
) -> dict[Any, Any]:
    """Maps each field that is present, or each `Candidate` for it, to its name in `header`. The article and
    every column that the user named are `required`."""
    listed = [repr(str(name)[:40]) for name in header if name not in (None, "")]
    has = f"Its columns are: {', '.join(listed[:40])}{', ...' * (len(listed) > 40)}."
    columns: dict[Any, Any] = {}
    general = _GENERAL_NAMES - {"key"} if set(map(plain, header)) >= _KEYAWARE_NEWS else _GENERAL_NAMES
    for field, usual in USUAL_NAMES.items():
        found = [name for name in header if plain(name) in names_for(field, given)]
        exact = [name for name in found if name == given.get(field)]
        rivals = [name for name in found if plain(name) != usual[0]]
        found = exact or [name for name in found if name not in rivals] or found
        if field not in given:
            doubtful = [name for name in found if plain(name) in general]
            found = [name for name in found if name not in doubtful]
            if field in ("article", "headline") and found != rivals:
                doubtful = rivals
            elif found:
                doubtful = []
            columns |= {Candidate(field, name): name for name in doubtful}
        if field == "date":  # Files often have several, and most commands need none.
            found = sorted(found, key=lambda name: names_for(field, given).index(plain(name)))[:1]
        if len(found) > 1:
            fix = f"Choose one with {FLAGS[field]}." if len(set(found)) > 1 else "Rename one."
            names = " and ".join(map(repr, found))
            raise UserError(f"{file}: the columns {names} could each hold the {field}. {has} {fix}")
        if found:
            columns[field] = found[0]
        elif required and field in given:
            near = suggestion(given[field], map(str, header))
            error = MissingColumn(f"{file} has no column {given[field]!r} ({FLAGS[field]}). {has}{near}")
            error.field = field
            raise error
    generated = generated_columns(header)
    if required and "article" not in columns:
        fix = "Name the right one with --article-column, or add a header row if there is none."
        fix += " If `generate --out` wrote this file, run that with --keep-article." if generated else ""
        raise UserError(f"{file} has no column called article, text, body, content or document. {has} {fix}")
    return columns | {name: name for name in generated}


def row_of(where: str, cells: Mapping[Any, Any], columns: Mapping[Any, Any], options: ReadOptions) -> Row:
    whole = {str(k): v for k, v in cells.items() if k not in (None, "")} if options.reads_whole_rows else {}
    return Row(where, {field: cells[name] for field, name in columns.items()}, whole=whole, names=columns)
