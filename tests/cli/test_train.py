import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kh_jax.config.gin_files import load_config
from tests import toy


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def test_a_run_holds_all_that_describes_it(trained_run):
    rows = metrics(trained_run)
    assert [row["step"] for row in rows] == list(range(1, 301))
    assert rows[-1]["loss"] < 0.3 * rows[0]["loss"] and rows[-1]["validation_loss"] < 1
    assert (
        max(row["learning_rate"] for row in rows) == pytest.approx(1e-2)
        and rows[5]["examples_per_second"] > 0
    )
    assert load_config([f"{trained_run}/config.gin"]).backbone.width == 32
    assert "jax" in json.loads((Path(trained_run) / "run.json").read_text())["versions"]
    assert any((Path(trained_run) / "tensorboard").iterdir())


def test_a_pause_and_the_runs_own_config_give_the_same_run(kh, trained_run, corpus, tmp_path):
    command = ["train", f"{trained_run}/config.gin", "--data", corpus, "--out", tmp_path]
    assert "Run the same command to go on" in kh(*command, "--minutes", 1e-9).err
    assert 0 < len(metrics(tmp_path)) < 5
    assert "Resuming" in kh(*command).err
    assert [row["loss"] for row in metrics(tmp_path)] == [row["loss"] for row in metrics(trained_run)]


def test_a_resume_may_lengthen_a_run_and_change_nothing_else(kh, trained_run, corpus, tiny, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "moved")
    command = ["train", "models/add_fuse_key", *tiny, "--data", corpus, "--out", run]
    error = kh(*command, "--seed", 1, "--gin", "Optimizer.beta2=0.9", status=2).err
    assert "Training.seed was 0 and is now 1" in error and "Optimizer.beta2" in error
    assert "Training.steps was 300 and is now 302" in kh(*command, "--steps", 302).err
    kh(*command)
    assert len(metrics(run)) == 302


def test_the_best_checkpoint_is_kept_and_used_and_patience_stops_the_run(kh, corpus, tiny, tmp_path):
    # With a rate of zero, no validation improves on the first.
    bindings = ["Schedule.learning_rate=0", "Training.validate_every=2", "Training.patience=4"]
    arguments = [part for binding in bindings for part in ("--gin", binding)]
    result = kh(
        "train",
        "models/add_fuse_key",
        *tiny,
        *arguments,
        "--data",
        corpus,
        "--out",
        tmp_path / "run",
        "--steps",
        50,
    )
    assert "Stopped at step 10" in result.err
    assert {folder.name for folder in (tmp_path / "run/checkpoints").iterdir()} == {"2", "8", "10"}
    assert "Exported step 2" in kh("export", tmp_path / "run", "--out", tmp_path / "export").err


def test_a_users_folder_is_left_alone(kh, corpus, tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert (
        "is not a run" in kh("train", "models/base", *tiny, "--data", corpus, "--out", tmp_path, status=2).err
    )
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_unwritable_headlines_are_counted(kh, tiny_t5, tmp_path):
    stories = [
        story | {"headline": story["headline"] + (" <KEN>" if n < 2 else "")}
        for n, story in enumerate(toy.stories(8))
    ]
    kh(
        "prepare",
        toy.write_jsonl(tmp_path / "a.jsonl", stories),
        "--out",
        tmp_path / "corpus",
        "--validation-size",
        0,
        "--test-size",
        0,
    )
    result = kh(
        "train",
        "models/base",
        *toy.size_arguments(tiny_t5),
        "--data",
        tmp_path / "corpus",
        "--out",
        tmp_path / "run",
        "--steps",
        0,
    )
    assert "2 headlines hold a character or word that the tokenizer cannot write" in result.err


def test_neither_training_nor_inference_loads_tensorflow(corpus, tiny, tmp_path):
    run, export = str(tmp_path / "run"), str(tmp_path / "export")
    # Another length than the other tests', so that the cache's own subprocess runs.
    train = [
        "train",
        "models/base",
        *tiny,
        "--gin",
        "Features.target_length=9",
        "--data",
        corpus,
        "--out",
        run,
        "--steps",
        "1",
    ]
    script = f"""
import sys, kh_jax
from kh_jax.cli.main import main
assert main({train!r}) == 0 and main(["export", {run!r}, "--out", {export!r}]) == 0
assert len(kh_jax.load({export!r}).headlines("Peru bans wheat exports.")[0]) == 3
print(sorted({{"tensorflow", "seqio", "transformers", "torch"}} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr
