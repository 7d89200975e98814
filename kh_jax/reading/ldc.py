"""Readers for LDC's Gigaword, plain and annotated, and for the NYT Annotated Corpus."""

import io
import itertools
import re
import tarfile
from collections.abc import Iterator

from kh_jax.errors import UserError
from kh_jax.reading.rows import MAX_LINE_CHARACTERS, ReadOptions, Row
from kh_jax.reading.streams import Stream, damaged

_BRACKETS = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}
_LEAF = re.compile(r"\([^\s()]+\s+([^\s()]+)\s*(?=\)|$)")
_TREE = re.compile(r"\(\s*(?:ROOT\s*)?\([A-Z]+\s")
_WANTED = re.compile(r"(?!(.*/)?(\._|(docs|dtd|tools)/)).*\.(xml|tgz|tar|tar\.gz)$")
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


def read_gigaword(stream: Stream, options: ReadOptions) -> Iterator[Row]:
    document, where = io.StringIO(), ""
    for number, line in enumerate(itertools.chain(stream.lines(), ["<DOC>"]), 1):
        opens = line.lstrip().startswith(("<DOC ", "<DOC>"))
        if where and (opens or document.tell() > MAX_LINE_CHARACTERS):
            yield Row(where, fault="DOC element is not closed")
            where = ""
        if opens:
            document, where = io.StringIO(), f"{stream.name}, line {number}"
        # The annotations after the text are most of the annotated edition, and are passed over.
        if where and document.write(line) and ("</TEXT>" in line or "</DOC>" in line):
            yield _gigaword_row(document.getvalue(), where)
            where = ""


def _gigaword_row(document: str, where: str) -> Row:
    attributes = dict(re.findall(r'\s(id|type)="([^"]*)"', document.partition(">")[0]))
    if attributes.get("type", "story") != "story":
        return Row(where, fault="Gigaword document is not a story", incomplete_by_design=True)
    headline = _prose(" ".join(element("HEADLINE", document).split()))
    article = "\n\n".join(map(_prose, paragraphs(element("TEXT", document))))
    identifier = attributes.get("id") or element("DOCNO", document).strip()
    return Row(where, {"id": identifier, "headline": headline, "article": article}, incomplete_by_design=True)


def read_nyt(stream: Stream, options: ReadOptions, depth: int = 0) -> Iterator[Row]:
    """Reads one NITF file, or streams a tar archive of them, or of such archives. Nothing is unpacked."""
    if not stream.is_tar:
        yield _nyt_row(io.BufferedReader(stream).read(MAX_LINE_CHARACTERS), stream.name)
        return
    if depth == _MAX_ARCHIVE_DEPTH:
        raise UserError(f"{stream.name} lies over {depth} archives deep. Unpack the outer ones.")
    found = False
    try:
        archive = tarfile.open(fileobj=io.BufferedReader(stream), mode="r|")  # noqa: SIM115
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would remember every file.
            if member.isfile() and _WANTED.match(member.name):
                inner = Stream(f"{stream.name}/{member.name}", archive.extractfile(member), None).unpacked()
                if member.name.endswith(".xml") or inner.is_tar:
                    found = True
                    yield from read_nyt(inner, options, depth + 1)
    except tarfile.TarError as error:
        raise damaged(stream.name, error) from None
    if not found and not depth:
        raise UserError(f"{stream.name} is an archive with no NYT articles. Unpack it, and name the folder.")


def _nyt_row(xml: bytes, where: str) -> Row:
    from defusedxml import ElementTree

    try:
        root = ElementTree.fromstring(xml)  # Refuses entity declarations, and never fetches the DTD.
    except (ElementTree.ParseError, ValueError, LookupError):
        return Row(where, fault="XML is not well formed, or declares entities")

    def texts(path: str) -> list[str]:
        return [" ".join("".join(node.itertext()).split()) for node in root.iterfind(path)]

    # Other blocks repeat the opening, or hold corrections.
    lead, *rest = texts("body/body.content/block[@class='full_text']/p") or [""]
    is_repeated = lead.startswith("LEAD:") and " ".join(rest).startswith(lead[5:].strip()[:40])
    article = "\n\n".join(rest if is_repeated else [lead.removeprefix("LEAD:"), *rest])
    identifier = "".join(node.get("id-string", "") for node in root.iterfind("head/docdata/doc-id"))
    cells = {"id": identifier, "headline": " ".join(texts("body/body.head/hedline/hl1")), "article": article}
    return Row(where, cells, incomplete_by_design=True)
