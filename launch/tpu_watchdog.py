"""The script with which a Cloud TPU deletes itself, so that its bill ends without the launcher.

Cloud TPU has a run limit of its own only for flex-start, and a host that is shut down is still billed. So
every host runs this as its startup script, and deletes the queued resource as its service account. It does so
at the time limit, and once neither the job nor a launcher has shown any sign of life for a while.

The watchdog runs as root and the job as the SSH user. They meet in the files of one folder:

    alive       is locked while the watchdog runs
    busy        is locked while kh_jax is being installed, or the job runs
    seen        is touched at each of the launcher's polls
    deadline    is the time limit, in seconds since 1970
    keep        exists if --keep leaves an idle TPU alone until that limit
    job         is the job's process group
    expired     is made when the time limit has passed
"""

import math

from kh_jax.launch import shell
from kh_jax.launch.queued_resource import QueuedResource

SCRIPT = "watchdog.sh"
FOLDER = '"${KH_JAX_WATCHDOG:-/var/tmp/kh-jax}"'
IDLE_SECONDS = 15 * 60
# The first host of a large job waits for the others to be made, before any launcher can reach it.
FIRST_IDLE_SECONDS = 45 * 60
SECONDS_TO_SAVE = 180
POLL_SECONDS = 30.0
READY = "ready"


def _deleting(resource: QueuedResource, name: str) -> str:
    """A host's gcloud may be old, and have the command only in its alpha track."""
    words = shell.join([*resource.delete(name).words[1:], "--async"])
    return f"{{ gcloud {words} || gcloud alpha {words}; }}"


def script(resource: QueuedResource, hours: float) -> str:
    """It runs again after a reboot, and then finds its deadline in the folder."""
    return f"""{shell.HEADER}PATH=$PATH:/snap/bin
mkdir -p {FOLDER} && chmod 777 {FOLDER} && cd {FOLDER} || exit
umask 0
touch alive busy
[ -e deadline ] || echo $(($(date +%s) + {math.ceil(3600 * hours)})) >deadline
watch() {{
  flock 8
  idle_at=$(($(date +%s) + {FIRST_IDLE_SECONDS}))
  while now=$(date +%s) && [ -e deadline ]; do
    if rm seen 2>/dev/null || ! flock -n busy true; then idle_at=$((now + {IDLE_SECONDS})); fi
    if [ "$now" -ge "$(cat deadline)" ]; then
      touch expired
      flock -n busy true || kill -TERM -- "-$(cat job)"
      flock -w {SECONDS_TO_SAVE} busy true
      # The other hosts may still be saving, and a launcher should see why the job ended.
      sleep {4 * POLL_SECONDS:g}
      {_deleting(resource, resource.name)}
    elif [ "$now" -ge "$idle_at" ] && [ ! -e keep ]; then
      {_deleting(resource, resource.name)}
    fi
    sleep {POLL_SECONDS:g}
  done
}}
watch 8>>alive </dev/null >>log 2>&1 &
"""


def check(resource: QueuedResource) -> str:
    """A host's state is `READY` if the watchdog runs and may delete. To learn the second, it deletes a
    resource that no job can be named after, and sees whether that is refused as absent or as forbidden."""
    return f"""\
PATH=$PATH:/snap/bin
for _ in $(seq 10); do
  flock -n -E 7 {FOLDER}/alive true 2>/dev/null
  running=$(($? == 7))
  if ((running)); then break; fi
  sleep {POLL_SECONDS / 3:g}
done
answer=$({_deleting(resource, "kh-jax--permission-check")} 2>&1)
state=refused
if ((!running)); then
  echo "$(hostname): the startup script is not running." >&2
elif [[ $answer == *NOT_FOUND* ]]; then
  state={READY}
else
  echo "$(hostname): $answer" >&2
fi
echo "kh-jax-host $(hostname) $state"
"""
