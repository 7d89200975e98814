"""Turns a row's raw cells into a clean record."""

import ast
import json
import re
import warnings
from collections import Counter
from typing import Any

from kh_jax.reading.cleaning import clean, clean_line, without_headline
from kh_jax.reading.extra_columns import BadCell, cell_text, clean_extra_columns
from kh_jax.reading.pages import is_page, read_page
from kh_jax.reading.record import Record
from kh_jax.reading.rows import MAX_ARTICLE_CHARACTERS, MAX_LINE_CHARACTERS, BadRow, Row
from kh_jax.reading.stray_bytes import UNDECODABLE, is_readable, mended

_LISTS = ("references", "keyphrases", "queries")
_LIST = re.compile(
    r"\s*(?:array\(\[|c\(|[\[({])(.*?)(?:\](?:,\s*dtype=[^()]{1,40})?\)|[\])}])\s*+", re.DOTALL
)
_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_ITEM = re.compile(rf"{_STRING.pattern}|(?<![\w.])-?\d+(?:\.\d*)?")


def to_record(row: Row, changed: Counter[str], *, need_headline: bool = False) -> Record | BadRow:
    cells, identifier = row.cells, ""
    try:
        identifier = re.sub(r"^(\d+)\.0$", r"\1", clean_line(as_text(cells.get("id")), changed))
        article, headline = as_text(cells.get("article")), as_text(cells.get("headline"))
        if len(article) <= MAX_LINE_CHARACTERS and is_page(article):
            if not is_readable(article, row.where, changed):
                return BadRow(identifier, row.where, UNDECODABLE)
            title, article = read_page(mended(article))
            if not article:
                return BadRow(identifier, row.where, "an HTML page with no article")
            changed["articles taken from web pages"] += 1
            headline = headline or title
        if max(len(article), len(headline)) > MAX_ARTICLE_CHARACTERS:
            return BadRow(identifier, row.where, f"longer than {MAX_ARTICLE_CHARACTERS:,} characters")
        texts = [as_text(cells[name]) for name in _LISTS if name in cells]
        texts += map(cell_text, row.extra.values())
        if not is_readable(" ".join([article, headline, *texts]), row.where, changed):
            return BadRow(identifier, row.where, UNDECODABLE)
        lists = {name: _items(name, cells[name], changed) for name in _LISTS if name in cells}
    except TypeError:
        return BadRow(identifier, row.where, "a field holds an object where text should be")
    article, headline = clean(article, changed), clean_line(headline, changed)
    if not article or (need_headline and not headline):
        return BadRow(identifier, row.where, row.fault or ("no headline" if article else "no article"))
    if not row.verbatim and (body := without_headline(article, headline)) != article:
        changed["headline removed from the top of the article"] += 1
        article = body
    try:
        columns = clean_extra_columns(row.extra, headline, changed)
    except BadCell as fault:
        return BadRow(identifier, row.where, str(fault))
    return Record(identifier, article, headline, date=_date(cells.get("date")), columns=columns, **lists)


def _date(cell: Any) -> str:
    """MongoDB wraps a date in an object."""
    return clean_line(cell_text(cell.get("$date", cell) if isinstance(cell, dict) else cell), Counter())


def _items(name: str, cell: Any, changed: Counter[str]) -> tuple[str, ...]:
    lines = [clean_line(item, changed) for item in as_list(cell, delimited=name == "keyphrases")]
    return tuple(filter(None, lines if name == "references" else dict.fromkeys(lines)))


def as_text(value: Any) -> str:
    """A list is taken as paragraphs. Spreadsheets and pandas turn the id 7 into 7.0, and a gap into NaN."""
    if isinstance(value := _unspelled(value), list | tuple):
        return "\n\n".join(map(as_text, value))
    if isinstance(value, dict):  # WordPress, Drupal and MongoDB wrap a value so.
        for key in filter(value.__contains__, ("rendered", "value", "$oid")):
            return as_text(value[key])
        raise TypeError("an object is not text")
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_list(value: Any, *, delimited: bool = False) -> list[str]:
    """Takes a list, a list that was written out, or one string, which `delimited` splits."""
    if isinstance(value := _unspelled(value, _ITEM), list | tuple):
        return [as_text(item) for item in value if not (delimited and isinstance(item, float))]  # No scores.
    text = as_text(value)
    if not delimited:
        return [text] if text else []
    # The semicolon of "&amp;" separates nothing. Spark writes [a, b], and R's empty list has a name.
    text = re.sub(r"\A(?:\[([^][]*)\]|character\(0\))\Z", r"\1", clean(text, Counter()))
    # Commas separate only where nothing stronger does, and never inside a number.
    return re.split(r"[;|\n]" if re.search(r"[;|\n]", text) else r"(?<!\d),|,(?!\d{3}\b)", text)


def _unspelled(value: Any, item: re.Pattern[str] = _STRING) -> Any:
    """A cell that holds a list as JSON, Python, NumPy or R prints one gives that list."""
    value = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    inside = isinstance(value, str) and _LIST.fullmatch(value)
    if not inside or not re.fullmatch(rf"(?:{item.pattern}|[\s,()]|np\.\w+|None|null|nan)*+", inside[1]):
        return value
    items = item.findall(inside[1])
    if (not items and item is _STRING) or (value.lstrip()[0] == "(" and "," not in item.sub("", inside[1])):
        return value
    try:
        with warnings.catch_warnings(action="ignore"):  # Of a backslash that escapes nothing.
            return [
                json.loads(each) if re.search(r'^".*\\(/|ud)', each) else ast.literal_eval(each)
                for each in items
            ]
    except (ValueError, SyntaxError):
        return value
