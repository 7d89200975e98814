"""Readers for LDC's Gigaword, plain and annotated, and for the NYT Annotated Corpus."""

import io
import re
import tarfile
from collections.abc import Iterator
from typing import Any

from kh_jax.errors import UserError
from kh_jax.reading import streams
from kh_jax.reading.rows import MAX_LINE_CHARACTERS, BadRow, ReadOptions, Row, Skipped

_BRACKETS = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}
_LEAF = re.compile(r"\([^\s()]+\s+([^\s()]+)\s*(?=\)|$)")
_TREE = re.compile(r"\(\s*(?:ROOT\s*)?\([A-Z]+\s")
_MAX_ARCHIVE_DEPTH = 3


def element(name: str, document: str) -> str:
    """The text inside an SGML element. These files are not XML: they have no root, and stray entities."""
    return document.partition(f"<{name}>")[2].partition(f"</{name}>")[0]


def paragraphs(text: str) -> list[str]:
    """Unwraps hard-wrapped lines. Without `P` tags, an indented or blank line starts a paragraph."""
    pieces = re.split(r"</?P>" if "<P>" in text else r"\n(?=[ \t\n])", text)
    return [paragraph for piece in pieces if (paragraph := " ".join(piece.split()))]


def _prose(text: str) -> str:
    """The annotated edition has a parse tree where the plain one has prose. Some trees are unbalanced."""
    if not _TREE.match(text):
        return text
    return " ".join(_BRACKETS.get(leaf, leaf).replace("\\/", "/") for leaf in _LEAF.findall(text))


def read_gigaword(stream: streams.Stream, options: ReadOptions) -> Iterator[Row | BadRow | Skipped]:
    document: list[str] = []
    where, size = "", 0
    for number, line in enumerate(streams.lines(stream, options.encoding), 1):
        if line.lstrip().startswith(("<DOC ", "<DOC>")):
            if document:
                yield BadRow("", where, "DOC element is not closed")
            document, where, size = [], f"{stream.name}, line {number}", 0
        elif not document:
            continue
        document.append(line)
        size += len(line)
        # The annotations after the text are most of the annotated edition, and are passed over.
        if "</TEXT>" in line or "</DOC>" in line:
            yield _gigaword_row("".join(document), where)
            document = []
        elif size > MAX_LINE_CHARACTERS:
            yield BadRow("", where, "DOC element is not closed")
            document = []
    if document:
        yield BadRow("", where, "DOC element is not closed")


def _gigaword_row(document: str, where: str) -> Row | Skipped:
    attributes = dict(re.findall(r'\s(id|type)="([^"]*)"', document.partition(">")[0]))
    if attributes.get("type", "story") != "story":
        return Skipped("Gigaword document is not a story")
    headline = _prose(" ".join(element("HEADLINE", document).split()))
    article = "\n\n".join(map(_prose, paragraphs(element("TEXT", document))))
    identifier = attributes.get("id") or element("DOCNO", document).strip()
    return Row(where, {"id": identifier, "headline": headline, "article": article}, incomplete_by_design=True)


def read_nyt(stream: streams.Stream, options: ReadOptions, depth: int = 0) -> Iterator[Row | BadRow]:
    """Reads one NITF file, or streams a tar archive of them, or of such archives. Nothing is unpacked."""
    if stream.guess["mime_type"] != "application/x-tar":
        yield _nyt_row(io.BufferedReader(stream).read(MAX_LINE_CHARACTERS), stream.name)
        return
    if depth == _MAX_ARCHIVE_DEPTH:
        raise UserError(f"{stream.name} lies over {depth} archives deep. Unpack the outer ones.")
    found = False
    try:
        with tarfile.open(fileobj=io.BufferedReader(stream), mode="r|") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # It would remember every file.
                wanted = member.name.endswith((".xml", ".tgz", ".tar", ".tar.gz"))
                if wanted and member.isfile() and not re.search(r"(^|/)(\._|(docs|dtd|tools)/)", member.name):
                    file = archive.extractfile(member)
                    assert file is not None
                    found = True
                    yield from read_nyt(
                        streams.unpacked(f"{stream.name}/{member.name}", file), options, depth + 1
                    )
    except tarfile.TarError as error:
        raise UserError(f"{stream.name} is damaged or cut short ({error}). Fetch it again.") from None
    if not found and not depth:
        raise UserError(f"{stream.name} is an archive with no NYT articles. Unpack it, and name the folder.")


def _nyt_row(xml: bytes, where: str) -> Row | BadRow:
    from defusedxml import ElementTree

    try:
        root = ElementTree.fromstring(xml)  # Refuses entity declarations, and never fetches the DTD.
    except (ElementTree.ParseError, ValueError, LookupError):
        return BadRow("", where, "XML is not well formed, or declares entities")

    def texts(path: str) -> list[str]:
        return [" ".join("".join(node.itertext()).split()) for node in root.iterfind(path)]

    # Other blocks repeat the opening, or hold corrections.
    body = texts("body/body.content/block[@class='full_text']/p")
    if body and body[0].startswith("LEAD:"):
        lead = body.pop(0).removeprefix("LEAD:").strip()
        if not " ".join(body).startswith(lead[:40]):
            body.insert(0, lead)
    identifier: Any = root.find("head/docdata/doc-id")
    cells = {
        "id": None if identifier is None else identifier.get("id-string"),
        "headline": " ".join(texts("body/body.head/hedline/hl1")),
        "article": "\n\n".join(body),
    }
    return Row(where, cells, incomplete_by_design=True)
