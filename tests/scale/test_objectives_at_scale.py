"""Each objective gives the same run however its batch is divided, and after a kill."""

import signal

import numpy as np
import pytest

from kh_jax.cli.main import main
from kh_jax.inference.saved_model import read_model

pytestmark = pytest.mark.slow

STEPS = 8
OBJECTIVES = ["weighted", "preference", "distillation", "denoising", "lora"]
# Dropout's masks depend on the microbatches, and under pmap on the devices.
STILL = "Backbone.dropout=0.0"
ON_EIGHT = {
    "fsdp_and_tensor": ["Mesh.fsdp=2", "Mesh.tensor=2", STILL],
    "pmap_in_microbatches": ["Mesh.pmap=True", "Training.microbatches=4", STILL],
}


@pytest.fixture(scope="module")
def command(pairs, tiny, trained_run):
    flags = {
        "weighted": ["objectives/weighted"],
        "preference": ["objectives/preference", "--init-from", trained_run],
        "distillation": ["objectives/distillation", "--teacher", trained_run],
        "denoising": ["objectives/denoising"],
        "lora": ["objectives/preference", "--init-from", trained_run, "--gin=Lora.rank=2"],
    }

    def command(name, out, *bindings, steps=STEPS):
        bindings = [
            f"--gin={x}" for x in ("Schedule.learning_rate=1e-3", "Training.batch_size=32", *bindings)
        ]
        places = ["--data", pairs, "--out", str(out), "--steps", str(steps)]
        return ["train", "models/add_fuse_key", *flags[name], *tiny, *bindings, *places]

    return command


@pytest.fixture(scope="module")
def runs(tmp_path_factory, start, command):
    folder = tmp_path_factory.mktemp("objectives")
    for name in OBJECTIVES:
        assert main(command(name, folder / name / "one", STILL)) == 0
    for way, bindings in ON_EIGHT.items():
        on_eight = (command(name, folder / name / way, *bindings) for name in OBJECTIVES)
        start(*on_eight, devices=8, GUARD_THE_LOOP="1").finish()
    on_hosts = (
        command(name, folder / name / "hosts", "Mesh.fsdp=2", "Training.microbatches=4", STILL)
        for name in OBJECTIVES
    )
    start(*on_hosts, processes=2).finish()
    return folder


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("way", [*ON_EIGHT, "hosts"])
def test_devices_hosts_and_microbatches_change_nothing(runs, logged, name, way):
    for column in ("loss", "nll", "gradient_norm", "validation_loss"):
        # Only the last step is validated.
        steps = slice(-1 if column == "validation_loss" else 0, None)
        expected = logged(runs / name / "one", column)
        assert len(expected) == STEPS
        assert logged(runs / name / way, column)[steps] == pytest.approx(expected[steps], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_a_kill_changes_nothing(start, command, logged, tmp_path, name):
    whole, broken = (
        command(name, tmp_path / x, "Training.save_every=7", steps=60) for x in ("whole", "broken")
    )
    assert main(whole) == 0
    job = start(broken)
    job.wait_until(lambda: len(logged(tmp_path / "broken", "step")) >= 17)
    job.hosts[0].kill()
    assert job.statuses() == [-signal.SIGKILL] and main(broken) == 0
    assert logged(tmp_path / "broken", "loss") == logged(tmp_path / "whole", "loss")
    np.testing.assert_equal(*(read_model(tmp_path / x).weights for x in ("broken", "whole")))
