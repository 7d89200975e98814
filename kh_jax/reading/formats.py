"""Tells a file's format from its first bytes and its name."""

import os
import re

from kh_jax.errors import UserError
from kh_jax.reading import streams, tables
from kh_jax.reading.cleaning import HTML_TAGS, mended
from kh_jax.reading.rows import ReadOptions

BY_SUFFIX = {".tab": "tsv", ".ndjson": "jsonl"} | {
    f".{kind}": kind for kind in ("csv", "tsv", "json", "jsonl", "parquet", "xlsx", "arrow")
}
_BY_START = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
# Those that chardet takes for text, or does not name.
_REFUSED = {b"\xd0\xcf\x11\xe0": "an old Excel or Word file", b"{\\rtf": "RTF", b"%PDF": "a PDF"}
_FIRST_TAG = re.compile(r"(?:<[?!][^>]*>\s*)*(?:<FILE[^>]*>\s*)?<([\w.:-]+)[^<>]*>")


def suffix_of(name: str) -> str:
    return os.path.splitext(name.lower().removesuffix(".gz"))[1]


def refuse_other_than_text(stream: streams.Stream, head: str) -> None:
    kind = next((name for start, name in _REFUSED.items() if stream.head.startswith(start)), "")
    if not stream.guess["encoding"] and (
        stream.guess["confidence"] == 1 or head.rstrip("\0").count("\0") > 10
    ):
        kind = kind or f"not text, but {stream.guess['mime_type']}"
    if kind:
        raise UserError(f"{stream.name} is {kind}. Save it as xlsx, CSV or plain text, or unpack it.")


def find_format(stream: streams.Stream, options: ReadOptions) -> str:
    """Content decides before the name does: KeyAware News is JSON Lines in `.txt` files."""
    kind = next((kind for start, kind in _BY_START.items() if stream.head.startswith(start)), options.format)
    if kind or stream.guess["mime_type"] == "application/x-tar":
        return kind or "nyt"
    text = streams.open_text(stream, options.encoding, only_head=True).read().lstrip("\ufeff").lstrip()
    refuse_other_than_text(stream, text)
    named, suffix = BY_SUFFIX.get(suffix_of(stream.name)), suffix_of(stream.name)
    tag = match[1] if (match := _FIRST_TAG.match(text[:2000])) else ""
    if tag in ("nitf", "DOC") or re.match(r"(<\?.*>\s*)?<!DOCTYPE nitf", text):
        return "gigaword" if tag == "DOC" else "nyt"
    if suffix in (".xml", ".sgm") or (
        tag and tag.lower() not in HTML_TAGS - {"s", "title"} and f"</{tag}>" in text
    ):
        raise UserError(
            f"{stream.name} is tagged text (XML or SGML), but not Gigaword's or the NYT's. Convert it to "
            f"JSON Lines."
        )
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
    """A file of plain lines, such as predictions or gin, without their ends."""
    with streams.open_stream(location) as stream:
        refuse_other_than_text(stream, streams.open_text(stream, encoding, only_head=True).read())
        return [mended(line.removesuffix("\n")) for line in streams.lines(stream, encoding) if line]
