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
from kh_jax.reading.stray_bytes import UNDECODABLE, is_readable, repair_stray_bytes

_LIST_FIELDS = ("references", "keyphrases", "queries")
# Matches `["a", "b"]`, `('a', 'b')`, `{a}`, `c("a")` and `array(['a'], dtype=object)`. Group 1 is the inside.
_PRINTED_LIST = re.compile(
    r"\s*(?:array\(\[|c\(|[\[({])(.*?)(?:\](?:,\s*dtype=[^()]{1,40})?\)|[\])}])\s*+", re.DOTALL
)
# A string literal in single or double quotation marks, with backslash escapes.
_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
_STRING_OR_NUMBER = re.compile(rf"{_STRING.pattern}|(?<![\w.])-?\d+(?:\.\d*)?")


def to_record(row: Row, changed: Counter[str], *, need_headline: bool = False) -> Record | BadRow:
    """Returns the row as a clean record, or why it is unusable. Repairs are counted in `changed`."""
    cells, identifier = row.cells, ""
    try:
        identifier = re.sub(r"^(\d+)\.0$", r"\1", clean_line(as_text(cells.get("id")), changed))
        article, headline = as_text(cells.get("article")), as_text(cells.get("headline"))
        if len(article) <= MAX_LINE_CHARACTERS and is_page(article):
            if not is_readable(article, row.where, changed):
                return BadRow(identifier, row.where, UNDECODABLE)
            title, article = read_page(repair_stray_bytes(article))
            if not article:
                return BadRow(identifier, row.where, "an HTML page with no article")
            changed["articles taken from web pages"] += 1
            headline = headline or title
        if max(len(article), len(headline)) > MAX_ARTICLE_CHARACTERS:
            return BadRow(identifier, row.where, f"longer than {MAX_ARTICLE_CHARACTERS:,} characters")
        texts = [as_text(cells[name]) for name in _LIST_FIELDS if name in cells]
        texts += map(cell_text, row.extra.values())
        if not is_readable(" ".join([article, headline, *texts]), row.where, changed):
            return BadRow(identifier, row.where, UNDECODABLE)
        lists = {name: _clean_items(name, cells[name], changed) for name in _LIST_FIELDS if name in cells}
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
    except BadCell as error:
        return BadRow(identifier, row.where, str(error))
    return Record(identifier, article, headline, date=_date_text(cells.get("date")), columns=columns, **lists)


def _date_text(cell: Any) -> str:
    """Returns a date cell as text, also from MongoDB's {"$date": ...}."""
    return clean_line(cell_text(cell.get("$date", cell) if isinstance(cell, dict) else cell), Counter())


def _clean_items(name: str, cell: Any, changed: Counter[str]) -> tuple[str, ...]:
    lines = [clean_line(item, changed) for item in as_list(cell, delimited=name == "keyphrases")]
    return tuple(filter(None, lines if name == "references" else dict.fromkeys(lines)))


def as_text(value: Any) -> str:
    """Converts a cell to text, joining the items of a list as paragraphs.

    7.0 becomes "7" and NaN becomes "", because spreadsheets and pandas store ids and empty cells that way.

    Raises:
        TypeError: if the cell is an object that wraps no text.
    """
    if isinstance(value := _parse_printed_list(value), list | tuple):
        return "\n\n".join(map(as_text, value))
    if isinstance(value, dict):  # WordPress, Drupal and MongoDB wrap values in objects.
        for key in filter(value.__contains__, ("rendered", "value", "$oid")):
            return as_text(value[key])
        raise TypeError("an object is not text")
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_list(value: Any, *, delimited: bool = False) -> list[str]:
    """Converts a cell to a list of texts. The cell may be a list, a printed list, or a single string.

    With `delimited`, a string is split at its separators, and the floats in a list are dropped, since they
    are the scores in a keyphrase extractor's output, such as "[('oil price', 0.8)]".
    """
    if isinstance(value := _parse_printed_list(value, _STRING_OR_NUMBER), list | tuple):
        return [as_text(item) for item in value if not (delimited and isinstance(item, float))]
    text = as_text(value)
    if not delimited:
        return [text] if text else []
    # Cleaning comes first, so that the semicolon of "&amp;" is not taken for a separator. Spark prints a list
    # as "[a, b]", and R prints an empty one as "character(0)".
    text = re.sub(r"\A(?:\[([^][]*)\]|character\(0\))\Z", r"\1", clean(text, Counter()))
    # Split at commas only if there is no ";", "|" or line break, and never inside a number such as 1,000.
    return re.split(r"[;|\n]" if re.search(r"[;|\n]", text) else r"(?<!\d),|,(?!\d{3}\b)", text)


def _parse_printed_list(value: Any, item_pattern: re.Pattern[str] = _STRING) -> Any:
    """Parses a list that was printed by JSON, Python, NumPy or R. Any other value is returned as it is.

    `item_pattern` matches one item of the list. Bytes are decoded first.
    """
    value = value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    match = isinstance(value, str) and _PRINTED_LIST.fullmatch(value)
    # Apart from the items, the list may hold only separators, missing values and wrappers such as
    # "np.str_()".
    if not match or not re.fullmatch(
        rf"(?:{item_pattern.pattern}|[\s,()]|np\.\w+|None|null|nan)*+", match[1]
    ):
        return value
    items = item_pattern.findall(match[1])
    # Empty brackets are ordinary text for `as_text`, which uses the pattern `_STRING`, but an empty list for
    # `as_list`. Parentheses without a comma are always ordinary text.
    if (not items and item_pattern is _STRING) or (
        value.lstrip()[0] == "(" and "," not in item_pattern.sub("", match[1])
    ):
        return value
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of invalid escape sequences.
            # Python reads "\/" and surrogate pairs such as "\ud83d\ude00" differently from JSON.
            return [
                json.loads(item) if re.search(r'^".*\\(/|ud)', item) else ast.literal_eval(item)
                for item in items
            ]
    except (ValueError, SyntaxError):
        return value
