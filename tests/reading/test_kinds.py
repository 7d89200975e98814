"""Files as other programs write them."""

import gzip
import io
import json
import zipfile

import numpy as np
import pandas as pd
import pyarrow
import pytest

from kh_jax.errors import UserError, did_you_mean
from kh_jax.reading.rows import BadRow
from tests.reading.test_ldc import tar
from tests.reading.test_sources import read, read_location, table, workbook  # noqa: F401

# ruff: noqa: F811
PAIRS = [("Tram line opens", 'The "Blue" tram ran today, at last.'), ("Pool shuts", "The pool's roof leaks.")]
FRAME = pd.DataFrame(PAIRS, columns=["Title", "Text"])


def pairs(rows):
    return [(row.headline, row.article) for row in rows]


@pytest.mark.parametrize("layout", ["columns", "index", "split", "records", "table", "list"])
@pytest.mark.parametrize("indent", [None, 2])
def test_pandas_layouts(read, layout, indent):
    text = (
        json.dumps(FRAME.to_dict(layout), indent=indent)
        if layout == "list"
        else FRAME.to_json(orient=layout, indent=indent)
    )
    assert pairs(read("a.json", text)) == PAIRS


def test_an_object_of_articles_by_id_and_one_article_of_lists(read):
    by_id = {"a7": {"text": "One."}, "b9": {"text": "Two."}}
    assert [(row.id, row.article) for row in read("a.json", json.dumps(by_id))] == [
        ("a7", "One."),
        ("b9", "Two."),
    ]
    (one,) = read("a.json", json.dumps({"text": ["One.", "Two."], "keyphrases": ["a", "b"]}))
    assert (one.article, one.keyphrases) == ("One.\n\nTwo.", ("a", "b"))


@pytest.mark.parametrize(
    "spell",
    [
        str,
        json.dumps,
        lambda x: str(tuple(x)),
        lambda x: str(np.array(x)),
        lambda x: repr(np.array(x, object)),
        lambda x: repr(np.array(x)),
        lambda x: str(list(np.array(x))),
        lambda x: f"c({json.dumps(x, ensure_ascii=False)[1:-1]})",
    ],
)
def test_lists_in_a_cell(read, spell):
    items = ["the pool's roof, which is old and leaks on to the swimmers below", 'a "Blue" tram', "café 😀"]
    (record,) = read("a.csv", table([["text", "keywords"], [spell(items)] * 2]))
    assert (record.article, record.keyphrases) == ("\n\n".join(items), tuple(items))


@pytest.mark.parametrize(
    "text", ['["Stop," he said]', "[1]", "[Updated] It rained [again]", '("Stop")', "[]"]
)
def test_text_in_brackets_stays_text(read, text):
    assert read("a.csv", table([["text"], [text]]))[0].article == text


def test_spark_quotes(read):
    text = 'title,text\nA,"He said \\"no\\", twice."\nB,"Two\nlines \\"end\\""\n'
    text += 'C,"In C:\\\\ is \\"it\\""\nD,"C:\\"\n'
    assert [row.article for row in read("a.csv", text)] == [
        'He said "no", twice.',
        'Two\nlines "end"',
        'In C:\\ is "it"',
        "C:\\",
    ]


def test_joined_exports_each_have_their_header(read):
    text = (
        table([["title", "text"], PAIRS[0]])
        + "\ufeff"
        + table([["Desk", "Body", "Headline"], ["x", *PAIRS[1][::-1]]])
    )
    assert pairs(read("a.csv", text)) == PAIRS


def test_a_later_header_with_more_fields_hides_no_row_above_it(read):
    rows = [["title", "text"], PAIRS[0], ["id", "title", "text"], ["7", *PAIRS[1]]]
    assert pairs(read("a.csv", table(rows))) == pairs(read("a.xlsx", workbook(rows))) == PAIRS
    assert [row.article for row in read("a.csv", "text\nOne.\ntext\nTwo.\n")] == ["One.", "Two."]


def test_a_rule_under_the_header_and_an_error_in_a_cell_are_no_articles(read):
    assert pairs(read("a.csv", table([["title", "text"], ["-----", ":--"], *PAIRS]))) == PAIRS
    (row,) = read("a.xlsx", workbook([["title", "text"], ["Pool shuts", "#N/A"]]))
    assert row.reason == "no article"


@pytest.mark.parametrize(
    "row", ['"Pool shuts","The roof lea', 'Pool,"It lea', '"Pool","He said "no" twice."\n']
)
def test_a_quoted_cell_that_is_cut_or_broken_is_reported(read, row):
    assert "quotation mark" in read("a.csv", f"title,text\n{row}")[0].reason


def test_text_does_not_spill_into_a_column_with_no_name(read):
    good, bad = read("a.csv", "title,text,\nA,One.,checked\nB,Books, maps and films\n")
    assert good.article == "One." and "more cells" in bad.reason


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("[('tram line', 0.9), ('route 7', 0.41)]", ("tram line", "route 7")),
        ("[tram line, route 7]", ("tram line", "route 7")),
        ("character(0)", ()),
    ],
)
def test_keyphrases_from_extractors_spark_and_r(read, cell, expected):
    assert read("a.csv", table([["text", "keyphrases"], ["One.", cell]]))[0].keyphrases == expected


def test_values_that_a_content_system_wraps(read):
    post = {"_id": {"$oid": "a7"}, "title": {"rendered": "Pool shuts"}, "body": [{"value": "<p>One.</p>"}]}
    (record,) = read("a.json", json.dumps([post]))
    assert (record.id, record.headline, record.article) == ("a7", "Pool shuts", "One.")


@pytest.mark.parametrize(
    "markup",
    [
        "<html><body><p>One.</p></body></html><p>Two.</p>",
        "<html><body>One.</body></html><!DOCTYPE html><html><body>Two.</body></html>",
        '<?xml version="1.0"?><!DOCTYPE html><html><head><title>Site</title></head><p>One.<p>Two.</html>',
        "<?xml:namespace prefix = o /><p><![if !supportLists]><![endif]>One.</p><p>Two.</p>",
        "<!--[if gte mso 9]><xml>Normal</xml><![endif]--><p>One.</p>Two.",
        "<![CDATA[<p>One.</p><p>Two.</p>]]>",
        '<p>One.</p><img src="a.png" alt="a > b"><p>Two.</p>',
    ],
    ids=range(7),
)
def test_markup_loses_no_text_and_adds_none(read, markup):
    assert read("a.csv", table([["text"], [markup]]))[0].article == "One.\n\nTwo."
    assert read("a.html", markup)[0].article == "One.\n\nTwo."


@pytest.mark.parametrize(
    "text", ["MZUZU (AP) - It rained.", "PAR1 is a gene.", "ID3 sales rose.", "No <blink> tag."]
)
def test_prose_that_opens_like_another_kind_of_file_is_prose(read, text):
    assert read("a.txt", text)[0].article == text


def test_a_folders_notes_are_no_articles(tmp_path, caplog):
    for name in ("README.md", "LICENSE", "a.txt"):
        (tmp_path / name).write_text("One.")
    assert [record.id for record in read_location(tmp_path)] == ["a.txt"] and "left out 2" in caplog.text


@pytest.mark.parametrize(
    ("content", "article"),
    [
        ("id,text\n1,A fragment ends with </> now.\n", "A fragment ends with </> now."),
        ("id,text,\n1, One.,\n", "One."),
        ('id,text\n1,"Hi" and "bye"', '"Hi" and "bye"'),
        ('id,text,\n1,"Say \\"yes, sir\\" now",\n', 'Say "yes, sir" now'),
        (table([["text"], ["""<img alt="a 5" nail">Say "hi. Sales > costs."""]]), 'Say "hi. Sales > costs.'),
        (table([["text"], ["""<img alt='a 5" nail'>Say "hi" now."""]]), 'Say "hi" now.'),
        (table([["text"], ["""['His play ("Storm", 1911) ran.']"""]]), 'His play ("Storm", 1911) ran.'),
        ("text\n<p>x[a[0]]>1 holds</p>\n", "x[a[0]]>1 holds"),
        ("text\n" + "x" * 250 + " mustard\n", "x" * 250 + " mustard"),
        (workbook([["id", "text"], [1, "One."], [None, None, None, "A note"]]), "One."),
    ],
    ids=range(10),
)
def test_what_only_resembles_a_fault_is_read(read, content, article):
    assert [row.article for row in read("a.csv", content)] == [article]


def test_labels_that_are_column_names_make_no_header(read):
    text = "text,title,type,lang\nIt rained.,Rain,article,id\nIt snowed.,Snow,video,en\n"
    assert pairs(read("a.csv", text)) == [("Rain", "It rained."), ("Snow", "It snowed.")]


def test_column_lists_beside_a_column_of_objects(read):
    assert pairs(read("a.json", json.dumps(FRAME.to_dict("list") | {"desk": [{"n": 1}, {"n": 2}]}))) == PAIRS


@pytest.mark.parametrize(
    "text", ["[" + '\\"' * 450_000 + "]", '["' + "a],dtype=" * 100_000 + "x"], ids=range(2)
)
def test_a_long_cell_that_is_nearly_a_list_stays_text(read, text):
    assert read("a.txt", f"{text}", format="text")[0].article == text


def word_file():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "<document/>")
    return file.getvalue()


@pytest.mark.parametrize(
    "rows", ["Fares rise, again,Text.,\n", "A,Text.,\nUp 1,200,Text.,\n", "A,Text.,k,more\n"]
)
def test_a_row_with_more_cells_than_the_header_is_never_shifted(read, rows):
    last = read("a.csv", "title,text,keywords\n" + rows)[-1]
    assert isinstance(last, BadRow) and "more cells" in last.reason


def test_a_delimiter_that_ends_every_row_is_harmless(read):
    assert pairs(read("a.csv", table([["title", "text"], *([*pair, ""] for pair in PAIRS)]))) == PAIRS


def test_a_content_systems_markup(read):
    cell = (
        '<!-- wp:paragraph --><p class="x">Acme &lt;ACM&gt; rose<o:p></o:p>.</p><!-- /wp:paragraph -->'
        '[caption id="7"]<img src="a.png"> A photo[/caption]<picture><source srcset="a"></picture>'
        "<svg><title>icon</title></svg><amp-ad data-slot=1></amp-ad><video controls src=a>No "
        "video</video>R&D grew."
    )
    assert read("a.csv", table([["text"], [cell]]))[0].article == "Acme <ACM> rose.\n\nR&D grew."
    assert read("a.txt", "<p>" + "<b>" * 5000 + "Deep.")[0].article == "Deep."


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{\\rtf1\\ansi Some words.\\par}", "is RTF"),
        ('<!DOCTYPE wire SYSTEM "w.dtd">\n<STORY N="1"><BODY>One.</BODY></STORY>', "tagged text"),
        ('<doc id="1" title="A">\nOne.\n</doc>\n<doc id="2">\nTwo.\n</doc>', "tagged text"),
        ("<s> one . </s>\n<s> two . </s>", "tagged text"),
        (b"\x89PNG\r\n\x1a\n" + bytes(40), "image/png"),
        (bytes(range(32)) * 40, "not text"),
        (word_file(), "wordprocessing"),
        (tar({"a.csv.tar": b"text\nOne.\n"}, "w:gz"), "Unpack it"),
        ("From: <Saved by Blink>\nMIME-Version: 1.0\n", "HTML page"),
        (FRAME.to_html(), "HTML page"),
    ],
    ids=range(10),
)
def test_what_is_no_article_is_refused_for_what_it_is(read, content, message):
    with pytest.raises(UserError, match=message):
        read("notes.txt", content)


def test_a_save_to_disk_folder(tmp_path):
    (split := tmp_path / "train").mkdir()
    for file in (tmp_path / "dataset_dict.json", split / "state.json", split / "dataset_info.json"):
        file.write_text("{}")
    rows = pyarrow.Table.from_pandas(FRAME)
    for name in ("data-00000-of-00001.arrow", "cache-1f.arrow"):
        with pyarrow.ipc.new_stream(str(split / name), rows.schema) as writer:
            writer.write_table(rows)
    assert pairs(read_location(split)) == PAIRS
    with pytest.raises(UserError, match=r"each split \(train\)"):
        read_location(tmp_path)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Городской совет утвердил новые цены на проезд в трамвае."),
        ("cp1250", "Městská rada schválila nové ceny jízdného, řekl včera její předseda."),
        ("shift_jis", "市議会は路面電車の新しい運賃を承認しました。"),
    ],
)
def test_a_guessed_encoding_is_right_and_reported(read, caplog, encoding, text):
    assert read("a.csv", f"text\n{text}\n".encode(encoding))[0].article == text
    assert caplog.text.count("--encoding") == 1
    assert read("a.csv", f"text\n{text}\n".encode(encoding), encoding=encoding)[0].article == text
    assert caplog.text.count("--encoding") == 1


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_scored_lines_and_gin_files_are_read_as_articles_are(kh, tmp_path, encoding, end):
    from kh_jax.config.gin_files import load_config

    said = "El niño comió jamón en el café"
    (tmp_path / "a.txt").write_bytes(f"{said}{end}two{end}{end}".encode(encoding))
    (tmp_path / "b.txt").write_bytes(f"{said}\ntwo".encode())
    assert (
        kh("score", tmp_path / "a.txt", tmp_path / "b.txt", "--unicode", "--json").rows[0]["rouge1"]["f1"]
        == 100
    )
    (tmp_path / "a.gin").write_bytes(f"# {said}{end}Features.source_prefix = '{said}'{end}".encode(encoding))
    assert load_config(["models/base", str(tmp_path / "a.gin")]).features.source_prefix == said


def test_accents_that_a_mac_saved_apart_score_the_same(kh, tmp_path):
    (tmp_path / "a.txt").write_bytes("Zu\u0308rich votes".encode())
    (tmp_path / "b.txt").write_bytes("Zürich votes".encode())
    assert kh("score", tmp_path / "a.txt", tmp_path / "b.txt", "--json").rows[0]["rouge1"]["f1"] == 100


def test_unclosed_quotes_and_packed_blank_lines_are_read_only_a_few_times(read, monkeypatch):
    from kh_jax.reading import streams, tables

    parsed, total = tables._parse_row, []

    def counted(*arguments, **options):
        cells, lines = parsed(*arguments, **options)
        total.append(lines)
        return cells, lines

    monkeypatch.setattr(tables, "_parse_row", counted)
    assert len(read("a.csv", "title,text,id\n" + 'a","b\n' * 3000)) == 3000 and sum(total) < 10 * 3000
    monkeypatch.setattr(streams.Stream, "lines", None)
    with pytest.raises(UserError, match="unpacks to over"):
        read("a.csv.gz", gzip.compress(b"text\n" + b"\n" * (130 << 20)))


def test_only_a_close_name_is_suggested():
    known = ["Training.batch_size", "Training.seed", "models/base"]
    assert "batch_size" in did_you_mean("Training.batchsize", known) and "base" in did_you_mean(
        "models/bsae", known
    )
    assert not any(
        did_you_mean(name, known) for name in ("Training.speed_of_light", "Training.lr", "models/gpt")
    )
