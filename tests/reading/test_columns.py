"""Which column plays which part."""

import json

import pandas as pd
import pytest

from kh_jax.errors import UserError
from tests.reading.test_sources import json_lines, read, read_location, table  # noqa: F401

# ruff: noqa: F811
TITLE = "Tram line opens"
TEXT = "The new tram line opened on Friday, and the city council promised lower fares."
STANDFIRST = "After six years of work, the first passengers have crossed the city."


def story(**more):
    return {"title": TITLE, "text": TEXT} | more


@pytest.mark.parametrize("name", ["key", "Keywords", "keyword"])
@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("CMS-481", ()),
        ("7", ()),
        ("news, local", ()),
        ("tram line;City Council", ("tram line", "City Council")),
        ("news, tram line", ("tram line",)),
    ],
)
def test_a_general_name_gives_keyphrases_only_if_they_fit(read, name, cell, expected):
    assert read("a.jsonl", json_lines([story(**{name: cell})]))[0].keyphrases == expected


def test_a_tag_that_one_article_happens_to_hold_is_no_keyphrase(read, caplog):
    rows = [story(keywords=""), *(story(keywords=tag) for tag in ("city", "sport", "weather"))]
    assert not any(row.keyphrases for row in read("a.jsonl", json_lines(rows)))
    assert caplog.text.count("--keyphrase-column") == 1
    assert read("a.jsonl", json_lines(rows), columns={"keyphrases": "keywords"})[2].keyphrases == ("sport",)


def test_a_database_key_beside_keywords(read):
    assert read("a.jsonl", json_lines([story(key="CMS-1", keywords="fares")]))[0].keyphrases == ("fares",)


@pytest.mark.parametrize(
    ("reference", "fits"),
    [
        ("Council promises cheaper fares as tram opens", True),
        ("Berg, A. (2019). The city tram line. Transport Review", False),
        ("Tram line opens, https://example.org/tram", False),
        ("Annual report of the ministry", False),
        ("ref-12", False),
    ],
)
def test_references_are_headlines_only_if_they_fit(read, reference, fits):
    content = json_lines([story(references=[reference])])
    assert read("a.jsonl", content)[0].references == ((reference,) if fits else ())
    assert read("a.jsonl", content, columns={"references": "references"})[0].references == (reference,)


@pytest.mark.parametrize(
    ("title", "headline"),
    [(TITLE, STANDFIRST), (STANDFIRST, TITLE), (f"{TITLE} | The Gazette", TITLE), (TITLE, ""), ("", TITLE)],
)
def test_title_beside_headline(read, title, headline):
    assert read("a.jsonl", json_lines([story(title=title, headline=headline)]))[0].headline == TITLE


@pytest.mark.parametrize(
    ("more", "flag"),
    [({"headline": "Fares to fall"}, "--headline-column"), ({"article": "A-17"}, "--article-column")],
)
def test_rivals_that_content_does_not_settle_are_refused(read, more, flag):
    with pytest.raises(UserError, match=flag):
        read("a.jsonl", json_lines([story(**more)]))


def test_prepare_prints_the_columns_once_for_each_header(kh, tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines([story(text=f"{TEXT} {n}") for n in range(3)]))
    printed = kh("prepare", tmp_path / "a.jsonl", "--out", tmp_path / "corpus").err
    assert printed.count("article from 'text', headline from 'title'") == 1


def test_a_folders_files_may_name_their_columns_differently(kh, tmp_path):
    for name in ("body", "maintext", "story"):
        (tmp_path / f"{name}.json").write_text(json.dumps({"title": TITLE, name: TEXT}))
    assert [row["article"] for row in kh("show", tmp_path, "--article-column", "story").rows] == [TEXT] * 3
    (tmp_path / "copy.csv").write_text(table([["title", "copy"], [TITLE, TEXT]]))
    assert len(kh("show", tmp_path, "--article-column", "story", "--article-column", "copy").rows) == 4
    assert "Did you mean 'title'" in kh("show", tmp_path, "--headline-column", "titel", status=2).err


def test_a_format_overrides_a_folders_suffixes(kh, tmp_path):
    for name in ("1.txt.seg", "1.txt.seg.bak", "photo.png"):
        (tmp_path / name).write_text(f"{TITLE}\n\n{TEXT}")
    assert "--format" in kh("show", tmp_path, status=2).err
    assert [row["headline"] for row in kh("show", tmp_path, "--format", "titled").rows] == [TITLE]


@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_ids_in_a_pandas_range_index(tmp_path, kind):
    frame = pd.DataFrame([story()] * 3, index=pd.RangeIndex(100, 130, 10, name="id"))
    getattr(frame, f"to_{kind}")(tmp_path / "a")
    assert [row.id for row in read_location(tmp_path / "a")] == ["100", "110", "120"]


def test_trailing_commas_in_json(read):
    line = '{"text": "One, ] \\"two\\",}", "keyphrases": ["a",],},\n'
    rows = read("a.jsonl", line * 2) + read("a.json", f"[\n{line * 9000}]")
    assert [(row.article, row.keyphrases) for row in rows] == [('One, ] "two",}', ("a",))] * 9002
