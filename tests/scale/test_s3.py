"""Runs, sweeps and locks on S3. The slow tests use a real server, in a namespace that has only loopback."""

import errno
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.storage import s3
from kh_jax.storage.locks import Lease

ISOLATED = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c"]
ISOLATED += ['ip link set lo up && ip addr add 127.0.0.2/8 dev lo && "$@"', "-"]


@pytest.fixture
def journey(corpus, tmp_path):
    if not shutil.which("weed") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs `weed` (conda-forge: seaweedfs), `ip` and the right to make namespaces")

    def run(name, arguments):
        words = [
            "-m",
            "tests.scale.s3_journeys",
            name,
            Path(corpus).with_name("stories.jsonl"),
            json.dumps(arguments),
        ]
        variables = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        root = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])]))
        variables |= {
            "PYTHONPATH": root,
            "KH_JAX_HEARTBEAT_SECONDS": "15",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        done = subprocess.run(
            [*ISOLATED, sys.executable, *words],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr

    return run


@pytest.mark.slow
def test_a_run_killed_in_a_save_outlives_a_restart_of_the_server(journey, train, corpus):
    words = train("s3://news/run", "Training.save_every=5")
    journey("resume", ["s3://news/corpus" if word == corpus else word for word in words])


@pytest.mark.slow
def test_two_jobs_share_a_sweep(journey, tiny):
    journey("sweep", tiny)


@pytest.mark.parametrize(
    "server", ["ignores conditions", "checks and then writes", "does not implement them"]
)
def test_a_server_on_which_a_lock_would_be_unsafe_is_refused(server, monkeypatch):
    objects, all_have_looked = {}, threading.Barrier(8)

    def call(self, method, name, Body=None, **condition):
        if method == "delete_object":
            return objects.pop(name, None)
        if server == "does not implement them":
            error = OSError(errno.ENOSYS, "Not implemented")
            error.response = {"ResponseMetadata": {"HTTPStatusCode": 501}}
            raise error
        if server == "checks and then writes":
            assert name not in objects
            all_have_looked.wait(10)
        objects[name] = Body

    monkeypatch.setattr(s3.ConditionalStore, "_call", call)
    with pytest.raises(UserError, match="does not enforce conditional writes"), Lease("s3://weak/run/", 8):
        pass
    assert not objects


@pytest.mark.parametrize(
    ("scheme", "message"),
    [("s3", "kh_jax[s3]"), ("az", "az:// is not supported"), ("https", "https:// is not")],
)
def test_a_store_that_cannot_be_used_gets_one_line(kh, corpus, tiny, monkeypatch, scheme, message):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "s3fs" else find(name, *rest)
    )
    storage.paths._set_up_client.cache_clear()
    place = f"{scheme}://bucket/folder"
    for command in (
        ["train", "models/base", *tiny, "--data", corpus, "--out", place],
        ["show", place],
        ["status", place],
    ):
        (line,) = kh(*command, status=2).err.splitlines()
        assert message in line
