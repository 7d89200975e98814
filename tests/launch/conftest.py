import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

STAND_INS = Path(__file__).with_name("stand_ins")
SHELLCHECK = shutil.which("shellcheck")
TOOLS = "bash cat chmod cp date env flock git gzip head ln mkdir mv rm"
TOOLS += " sed seq setsid sleep tail tar touch true wc"


class StandIns:
    """A PATH of stand-ins and plain tools alone, so that no test can reach a real gcloud or kubectl."""

    def __init__(self, folder):
        self.folder = folder
        self.bin = folder / "bin"
        self.bin.mkdir(parents=True)
        (folder / "calls").mkdir()
        for tool in TOOLS.split():
            if not (path := shutil.which(tool)):
                pytest.skip(f"the stand-ins need {tool}")
            (self.bin / tool).symlink_to(path)
        for name in ("python", "gcloud"):
            (self.bin / name).symlink_to(STAND_INS / name)
        for name in ("kubectl", "docker", "sbatch", "scontrol", "python3"):
            (self.bin / name).symlink_to(STAND_INS / "recorder")
        self.program("hostname", 'echo "host-$STAND_IN_HOST"')
        self.behave("")

    def program(self, name, code):
        (self.bin / name).write_text(f"#!/bin/bash\n{code}\n")
        (self.bin / name).chmod(0o755)

    def behave(self, code):
        """Sets what a launched process does; see stand_ins/python."""
        (self.folder / "behaviour").write_text(code)

    def calls(self, program):
        files = (self.folder / "calls").glob(f"{program}.*.args")
        return [words(file) for file in sorted(files, key=lambda file: int(file.name.split(".")[1]))]

    def variables(self, program, call=1):
        return dict(entry.split("=", 1) for entry in words(self.folder / "calls" / f"{program}.{call}.env"))

    def stdin(self, program, call=1):
        return (self.folder / "calls" / f"{program}.{call}.stdin").read_text()

    def attempts(self, process=0):
        return len(list((self.folder / "processes").glob(f"{process}/*.args")))

    def arguments(self, process=0):
        return words(self.folder / "processes" / str(process) / "1.args")

    def environment(self, process=0):
        return dict(
            entry.split("=", 1) for entry in words(self.folder / "processes" / str(process) / "1.env")
        )


def words(file):
    return [os.fsdecode(word) for word in file.read_bytes().split(b"\0")[:-1]]


@pytest.fixture
def stand_ins(tmp_path, monkeypatch, bucket):
    programs = StandIns(tmp_path / "stand-ins")
    monkeypatch.setenv("PATH", str(programs.bin))
    monkeypatch.setenv("STAND_INS", str(programs.folder))
    monkeypatch.setattr(sys, "executable", str(programs.bin / "python"))
    monkeypatch.setattr("kh_jax.launch.tpu_watchdog.POLL_SECONDS", 0.3)
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("kh_jax.launch.exit_status.RETRY_DELAY_SECONDS", 0)
    (tmp_path / "my work").mkdir()
    monkeypatch.chdir(tmp_path / "my work")
    yield programs
    shutil.rmtree(programs.folder / "hosts", ignore_errors=True)  # Their watchdogs then leave.


@pytest.fixture
def job():
    """A train command whose arguments would be changed by any shell, or by Kubernetes, given the chance. They
    are no valid gin, so it is launched with --no-preflight."""
    awkward = [
        "run.note = 'two  spaces'",
        'say "it\'s" \\',
        "$HOME ${HOME} $(HOME) $$(HOME) $$ `pwd` !! %j",
        "* ~ ; & | #",
        "~/x",
        "one\r\nKH_JAX_END\n#SBATCH --nodes=9\n'\\n",
        "",
        "1e-3",
        "naïve “見出し” 📰",
    ]
    bindings = [word for text in awkward for word in ("--gin", text)]
    return ["train", "models/base", "--data", "gs://b/my corpus", "--out", "gs://b/run", *bindings]


@pytest.fixture
def shellcheck():
    if not SHELLCHECK:
        pytest.skip("shellcheck is not installed")

    def check(script):
        result = subprocess.run(
            [SHELLCHECK, "--shell=bash", "-"], input=script, capture_output=True, encoding="utf-8"
        )
        assert result.returncode == 0, result.stdout + result.stderr

    return check


@pytest.fixture
def wait_until():
    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(0.05)

    return wait
