"""The shell commands that run on each Cloud TPU host, in the home folder.

The job is detached from SSH, so a dropped connection neither ends it nor starts it twice: gcloud repeats a
command whose connection fails, and reaches only 64 hosts at a time. The job holds `lock` while it runs.
"""

import os
import re

from kh_jax.launch import bundle, shell
from kh_jax.launch.cloud import CloudJob
from kh_jax.launch.tpu_watchdog import FOLDER

ARCHIVE = "kh-jax.tar.gz"
# The values of `--env`. They are in no script and on no command line, and only the user can read this file.
SECRETS = "kh-jax.secrets"
SCRIPT = "job.sh"
FINGERPRINT = "fingerprint"
RUNNING, EXPIRED = "running", "expired"

# gcloud can copy nothing and still report success, so each host says what it has.
RECEIVED = f"""\
test -e {SECRETS} && echo "kh-jax-host $(hostname) $(tar -xzOf {ARCHIVE} {FINGERPRINT})"
"""

# The TPU runtimes have Python 3.10, which is too old, so uv fetches another.
INSTALL = f"""\
set -e
mkdir -p {FOLDER}
exec 8>>{FOLDER}/busy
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

# gcloud's own exit status cannot tell the hosts apart, and is 0 when it skipped a slice.
STATUS = f"""\
mkdir -p kh-jax {FOLDER}
touch {FOLDER}/seen
if flock -n kh-jax/lock true; then
  state=$(cat kh-jax/status 2>/dev/null)
  if [ "$state" != 0 ] && [ -e {FOLDER}/expired ]; then state={EXPIRED}; fi
else
  state="{RUNNING} $(cat kh-jax/job/{FINGERPRINT})"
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


def limits(minutes: int, keep: bool) -> str:
    """Tells the watchdog how many minutes the job has left. It must never read a half-written deadline."""
    return f"""\
{"touch" if keep else "rm -f"} {FOLDER}/keep
echo $(($(date +%s) + 60 * {minutes})) >{FOLDER}/deadline.new
mv {FOLDER}/deadline.new {FOLDER}/deadline
"""


def start(minutes: int, keep: bool) -> str:
    return f"""\
cd kh-jax || exit
exec 9>lock
flock -n 9 || exit 0
exec 8>>{FOLDER}/busy
flock -s 8
rm -f status
{limits(minutes, keep)}setsid bash job/{SCRIPT} </dev/null >>stdout 2>>stderr &
echo $! >pid
echo $! >{FOLDER}/job
"""


def script(job: CloudJob) -> str:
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
    """The content of `SECRETS`."""
    return b"".join(os.fsencode(f"{name}={value}\0") for name, value in job.env.items())


def states(output: str) -> list[str]:
    """What each host that answered has said. For `STATUS`: running, expired, "idle", or an exit status."""
    return list(dict(re.findall(r"^kh-jax-host (\S+) (.+?)\r?$", output, re.MULTILINE)).values())
