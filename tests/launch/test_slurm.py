"""The submission and the batch script, against stand-ins. test_real_slurm.py runs them on Slurm itself."""

import subprocess

import pytest

from kh_jax.cli.main import main
from kh_jax.devices.process import slurm_task_gpus

OPTIONS = ["--nodes", "4", "--gpus-per-node", "8", "--sbatch=--comment=it's $mine"]


def test_each_gpu_gets_a_task(stand_ins, job, capsys):
    assert main(["launch", "slurm", "--no-preflight", *OPTIONS, "--", *job]) == 0
    assert capsys.readouterr().out == "41\n"
    (call,) = stand_ins.calls("sbatch")
    assert {"--nodes=4", "--ntasks-per-node=8", "--gpus-per-node=8", "--requeue"} <= set(call)
    assert call[-1] == "--comment=it's $mine"


def test_dry_run_prints_the_very_submission(stand_ins, job, capsys, shellcheck):
    assert main(["launch", "slurm", "--no-preflight", *OPTIONS, "--dry-run", "--", *job]) == 0
    printed = capsys.readouterr().out
    assert stand_ins.calls("sbatch") == []
    subprocess.run(["bash", "-c", printed], check=True)
    main(["launch", "slurm", "--no-preflight", *OPTIONS, "--", *job])
    by_hand, launched = stand_ins.calls("sbatch")
    assert by_hand == launched
    assert stand_ins.stdin("sbatch", 1) == stand_ins.stdin("sbatch", 2)
    shellcheck(printed)
    shellcheck(stand_ins.stdin("sbatch"))


@pytest.mark.parametrize(
    ("behaviour", "attempts", "status", "requeued"),
    [
        ("exit 0", 1, 0, False),
        ("exit 2", 1, 2, False),
        ("exit 75", 1, 0, True),
        ("exit 130", 1, 130, False),
        ("exit 143", 1, 143, False),
        ("exit 1", 3, 1, False),
        ("exit $((attempt < 6 ? 69 : 0))", 6, 0, False),
        ("exit 69", 23, 69, False),
        ("exit $((attempt == 1))", 2, 0, False),
        ("kill -TERM $BATCH; exit 75", 1, 75, False),  # scancel signals the batch shell as well.
    ],
)
def test_the_script_acts_on_the_status(stand_ins, job, monkeypatch, behaviour, attempts, status, requeued):
    main(["launch", "slurm", "--no-preflight", "--restarts", "2", "--", *job])
    stand_ins.program("srun", 'while [[ $1 == --* ]]; do shift; done; BATCH=$PPID exec "$@"')
    stand_ins.program("scancel", 'kill "-${2#*=}" "$BATCH"')
    (stand_ins.bin / "sleep").unlink()
    stand_ins.program("sleep", "")
    stand_ins.behave(behaviour)
    monkeypatch.setenv("SLURM_JOB_ID", "41")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "6")
    assert subprocess.run(["bash", "-c", stand_ins.stdin("sbatch")]).returncode == status
    assert stand_ins.attempts() == attempts
    assert stand_ins.calls("scontrol") == [["requeue", "41"]] * requeued
    assert stand_ins.arguments() == ["-m", "kh_jax", *job]
    assert stand_ins.environment()["KH_JAX_CLUSTER"] == "slurm"
    assert stand_ins.environment()["SRUN_CPUS_PER_TASK"] == "6"


def test_a_parallel_sweep_is_an_array_whose_tasks_requeue_alone(stand_ins, monkeypatch):
    sweep = ["sweep", "s", "--data", "c", "--out", "o"]
    main(["launch", "slurm", "--no-preflight", "--parallel", "6", "--", *sweep])
    assert "--array=0-5" in stand_ins.calls("sbatch")[0]
    stand_ins.program("srun", 'while [[ $1 == --* ]]; do shift; done; exec "$@"')
    stand_ins.behave("exit 75")
    for name, value in {"JOB_ID": "41", "ARRAY_JOB_ID": "41", "ARRAY_TASK_ID": "5"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    subprocess.run(["bash", "-c", stand_ins.stdin("sbatch")], check=True)
    assert stand_ins.calls("scontrol") == [["requeue", "41_5"]]
    assert stand_ins.arguments()[2:-1] == [*sweep, "--share"]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (["--gpus-per-node", "8"], ["--cpus-per-task=6", "--mem=180000M"]),
        (["--gpus-per-node", "1"], ["--cpus-per-task=8", "--mem=32768M"]),
        (["--gpus-per-node", "1", "--sbatch=--mem-per-gpu=9G", "--sbatch=-c3"], ["--mem-per-gpu=9G"]),
        (["--gpus-per-node", "8", "--sbatch=-pb"], ["--cpus-per-task=2", "--mem=90000M"]),
        ([], ["--cpus-per-task=4", "--mem=900M"]),
    ],
)
def test_tasks_ask_for_processors_and_memory_that_the_nodes_have(stand_ins, job, options, wanted):
    nodes = "'a* 4 1000 (null)' 'a* 8 99999 gpu:1' 'a* 48 200000 gpu:h100:8(S:0-1)' 'b 16 100000 gpu:8'"
    stand_ins.program("sinfo", f"printf '%s\\n' {nodes}")
    main(["launch", "slurm", "--no-preflight", *options, "--", *job])
    assert [word for word in stand_ins.calls("sbatch")[0] if word.startswith(("--cpus", "--mem"))] == wanted


@pytest.mark.parametrize(
    ("visible", "tasks", "rank", "wanted"),
    [
        (8, "1(x2)", 0, range(8)),
        (8, "8(x2)", 5, [5]),
        (8, "1,2", 1, range(4, 8)),
        (2, "4(x2)", 3, [0, 1]),
        (0, "2(x2)", 1, None),
    ],
)
def test_a_nodes_gpus_are_divided_among_its_tasks(visible, tasks, rank, wanted):
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(visible))), "SLURM_GPUS_ON_NODE": "8"}
    variables |= {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": "1", "SLURM_LOCALID": str(rank)}
    assert slurm_task_gpus(variables) == (wanted and list(wanted))
