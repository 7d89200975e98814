"""A transient storage error never loses a checkpoint, and is not reported as a user error."""

import errno
import hashlib
import itertools
import os
import shutil
import subprocess
import sys

import gcsfs.retry
import pytest
from etils import epath

from kh_jax.backbones import hub
from kh_jax.cli.main import main
from kh_jax.errors import TransientError, UserError, exit_status_of
from kh_jax.training.logs import RunLog, read_metrics
from kh_jax.training.run_folder import read_run

CALLS = ("open", "exists", "isdir", "listdir", "glob", "makedirs", "mkdir", "stat", "rename", "rmtree")


@pytest.fixture(scope="module")
def saved(tmp_path_factory, corpus, tiny):
    """A finished run with checkpoints at steps 2, 4 and 6, and its command less the folder."""
    bindings = ["--gin", "Training.save_every=2", "--gin", "Training.keep_checkpoints=3"]
    command = ["train", "models/base", *tiny, *bindings, "--data", corpus, "--steps", "6", "--out"]
    run = tmp_path_factory.mktemp("saved") / "run"
    assert main([*command, str(run)]) == 0
    return run, command


def contents(run):
    files = [*run.glob("checkpoints/**/*"), run / "metrics.jsonl"]
    return {
        file.relative_to(run): hashlib.sha256(file.read_bytes()).digest() for file in files if file.is_file()
    }


@pytest.mark.slow
def test_no_failed_call_of_a_start_loses_a_checkpoint(saved, tmp_path, monkeypatch):
    """Fails each storage call in turn. `exists` and `isdir` fail by returning False, as the real ones do, and
    the other calls raise."""
    original, command = saved
    run, backend = shutil.copytree(original, tmp_path / "run"), epath.backend.os_backend

    def failing(name, call):
        def fail(path, *arguments, **options):
            if str(path).startswith(str(run)) and next(calls) == failing_call:
                if name in ("exists", "isdir"):
                    return False
                raise OSError(errno.EIO, "Input/output error")
            return call(path, *arguments, **options)

        return fail

    for name in CALLS:
        monkeypatch.setattr(backend, name, failing(name, getattr(backend, name)))
    statuses = []
    for failing_call in itertools.count():
        calls = itertools.count()
        statuses.append(main([*command, str(run)]))
        assert contents(run) == contents(original), failing_call
        if next(calls) <= failing_call:
            break
    assert len(statuses) > 30 and set(statuses) == {0, 69}, statuses


def test_a_resume_needs_no_hub(kh, corpus, tiny, tiny_bert, tmp_path, monkeypatch):
    def unreachable(*_):
        raise TransientError("No route.")

    command = [
        "train",
        "models/base",
        *tiny,
        "--gin",
        "Backbone.name='example/tiny'",
        "--data",
        corpus,
        "--out",
        tmp_path,
    ]
    find = hub.find_file
    monkeypatch.setattr(hub, "find_file", lambda _, file: find(tiny_bert, file))
    kh(*command, "--steps", 2)
    monkeypatch.setattr(hub, "find_file", unreachable)
    assert "Resuming after step 2" in kh(*command, "--steps", 4).err
    assert "Backbone.heads was 2" in kh(*command, "--gin", "Backbone.heads=4", status=2).err


def test_saving_by_time_changes_no_loss(kh, saved, tmp_path):
    kh(*saved[1], tmp_path, "--gin", "Training.save_every=100", "--gin", "Training.save_minutes=0")
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["2", "4", "6"]
    assert [row["loss"] for row in read_metrics(tmp_path)] == [row["loss"] for row in read_metrics(saved[0])]


def test_only_logs_that_grew_are_uploaded(saved, monkeypatch):
    sent = []
    monkeypatch.setattr("kh_jax.training.logs.read_metrics", lambda _: [])
    monkeypatch.setattr("kh_jax.storage.copy_file", lambda file, _: sent.append(file.name))
    log = RunLog("gs://b/run", 0, read_run(saved[0]).config, lambda: None, lambda _: None)
    (log._local_folder / "trace").write_text("large")
    for step in (1, 2):
        log.write({"step": step, "loss": 1.0, "seconds": 1.0, "examples": 1})
        log.flush()
    log.close()
    assert (sent.count("trace"), sent.count("metrics.jsonl")) == (1, 2)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (gcsfs.retry.HttpError({"code": 503, "message": ""}), 69),
        (gcsfs.retry.HttpError({"code": 401, "message": "Anonymous caller"}), 2),
        (ValueError("ABORTED: All 32 retry attempts failed: UNAVAILABLE: 503"), 69),
        (OSError(errno.ESTALE, "Stale file handle"), 69),
        (OSError(errno.ENOSPC, "No space left"), 2),
        (UserError("UNAVAILABLE: is in a user's text"), 2),
        (ValueError("a fault of ours"), None),
    ],
)
def test_statuses(error, status):
    assert exit_status_of(error) == status


LIMITED = """
import resource, signal, sys
from kh_jax.cli.main import main
from kh_jax.training.checkpoints import Checkpoints
save = Checkpoints.save
def full(*arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
    save(*arguments)
Checkpoints.save = full
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"), [("damage", "No checkpoint in"), ("full", "Saving a checkpoint")]
)
def test_a_damaged_checkpoint_or_a_failed_save_gives_one_message(saved, tmp_path, fault, message):
    run = shutil.copytree(saved[0], tmp_path / "run")
    for file in run.glob("checkpoints/*/*/**/d/*") if fault == "damage" else ():
        file.write_bytes(file.read_bytes()[:100] + bytes(file.stat().st_size - 100))
    process = subprocess.run(
        [sys.executable, "-c", LIMITED, *saved[1], run, "--steps", "8"], capture_output=True, text=True
    )
    lines = process.stderr.splitlines()
    assert process.returncode == 2 and message in lines[-1] and len(lines) < 8, process.stderr
