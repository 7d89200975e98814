"""The shell commands that run on each Cloud TPU host, in the home folder.

The job is detached from SSH, so a dropped connection neither ends it nor starts it twice: gcloud repeats a
command whose connection fails, and reaches only 64 hosts at a time. The job holds `lock` while it runs.
"""

import hashlib
import re

from kh_jax.launch import bundle, shell
from kh_jax.launch.cloud import CloudJob

ARCHIVE = "kh-jax.tar.gz"
SCRIPT = "job.sh"
RUNNING = "running"

# The TPU runtimes have Python 3.10, which is too old, so uv fetches another.
INSTALL = f"""\
set -e
rm -rf kh-jax/job kh-jax/venv
mkdir -p kh-jax/job
tar -xzf {ARCHIVE} -C kh-jax/job
python3 -m pip install --quiet --user uv
python3 -m uv venv --quiet --python {bundle.PYTHON} kh-jax/venv
python3 -m uv pip install --quiet --python kh-jax/venv/bin/python \\
  --constraint kh-jax/job/{bundle.CONSTRAINTS} "./kh-jax/job/{bundle.WHEEL}[tpu]"
"""

START = f"""\
cd kh-jax || exit
exec 9>lock
flock -n 9 || exit 0
rm -f status
sha256sum <job/{SCRIPT} | cut -c 1-16 >fingerprint
setsid bash job/{SCRIPT} </dev/null >>stdout 2>>stderr &
echo $! >pid
"""

# gcloud's own exit status cannot tell the hosts apart, and is 0 when it skipped a slice.
STATUS = f"""\
mkdir -p kh-jax
if flock -n kh-jax/lock true; then
  state=$(cat kh-jax/status 2>/dev/null)
else
  state="{RUNNING} $(cat kh-jax/fingerprint)"
fi
echo "kh-jax-host $(hostname) ${{state:-idle}}"
"""

# Used only once a peer has gone, when the rest can no longer save.
KILL = """\
cd kh-jax || exit 0
flock -n lock true || kill -KILL -- "-$(cat pid)"
flock -w 60 lock true
"""

# JAX's process 0 need not be worker 0, so every host is asked.
NEW_OUTPUT = """\
cd kh-jax || exit 0
unsent() {
  touch "$1" "$1.sent"
  from=$(cat "$1.sent")
  to=$(wc -c <"$1")
  head -c "$to" "$1" | tail -c "+$((from + 1))"
  echo "$to" >"$1.sent"
}
unsent stdout
unsent stderr | sed "s/^/[$(hostname)] /" >&2
"""

ALL_OUTPUT = 'cat kh-jax/stderr kh-jax/stdout | sed "s/^/[$(hostname)] /"\n'


def script(job: CloudJob) -> str:
    cluster = {"KH_JAX_CLUSTER": "auto"} if job.hosts > 1 else {}
    variables = {**cluster, "PYTHONUNBUFFERED": "1", **job.env}
    words = ["env", *(f"{name}={value}" for name, value in variables.items())]
    words += ["../../venv/bin/python", "-m", "kh_jax", *job.command]
    return (
        f"{shell.HEADER}"
        "# Outlive a SIGTERM, to record how the job ended.\n"
        "trap : TERM\n"
        f"cd job/{bundle.FILES} || exit\n"
        f"{shell.join(words)} 9>&-\n"
        "echo $? >../../status\n"
    )


def running(job: CloudJob) -> str:
    """What `STATUS` says of a host that runs this job and no other."""
    return f"{RUNNING} {hashlib.sha256(script(job).encode()).hexdigest()[:16]}"


def states(output: str) -> list[str]:
    """One state per host that answered `STATUS`: running, "idle", or an exit status."""
    return list(dict(re.findall(r"^kh-jax-host (\S+) (.+?)\r?$", output, re.MULTILINE)).values())
