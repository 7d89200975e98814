"""Readers for LDC's Gigaword, plain and annotated, and for the NYT Annotated Corpus.

Many of their documents are not complete stories. So rows are marked `incomplete_by_design`, which lets an
unusable one be dropped without counting as a bad row.
"""

import io
import itertools
import re
import tarfile
from collections.abc import Iterator

from kh_jax.errors import UserError
from kh_jax.reading.rows import MAX_LINE_CHARACTERS, ReadOptions, Row
from kh_jax.reading.streams import Stream, damaged

_BRACKETS = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}
# A leaf of a parse tree. It captures "Iran" in "(NNP Iran)".
_LEAF = re.compile(r"\([^\s()]+\s+([^\s()]+)\s*(?=\)|$)")
# The start of a parse tree, such as "(ROOT (S " or "( (NP ".
_TREE = re.compile(r"\(\s*(?:ROOT\s*)?\([A-Z]+\s")
# XML files and nested archives, except for macOS's "._" files and those under docs/, dtd/ or tools/.
_WANTED_MEMBER = re.compile(r"(?!(.*/)?(\._|(docs|dtd|tools)/)).*\.(xml|tgz|tar|tar\.gz)$")
_MAX_ARCHIVE_DEPTH = 3


def element(name: str, document: str) -> str:
    """Returns the text inside an SGML element. An XML parser would reject these files, which have no root
    element and contain undefined entities."""
    return document.partition(f"<{name}>")[2].partition(f"</{name}>")[0]


def paragraphs(text: str) -> list[str]:
    """Returns the paragraphs, unwrapped. Without `P` tags, an indented or blank line starts a new one."""
    pieces = re.split(r"</?P>" if "<P>" in text else r"\n(?=[ \t\n])", text)
    return [paragraph for piece in pieces if (paragraph := " ".join(piece.split()))]


def _tree_to_text(text: str) -> str:
    """Returns the words of a parse tree, as Annotated Gigaword stores its text. Plain text is unchanged.

    It reads only the leaves, because some trees have unbalanced brackets.
    """
    if not _TREE.match(text):
        return text
    return " ".join(_BRACKETS.get(leaf, leaf).replace("\\/", "/") for leaf in _LEAF.findall(text))


def read_gigaword(stream: Stream, options: ReadOptions) -> Iterator[Row]:
    document, where = io.StringIO(), ""
    for number, line in enumerate(itertools.chain(stream.lines(), ["<DOC>"]), 1):
        starts_document = line.lstrip().startswith(("<DOC ", "<DOC>"))
        if where and (starts_document or document.tell() > MAX_LINE_CHARACTERS):
            yield Row(where, fault="DOC element is not closed")
            where = ""
        if starts_document:
            document, where = io.StringIO(), f"{stream.name}, line {number}"
        if where:
            document.write(line)
            # Skip the annotations after the text, which make up most of Annotated Gigaword.
            if "</TEXT>" in line or "</DOC>" in line:
                yield _gigaword_row(document.getvalue(), where)
                where = ""


def _gigaword_row(document: str, where: str) -> Row:
    attributes = dict(re.findall(r'\s(id|type)="([^"]*)"', document.partition(">")[0]))
    if attributes.get("type", "story") != "story":
        return Row(where, fault="Gigaword document is not a story", incomplete_by_design=True)
    headline = _tree_to_text(" ".join(element("HEADLINE", document).split()))
    article = "\n\n".join(map(_tree_to_text, paragraphs(element("TEXT", document))))
    identifier = attributes.get("id") or element("DOCNO", document).strip()
    return Row(where, {"id": identifier, "headline": headline, "article": article}, incomplete_by_design=True)


def read_nyt(stream: Stream, options: ReadOptions, depth: int = 0) -> Iterator[Row]:
    """Reads one NITF file, or a tar archive of them, which may be nested. Nothing is extracted to disk."""
    if not stream.is_tar:
        yield _nyt_row(io.BufferedReader(stream).read(MAX_LINE_CHARACTERS), stream.name)
        return
    if depth == _MAX_ARCHIVE_DEPTH:
        raise UserError(f"{stream.name} lies over {depth} archives deep. Unpack the outer ones.")
    has_articles = False
    try:
        archive = tarfile.open(fileobj=io.BufferedReader(stream), mode="r|")  # noqa: SIM115
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It grows with every file otherwise.
            if member.isfile() and _WANTED_MEMBER.match(member.name):
                inner = Stream(f"{stream.name}/{member.name}", archive.extractfile(member), None).unpacked()
                if member.name.endswith(".xml") or inner.is_tar:
                    has_articles = True
                    yield from read_nyt(inner, options, depth + 1)
    except tarfile.TarError as error:
        raise damaged(stream.name, error) from None
    if not has_articles and not depth:
        raise UserError(f"{stream.name} is an archive with no NYT articles. Unpack it, and name the folder.")


def _nyt_row(xml: bytes, where: str) -> Row:
    from defusedxml import ElementTree

    try:
        root = ElementTree.fromstring(xml)  # Refuses entity declarations, and never fetches the DTD.
    except (ElementTree.ParseError, ValueError, LookupError):
        return Row(where, fault="XML is not well formed, or declares entities")

    def texts(path: str) -> list[str]:
        return [" ".join("".join(node.itertext()).split()) for node in root.iterfind(path)]

    # Only the "full_text" block is read, since the others repeat the opening or hold corrections. Its first
    # paragraph is dropped if it starts with "LEAD:" and the following text repeats it.
    lead, *rest = texts("body/body.content/block[@class='full_text']/p") or [""]
    is_repeated = lead.startswith("LEAD:") and " ".join(rest).startswith(lead[5:].strip()[:40])
    article = "\n\n".join(rest if is_repeated else [lead.removeprefix("LEAD:"), *rest])
    identifier = "".join(node.get("id-string", "") for node in root.iterfind("head/docdata/doc-id"))
    cells = {"id": identifier, "headline": " ".join(texts("body/body.head/hedline/hl1")), "article": article}
    return Row(where, cells, incomplete_by_design=True)
