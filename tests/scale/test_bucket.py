"""The real clients (gcsfs, TensorStore, Orbax) against a stand-in, in a namespace that has only loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kh_jax.cli.main import main

pytestmark = pytest.mark.slow

ISOLATED = [
    "unshare",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && ip addr add 127.0.0.2/8 dev lo && exec "$@"',
    "-",
]
RUN = "gs://news/run"
JOURNEY = """
import json, os, subprocess, sys
from kh_jax import storage
from kh_jax.cli.main import main
from kh_jax.storage.locks import Lease

stories, train = sys.argv[1], json.loads(sys.argv[2])
split = ["--validation-size", "5", "--test-size", "6", "--keyphrases", "headline"]
assert main(["prepare", stories, "--out", "gs://news/corpus", *split]) == 0
assert main([*train, "--minutes", "1e-9"]) == 0
with Lease("gs://news/run/", 8):
    assert main(train) == 2
# The machines that resume are new ones, with nothing in their cache.
launch = [sys.executable, "-m", "kh_jax", "launch", "local", "--processes", "2", "--", *train]
subprocess.run(launch, env=os.environ | {"KH_JAX_CACHE": "new"}, check=True)
storage.copy_file("gs://news/run/metrics.jsonl", "copy/metrics.jsonl")
assert main(["generate", "gs://news/run", stories, "--json", "-k", "1"]) == 0
assert "tensorflow" not in sys.modules
assert type(storage.paths.epath.backend.fsspec_backend.fs("gs://news")).__name__ == "ExtendedGcsFileSystem"
"""
STORMY = """
import json, pathlib, subprocess, sys
import numpy as np
from kh_jax.inference.saved_model import read_model
from kh_jax.training.logs import read_metrics

train, calm = json.loads(sys.argv[1]), sys.argv[2]
pathlib.Path("faults").write_text("checkpoints/200")
subprocess.run([sys.executable, "-m", "kh_jax", "launch", "local", "--", *train], check=True)
pathlib.Path("faults").unlink()
np.testing.assert_equal(*(read_model(run, step=200).weights for run in ("gs://news/run", calm)))
np.testing.assert_equal(*([row["loss"] for row in read_metrics(run)] for run in ("gs://news/run", calm)))
"""


@pytest.fixture
def with_store():
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs `ip` and the right to make namespaces with unshare")
    return [*ISOLATED, sys.executable, Path(__file__).with_name("object_store.py")]


def test_a_run_outlives_failing_requests_and_a_minute_of_outage(with_store, train, tmp_path):
    assert main(train(tmp_path / "calm", steps=200)) == 0
    stormy = [
        sys.executable,
        "-c",
        STORMY,
        json.dumps(train(RUN, "Training.save_every=100", steps=200)),
        "calm",
    ]
    environment = os.environ | {"KH_JAX_HEARTBEAT_SECONDS": "20"}
    done = subprocess.run(
        [*with_store, *stormy], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900
    )
    print(done.stderr)
    assert done.returncode == 0 and "Traceback" not in done.stderr
    assert "in 1 outages" in done.stderr and "Resuming after step" in done.stderr


def test_train_resume_and_generate(with_store, train, corpus, logged, tmp_path):
    remote = ["gs://news/corpus" if word == corpus else word for word in train(RUN, "Training.save_every=5")]
    journey = [sys.executable, "-c", JOURNEY, Path(corpus).with_name("stories.jsonl"), json.dumps(remote)]
    environment = os.environ | {"KH_JAX_CACHE": str(tmp_path / "old")}
    done = subprocess.run(
        [*with_store, *journey],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert "Another job is writing" in done.stderr and done.stderr.count("Tokenising") == 1
    *rows, objects = (json.loads(line) for line in done.stdout.splitlines() if line[:1] in ("{", "["))
    assert len(rows) == 59 and all(row["headlines"] for row in rows)
    kept = {int(name.split("/")[2]) for name in objects if name.startswith("run/checkpoints/")}
    # The two latest, and the pause within the first five steps, which was the best until the last.
    assert sorted(kept)[1:] == [15, 20] and min(kept) < 5
    assert main(train(tmp_path / "local")) == 0
    assert logged(tmp_path / "copy", "loss") == pytest.approx(logged(tmp_path / "local", "loss"), abs=1e-4)
