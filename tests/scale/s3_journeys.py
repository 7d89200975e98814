"""What test_s3.py runs inside its namespace: `python -m tests.scale.s3_journeys NAME ARGUMENTS`."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from kh_jax import storage
from kh_jax.cli.main import main
from kh_jax.inference.saved_model import read_model
from kh_jax.training.logs import read_metrics
from tests.servers.s3 import Server

KH = [sys.executable, "-m", "kh_jax"]
CORPUS = "s3://news/corpus"
# Both hosts die once the checkpoint of step 10 has arrays on the server, and before it is committed.
DYING = """
import os, signal, sys
import kh_jax.storage
from kh_jax.cli.main import main
from orbax.checkpoint._src.path.atomicity import CommitFileTemporaryPath

finalize = CommitFileTemporaryPath.finalize
async def die_first(self):
    if "/checkpoints/10" in str(self.get()):
        os.killpg(0, signal.SIGKILL)
    await finalize(self)
CommitFileTemporaryPath.finalize = die_first
main(sys.argv[1:])
"""


def kh(*words, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(list(words)) == status, words
    return printed.getvalue()


def status(folder):
    return json.loads(kh("status", folder, "--json"))


def two_hosts(name, command, program=("-m", "kh_jax")):
    """Each has a new disk, and they die together."""
    cluster = {"KH_JAX_COORDINATOR": "127.0.0.1:7000", "KH_JAX_PROCESSES": "2"}
    hosts = []
    for index in range(2):
        own = {"KH_JAX_PROCESS_ID": str(index), "KH_JAX_CACHE": f"{name}-{index}"}
        group = hosts[0].pid if hosts else 0
        words = [sys.executable, *program, *command]
        hosts.append(subprocess.Popen(words, env=os.environ | cluster | own, process_group=group))
    return [host.wait(200) for host in hosts]


def resume(server, stories, train):
    run = train[train.index("--out") + 1]
    assert two_hosts("first", train, ("-c", DYING)) == [-9, -9]
    left = server.keys("run/checkpoints/10/")
    assert any("/d/" in key for key in left) and "run/checkpoints/10/commit_success.txt" not in left
    programs = server.keys("run/programs/")
    assert any("update_and_vote" in key for key in programs)

    server.stop()
    kh("status", run, status=69)
    server.start()
    while (found := status(run))["state"] == "running":
        time.sleep(1)
    assert (found["state"], found["step"]) == ("failed", 5)
    assert two_hosts("second", train) == [0, 0]
    # The new hosts took the step from the run, and did not compile it.
    assert not list(Path().glob("second-*/compiled/*update_and_vote*"))
    assert {key for key in server.keys("run/programs/") if "update_and_vote" in key} <= set(programs)
    found = status(run)
    assert (found["state"], found["step"], found["restarts"]) == ("finished", 20, 1)

    assert two_hosts("first", ["unbroken" if word == run else word for word in train]) == [0, 0]
    np.testing.assert_equal(*(read_model(each, step=20).weights for each in (run, "unbroken")))
    np.testing.assert_equal(*([row["loss"] for row in read_metrics(each)] for each in (run, "unbroken")))

    for key in server.keys("run/"):  # As `aws s3 sync` would.
        storage.copy_file(f"s3://news/{key}", f"copied/{key}")
    np.testing.assert_equal(*(read_model(each).weights for each in ("copied/run", "unbroken")))
    kh("export", run, "--out", "s3://news/export")
    storage.copy_file(stories, "s3://news/new/stories.jsonl")
    kh(
        "generate",
        "s3://news/export",
        "s3://news/new/*.jsonl",
        "-k",
        "1",
        "--out",
        "s3://news/headlines.jsonl",
    )
    rows = storage.path("s3://news/headlines.jsonl").read_text().splitlines()
    assert len(rows) == 59 and "tensorflow" not in sys.modules


# A job that has claimed a run waits until the other has one too. Otherwise a quick job could finish all the
# rows.
MEETING = """
import os, pathlib, sys, time
from kh_jax.cli.main import main
from kh_jax.sweeps import rows

def train_when_both_have_a_row(*arguments, train=rows.train_on, **options):
    pathlib.Path(f"claimed-{os.getpid()}").touch()
    while len(list(pathlib.Path().glob("claimed-*"))) < 2:
        time.sleep(0.1)
    return train(*arguments, **options)

rows.train_on = train_when_both_have_a_row
sys.exit(main(sys.argv[1:]))
"""


def sweep(server, stories, tiny):
    Path("three.gin").write_text(
        'Sweep.variants = {"BASE": ["models/base"]}\nSweep.seeds = [0, 1, 2]\nSweep.k = 1'
    )
    os.environ["KH_JAX_CACHE"] = "s3://news/cache"
    command = [
        "sweep",
        "three.gin",
        *tiny,
        "--gin",
        "Training.steps=4",
        "--data",
        CORPUS,
        "--out",
        "s3://news/table",
    ]
    jobs = [
        subprocess.Popen(
            [sys.executable, "-c", MEETING, *command, "--share", "both"], stderr=subprocess.PIPE, text=True
        )
        for _ in range(2)
    ]
    logs = [job.communicate(timeout=600)[1] for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0], logs
    finished = [log.count(" is finished.") for log in logs]
    assert sum(finished) == 3 and all(finished), logs
    assert status("s3://news/table")["state"] == "finished" and server.keys("table/report.html")
    assert server.keys("cache/tokens/") and server.keys("cache/programs/")


if __name__ == "__main__":
    name, stories, arguments = sys.argv[1:]
    server = Server("server").start()
    kh(
        "prepare",
        stories,
        "--out",
        CORPUS,
        "--validation-size",
        "5",
        "--test-size",
        "6",
        "--keyphrases",
        "headline",
    )
    globals()[name](server, stories, json.loads(arguments))
