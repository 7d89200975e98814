"""What each release stores, written afresh by its own code, opens and resumes."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from tests import toy

RELEASES = ["cdc2d6affe53e869844ddf38f7055cfd522ca551", "79f27b78f61a3470b248f12f9dddf69aa3ea5fff"]
HERE = pathlib.Path(__file__).parent


@pytest.fixture(params=RELEASES, ids=lambda commit: commit[:7])
def release(request, tmp_path_factory):
    """Runs Python with the release's code."""
    folder = tmp_path_factory.mktemp("release")
    packed = subprocess.run(["git", "-C", HERE.parents[1], "archive", request.param], capture_output=True)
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
def test_what_the_release_stores_opens_scores_alike_and_resumes(kh, release, tiny_t5, tmp_path):
    corpus, size = tmp_path / "corpus", toy.size_arguments(tiny_t5)
    stories = toy.write_jsonl(tmp_path / "stories.jsonl", toy.stories(59))
    release("-m", "kh_jax", "prepare", stories, "--out", corpus, "--validation-size", 5, "--test-size", 6)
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
    release("-m", "kh_jax", *(str(word).replace("length_buckets", "shapes") for word in sweep))
    assert "finished" in kh(*sweep, "--dry-run").out

    (run,) = (tmp_path / "sweep" / "runs").iterdir()
    evaluate = ["evaluate", run, "--data", corpus, "-k", 1, "--json"]
    before, now = json.loads(release("-m", "kh_jax", *evaluate)), kh(*evaluate).rows[0]
    # The changelog gives up the shares of unsupported names where headlines have no capitals to show them.
    assert keys(before) - keys(now) <= {"/unsupported", "/unsupported_name"}
    assert now["rouge1@1"] == pytest.approx(before["rouge1@1"], abs=5)
    said = kh("train", run / "config.gin", "--data", corpus, "--out", run, "--steps", 61).err
    assert "Resuming after step 60" in said
