"""The two promises, against the release itself. `1/surface.json` is what `surface.py` printed on it."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from kh_jax.config.bindings import RENAMED
from tests import toy
from tests.formats.surface import surface

RELEASE = "cdc2d6affe53e869844ddf38f7055cfd522ca551"
HERE = pathlib.Path(__file__).parent
OFFERED = json.loads((HERE / "1" / "surface.json").read_text())


def test_every_flag_name_and_function_of_the_release_is_still_there():
    now = surface()
    now["gin"] += RENAMED
    for kind in ("flags", "configs", "gin", "sweep"):
        assert set(OFFERED[kind]) <= set(now[kind])
    for name, before in OFFERED["functions"].items():
        after = now["functions"][name]
        by_place = [each[0] for each in before if each[1] == "POSITIONAL_OR_KEYWORD"]
        assert [each[0] for each in after][: len(by_place)] == by_place, name
        assert {each[0] for each in before} <= {each[0] for each in after}, name
        assert {each[0] for each in after if each[2]} <= {each[0] for each in before if each[2]}, name


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Runs Python with the release's code."""
    folder = tmp_path_factory.mktemp("release")
    packed = subprocess.run(["git", "-C", HERE.parents[1], "archive", RELEASE], capture_output=True)
    if packed.returncode:
        pytest.skip("This checkout's history lacks the release.")
    subprocess.run(["tar", "-x", "-C", folder], input=packed.stdout, check=True)
    for name in ("tasks", "launch", "gin_configs"):
        (folder / name).rename(folder / "kh_jax" / name)

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def keys(value, path=""):
    if isinstance(value, dict):
        return {path, *(key for name, item in value.items() for key in keys(item, f"{path}/{name}"))}
    return {path, *(key for item in value for key in keys(item, path))} if isinstance(value, list) else {path}


@pytest.mark.slow
def test_the_recorded_surface_is_the_releases(release):
    assert json.loads(release(HERE / "surface.py")) == OFFERED


@pytest.mark.slow
def test_what_the_release_stores_opens_scores_alike_and_resumes(kh, release, corpus, tiny_t5, tmp_path):
    size = [part.replace("length_buckets", "shapes") for part in toy.size_arguments(tiny_t5)]
    (tmp_path / "sweep.gin").write_text("Sweep.variants = {'a': ['models/prompt']}\nSweep.k = 1")
    size += [
        "--gin",
        "Optimizer.name='adafactor'",
        "--gin",
        "Optimizer.beta2=0.9",
        "--gin",
        "Training.steps=60",
    ]
    sweep = ["sweep", tmp_path / "sweep.gin", *size, "--data", corpus, "--out", tmp_path / "sweep"]
    release("-m", "kh_jax", *sweep)
    assert "finished" in kh(*sweep, "--dry-run").out

    (run,) = (tmp_path / "sweep" / "runs").iterdir()
    evaluate = ["evaluate", run, "--data", corpus, "-k", 1, "--json"]
    before, now = json.loads(release("-m", "kh_jax", *evaluate)), kh(*evaluate).rows[0]
    assert keys(before) <= keys(now) and now["rouge1@1"] == pytest.approx(before["rouge1@1"], abs=5)
    said = kh("train", "models/prompt", *size, "--data", corpus, "--out", run, "--steps", 61).err
    assert "Resuming after step 60" in said
