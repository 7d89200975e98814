"""Which of a file's columns holds which field."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kh_jax.errors import UserError, suggestion
from kh_jax.reading.rows import ReadOptions, Row

# A field's own name, the first in its list, wins over the others.
USUAL_NAMES = {
    "article": ("article", "text", "body", "content", "document", "articletext", "articlebody", "fulltext"),
    "headline": ("headline", "title"),
    "id": ("id", "articleid", "docid", "documentid"),
    "keyphrases": ("keyphrases", "keyphrase", "keywords", "key"),
    "queries": ("queries", "query"),
    "clicks": ("clicks", "click", "clickcount"),
    "references": ("references",),
}
FLAGS = {
    field: f"--{name}-column"
    for field, name in zip(
        USUAL_NAMES, ("article", "headline", "id", "keyphrase", "query", "clicks"), strict=False
    )
}


@functools.lru_cache(1024)
def plain(name: Any) -> str:
    """ "Article Text", "article_text" and "articleText" are one name."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def names_for(field: str, given: Mapping[str, str]) -> tuple[str, ...]:
    if field in given:
        return (plain(given[field]),)
    taken = {plain(name) for name in given.values()}
    return tuple(name for name in USUAL_NAMES[field] if name not in taken)


def header_strength(cells: Sequence[object], given: Mapping[str, str]) -> int:
    """How many fields these cells name, or 0 if the article is not among them."""
    names = {plain(cell) for cell in cells if isinstance(cell, str) and len(cell) < 200}
    found = [field for field in USUAL_NAMES if names.intersection(names_for(field, given))]
    return len(found) if "article" in found else 0


def find_columns(header: Sequence[object], given: Mapping[str, str], file: str) -> dict[str, int]:
    """Maps each field that is present to its place in `header`."""
    names = [plain(name) for name in header]
    columns = {}
    for field, usual in USUAL_NAMES.items():
        wanted = names_for(field, given)
        places = [place for place, name in enumerate(names) if name in wanted]
        exact = [place for place in places if header[place] == given.get(field)]
        places = exact or [place for place in places if names[place] == usual[0]] or places
        if len(places) > 1:
            rivals = " and ".join(repr(header[place]) for place in places)
            same = len({header[place] for place in places}) == 1
            fix = "Rename one." if same or field not in FLAGS else f"Choose one with {FLAGS[field]}."
            raise UserError(
                f"{file}: the columns {rivals} could each hold the {field}. {_listed(header)} {fix}"
            )
        if places:
            columns[field] = places[0]
    return columns


def require_columns(header: Sequence[object], given: Mapping[str, str], file: str) -> dict[str, int]:
    """As `find_columns`, but the article and every column that the user named must be there."""
    columns = find_columns(header, given, file)
    names, has = [str(name) for name in header], _listed(header)
    for field, name in given.items():
        if field not in columns:
            raise UserError(f"{file} has no column {name!r} ({FLAGS[field]}). {has}{suggestion(name, names)}")
    if "article" not in columns:
        raise UserError(
            f"{file} has no column called article, text, body, content or document. {has} "
            "Name the right one with --article-column, or add a header row if there is none."
        )
    return columns


def _listed(header: Sequence[object]) -> str:
    names = [repr(str(name)[:40]) for name in header if name not in (None, "")]
    return f"Its columns are: {', '.join(names[:40])}{', ...' * (len(names) > 40)}."


def row_of(
    where: str, header: Sequence[Any], cells: Sequence[Any], columns: Mapping[str, int], options: ReadOptions
) -> Row:
    named = itertools.zip_longest(header, cells) if options.all_columns else ()
    fields = {field: cells[place] if place < len(cells) else None for field, place in columns.items()}
    return Row(where, fields, whole={str(name): cell for name, cell in named if name not in (None, "")})
