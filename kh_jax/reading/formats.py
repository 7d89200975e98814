"""Tells a file's format from its first bytes and its name."""

import json
import os
import re

from kh_jax.errors import UserError
from kh_jax.reading import ldc, streams, tables
from kh_jax.reading.rows import ReadOptions

BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file. Save it as xlsx, CSV or text",
    b"\x89PNG": "a picture. Save its text first",
    b"\xff\xd8\xff": "a picture. Save its text first",
    b"%PDF": "a PDF. Save its text first",
    b"BZh9": "packed with bzip2. Unpack it, or pipe it in as -",
    b"\xfd7zXZ": "packed with xz. Unpack it, or pipe it in as -",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Unpack it, or pipe it in as -",
}


def suffix_of(name: str) -> str:
    return os.path.splitext(name.lower().removesuffix(".gz"))[1]


def find_format(stream: streams.Stream, options: ReadOptions) -> str:
    """Content decides before the name does: KeyAware News is JSON Lines in `.txt` files."""
    if stream.head.startswith(b"PAR1"):
        return "parquet"
    if stream.head.startswith(b"PK\x03\x04"):
        return "xlsx"
    if options.format:
        return options.format
    if ldc.is_tar(stream) or re.match(rb"\s*(<[?!][^>]*>\s*)*<(!DOCTYPE )?nitf\b", stream.head[:1000]):
        return "nyt"
    if re.match(rb"\s*(<[?!][^>]*>\s*)*(<FILE[^>]*>\s*)?<DOC[ >]", stream.head[:1000]):
        return "gigaword"
    for start, kind in _UNREADABLE.items():
        if stream.head.startswith(start):
            raise UserError(f"{stream.name} is {kind}.")
    suffix = suffix_of(stream.name)
    if suffix in (".parquet", ".xlsx"):
        return suffix[1:]
    if suffix == ".xml":
        raise UserError(f"{stream.name} is XML, but not Gigaword's or the NYT's. Convert it to JSON Lines.")
    text = streams.head_text(stream, options.encoding).lstrip()
    if text.rstrip("\0").count("\0", 0, 1000) > 10:
        raise UserError(f"{stream.name} is not text, xlsx or Parquet. If it is text, name its --encoding.")
    lines = text.split("\n", tables.HEADER_SEARCH_ROWS)[: tables.HEADER_SEARCH_ROWS]
    named = BY_SUFFIX.get(suffix)
    code = re.sub(r"\A(?:(?:```|//|#).*\n\s*)+", "", text)  # Pasted JSON opens with a fence or a comment.
    if named in ("json", "jsonl") or re.match(r'\{\s*"|\[\s*(\{\s*"|\]\s*$)', code):
        if re.match(r'\[\s*[{"\]]|\{ *\n\s*"', code) or (named == "json" and code.startswith("[")):
            return "json"
        return "jsonl" if named == "jsonl" or any(map(_is_json_object, code.split("\n", 3)[:3])) else "json"
    if named:
        return named
    # One known name is weak evidence: prose can open with "Text" or "Body, found in a river, ...".
    strength, place, delimiter = tables.find_header(lines, options)
    has_neighbours = delimiter in lines[0] and ", " not in lines[0]
    is_table = strength > 1 or (strength and place == 0 and (has_neighbours or options.columns))
    return "csv" if is_table else "text"


def _is_json_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(json.loads(line, strict=False), dict)
    except (ValueError, RecursionError):
        return False
