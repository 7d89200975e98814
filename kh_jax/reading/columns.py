"""Which of a file's columns holds which field."""

import re
from collections.abc import Mapping, Sequence

from kh_jax.errors import UserError, suggestion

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
    "article": "--article-column",
    "headline": "--headline-column",
    "id": "--id-column",
    "keyphrases": "--keyphrase-column",
    "queries": "--query-column",
    "clicks": "--clicks-column",
}


def plain(name: object) -> str:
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
            raise UserError(f"{file}: the columns {rivals} could each hold the {field}. {fix}")
        if places:
            columns[field] = places[0]
    return columns


def require_columns(header: Sequence[object], given: Mapping[str, str], file: str) -> dict[str, int]:
    """As `find_columns`, but the article and every column that the user named must be there."""
    columns = find_columns(header, given, file)
    names = [str(name)[:40] for name in header if name not in (None, "")][:20]
    has = f"Its columns are: {', '.join(map(repr, names))}."
    for field, name in given.items():
        if field not in columns:
            raise UserError(f"{file} has no column {name!r} ({FLAGS[field]}). {has}{suggestion(name, names)}")
    if "article" not in columns:
        raise UserError(
            f"{file} has no column called article, text, body, content or document. {has} "
            "Name the right one with --article-column, or add a header row if there is none."
        )
    return columns
