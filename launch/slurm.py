"""A Slurm batch job, one task per GPU, that saves before its time limit and queues itself again."""

import dataclasses
import logging
import sys
from collections.abc import Sequence

from kh_jax.launch import shell
from kh_jax.launch.status import FINISHED, INTERRUPTED, MISTAKE, START_AGAIN

log = logging.getLogger(__name__)

SECONDS_TO_SAVE = 180

_BODY = f"""\
unset KH_JAX_COORDINATOR KH_JAX_PROCESSES KH_JAX_PROCESS_ID
export KH_JAX_CLUSTER=slurm PYTHONUNBUFFERED=1
# Since Slurm 22.05, srun does not inherit this from sbatch.
if [ -n "$SLURM_CPUS_PER_TASK" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi

# This shell gets SIGTERM when Slurm cancels or preempts the job. It stays while the tasks save, and
# leaves requeueing to Slurm.
ending=
trap 'ending=yes' TERM

# srun reports only the worst status, and a task that leaves over a mistake gets its peers killed. So
# that task tells this shell itself.
mistake=
trap 'mistake=yes' USR1
task='trap : TERM; "$@"; status=$?
if ((status == {MISTAKE})); then scancel --batch --signal=USR1 "$SLURM_JOB_ID"; fi
exit $status'

for ((crashes = 0; ; crashes++)); do
  # The first task to exit must not end one that is still saving, nor leave it waiting for ever.
  srun --kill-on-bad-exit=0 --wait=60 bash -c "$task" kh-jax "${{job[@]}}"
  status=$?
  if [ -n "$mistake" ]; then exit {MISTAKE}; fi
  if [ -n "$ending" ]; then exit "$status"; fi
  case $status in
    {START_AGAIN})
      echo "kh-jax: saved; queueing the job again." >&2
      exec scontrol requeue "$SLURM_JOB_ID"
      ;;
    # 143 is a SIGTERM with nothing saved: another try would run out of time too.
    {FINISHED} | {MISTAKE} | {INTERRUPTED} | 143) exit "$status" ;;
  esac
  if ((crashes >= restarts)); then exit "$status"; fi
  echo "kh-jax: crashed with status $status; restart $((crashes + 1)) of $restarts." >&2
done
"""


@dataclasses.dataclass(frozen=True)
class SlurmJob:
    command: Sequence[str]
    nodes: int = 1
    gpus_per_node: int | None = None
    restarts: int = 3
    sbatch: Sequence[str] = ()  # These come last, so they override the launcher's own options.

    def script(self) -> str:
        job = shell.join([sys.executable, "-m", "kh_jax", *self.command])
        return f"{shell.HEADER}job=({job})\nrestarts={self.restarts}\n{_BODY}"

    def submission(self) -> shell.Command:
        # JAX gives a task the GPU with its local rank, so all the node's GPUs must be mask to each
        # task. `--gpus-per-task` would hide the others.
        gpus = [f"--gpus-per-node={self.gpus_per_node}"] if self.gpus_per_node else []
        words = [
            "sbatch",
            "--parsable",
            "--job-name=kh-jax",
            f"--nodes={self.nodes}",
            f"--ntasks-per-node={self.gpus_per_node or 1}",
            *gpus,
            "--requeue",
            "--open-mode=append",
            f"--signal=TERM@{SECONDS_TO_SAVE}",
            *self.sbatch,
        ]
        return shell.Command(words, stdin=self.script())

    def describe(self) -> str:
        return f"{shell.HEADER}{self.submission()}"

    def launch(self) -> str:
        """Submits the job, and returns its id."""
        shell.require("sbatch", "Run this on the cluster's login node")
        job_id = self.submission().check().strip().partition(";")[0]
        log.info("Submitted. Follow it with `squeue --jobs %s`; stop it with `scancel %s`.", job_id, job_id)
        return job_id
