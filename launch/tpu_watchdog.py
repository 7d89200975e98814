"""The script with which a Cloud TPU deletes itself, so that billing stops even if the launcher has died.

Cloud TPU offers a time limit only for flex-start requests, and a host that is shut down is still billed. So
every host runs this watchdog as its startup script, and it deletes the queued resource with the host's
service account. It does so at the time limit, or once `IDLE_SECONDS` have passed with no job running and no
poll from the launcher.

The watchdog runs as root and the job as the SSH user. They share these files in `WATCHDOG_FOLDER`:

    alive       is locked while the watchdog runs
    busy        is locked while kh_jax is being installed, or the job runs
    seen        is touched at each of the launcher's polls
    deadline    holds the time limit, in seconds since 1970
    keep        exists with --keep, and stops an idle TPU from being deleted before the deadline
    job         holds the id of the job's process group
    expired     is created when the time limit has passed
"""

import math

from kh_jax.launch import shell
from kh_jax.launch.queued_resource import QueuedResource

SCRIPT = "watchdog.sh"
WATCHDOG_FOLDER = '"${KH_JAX_WATCHDOG:-/var/tmp/kh-jax}"'
IDLE_SECONDS = 15 * 60
# The first idle limit is longer, because a launcher cannot reach any host of a large job until all have been
# created.
FIRST_IDLE_SECONDS = 45 * 60
SECONDS_TO_SAVE = 180
POLL_SECONDS = 30.0
READY = "ready"


def _delete_command(resource: QueuedResource, name: str) -> str:
    """Returns Bash that deletes the resource `name`. It falls back to `gcloud alpha`, for an old gcloud."""
    words = shell.join([*resource.delete(name).words[1:], "--async"])
    return f"{{ gcloud {words} || gcloud alpha {words}; }}"


def script(resource: QueuedResource, hours: float) -> str:
    """Returns the startup script. After a reboot it runs again, and keeps the deadline that it stored."""
    return f"""{shell.HEADER}PATH=$PATH:/snap/bin
mkdir -p {WATCHDOG_FOLDER} && chmod 777 {WATCHDOG_FOLDER} && cd {WATCHDOG_FOLDER} || exit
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
      {_delete_command(resource, resource.name)}
    elif [ "$now" -ge "$idle_at" ] && [ ! -e keep ]; then
      {_delete_command(resource, resource.name)}
    fi
    sleep {POLL_SECONDS:g}
  done
}}
watch 8>>alive </dev/null >>log 2>&1 &
"""


def check(resource: QueuedResource) -> str:
    """Returns commands that print the state `READY` if the watchdog is running and may delete the TPU.

    To test the permission, they try to delete a resource whose name no job can have. The answer NOT_FOUND
    shows that deleting is allowed.
    """
    return f"""\
PATH=$PATH:/snap/bin
for _ in $(seq 10); do
  flock -n -E 7 {WATCHDOG_FOLDER}/alive true 2>/dev/null
  running=$(($? == 7))
  if ((running)); then break; fi
  sleep {POLL_SECONDS / 3:g}
done
answer=$({_delete_command(resource, "kh-jax--permission-check")} 2>&1)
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
