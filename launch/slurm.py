"""Launches a Slurm batch job, with one task per GPU, that saves and requeues itself at its time limit."""

import dataclasses
import logging
import re
import shutil
import sys
from collections.abc import Mapping, Sequence

from kh_jax.errors import MAX_TRANSIENT_ERRORS, UNAVAILABLE, USER_ERROR, UserError
from kh_jax.launch import shell
from kh_jax.launch.exit_status import FINISHED, INTERRUPTED, RETRY_DELAY_SECONDS, START_AGAIN

log = logging.getLogger(__name__)

SECONDS_TO_SAVE = 180
# The CPUs and memory that a task requests, if the nodes have that much. Slurm's default is one CPU, on which
# compilation and the input pipeline would starve the GPU.
_CPUS_PER_TASK, _MEGABYTES_PER_TASK = 8, 32 * 1024

# A "task" is one process of `srun`, except where the script speaks of a job array, whose jobs Slurm also
# calls tasks.
_SCRIPT_BODY = f"""\
unset KH_JAX_COORDINATOR KH_JAX_PROCESSES KH_JAX_PROCESS_ID
export KH_JAX_CLUSTER=slurm PYTHONUNBUFFERED=1
# Since Slurm 22.05, srun does not inherit this from sbatch.
if [ -n "$SLURM_CPUS_PER_TASK" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi
# One task of a job array has the same job id as the whole array, so tasks are named by array id and index.
export KH_JAX_JOB=$SLURM_JOB_ID
if [ -n "$SLURM_ARRAY_JOB_ID" ]; then KH_JAX_JOB=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID; fi

# This shell gets SIGTERM when Slurm cancels or preempts the job. It keeps running while the tasks save, and
# leaves any requeueing to Slurm.
terminated=
trap 'terminated=yes' TERM

# srun reports only the highest status, and a task that exits with a user error or a transient error gets its
# peers killed, which hides its own status. So that task signals this shell directly.
user_error=
trap 'user_error=yes' USR1
trap 'transient_error=yes' USR2
task='trap : TERM; "$@"; status=$?
if ((status == {USER_ERROR})); then scancel --batch --signal=USR1 "$KH_JAX_JOB"; fi
if ((status == {UNAVAILABLE})); then scancel --batch --signal=USR2 "$KH_JAX_JOB"; fi
exit $status'

crashes=0
retries=0
while :; do
  transient_error=
  # The first task to exit must not end one that is still saving, nor leave it waiting for ever.
  srun --kill-on-bad-exit=0 --wait=60 bash -c "$task" kh-jax "${{job[@]}}"
  status=$?
  if [ -n "$user_error" ]; then exit {USER_ERROR}; fi
  if [ -n "$terminated" ]; then exit "$status"; fi
  case $status in
    {START_AGAIN})
      echo "kh-jax: saved; queueing the job again." >&2
      exec scontrol requeue "$KH_JAX_JOB"
      ;;
    # 143 means SIGTERM with nothing saved. Another attempt would run out of time too.
    {FINISHED} | {USER_ERROR} | {INTERRUPTED} | 143) exit "$status" ;;
  esac
  if [ -n "$transient_error" ] && ((++retries <= {MAX_TRANSIENT_ERRORS})); then
    echo "kh-jax: transient error $retries of at most {MAX_TRANSIENT_ERRORS}; starting again shortly." >&2
    sleep {RETRY_DELAY_SECONDS}
    if [ -n "$terminated" ]; then exit "$status"; fi
    continue
  fi
  if ((++crashes > restarts)); then exit "$status"; fi
  echo "kh-jax: crashed with status $status; restart $crashes of $restarts." >&2
done
"""


def _node_sizes(gpus: int, partitions: list[str]) -> list[tuple[int, int]]:
    """Returns the CPUs and megabytes of each kind of node that has at least `gpus` GPUs, according to
    `sinfo`.

    Only nodes in `partitions` count or, if that is empty, nodes in the default partition, which `sinfo` marks
    with a star.
    """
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

    def _resource_options(self) -> list[str]:
        """Returns sbatch options for CPUs and memory that fit the smallest node, unless the user set them."""
        if self._has_option("-n|--ntasks|--exclusive"):
            return []
        tasks = self.gpus_per_node or 1
        partition_options = re.findall(r"^(?:-p|--partition=)(.+)", "\n".join(self.sbatch), re.MULTILINE)
        nodes = _node_sizes(
            self.gpus_per_node or 0, partition_options[-1].split(",") if partition_options else []
        )
        cpus = min([_CPUS_PER_TASK, *(max(1, cpus // tasks) for cpus, _ in nodes)])
        # A node keeps some of its memory for itself.
        megabytes = min([_MEGABYTES_PER_TASK * tasks, *(max(1, int(0.9 * memory)) for _, memory in nodes)])
        return [
            *([] if self._has_option("-c|--cpus-per") else [f"--cpus-per-task={cpus}"]),
            *([] if self._has_option("--mem(=|-per)") else [f"--mem={megabytes}M"]),
        ]

    def script(self) -> str:
        job = shell.join([sys.executable, "-m", "kh_jax", *self.command])
        return f"{shell.HEADER}job=({job})\nrestarts={self.restarts}\n{_SCRIPT_BODY}"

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
            *self._resource_options(),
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
        """The number of devices in the job, or None if the user's sbatch options may change it."""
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
