import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kh_jax.cli.main import main
from kh_jax.launch import local

PYTHON = sys.executable
# Other tests have loaded JAX, which warns of any fork, even one that goes straight on to exec.
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_processes_get_the_arguments_and_one_cluster(stand_ins, job, capfd, monkeypatch):
    monkeypatch.setenv("KH_JAX_CLUSTER", "slurm")
    stand_ins.behave('echo "result $id"; echo "log $id" >&2')
    assert main(["launch", "local", "--no-preflight", "--processes", "3", "--", *job]) == 0

    environments = [stand_ins.environment(index) for index in range(3)]
    (coordinator,) = {environment["KH_JAX_COORDINATOR"] for environment in environments}
    assert coordinator.startswith("127.0.0.1:")
    for index, environment in enumerate(environments):
        assert stand_ins.arguments(index) == ["-m", "kh_jax", *job]
        assert environment["KH_JAX_PROCESSES"] == "3"
        assert environment["JAX_LOCAL_DEVICE_IDS"] == str(index)
        assert "KH_JAX_CLUSTER" not in environment
    out, err = capfd.readouterr()
    assert out == "result 0\n"
    assert sorted(err.splitlines()) == ["log 0", "log 1", "log 2"]


def test_one_process_runs_alone(stand_ins, job):
    assert main(["launch", "local", "--no-preflight", "--", *job]) == 0
    assert not {*local.CLUSTER_VARIABLES, "JAX_LOCAL_DEVICE_IDS"} & set(stand_ins.environment())


def test_dry_run_prints_a_script_that_does_the_same(stand_ins, job, capsys, shellcheck):
    assert main(["launch", "local", "--no-preflight", "--processes", "2", "--dry-run", "--", *job]) == 0
    script = capsys.readouterr().out
    assert stand_ins.attempts() == 0
    shellcheck(script)
    subprocess.run(["bash", "-c", script], check=True)
    assert stand_ins.arguments(0) == stand_ins.arguments(1) == ["-m", "kh_jax", *job]


@pytest.mark.parametrize(("failure", "status"), [("exit 2", 2), ("exit 1", 1), ("kill -KILL $$", 137)])
def test_a_failure_ends_the_others_and_their_children(
    stand_ins, job, monkeypatch, wait_until, failure, status
):
    monkeypatch.setattr(local, "SECONDS_AFTER_FAILURE", 0)
    stand_ins.behave(f"""
        if [ $id = 0 ]; then trap '' TERM; sleep 600 & echo $! >pid; wait; fi
        until [ -s pid ]; do sleep 0.02; done
        {failure}""")
    assert main(["launch", "local", "--no-preflight", "--processes", "2", "--", *job]) == status
    wait_until(lambda: not alive(int(Path("pid").read_text())))


def test_a_process_that_saved_does_not_cut_another_short(stand_ins, job, monkeypatch):
    monkeypatch.setattr(local, "SECONDS_AFTER_FAILURE", 0)
    stand_ins.behave("if [ $id = 0 ]; then sleep 0.3; touch saved; fi; exit 75")
    assert main(["launch", "local", "--no-preflight", "--processes", "2", "--", *job]) == 75
    assert Path("saved").exists()


@pytest.fixture
def launcher(stand_ins, wait_until):
    """A launcher in a process of its own, once its two processes are ready for signals."""
    stand_ins.behave("""
        trap 'echo TERM >>got.$id; exit 75' TERM
        trap 'echo INT >>got.$id' INT
        echo $$ >pid.$id; touch ready.$id
        while :; do sleep 0.02; done""")
    code = (
        "import signal, sys; from kh_jax.cli.main import main; sys.executable = sys.argv[1];"
        # A test run in the background inherits an ignored SIGINT, which Bash could then not trap.
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "sys.exit(main('launch local --no-preflight --processes 2 -- summarize articles.jsonl'.split()))"
    )
    with subprocess.Popen([PYTHON, "-c", code, sys.executable]) as process:
        try:
            wait_until(lambda: len(list(Path().glob("ready.*"))) == 2)
            yield process
        finally:
            process.kill()


def test_sigterm_reaches_every_process(launcher):
    launcher.terminate()
    assert launcher.wait(60) == 75
    assert Path("got.0").read_text() == Path("got.1").read_text() == "TERM\n"


def test_ctrl_c_is_passed_on_and_a_second_one_kills(launcher, wait_until):
    launcher.send_signal(signal.SIGINT)
    wait_until(lambda: len(list(Path().glob("got.*"))) == 2)
    assert launcher.poll() is None
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == 130
    assert not any(alive(int(file.read_text())) for file in Path().glob("pid.*"))


def test_a_killed_launcher_leaves_no_process(launcher, wait_until):
    pids = [int(file.read_text()) for file in Path().glob("pid.*")]
    assert all(map(alive, pids))
    os.kill(launcher.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, pids)))


@pytest.mark.slow
def test_two_real_trainers_save_on_sigterm(corpus, tiny, tmp_path, wait_until):
    run = tmp_path / "run"
    train = ["train", "models/base", *tiny, "--data", corpus, "--out", run, "--steps", "1000000"]
    words = [PYTHON, "-m", "kh_jax", "launch", "local", "--processes", "2", "--", *train]
    metrics = run / "metrics.jsonl"
    with (tmp_path / "log").open("w") as log, subprocess.Popen(words, stderr=log) as process:
        try:
            wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.read_text()), 600)
            process.terminate()
            status = process.wait(300)
        finally:
            process.kill()
    log = (tmp_path / "log").read_text()
    assert status == 75, log
    assert "on 2 x cpu" in log
    assert "Saved at step" in log


def test_a_transient_error_starts_the_job_again_and_a_crash_does_not(stand_ins, job):
    stand_ins.behave("exit $((attempt < 4 ? 69 : 1))")
    assert main(["launch", "local", "--no-preflight", "--", *job]) == 1
    assert stand_ins.attempts() == 4


def test_each_gpu_gets_its_own_rows(stand_ins, capfd):
    stand_ins.program("nvidia-smi", "echo 'GPU 0: A (UUID: a)'; echo 'GPU 1: A (UUID: b)'")
    stand_ins.behave('echo "$CUDA_VISIBLE_DEVICES $KH_JAX_COORDINATOR${*: -2:1}"')
    sweep = ["--no-preflight", "--", "sweep", "s", "--out", "o"]
    assert main(["launch", "local", "--parallel", "2", *sweep]) == 0
    assert sorted(capfd.readouterr().out.splitlines()) == ["0 --share", "1 --share"]
    assert main(["launch", "local", "--parallel", "3", *sweep]) == 2
