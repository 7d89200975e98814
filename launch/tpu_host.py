"""The shell commands that the launcher runs on each Cloud TPU host, in its home folder.

The job is detached from SSH. It therefore survives a dropped connection, and is not limited to the 64 hosts
that gcloud connects to at a time. While it runs, the job locks two files:

- `lock`, on file descriptor 9, so that it is not started twice when gcloud retries a command after a failed
  connection.
- `busy`, on descriptor 8, which tells the watchdog that the host is in use. The watchdog is a script on each
  host that deletes the TPU when it is idle or past its deadline (see tpu_watchdog.py).
"""

import os
import re

from kh_jax.launch import bundle, shell
from kh_jax.launch.cloud import CloudJob
from kh_jax.launch.tpu_watchdog import WATCHDOG_FOLDER

ARCHIVE = "kh-jax.tar.gz"
# This file holds the values of `--env`, so that they are in no script or command line. Only the user can read
# it.
SECRETS = "kh-jax.secrets"
SCRIPT = "job.sh"
# This file holds a hash of the job's code, files, script and secrets, which identifies the job.
FINGERPRINT = "fingerprint"
RUNNING, EXPIRED = "running", "expired"

# Prints the fingerprint of the archive that a host received. gcloud can report success without copying
# anything.
RECEIVED = f"""\
test -e {SECRETS} && echo "kh-jax-host $(hostname) $(tar -xzOf {ARCHIVE} {FINGERPRINT})"
"""

# Installs the job. The TPU runtimes have Python 3.10, which is too old, so uv fetches a newer one.
INSTALL = f"""\
set -e
mkdir -p {WATCHDOG_FOLDER}
exec 8>>{WATCHDOG_FOLDER}/busy
flock -s 8
rm -rf kh-jax/job kh-jax/venv
mkdir -p kh-jax/job
chmod 600 {SECRETS}
tar -xzf {ARCHIVE} -C kh-jax/job
python3 -m pip install --quiet --user uv
python3 -m uv venv --quiet --python {bundle.PYTHON} kh-jax/venv
python3 -m uv pip install --quiet --python kh-jax/venv/bin/python \\
  --constraint kh-jax/job/{bundle.CONSTRAINTS} "./kh-jax/job/{bundle.WHEEL}[{bundle.extras("tpu")}]"
"""

# Prints each host's state. gcloud's exit status cannot tell the hosts apart, and is 0 even if it skipped a
# slice. Touching `seen` tells the watchdog that the launcher is still there.
STATUS = f"""\
mkdir -p kh-jax {WATCHDOG_FOLDER}
touch {WATCHDOG_FOLDER}/seen
if flock -n kh-jax/lock true; then
  state=$(cat kh-jax/status 2>/dev/null)
  if [ "$state" != 0 ] && [ -e {WATCHDOG_FOLDER}/expired ]; then state={EXPIRED}; fi
else
  state="{RUNNING} $(cat kh-jax/job/{FINGERPRINT})"
fi
echo "kh-jax-host $(hostname) ${{state:-idle}}"
"""

# Kills the job without a save. It is used only after a peer has failed, when saving is no longer possible.
KILL = """\
cd kh-jax || exit 0
flock -n lock true || kill -KILL -- "-$(cat pid)"
flock -w 60 lock true
"""

# Prints the output since the last call. It runs on every host, because JAX's process 0 need not be worker 0.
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


def set_limits(minutes: int, keep: bool) -> str:
    """Returns commands that set the watchdog's deadline, and whether it keeps an idle TPU.

    The deadline file is replaced atomically, so that the watchdog never reads half of it.
    """
    return f"""\
{"touch" if keep else "rm -f"} {WATCHDOG_FOLDER}/keep
echo $(($(date +%s) + 60 * {minutes})) >{WATCHDOG_FOLDER}/deadline.new
mv {WATCHDOG_FOLDER}/deadline.new {WATCHDOG_FOLDER}/deadline
"""


def start(minutes: int, keep: bool) -> str:
    """Returns commands that start the job in the background, unless it is already running."""
    return f"""\
cd kh-jax || exit
exec 9>lock
flock -n 9 || exit 0
exec 8>>{WATCHDOG_FOLDER}/busy
flock -s 8
rm -f status
{set_limits(minutes, keep)}setsid bash job/{SCRIPT} </dev/null >>stdout 2>>stderr &
echo $! >pid
echo $! >{WATCHDOG_FOLDER}/job
"""


def script(job: CloudJob) -> str:
    """Returns the content of `SCRIPT`, which runs the job and records its exit status."""
    cluster = "export KH_JAX_CLUSTER=auto\n" if job.hosts > 1 else ""
    return (
        f"{shell.HEADER}"
        "# Outlive a SIGTERM, to record how the job ended.\n"
        "trap : TERM\n"
        f"cd job/{bundle.FILES} || exit\n"
        f"{cluster}export PYTHONUNBUFFERED=1\n"
        f"""while IFS= read -r -d '' pair; do export "${{pair?}}"; done <../../../{SECRETS}\n"""
        f"{shell.join(['../../venv/bin/python', '-m', 'kh_jax', *job.command])} 8>&- 9>&-\n"
        "echo $? >../../status\n"
    )


def secrets(job: CloudJob) -> bytes:
    """Returns the content of `SECRETS`: NAME=VALUE pairs, each ended by a null byte."""
    return b"".join(os.fsencode(f"{name}={value}\0") for name, value in job.env.items())


def parse_states(output: str) -> list[str]:
    """Returns the state that each host printed. A host that did not answer has no entry.

    After `STATUS`, a state is "running FINGERPRINT", "expired", "idle" or an exit status.
    """
    return list(dict(re.findall(r"^kh-jax-host (\S+) (.+?)\r?$", output, re.MULTILINE)).values())
