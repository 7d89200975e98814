"""Decoding at validations, the choice of the best checkpoint, and starting from another run."""

import shutil
import subprocess
import sys

import pytest

from kh_jax.training.logs import read_metrics
from tests import toy


def gin(**settings):
    return [f"--gin=Training.{name}={value!r}" for name, value in settings.items()]


def test_the_best_checkpoint_and_patience_follow_a_decoded_score(kh, corpus, tiny, tmp_path):
    run = tmp_path / "run"
    # The lowest ROUGE is the first, and the lowest loss the last.
    settings = gin(
        decode_examples=5, validate_every=10, best_metric="validation_rouge1", best_mode="min", patience=4
    )
    stderr = kh(
        "train", "models/add_fuse_key", *tiny, *settings, "--data", corpus, "--out", run, "--steps", 90
    ).err
    rows = {row["step"]: row for row in read_metrics(run) if "validation_rouge1" in row}
    worst = min(rows, key=lambda step: rows[step]["validation_rouge1"])
    assert f"Stopped at step {worst + 40}" in stderr and f"best step is {worst}." in stderr
    assert all(row["validation_rouge2"] <= row["validation_rougeL"] for row in rows.values())
    assert b"Reference | Model" in next((run / "tensorboard").glob("events*")).read_bytes()

    last = max(rows)
    evaluate = ["evaluate", run, "--data", corpus, "--split", "validation", "--json"]
    scores = kh(*evaluate, "--step", last).rows[0]
    assert scores["step"] == last and scores["rouge1@1"] == pytest.approx(rows[last]["validation_rouge1"])
    assert f"Exported step {worst} " in kh("export", run, "--out", tmp_path / "best").err
    assert f"Exported step {last} " in kh("export", run, "--out", tmp_path / "last", "--step", last).err
    # The best checkpoint is kept too, but is not one of the last three.
    assert (
        f"steps {last - 10}, {last}."
        in kh("export", run, "--out", tmp_path / "x", "--average", 3, status=2).err
    )
    assert f"only of {worst}, " in kh(*evaluate, "--step", 3, status=2).err
    assert (
        "--step needs a run"
        in kh("export", tmp_path / "last", "--out", tmp_path / "x", "--step", 1, status=2).err
    )


def test_a_keyphrase_model_is_decoded_too(kh, corpus, tiny, tmp_path):
    settings = gin(decode_examples=5, best_metric="validation_recall@1")
    kh("train", "models/slot", *tiny, *settings, "--data", corpus, "--out", tmp_path / "run", "--steps", 40)
    assert list(read_metrics(tmp_path / "run"))[-1]["validation_recall@1"] > 50


def test_a_metric_that_is_never_logged_is_refused_before_the_run_is_written(kh, corpus, tiny, tmp_path):
    train = ["train", "models/base", *tiny, "--data", corpus, "--out", tmp_path / "run"]
    assert "need Training.decode_examples" in kh(*train, *gin(best_metric="validation_rouge1"), status=2).err
    assert not (tmp_path / "run" / "run.json").exists()


def test_a_run_starts_from_another_and_resumes_without_it(kh, corpus, tiny, tiny_t5, trained_run, tmp_path):
    donor, run = tmp_path / "donor", tmp_path / "run"
    kh("export", trained_run, "--out", donor)
    more = ["--init-from", donor, "--data", corpus, "--out", run]
    stderr = kh("train", "models/stack_fuse", *toy.size_arguments(tiny_t5), *more, status=2).err
    assert "Give it the same backbone" in stderr
    lines = kh("train", "models/stack_fuse", *tiny, *more, "--steps", 1).err.splitlines()
    listed = dict(line.strip().split(": ", 1) for line in lines if line.startswith("  "))
    assert "encoder" in listed["Loaded"] and "decoder/blocks/*/cross/reads/filtered" in listed["New"]
    assert "decoder/blocks/*/cross/reads/keyphrase" in listed["Dropped"]
    assert next(read_metrics(run))["loss"] < 0.6 * next(read_metrics(trained_run))["loss"]

    shutil.rmtree(donor)
    assert "Resuming after step 1" in kh("train", "models/stack_fuse", *tiny, *more, "--steps", 2).err
    assert (
        "started from donor"
        in kh("train", "models/stack_fuse", *tiny, *more, "--init-from", trained_run, status=2).err
    )


@pytest.mark.slow
def test_wandb_offline_gets_the_metrics_under_one_id(corpus, tiny, tmp_path, monkeypatch):
    places = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **places}.items():
        monkeypatch.setenv(name, value)
    train = [sys.executable, "-m", "kh_jax", "train", "models/base", *tiny, *gin(decode_examples=2)]
    train += ["--data", corpus, "--out", tmp_path / "run", "--wandb", "headlines", "--steps"]
    for steps in ("2", "4"):
        process = subprocess.run([*train, steps], capture_output=True, text=True)
        assert process.returncode == 0 and not process.stdout, process.stderr
    files = sorted((tmp_path / "run" / "wandb").glob("offline-*/*.wandb"))
    assert len(files) == 2 and files[0].name == files[1].name
    for row, file in zip(list(read_metrics(tmp_path / "run"))[1::2], files, strict=True):
        logged = file.read_bytes()
        assert all(
            x.encode() in logged for x in (repr(row["validation_loss"]), "samples", "Training.batch_size")
        )
