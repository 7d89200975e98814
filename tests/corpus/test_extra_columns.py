"""What a corpus keeps besides articles and headlines."""

import csv
import json

import pytest

from kh_jax.corpus.prepare import prepare
from kh_jax.corpus.store import Corpus
from kh_jax.data.dataset import Dataset
from kh_jax.errors import UserError
from kh_jax.reading.extra_columns import BadCell, parse_weight
from tests import toy

NO_SPLITS = {"validation_size": 0, "test_size": 0}


def prepared(folder, rows, name="corpus", **options):
    return prepare(toy.write_jsonl(folder / f"{name}.jsonl", rows), folder / name, **options)


@pytest.mark.parametrize(
    ("cell", "weight"),
    [
        ("2", 2),
        (" 0.5", 0.5),
        ("0,5", 0.5),
        ("0,125", 0.125),
        ("1e-3", 0.001),
        ("1,234.5", 1234.5),
        ("TRUE", 1),
    ],
)
def test_a_weight_as_people_type_it(cell, weight):
    assert parse_weight(cell) == weight


@pytest.mark.parametrize(
    ("cell", "reason"),
    [("", "no weight"), ("-1", "negative"), ("inf", "finite"), ("high", "finite"), ("1,250", "thousands")],
)
def test_a_weight_that_cannot_be_used_names_its_fault(cell, reason):
    with pytest.raises(BadCell, match=reason):
        parse_weight(cell)


def test_a_weight_of_zero_is_the_row_left_out_and_a_bad_one_a_bad_row(tmp_path):
    rows = [story | {"W": 1 + n % 3} for n, story in enumerate(toy.stories(44))]
    odd = [rows[40] | {"W": 0}, rows[41] | {"W": -1}, rows[42] | {"W": None}, toy.stories(44)[43]]
    whole = prepared(tmp_path, [*odd, *rows[:40]], weight_column="w")
    assert whole.fingerprint == prepared(tmp_path, rows[:40], "fewer", weight_column="w").fingerprint
    assert whole.manifest["dropped"] == {"no weight": 2, "the weight is negative": 1, "weight is 0": 1}
    assert {record.columns["weight"] for record in whole.records("train")} == {"1.0", "2.0", "3.0"}


def test_a_missing_column_is_named_but_a_test_file_needs_none(tmp_path):
    rows = [story | {"weights": 2} for story in toy.stories(6)]
    with pytest.raises(UserError, match=r"no column 'wieght' \(--weight-column\).*Did you mean 'weights'"):
        prepared(tmp_path, rows, weight_column="wieght")
    test = toy.write_jsonl(tmp_path / "test.jsonl", toy.stories(8)[6:])
    corpus = prepared(tmp_path, rows, weight_column="weights", test=test)
    assert [record.columns for record in corpus.records("test")] == [{"weight": "1.0"}] * 2


def test_dates_and_named_columns_are_kept(kh, tmp_path):
    more = {"Published At": "3 May 2021", "Desk": "markets", "tags": ["a", "b"], "unasked": 1}
    file = toy.write_jsonl(tmp_path / "a.jsonl", [story | more for story in toy.stories(3)])
    kh("prepare", file, "--out", tmp_path / "corpus", "--keep", "desk", "--keep", "tags")
    for row in kh("show", tmp_path / "corpus").rows:
        assert (row["date"], row["columns"]) == ("3 May 2021", {"desk": "markets", "tags": '["a", "b"]'})
    assert "--weight-column" in kh("prepare", file, "--out", tmp_path / "b", "--keep", "weight", status=2).err


def test_preference_pairs(tmp_path):
    story = toy.stories(1)[0]
    end = story["headline"].split(" ", 2)[2]
    rows = [story | {"worse": text} for text in (f"No {end}", "Nothing", "Nothing", "", story["headline"])]
    corpus = prepared(tmp_path, rows, rejected_column="worse", **NO_SPLITS)
    first, second = corpus.records("train")
    assert (first.columns, second.columns) == ({"rejected": f"No {end}"}, {"rejected": "Nothing"})
    assert first.keyphrases == (end,) and sum(corpus.manifest["dropped"].values()) == 3


def test_an_articles_headlines_stay_in_one_split_and_are_scored_together(tmp_path):
    rows = [
        story | {"headline": f"{story['headline']} {word}", "keyphrase": word}
        for word in ("now", "again", "today")
        for story in toy.stories(30)
    ]
    corpus = prepared(tmp_path, rows, validation_size=4, test_size=5)
    assert corpus.splits == {"train": 63, "validation": 12, "test": 15}
    articles = [{record.article for record in corpus.records(split)} for split in corpus.splits]
    assert list(map(len, articles)) == [21, 4, 5] and len(set.union(*articles)) == 30
    assert all(record.keyphrases == (record.headline.split()[-1],) for record in corpus.records("train"))
    scored = Dataset(corpus.location).split(["test"], 2).records
    assert [(len(each.references), each.keyphrases) for each in scored] == [
        (2, ("now", "again", "today"))
    ] * 2


def test_articles_without_headlines_are_kept_only_when_asked(tmp_path):
    rows = [{"text": story["article"]} for story in toy.stories(9)]
    with pytest.raises(UserError, match="--unlabelled"):
        prepared(tmp_path, rows)
    assert prepared(tmp_path, rows, unlabelled=True).splits == {"train": 9}
    labelled = toy.stories(20)[9:]
    mixed = prepared(tmp_path, [*rows, *labelled], "mixed", unlabelled=True, test_size=20, validation_size=0)
    assert len(Dataset(mixed.location).split(["test"]).records) == len(labelled)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_what_generate_wrote_is_a_row_for_each_headline(kh, trained_run, tmp_path, suffix):
    stories = toy.stories(2)
    stories[0]["article"] = "- " + stories[0]["article"]  # A spreadsheet would take it for a formula.
    articles, out = (
        toy.write_jsonl(tmp_path / "a.jsonl", [*stories, {"article": ""}]),
        tmp_path / f"b.{suffix}",
    )
    written = kh("generate", trained_run, articles, "-k", 2, "--json").rows
    kh("generate", trained_run, articles, "-k", 2, "--out", out, "--keep-all", "--keep-article")
    report = kh("prepare", out, "--out", tmp_path / "corpus").out
    assert [
        (r.article, r.headline, *r.keyphrases) for r in Corpus.open(tmp_path / "corpus").records("train")
    ] == [
        (story["article"], each["text"], each["keyphrase"])
        for story, row in zip(stories, written, strict=False)
        for each in row["headlines"]
    ]
    assert "the model wrote no headline (4 left)" in report


def test_generated_headlines_without_their_articles_name_the_flag(kh, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"id": "1", "headlines": [{"text": "A b", "score": -1}]}))
    with open(tmp_path / "a.csv", "w") as file:
        csv.writer(file).writerows([("id", "headline_1", "score_1"), (1, "A b", -1)])
    for name in ("a.jsonl", "a.csv"):
        assert "--keep-article" in kh("prepare", tmp_path / name, "--out", tmp_path / "c", status=2).err
