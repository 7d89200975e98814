"""Two-task jobs on a real one-node Slurm.

It has no authentication, so it lives in a network namespace that holds nothing but loopback.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROGRAMS = (
    "slurmctld",
    "slurmd",
    "sbatch",
    "srun",
    "scontrol",
    "scancel",
    "sinfo",
    "squeue",
    "unshare",
    "nsenter",
    "ip",
)
# With a process namespace too, killing this one command ends every daemon and task.
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
SETTINGS = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=only Nodes=localhost Default=YES State=UP
"""
# Name look-ups fail while 127.0.0.1 is the only address.
START = """
set -e
hostname localhost
ip link set lo up
ip addr add 127.0.0.2/8 dev lo
slurmctld -D &
slurmd -D -N localhost &
touch isolated
wait
"""
# A package of this name in the job's folder takes the place of kh_jax in its tasks.
STAND_IN = """
import json, os, pathlib, signal, sys, time
task = int(os.environ["SLURM_PROCID"])
requeued = "SLURM_RESTART_COUNT" in os.environ
def save(*_):
    time.sleep(1 + task)
    pathlib.Path(f"saved.{task}").touch()
    sys.exit(75)
signal.signal(signal.SIGTERM, save)
with open(f"starts.{task}", "a") as file:
    print(json.dumps(sys.argv[1:]), file=file)
"""


class Slurm:
    def __init__(self, pid, settings):
        self.enter = ["nsenter", f"--net=/proc/{pid}/ns/net", f"--uts=/proc/{pid}/ns/uts"]
        self.variables = {"SLURM_CONF": str(settings), "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}

    def run(self, *words):
        inherited = {
            name: value for name, value in os.environ.items() if not re.match("S(LURM|BATCH)_", name)
        }
        environment = inherited | self.variables
        result = subprocess.run([*self.enter, *words], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def launch(self, *command, options=("--no-preflight", "--sbatch=--ntasks-per-node=2")):
        # -P keeps a stand-in in the current folder from replacing the launcher too.
        launcher = [sys.executable, "-P", "-m", "kh_jax", "launch", "slurm", *options]
        return self.run(*launcher, "--", *map(str, command)).strip()

    def wait(self, job_id, *states):
        """Returns the job's fields once it is in one of the states, or has ended."""
        deadline = time.monotonic() + 600
        while True:
            fields = dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job_id)))
            if fields["JobState"] in (*states, "COMPLETED", "FAILED", "CANCELLED"):
                return fields
            assert time.monotonic() < deadline, fields
            time.sleep(0.3)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)} (Debian: slurmctld slurmd slurm-client iproute2)")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces with unshare")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "state").mkdir()
    (folder / "spool").mkdir()
    settings = folder / "slurm.conf"
    settings.write_text(SETTINGS.format(folder=folder))
    log = folder / "daemons.log"
    with log.open("w") as file:
        daemons = subprocess.Popen(
            [*UNSHARE, "bash", "-c", START],
            cwd=folder,
            env=os.environ | {"SLURM_CONF": str(settings)},
            stdout=file,
            stderr=file,
        )
    try:
        slurm = Slurm(daemons.pid, settings)
        deadline = time.monotonic() + 120
        while not (folder / "isolated").exists() or slurm.run("sinfo", "-ho", "%T").strip() != "idle":
            assert daemons.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.3)
        yield slurm
    finally:
        daemons.kill()
        daemons.wait()


@pytest.fixture
def slurm(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield cluster
    cluster.run("scancel", "--name=kh-jax")
    for log in tmp_path.glob("slurm-*.out"):
        print(log.read_text())


def stand_in(code):
    Path("kh_jax").mkdir()
    Path("kh_jax/__init__.py").write_text(STAND_IN + code + "\nsys.exit()")


def starts():
    return [[json.loads(line) for line in file.read_text().splitlines()] for file in Path().glob("starts.*")]


def test_two_tasks_train_one_run(slurm, corpus, tiny):
    run = Path("the run's $HOME")
    job_id = slurm.launch("train", "models/base", *tiny, "--data", corpus, "--out", run, "--steps", "2")
    assert slurm.wait(job_id)["JobState"] == "COMPLETED"
    log = Path(f"slurm-{job_id}.out").read_text()
    assert "crashed" not in log
    assert log.count("on 2 x cpu") == 1  # One cluster, in which one task logs.
    steps = [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert steps[-1] == 2


def test_a_job_that_saves_is_requeued_and_finishes(slurm, job, wait_until):
    stand_in("if not requeued: time.sleep(600)")
    job_id = slurm.launch(*job)
    wait_until(lambda: len(list(Path().glob("starts.*"))) == 2)
    # As `--signal` does before the time limit, this signals the tasks and not the batch shell.
    slurm.run("scancel", "--signal=TERM", job_id)
    assert slurm.wait(job_id, "PENDING")["JobState"] == "PENDING"
    assert len(list(Path().glob("saved.*"))) == 2
    # Slurm would wait two minutes. It refuses a start in the very second of the requeue.
    slurm.run("scontrol", "update", f"JobId={job_id}", "StartTime=now+2")
    fields = slurm.wait(job_id)
    assert (fields["JobState"], fields["Restarts"]) == ("COMPLETED", "1")
    assert starts() == [[job, job]] * 2


def test_a_job_with_offline_wandb_reaches_its_time_limit_saves_and_is_requeued(
    slurm, corpus, tiny, kh, wait_until
):
    train = [
        "train",
        "models/base",
        *tiny,
        "--data",
        corpus,
        "--out",
        "run",
        "--steps",
        "1000000",
        "--wandb",
        "p",
    ]
    private = [f"--env=WANDB_{name}_DIR={Path(name).absolute()}" for name in ("CACHE", "CONFIG", "DATA")]
    options = [
        "--env=WANDB_MODE=offline",
        "--env=WANDB_ERROR_REPORTING=false",
        *private,
        "--sbatch=--time=60",
    ]
    job_id = slurm.launch(*train, options=options)
    wait_until(lambda: any(file.stat().st_size for file in Path().glob("run/wandb/offline-*/*.wandb")), 300)
    assert kh("status", "run", "--json").rows[0]["state"] == "running"
    # That leaves less than the three minutes of notice, so Slurm itself signals every process of the job.
    slurm.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=4")
    fields = slurm.wait(job_id, "PENDING")
    assert (fields["JobState"], fields["Restarts"]) == ("PENDING", "1")
    (status,), log = kh("status", "run", "--json").rows, Path(f"slurm-{job_id}.out").read_text()
    assert status["state"] == "stopped" and f"Saved at step {status['step']} " in log and "crashed" not in log


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, job, wait_until):
    stand_in("time.sleep(600)")
    job_id = slurm.launch(*job)
    wait_until(lambda: len(list(Path().glob("starts.*"))) == 2)
    slurm.run("scancel", job_id)
    fields = slurm.wait(job_id)
    assert (fields["JobState"], fields["Restarts"]) == ("CANCELLED", "0")
    assert len(list(Path().glob("saved.*"))) == 2


def test_a_mistake_is_not_retried_though_it_crashes_a_peer(slurm, job):
    stand_in("if task: sys.exit(2)\ntime.sleep(1)\nos.kill(os.getpid(), signal.SIGKILL)")
    fields = slurm.wait(slurm.launch(*job))
    assert (fields["JobState"], fields["ExitCode"]) == ("FAILED", "2:0")
    assert starts() == [[job]] * 2


def test_an_array_with_a_task_killed_ends_with_the_table_of_a_plain_sweep(
    kh, slurm, corpus, tiny, wait_until
):
    Path("six.gin").write_text(
        """
Sweep.variants = {"BASE": ["models/base"], "KEY": ["models/key"]}
Sweep.grid = {"Decoding.beam": [2]}
Sweep.seeds = [0, 1, 2]
Sweep.keyphrases = "model"
Sweep.keyphrase_model = ["models/slot"]
Sweep.k = 2
"""
    )
    sweep = [
        "sweep",
        "six.gin",
        *tiny,
        "--gin",
        "Training.steps=30",
        "--gin",
        "Training.save_every=10",
        "--data",
        corpus,
        "--out",
    ]
    job_id = slurm.launch(*sweep, "array", options=["--parallel", "3", "--sbatch=--cpus-per-task=1"])
    log = Path(f"slurm-{job_id}_0.out")
    wait_until(
        lambda: log.exists() and re.search(r"\[(base|key)-[^]]*\]\n(.*\n)*?Training", log.read_text()), 400
    )
    slurm.run("scancel", "--signal=KILL", f"{job_id}_0")
    wait_until(lambda: not slurm.run("squeue", "--noheader", "--name=kh-jax").strip(), 600)
    assert "is finished" not in log.read_text()
    printed = "".join(file.read_text() for file in Path().glob("slurm-*.out"))
    table = kh(*sweep, "plain", "--jobs", 2).out
    assert "| KEY" in table and printed.count(table) == printed.count("| System") == 1
    assert Path("array/report.html").exists()
