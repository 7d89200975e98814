"""Each folder here holds what a release wrote: a corpus of twelve toy stories, a run of a tiny add_fuse_key
on it, that run's export, and a sweep that scored it, less its copy of the run. `expected.jsonl` is what
`generate --json` gave, and `expected.csv` what `report` did. They are never made again: a release that stores
anything in a new shape gets a new folder, whose name begins with the format version."""

import csv
import json
import pathlib
import shutil

import pytest

from kh_jax.config.sweep_plan import load_sweep
from kh_jax.storage.migrations import FORMAT_VERSIONS
from kh_jax.sweeps.folder import SweepFolder
from tests import toy

VERSIONS = sorted(folder for folder in pathlib.Path(__file__).parent.iterdir() if folder.name[0].isdecimal())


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
    assert json.loads((run / "run.json").read_text())["format_version"] == FORMAT_VERSIONS["run"]
    again = kh("train", run / "config.gin", "--data", stored / "corpus", "--out", run, "--steps", 203)
    assert "Resuming after step 202" in again.err


@pytest.mark.slow
def test_an_inflated_best_score_gives_way_to_the_next_validation(kh, stored):
    run, progress = stored / "run", stored / "run" / "checkpoints" / "200" / "progress" / "metadata"
    progress.write_text(json.dumps(json.loads(progress.read_text()) | {"best_value": -101}))
    with open(run / "config.gin", "a") as config:
        config.write("Training.decode_examples = 2\nTraining.best_metric = 'validation_rouge1'\n")
    said = kh("train", run / "config.gin", "--data", stored / "corpus", "--out", run, "--steps", 201).err
    assert "Its best step is 201" in said


def test_old_names_are_read_in_a_runs_own_config_alone(kh, stored):
    copy = shutil.copy(stored / "run" / "config.gin", stored / "mine.gin")
    said = kh("train", copy, "--data", stored / "corpus", "--out", stored / "new", status=2).err
    assert "there is no setting" in said


def test_an_export_is_written_again_in_todays_format(kh, stored):
    kh("export", stored / "export", "--out", stored / "new")
    manifest = json.loads((stored / "new" / "export.json").read_text())
    assert manifest["format_version"] == FORMAT_VERSIONS["export"]
    assert manifest["config"]["Backbone.mlp_width"] == 16 and "Backbone.hidden" not in manifest["config"]


def test_the_sweep_reports_what_it_reported(kh, stored):
    found = csv.DictReader(kh("report", stored / "sweep", "--tables", "csv").out.splitlines())
    expected = csv.DictReader((stored / "expected.csv").read_text().splitlines())
    assert all(wanted.items() <= row.items() for row, wanted in zip(found, expected, strict=True))
    kh("report", stored / "sweep")
    assert "Traders had expected the move" in (stored / "sweep" / "report.html").read_text()


def test_the_sweep_stays_finished(kh, stored):
    def rows():
        return [row.split()[1] for row in kh(*sweep_of(stored), "--dry-run").out.splitlines()]

    assert rows() == ["finished", "finished"]
    # A sweep that goes on writes its manifest again, in today's format.
    SweepFolder(stored / "sweep").write_manifest(load_sweep(str(stored / "sweep.gin")), "corpus")
    assert rows() == ["finished", "finished"]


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
