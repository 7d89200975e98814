import csv
import gzip
import io
import json
import subprocess
import sys

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kh_jax.errors import UserError
from kh_jax.reading import streams
from kh_jax.reading.locations import find_sources
from kh_jax.reading.record import Record
from kh_jax.reading.rows import MAX_ARTICLE_CHARACTERS, BadRow, ReadOptions, Tally
from kh_jax.reading.sources import read_records

RECORDS = [
    Record(
        "7",
        "The café on Mill Lane reopened.\n\nIts owner said, “We’re back”; few came.",
        "Café reopens",
        keyphrases=("Mill Lane", "café"),
    ),
    Record(
        "8",
        '"No more delays," said Acme <ACM>, whose ferry cost €4,500.',
        "Acme buys a ferry",
        keyphrases=("Acme",),
    ),
]
HEADER = ["id", "article", "headline", "keyphrases"]
CELLS = [[int(r.id), r.article, r.headline, "; ".join(r.keyphrases)] for r in RECORDS]
OBJECTS = [
    dict(zip(HEADER, [*row[:3], list(r.keyphrases)], strict=True))
    for row, r in zip(CELLS, RECORDS, strict=True)
]


def table(rows=(HEADER, *CELLS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def json_lines(objects=OBJECTS):
    return "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in objects)


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def parquet():
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), file)
    return file.getvalue()


def read_location(location, tally=None, **options):
    sources = find_sources([str(location)], options.get("format"))
    return list(read_records(sources, ReadOptions(**options), tally or Tally()))


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_location(tmp_path / name, **options)

    return write_and_read


SAME_RECORDS = {
    "plain.csv": table(),
    "plain.tsv": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";"),
    "excel-hint.csv": "sep=;\n" + table(delimiter=";"),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.txt": table(delimiter="\t").encode("utf-16"),
    "utf16-unmarked.csv": table().encode("utf-16-be"),
    "windows.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": table().replace("\n", "\r"),
    "title.csv": table([["Article"], ["Exported on Monday", ""], [], HEADER, *CELLS]),
    "gaps.csv": table([HEADER, [], CELLS[0], ["", "", "", ""], CELLS[1], [" "]]),
    "joined.csv": table([HEADER, CELLS[0], HEADER, CELLS[1]]),
    "names.csv": table([[" ID", "Body ", "TITLE", "Keywords"], *CELLS]),
    "packed.csv.gz": gzip.compress(table().encode()),
    "packed-unnamed": gzip.compress(json_lines().encode()),
    "plain.jsonl": json_lines(),
    "lines.json": json_lines(),
    "lines.txt": json_lines(),
    "float-ids.jsonl": json_lines([{**item, "id": float(item["id"])} for item in OBJECTS]),
    "python-lists.jsonl": json_lines([{**item, "keyphrases": str(item["keyphrases"])} for item in OBJECTS]),
    "commas.jsonl": json_lines([{**item, "keyphrases": ", ".join(item["keyphrases"])} for item in OBJECTS]),
    "list.json": json.dumps(OBJECTS, indent=2),
    "pasted.json": f"```json\n// Week 3\n{json.dumps(OBJECTS)}\n```",
    "float-ids.csv": table([HEADER, *([float(row[0]), *row[1:]] for row in CELLS)]),
    "nul.csv": table().replace("ferry", "fer\0ry"),
    "list.jsonl": json.dumps(OBJECTS),
    "envelope.json": json.dumps({"status": "ok", "articles": OBJECTS}, indent=2),
    "indented.jsonl": "\n".join(json.dumps(item, indent=2) for item in OBJECTS),
    "plain.parquet": parquet(),
    "packed.parquet.gz": gzip.compress(parquet()),
    "plain.xlsx": workbook([["Notes only"]], [["Week 3"], [], HEADER, CELLS[0], [], CELLS[1]]),
    "two-sheets.xlsx": workbook([HEADER, CELLS[0]], [HEADER, CELLS[1]]),
}


@pytest.mark.parametrize("name", SAME_RECORDS)
def test_every_way_of_saving_gives_the_same_records(name, read, monkeypatch):
    assert read(name, SAME_RECORDS[name]) == RECORDS
    content = SAME_RECORDS[name]
    piped = io.BytesIO(content.encode() if isinstance(content, str) else content)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    assert read_location("-") == RECORDS


WORD = st.text("abcé€\"',;|{}[]\\:", min_size=1, max_size=6)
ARTICLE = st.lists(st.lists(WORD, min_size=1, max_size=4).map(" ".join), min_size=1, max_size=3).map(
    "\n\n".join
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.lists(ARTICLE, min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-16", "utf-8-sig"]),
)
def test_any_text_survives_a_table_and_json(tmp_path_factory, articles, delimiter, encoding):
    folder = tmp_path_factory.mktemp("files")
    objects = [{"text": article} for article in articles]
    rows = [["text", "id"], *([article, number] for number, article in enumerate(articles))]
    files = {
        "a.csv": table(rows, delimiter=delimiter),
        "a.jsonl": json_lines(objects),
        "a.json": json.dumps(objects),
    }
    for name, text in files.items():
        (folder / name).write_bytes(text.encode(encoding))
        assert [record.article for record in read_location(folder / name)] == articles


def test_long_cells_and_json_larger_than_a_buffer(read):
    articles = [f"Part {number}." + " word" * 60_000 for number in range(3)]
    assert [r.article for r in read("a.csv", table([["text"], *zip(articles)]))] == articles
    assert [r.article for r in read("a.json", json.dumps([{"text": a} for a in articles]))] == articles


def test_a_tsv_that_quotes_nothing_keeps_its_quotation_marks(read):
    articles = ['"Stay in," police said.', '"An open quote', "Plain.", 'It ends here"']
    text = "title\ttext\n" + "".join(f"Head\t{article}\n" for article in articles[:3])
    assert [record.article for record in read("a.tsv", text)] == articles[:3]
    text = "text\ttitle\n" + "".join(f"{article}\tHead\n" for article in articles)
    assert [record.article for record in read("b.tsv", text)] == articles


def test_bad_rows_name_their_line_and_cost_no_other_row(read, tmp_path):
    rows = read(
        "a.csv", 'title,text\nA,"Two\nlines"\nB,"Never closed\nC,Fine\nD,one,two\nE,\nF,"Fine, too"\n'
    )
    assert [row.article for row in rows if isinstance(row, Record)] == ["Two\nlines", "Fine", "Fine, too"]
    assert [(row.id, row.where) for row in rows if isinstance(row, BadRow)] == [
        (number, f"{tmp_path}/a.csv, line {line}") for number, line in (("2", 4), ("4", 6), ("5", 7))
    ]
    deep = '{"text": "x", "y": ' + "[" * 200 + "]" * 200 + "}"
    lines = [
        '{"id": "a"}',
        '{"text": "cut',
        "",
        "12",
        deep,
        "[" * 100_000,
        '{"text": {"a": 1}}',
        '{"text": "Fine"}',
    ]
    *bad, good = read("a.jsonl", "\n".join(lines))
    assert [row.where[-1] for row in bad] == list("124567")
    assert (bad[0].id, bad[0].reason, good.article) == ("a", "no article", "Fine")
    assert bad[3].reason == bad[4].reason == "JSON nested deeper than 100 levels"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "title,story\nA,B\n", "'title', 'story'.*--article-column"),
        ("a.jsonl", '{"story": "B"}\n', "'story'.*--article-column"),
        ("a.csv", "text,body\nA,B\n", "'text' and 'body'.*--article-column"),
        ("a.csv", "text,text\nA,B\n", "Rename one"),
        ("a.json", '[{"text": "A"},\n{"text": B}]', "line 2: not valid JSON"),
        ("a.json", '[{"text": "A"},', "not valid JSON"),
        ("a.json", "[" * 100_000, "nested deeper"),
        ("a.csv.gz", gzip.compress(b"text\nA\n")[:-9], "cut short"),
        ("a.xlsx", b"PK\x03\x04 and no more", "not a valid xlsx"),
        ("a.xlsx", workbook([["story"], ["A"]]), "'story'.*--article-column"),
        ("a.parquet", b"PAR1 and no more", "not a valid Parquet"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
        ("a.txt", b"%PDF-1.7", "PDF"),
    ],
    ids=range(13),
)
def test_refusals_name_the_cause_and_the_fix(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_options_settle_what_a_file_leaves_open(read):
    (record,) = read("a.csv", "text,body,Hed\nA,B,C\n", columns={"article": "body", "headline": "hed"})
    assert (record.article, record.headline) == ("B", "C")
    assert read("a.csv", "text\nНовости\n".encode("cp1251"), encoding="cp1251")[0].article == "Новости"
    with pytest.raises(UserError, match="Did you mean 'Heading'"):
        read("a.csv", "text,Heading\nA,B\n", columns={"headline": "headng"})


def test_limits(read, monkeypatch):
    assert "longer than" in read("a.txt", "x" * (MAX_ARTICLE_CHARACTERS + 1))[0].reason
    monkeypatch.setattr(streams, "MAX_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(UserError, match="unpacks to over"):
        read("a.jsonl.gz", gzip.compress(b" " * (1 << 23)))
    monkeypatch.setattr(streams, "MAX_LINE_CHARACTERS", 100)
    with pytest.raises(UserError, match="line 2 is longer than"):
        read("a.csv", "text\n" + "x" * 200)


def test_text_files_folders_and_patterns(read, tmp_path):
    text = "Text\n\nOne, two.\r\nThree."
    assert read("a.txt", text) == [Record("1", "Text\n\nOne, two.\nThree.")]
    assert read("a.txt", text, format="titled") == [Record("1", "One, two.\nThree.", "Text")]
    assert [row.id for row in read("a.txt", text, format="lines") if isinstance(row, Record)] == [
        "1",
        "3",
        "4",
    ]
    (tmp_path / "more").mkdir()
    for name in ("more/b.txt", ".DS_Store", "photo.png"):
        (tmp_path / name).write_text("Four.")
    for location in (tmp_path, tmp_path / "**/*.txt"):
        assert [record.id for record in read_location(location)] == ["a.txt", "more/b.txt"]
    with pytest.raises(UserError, match=r"Did you mean 'a.txt'"):
        read_location(tmp_path / "a.text")
    with pytest.raises(UserError, match="No file matches"):
        read_location(tmp_path / "*.csv")


def test_keyaware_news_rows_of_one_article_become_one_record(read):
    def row(key, article):
        return {"key": key, "query": "harbour news", "title": "Harbour opens", "article": article, "click": 3}

    keys = ["new harbour", "fishing fleet", "sea wall", "mayor speaks", "first boat"]
    content = json_lines([*(row(key, "First.") for key in keys), row("old pier", "Second @.")]).encode()
    tally = Tally()
    first, second = read("test_keyaware_news_KQTAC_5slot.txt", content.replace(b"@", b"\xe9"), tally=tally)
    assert (first.keyphrases, first.queries) == (tuple(keys), ("harbour news",))
    assert (second.article, tally.rows, tally.merged) == ("Second é.", 6, 4)


def test_reading_streams_and_loads_nothing_heavy():
    code = """
import argparse, io, sys
from kh_jax.cli import reading
class Endless(io.RawIOBase):
    def read(self, size): return b'{"text": "Again."}\\n' * (size // 19) or b" " * size
sys.stdin = argparse.Namespace(buffer=Endless())
parser = argparse.ArgumentParser()
reading.add_reading_arguments(parser)
print(next(reading.read_articles("-", parser.parse_args([]))).article)
heavy = {"jax", "tensorflow", "tensorflow_datasets", "duckdb", "pyarrow", "trafilatura"}
print(sorted(heavy & set(sys.modules)))
"""
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=120
    )
    assert result.stdout == "Again.\n[]\n"
