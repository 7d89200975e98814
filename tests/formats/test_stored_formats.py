"""Each folder here holds what a release wrote: a corpus of twelve toy stories, a run of a tiny add_fuse_key
on it, that run's export, and a sweep that scored it, less its copy of the run. `expected.jsonl` is what
`generate --json` gave, and `expected.csv` what `report` did. They are never made again: a new format gets a
new folder."""

import csv
import json
import pathlib
import shutil

import pytest

from tests import toy

VERSIONS = sorted(folder for folder in pathlib.Path(__file__).parent.iterdir() if folder.name.isdecimal())


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def sweep_of(stored):
    return ["sweep", stored / "sweep.gin", "--data", stored / "corpus", "--out", stored / "sweep"]


def test_the_corpus_opens_whole(kh, stored):
    rows = [
        row
        for split in ("train", "validation", "test")
        for row in kh("show", stored / "corpus", "--split", split).rows
    ]
    assert {row["id"]: (row["headline"], row["article"]) for row in rows} == {
        story["id"]: (story["headline"], story["article"]) for story in toy.stories(12)
    }
    assert all(row["keyphrases"] for row in rows)


@pytest.mark.parametrize("name", ["run", "export"])
def test_the_model_writes_what_it_wrote(kh, stored, name):
    articles = toy.write_jsonl(stored / "articles.jsonl", toy.stories(3))
    expected = [json.loads(line) for line in (stored / "expected.jsonl").read_text().splitlines()]
    for found, wanted in zip(
        kh("generate", stored / name, articles, "-k", 1, "--json").rows, expected, strict=True
    ):
        assert found["headlines"] == [
            h | {"score": pytest.approx(h["score"], abs=0.05)} for h in wanted["headlines"]
        ]


def test_the_run_resumes(kh, stored):
    run = stored / "run"
    said = kh("train", run / "config.gin", "--data", stored / "corpus", "--out", run, "--steps", 202).err
    losses = [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert "Resuming after step 200" in said and losses[-1] < 2 * losses[-3]


def test_a_run_resumes_as_it_began_under_a_recipe_that_has_since_dropped_the_copy_head(kh, stored):
    run = stored / "run"
    recipe = [
        run / "config.gin",
        "--gin",
        "Transformer.copy=False",
        "--data",
        stored / "corpus",
        "--out",
        run,
    ]
    assert "Transformer.copy was True" in kh("train", *recipe, "--steps", 202, status=2).err
    said = kh("train", *recipe, "--gin", "Decoding.stop_early=True", "--steps", 202).err
    assert "Resuming after step 200" in said and "older than Decoding.stop_early" in said
    assert "Transformer.copy = True" in (run / "config.gin").read_text()


def test_the_sweep_reports_what_it_reported(kh, stored):
    found = csv.DictReader(kh("report", stored / "sweep", "--tables", "csv").out.splitlines())
    expected = csv.DictReader((stored / "expected.csv").read_text().splitlines())
    assert all(wanted.items() <= row.items() for row, wanted in zip(found, expected, strict=True))
    kh("report", stored / "sweep")
    assert "Traders had expected the move" in (stored / "sweep" / "report.html").read_text()


def test_the_sweep_stays_finished(kh, stored):
    rows = kh(*sweep_of(stored), "--dry-run").out.splitlines()
    assert [row.split()[1] for row in rows] == ["finished", "finished"]


@pytest.mark.parametrize("kind", ["corpus", "run", "export", "sweep"])
def test_a_newer_format_is_refused_by_name(kh, stored, kind):
    (file,) = (f for f in (stored / kind).glob("*.json") if "format_version" in json.loads(f.read_text()))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    commands = {
        "corpus": [["show", stored / kind]],
        "sweep": [["report", stored / kind], sweep_of(stored), [*sweep_of(stored), "--dry-run"]],
    }
    for command in commands.get(kind, [["export", stored / kind, "--out", stored / "new"]]):
        assert f"{kind} of format version 99" in kh(*command, status=2).err
    assert json.loads(file.read_text())["format_version"] == 99
