"""Tells a file's format from its first bytes and its name."""

import os
import re
from collections import Counter

from kh_jax.errors import UserError
from kh_jax.reading import tables
from kh_jax.reading.cleaning import HTML_TAGS, INVISIBLE
from kh_jax.reading.pages import PAGE_START
from kh_jax.reading.rows import ReadOptions
from kh_jax.reading.stray_bytes import UNDECODABLE, is_readable, mended
from kh_jax.reading.streams import Stream, open_stream

BY_SUFFIX = {".tab": "tsv", ".ndjson": "jsonl"} | {
    f".{kind}": kind for kind in ("csv", "tsv", "json", "jsonl", "parquet", "xlsx", "arrow")
}
_BY_START = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
# By the last word of the type that chardet names. Some programs' workbooks look like any zip.
_BY_TYPE = {"sheet": "xlsx", "zip": "xlsx"}
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file",
    b"{\\rtf": "RTF",
    b"%PDF": "a PDF",
    b"From: <Saved by": "a browser's archive of an HTML page",
}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_FIRST_TAG = re.compile(r"(?:(?:<!--(?s:.*?)-->|<[?!][^>]*>)\s*)*+(?:<FILE[^>]*>\s*)?<([\w.:-]+)[^<>]*>")


def suffix_of(name: str) -> str:
    return os.path.splitext(name.lower().removesuffix(".gz"))[1]


def _opening(stream: Stream) -> str:
    """The text of the head. A file that is no plain text is refused."""
    text, guess = stream.text(only_head=True).read().lstrip("\ufeff").lstrip(), stream.guess
    kind = next((name for start, name in _REFUSED.items() if stream.head.startswith(start)), "")
    # chardet goes by the first letters alone, and would take "MZUZU, Malawi" for a program.
    has_bytes = text.rstrip("\0").count("\0") > 10 or (guess["confidence"] == 1 and _NOT_TEXT.search(text))
    if kind or (has_bytes and not guess["encoding"]):
        kind = kind or f"not text, but {guess['mime_type']}"
        raise UserError(f"{stream.name} is {kind}. Save it as xlsx, CSV or plain text, or unpack it.")
    return text


def find_format(stream: Stream, options: ReadOptions) -> str:
    """Content decides before the name does: KeyAware News is JSON Lines in `.txt` files."""
    kind = next((kind for start, kind in _BY_START.items() if stream.head.startswith(start)), options.format)
    if (kind := _BY_TYPE.get(re.sub(r".*\W", "", stream.guess["mime_type"] or ""), kind)) or stream.is_tar:
        return kind or "nyt"
    text, named = _opening(stream), BY_SUFFIX.get(suffix := suffix_of(stream.name))
    if PAGE_START.match(text):
        return "text"
    tag = match[1] if (match := _FIRST_TAG.match(text[:2000])) else ""
    if tag in ("nitf", "DOC") or re.match(r"(<\?.*>\s*)?<!DOCTYPE nitf", text):
        return "gigaword" if tag == "DOC" else "nyt"
    is_foreign = tag and tag.lower() not in HTML_TAGS - {"s", "title"} and f"</{tag}>" in text
    if is_foreign or suffix in (".xml", ".sgm"):
        raise UserError(f"{stream.name} is tagged text (XML or SGML) of an unknown kind. Convert it to CSV.")
    code = re.sub(r"\A(?:(?:```|//|#).*\n\s*)+", "", text)  # Pasted JSON opens with a fence or a comment.
    if named in ("json", "jsonl") or re.match(r'\{\s*"|\[\s*(\{\s*"|\]\s*$)', code):
        if re.match(r'\[\s*[{"\]]|\{ *\n\s*"', code) or (named == "json" and code.startswith("[")):
            return "json"
        return "jsonl" if named == "jsonl" or re.match(r"(?:.*\n){0,2}\{.*\},?\s*$", code, re.M) else "json"
    # One known name is weak evidence: prose can open with "Text" or "Body, found in a river, ...".
    strength, place, delimiter = tables.find_header(lines := text.split("\n"), options)
    has_neighbours = delimiter in lines[0] and ", " not in lines[0]
    is_table = strength > 1 or (strength and place == 0 and (has_neighbours or options.columns))
    return named or ("csv" if is_table else "text")


def text_lines(location: str, encoding: str | None = None) -> list[str]:
    """A file of plain lines, such as predictions or gin, without their ends. A carriage return inside a line
    becomes a space, and invisible characters go."""
    with open_stream(location, encoding) as stream:
        _opening(stream)
        lines, changed = [line for line in stream.lines() if line], Counter[str]()
    for number, line in enumerate(lines, 1):
        if not is_readable(line, where := f"{stream.name}, line {number}", changed):
            raise UserError(f"{where} has {UNDECODABLE}.")
    return [INVISIBLE.sub("", mended(line.removesuffix("\n").replace("\r", " "))) for line in lines]
