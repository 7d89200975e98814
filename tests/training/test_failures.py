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
        places = ["--data", corpus, "--out", tmp_path, "--steps", 8]
        return kh("train", "models/base", *tiny, *more, *places, status=status).err

    return train


def spoil_gradients(monkeypatch, steps):
    """Makes those steps' gradients NaN. The step is known by its learning rate."""
    monkeypatch.setattr("kh_jax.training.loop.learning_rate", lambda _, done: 1e-3 * (done + 1 not in steps))
    plain = TrainStep.__call__

    def spoilt(self, state, batch, controls):
        self.gradients = lambda *arguments: poisoned(*TrainStep.gradients(self, *arguments), controls)
        return plain(self, state, batch, controls)

    def poisoned(gradients, loss, controls):
        return {
            name: x * (controls.learning_rate / controls.learning_rate) for name, x in gradients.items()
        }, loss

    monkeypatch.setattr(TrainStep, "__call__", spoilt)


def test_steps_that_are_not_finite_are_skipped_and_counted(train, monkeypatch, tmp_path):
    spoil_gradients(monkeypatch, {2, 3, 8})
    assert "3 steps were skipped" in train("Training.max_bad_steps=3")
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["skipped_steps"] for row in rows] == [0, 1, 2, 2, 2, 2, 2, 3]
    assert all(np.isfinite(weight).all() for weight in read_model(tmp_path).weights.values())


def test_a_run_of_them_stops_training(train, monkeypatch):
    spoil_gradients(monkeypatch, {2, 3, 4})
    assert "not finite" in train("Training.max_bad_steps=3", status=2)


def test_a_save_that_fails_in_the_background_is_reported(train, monkeypatch, tmp_path):
    finish, saves = checkpoints.Checkpoints._finish, []

    def fail_the_second(self):
        finish(self)
        saves.append(self.latest_step)
        if len(saves) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Checkpoints, "_finish", fail_the_second)
        error = train("Training.save_every=2", status=2)
    assert "Saving a checkpoint" in error and "No space left" in error
    assert "Resuming after step 4" in train()


def spoil(folder):
    for file in folder.rglob("*"):
        if file.is_file():
            file.write_bytes(file.read_bytes()[:7])


@pytest.mark.parametrize("part", ["weights", "progress"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(train, tmp_path, caplog, part):
    train("Training.save_every=3")
    whole = read_model(tmp_path).weights
    spoil(tmp_path / "checkpoints" / "8" / part)
    assert read_model(tmp_path).history["step"] == 6 and "step 8 cannot be read" in caplog.text
    said = train("Training.save_every=3")
    assert "step 8 cannot be read" in said and "Resuming after step 6" in said
    assert (tmp_path / "checkpoints" / "8.damaged").is_dir()
    np.testing.assert_equal(read_model(tmp_path).weights, whole)

    spoil(tmp_path / "checkpoints")
    assert "No checkpoint in" in train(status=2)
    assert sorted(place.name for place in (tmp_path / "checkpoints").iterdir()) == ["6", "8", "8.damaged"]
