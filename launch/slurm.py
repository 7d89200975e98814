"""A Slurm batch job, one task per GPU, that saves before its time limit and queues itself again."""

import dataclasses
import logging
import re
import shutil
import sys
from collections.abc import Mapping, Sequence

from kh_jax.errors import UserError
from kh_jax.launch import shell
from kh_jax.launch.status import (
    FINISHED,
    INTERRUPTED,
    MISTAKE,
    MOST_FAULTS,
    SECONDS_AFTER_FAULT,
    START_AGAIN,
    UNAVAILABLE,
)

log = logging.getLogger(__name__)

SECONDS_TO_SAVE = 180
# What a task asks for, where the nodes have that much. Slurm's default is one processor, on which compiling
# and the input pipeline would starve the GPU.
_CPUS_PER_TASK, _MEGABYTES_PER_TASK = 8, 32 * 1024

_BODY = f"""\
unset KH_JAX_COORDINATOR KH_JAX_PROCESSES KH_JAX_PROCESS_ID
export KH_JAX_CLUSTER=slurm PYTHONUNBUFFERED=1
# Since Slurm 22.05, srun does not inherit this from sbatch.
if [ -n "$SLURM_CPUS_PER_TASK" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi
# One task of an array has the id of the whole, so it must be named by its index.
export KH_JAX_JOB=$SLURM_JOB_ID
if [ -n "$SLURM_ARRAY_JOB_ID" ]; then KH_JAX_JOB=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID; fi

# This shell gets SIGTERM when Slurm cancels or preempts the job. It stays while the tasks save, and
# leaves requeueing to Slurm.
ending=
trap 'ending=yes' TERM

# srun reports only the worst status, and a task that leaves over a mistake or a passing fault gets its
# peers killed. So that task tells this shell itself.
mistake=
trap 'mistake=yes' USR1
trap 'fault=yes' USR2
task='trap : TERM; "$@"; status=$?
if ((status == {MISTAKE})); then scancel --batch --signal=USR1 "$KH_JAX_JOB"; fi
if ((status == {UNAVAILABLE})); then scancel --batch --signal=USR2 "$KH_JAX_JOB"; fi
exit $status'

crashes=0
faults=0
while :; do
  fault=
  # The first task to exit must not end one that is still saving, nor leave it waiting for ever.
  srun --kill-on-bad-exit=0 --wait=60 bash -c "$task" kh-jax "${{job[@]}}"
  status=$?
  if [ -n "$mistake" ]; then exit {MISTAKE}; fi
  if [ -n "$ending" ]; then exit "$status"; fi
  case $status in
    {START_AGAIN})
      echo "kh-jax: saved; queueing the job again." >&2
      exec scontrol requeue "$KH_JAX_JOB"
      ;;
    # 143 is a SIGTERM with nothing saved: another try would run out of time too.
    {FINISHED} | {MISTAKE} | {INTERRUPTED} | 143) exit "$status" ;;
  esac
  if [ -n "$fault" ] && ((++faults <= {MOST_FAULTS})); then
    echo "kh-jax: passing fault $faults of at most {MOST_FAULTS}; starting again shortly." >&2
    sleep {SECONDS_AFTER_FAULT}
    if [ -n "$ending" ]; then exit "$status"; fi
    continue
  fi
  if ((++crashes > restarts)); then exit "$status"; fi
  echo "kh-jax: crashed with status $status; restart $crashes of $restarts." >&2
done
"""


def _node_sizes(gpus: int, partitions: list[str]) -> list[tuple[int, int]]:
    """The processors and megabytes of each kind of node that could run the job, as far as `sinfo` tells. It
    marks the default partition with a star."""
    if not shutil.which("sinfo"):
        return []
    listed = shell.Command(["sinfo", "--noheader", "--exact", "--format=%P %c %m %G"]).run(
        capture_output=True
    )
    return [
        (int(cpus), int(memory))
        for partition, cpus, memory, gres in re.findall(
            r"^(\S+) (\d+) (\d+) (.*)", listed.stdout, re.MULTILINE
        )
        if (partition.rstrip("*") in partitions if partitions else partition.endswith("*"))
        and sum(map(int, re.findall(r"gpu:(?:[^:,(]+:)?(\d+)(?=[,(]|$)", gres))) >= gpus
    ]


@dataclasses.dataclass(frozen=True)
class SlurmJob:
    command: Sequence[str]
    nodes: int = 1
    gpus_per_node: int | None = None
    restarts: int = 3
    sbatch: Sequence[str] = ()  # These come last, so they override the launcher's own options.
    parallel: int | None = None
    env: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.env and self._has_option("--export(?!=ALL)"):
            raise UserError(
                "--env reaches the job in sbatch's environment, which --sbatch=--export cuts off."
            )

    def _has_option(self, pattern: str) -> bool:
        return any(re.match(pattern, option) for option in self.sbatch)

    def _resources(self) -> list[str]:
        """Processors and memory that the smallest node can give, unless the user's options settle them."""
        if self._has_option("-n|--ntasks|--exclusive"):
            return []
        tasks = self.gpus_per_node or 1
        chosen = re.findall(r"^(?:-p|--partition=)(.+)", "\n".join(self.sbatch), re.MULTILINE)
        nodes = _node_sizes(self.gpus_per_node or 0, chosen[-1].split(",") if chosen else [])
        cpus = min([_CPUS_PER_TASK, *(max(1, cpus // tasks) for cpus, _ in nodes)])
        # A node keeps some of its memory for itself.
        megabytes = min([_MEGABYTES_PER_TASK * tasks, *(max(1, int(0.9 * memory)) for _, memory in nodes)])
        return [
            *([] if self._has_option("-c|--cpus-per") else [f"--cpus-per-task={cpus}"]),
            *([] if self._has_option("--mem(=|-per)") else [f"--mem={megabytes}M"]),
        ]

    def script(self) -> str:
        job = shell.join([sys.executable, "-m", "kh_jax", *self.command])
        return f"{shell.HEADER}job=({job})\nrestarts={self.restarts}\n{_BODY}"

    def submission(self) -> shell.Command:
        # JAX gives a task the GPU with its local rank, so all the node's GPUs must be visible to each
        # task. `--gpus-per-task` would hide the others.
        gpus = [f"--gpus-per-node={self.gpus_per_node}"] if self.gpus_per_node else []
        words = [
            "sbatch",
            "--parsable",
            "--job-name=kh-jax",
            f"--nodes={self.nodes}",
            f"--ntasks-per-node={self.gpus_per_node or 1}",
            *gpus,
            *self._resources(),
            *(["--export=ALL"] if self.env else []),
            *([f"--array=0-{self.parallel - 1}"] if self.parallel else []),
            "--requeue",
            "--open-mode=append",
            f"--signal=TERM@{SECONDS_TO_SAVE}",
            *self.sbatch,
        ]
        return shell.Command(words, stdin=self.script(), secrets=self.env)

    @property
    def devices(self) -> int | None:
        """Unknown if the user's own options may change their number."""
        if self._has_option("-[NnG]|--(nodes|ntasks|gpus|gres)"):
            return None
        return self.nodes * (self.gpus_per_node or 1)

    def describe(self) -> str:
        return f"{shell.HEADER}{shell.required_variables(self.env)}{self.submission()}"

    def launch(self) -> str:
        """Submits the job, and returns its id."""
        shell.require("sbatch", "Run this on the cluster's login node")
        job_id = self.submission().check().strip().partition(";")[0]
        log.info("Submitted. Follow it with `squeue --jobs %s`; stop it with `scancel %s`.", job_id, job_id)
        return job_id
