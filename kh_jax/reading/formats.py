"""Detects a file's format from its first bytes and its name."""

import os
import re
from collections import Counter

from kh_jax.errors import UserError
from kh_jax.reading import tables
from kh_jax.reading.cleaning import HTML_TAGS, INVISIBLE
from kh_jax.reading.pages import PAGE_START
from kh_jax.reading.rows import ReadOptions
from kh_jax.reading.stray_bytes import UNDECODABLE, is_readable, repair_stray_bytes
from kh_jax.reading.streams import Stream, open_stream

BY_SUFFIX = {".tab": "tsv", ".ndjson": "jsonl"} | {
    f".{kind}": kind for kind in ("csv", "tsv", "json", "jsonl", "parquet", "xlsx", "arrow")
}
_BY_MAGIC_BYTES = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
# Keyed by the last word of chardet's MIME type. Some programs' workbooks look like any other zip file.
_BY_MIME_TYPE = {"sheet": "xlsx", "zip": "xlsx"}
_UNSUPPORTED_MAGIC_BYTES = {
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file",
    b"{\\rtf": "RTF",
    b"%PDF": "a PDF",
    b"From: <Saved by": "a browser's archive of an HTML page",
}
# A NUL, or a byte that could not be decoded.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
# Captures the first tag's name: "DOC" in `<DOC id="1">`. It skips comments, declarations, and the `<FILE>`
# tag that wraps the documents of an Annotated Gigaword file.
_FIRST_TAG = re.compile(r"(?:(?:<!--(?s:.*?)-->|<[?!][^>]*>)\s*)*+(?:<FILE[^>]*>\s*)?<([\w.:-]+)[^<>]*>")


def suffix_of(name: str) -> str:
    return os.path.splitext(name.lower().removesuffix(".gz"))[1]


def _head_text(stream: Stream) -> str:
    """Returns the start of the file as text, or raises `UserError` if it is not a plain text file."""
    text, guess = stream.text(only_head=True).read().lstrip("\ufeff").lstrip(), stream.guess
    kind = next(
        (name for magic, name in _UNSUPPORTED_MAGIC_BYTES.items() if stream.head.startswith(magic)), ""
    )
    # chardet's MIME type rests on the first letters alone, so it takes "MZUZU, Malawi" for an executable.
    is_binary = text.rstrip("\0").count("\0") > 10 or (guess["confidence"] == 1 and _NOT_TEXT.search(text))
    if kind or (is_binary and not guess["encoding"]):
        kind = kind or f"not text, but {guess['mime_type']}"
        raise UserError(f"{stream.name} is {kind}. Save it as xlsx, CSV or plain text, or unpack it.")
    return text


def find_format(stream: Stream, options: ReadOptions) -> str:
    """Returns the name of the file's format, which picks its reader in `sources.py`.

    The content counts for more than the suffix. For example, the KeyAware News data set has JSON Lines in
    `.txt` files.
    """
    kind = next(
        (kind for magic, kind in _BY_MAGIC_BYTES.items() if stream.head.startswith(magic)), options.format
    )
    kind = _BY_MIME_TYPE.get(re.sub(r".*\W", "", stream.guess["mime_type"] or ""), kind)
    if kind or stream.is_tar:
        return kind or "nyt"  # The only tar files that can be read are those of the New York Times corpus.
    text, suffix_format = _head_text(stream), BY_SUFFIX.get(suffix := suffix_of(stream.name))
    if PAGE_START.match(text):
        return "text"
    tag = match[1] if (match := _FIRST_TAG.match(text[:2000])) else ""
    if tag in ("nitf", "DOC") or re.match(r"(<\?.*>\s*)?<!DOCTYPE nitf", text):
        return "gigaword" if tag == "DOC" else "nyt"
    is_unknown_markup = tag and tag.lower() not in HTML_TAGS - {"s", "title"} and f"</{tag}>" in text
    if is_unknown_markup or suffix in (".xml", ".sgm"):
        raise UserError(f"{stream.name} is tagged text (XML or SGML) of an unknown kind. Convert it to CSV.")
    # Pasted JSON may open with a Markdown fence or a comment. After that come `{"`, `[{"` or `[]`.
    body = re.sub(r"\A(?:(?:```|//|#).*\n\s*)+", "", text)
    if suffix_format in ("json", "jsonl") or re.match(r'\{\s*"|\[\s*(\{\s*"|\]\s*$)', body):
        # A list, or an object that is spread over several lines, is one JSON document.
        if re.match(r'\[\s*[{"\]]|\{ *\n\s*"', body) or (suffix_format == "json" and body.startswith("[")):
            return "json"
        # JSON Lines has a complete object on one of its first three lines.
        return (
            "jsonl"
            if suffix_format == "jsonl" or re.match(r"(?:.*\n){0,2}\{.*\},?\s*$", body, re.M)
            else "json"
        )
    # `num_known_columns` counts the known column names in the likeliest header. A single one is weak evidence
    # of a
    # table, since prose can open with "Text" or "Body, found in a river, ...".
    num_known_columns, header_index, delimiter = tables.find_header(lines := text.split("\n"), options)
    has_several_columns = delimiter in lines[0] and ", " not in lines[0]
    is_table = num_known_columns > 1 or (
        num_known_columns and header_index == 0 and (has_several_columns or options.columns)
    )
    return suffix_format or ("csv" if is_table else "text")


def read_text_lines(location: str, encoding: str | None = None) -> list[str]:
    """Returns the lines of a plain text file, such as predictions or a gin config, without line endings.

    A carriage return inside a line becomes a space, and invisible characters are removed.
    """
    with open_stream(location, encoding) as stream:
        _head_text(stream)
        lines, changed = [line for line in stream.lines() if line], Counter[str]()
    # `is_readable` counts the repaired lines in `changed`, and warns only about the first few.
    for number, line in enumerate(lines, 1):
        if not is_readable(line, where := f"{stream.name}, line {number}", changed):
            raise UserError(f"{where} has {UNDECODABLE}.")
    return [
        INVISIBLE.sub("", repair_stray_bytes(line.removesuffix("\n").replace("\r", " "))) for line in lines
    ]
