import errno
import json

import numpy as np
import pytest

from kh_jax.inference.saved_model import read_model
from kh_jax.training import checkpoints
from kh_jax.training.step import TrainStep


@pytest.fixture
def train(kh, corpus, tiny, tmp_path):
    def train(*bindings, status=0):
        more = [part for binding in bindings for part in ("--gin", binding)]
        locations = ["--data", corpus, "--out", tmp_path, "--steps", 8]
        return kh("train", "models/base", *tiny, *more, *locations, status=status).err

    return train


def make_gradients_nan(monkeypatch, steps):
    """Makes the gradients of these steps NaN, by giving them a learning rate of 0 and dividing by it."""
    monkeypatch.setattr("kh_jax.training.loop.learning_rate", lambda _, done: 1e-3 * (done + 1 not in steps))
    original_step = TrainStep.__call__

    def step_with_nan(self, state, batch, scalars):
        self.gradients = lambda *arguments: poisoned(*TrainStep.gradients(self, *arguments), scalars)
        return original_step(self, state, batch, scalars)

    def poisoned(gradients, loss, scalars):
        return {
            name: x * (scalars.learning_rate / scalars.learning_rate) for name, x in gradients.items()
        }, loss

    monkeypatch.setattr(TrainStep, "__call__", step_with_nan)


def test_steps_that_are_not_finite_are_skipped_and_counted(train, monkeypatch, tmp_path):
    make_gradients_nan(monkeypatch, {2, 3, 8})
    assert "3 steps were skipped" in train("Training.max_bad_steps=3")
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["skipped_steps"] for row in rows] == [0, 1, 2, 2, 2, 2, 2, 3]
    assert all(np.isfinite(weight).all() for weight in read_model(tmp_path).weights.values())


def test_too_many_non_finite_steps_in_a_row_stop_training(train, monkeypatch):
    make_gradients_nan(monkeypatch, {2, 3, 4})
    assert "not finite" in train("Training.max_bad_steps=3", status=2)


def test_a_save_that_fails_in_the_background_is_reported(train, monkeypatch, tmp_path):
    finish, saves = checkpoints.Checkpoints._finish_save, []

    def fail_the_second(self):
        finish(self)
        saves.append(self.latest_step)
        if len(saves) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Checkpoints, "_finish_save", fail_the_second)
        error = train("Training.save_every=2", status=2)
    assert "Saving a checkpoint" in error and "No space left" in error
    assert "Resuming after step 4" in train()


def truncate_files(folder):
    for file in folder.rglob("*"):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:7])


@pytest.mark.parametrize("part", ["weights", "progress"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(train, tmp_path, caplog, part):
    train("Training.save_every=3")
    intact_weights = read_model(tmp_path).weights
    truncate_files(tmp_path / "checkpoints" / "8" / part)
    assert read_model(tmp_path).history["step"] == 6 and "step 8 cannot be read" in caplog.text
    stderr = train("Training.save_every=3")
    assert "step 8 cannot be read" in stderr and "Resuming after step 6" in stderr
    assert (tmp_path / "checkpoints" / "8.damaged").is_dir()
    np.testing.assert_equal(read_model(tmp_path).weights, intact_weights)

    truncate_files(tmp_path / "checkpoints")
    assert "No checkpoint in" in train(status=2)
    assert sorted(entry.name for entry in (tmp_path / "checkpoints").iterdir()) == ["6", "8", "8.damaged"]
