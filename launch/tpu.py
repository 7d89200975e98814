"""Sees a job through on Cloud TPU: asks for slices, ships the code, watches, restarts, and deletes.

The hosts delete the TPU themselves if this launcher is gone: see tpu_watchdog.py.
"""

import contextlib
import json
import logging
import math
import os
import re
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from kh_jax.errors import TransientError, UserError
from kh_jax.launch import bundle, shell, tpu_host, tpu_watchdog
from kh_jax.launch.cloud import CloudJob
from kh_jax.launch.queued_resource import ABSENT, QueuedResource, require_gcloud
from kh_jax.launch.status import CRASHED, FINISHED, MISTAKE, OUT_OF_TIME, START_AGAIN, Restarts, job_status

log = logging.getLogger(__name__)

POLL_SECONDS = 60.0
PATIENCE = 8  # A host, or the service, may stay silent for the time of this many polls.
LONGEST_POLL_SECONDS = 180
_GCLOUD_PROGRESS = re.compile(r"^(SSH: Attempting|Using ssh batch size|Completed execution in).*\n", re.M)


class TpuLauncher:
    def __init__(
        self,
        job: CloudJob,
        resource: QueuedResource,
        *,
        gcloud: Sequence[str] = (),
        keep: bool = False,
        watchdog: bool = True,
    ) -> None:
        if not job.machines.is_tpu:
            raise UserError("Cloud TPU has no GPUs. Use `launch gke` or `launch slurm` for them.")
        if not job.machines.runtime:
            raise UserError(f"Only GKE offers {job.machines.accelerator_type}. Use `launch gke`.")
        if watchdog and any(re.match("--metadata(-from-file|.*startup-script)", option) for option in gcloud):
            raise UserError(
                "That --gcloud option would replace the startup script with which the TPU deletes itself. "
                "Leave it out, or add --no-watchdog."
            )
        self.job, self.resource, self.keep, self.watchdog = job, resource, keep, watchdog
        startup = [f"--metadata-from-file=startup-script={tpu_watchdog.SCRIPT}"] if watchdog else []
        self._create = resource.create(job, [*startup, *gcloud])
        self._script, self._secrets = tpu_host.script(job), tpu_host.secrets(job)
        self._fingerprint = job.bundle.digest(os.fsencode(self._script), self._secrets)
        self._exists = False
        # Whether this launcher asked for the resource, and has not yet started the job on it.
        self._is_unused = False
        self._seconds_left = 3600 * job.max_hours
        self._last_state = ""

    def describe(self) -> str:
        resource = self.resource
        packed = "\n  ".join([*self.job.bundle.names(), tpu_host.SCRIPT, tpu_host.FINGERPRINT])
        watching = [("Check that the TPU can delete itself.", resource.ssh(tpu_watchdog.check(resource)))]
        steps = [
            ("Read the state, now and at every poll.", resource.listing()),
            ("If it is absent, ask for it. Poll until it is ACTIVE.", self._create),
            ("Ask each host for its state, now and at every poll.", resource.ssh(tpu_host.STATUS)),
            *(watching if self.watchdog else []),
            ("Unless the job is running there: copy, install and start.", resource.copy(tpu_host.ARCHIVE)),
            ("", resource.copy(tpu_host.SECRETS)),
            ("", resource.ssh(tpu_host.RECEIVED)),
            ("", resource.ssh(tpu_host.INSTALL)),
            ("", self._starting(self._seconds_left)),
            (f"Poll every {POLL_SECONDS:g} seconds, and show new output.", resource.ssh(tpu_host.NEW_OUTPUT)),
            (
                f"When a host fails, end the rest. Start again after status {START_AGAIN}, and after a crash "
                f"up to {self.job.restarts} times.",
                resource.ssh(tpu_host.KILL),
            ),
            (
                "After a preemption or a lost host, delete it and go back to the top."
                + ("" if self.keep else " Delete it at the end too."),
                resource.delete(),
            ),
        ]
        parts = [
            shell.HEADER
            + shell.comment("For reading: the launcher waits between these commands, and repeats them."),
            shell.comment(f"Pack {tpu_host.ARCHIVE} in a temporary folder, from:\n  {packed}"),
            shell.comment(
                f"{tpu_host.SECRETS} has mode 600, and holds: {', '.join(self.job.env) or 'nothing'}."
            ),
            shell.comment(f"{tpu_host.SCRIPT} is:\n\n{self._script}"),
        ]
        if self.watchdog:
            watchdog = tpu_watchdog.script(resource, self.job.max_hours)
            parts.append(shell.comment(f"{tpu_watchdog.SCRIPT} is:\n\n{watchdog}"))
        for reason, command in steps:
            parts.append(f"\n{shell.comment(reason)}\n{command}" if reason else str(command))
        return "\n".join(parts)

    def launch(self) -> int:
        """Returns the job's exit status once it has ended for good."""
        require_gcloud()
        with self.job.bundle.staged() as folder:
            self._pack(folder)
            try:
                status = self._supervise(folder)
                self._is_unused = False  # With --keep, a TPU stays even if the job could not be installed.
                if status == OUT_OF_TIME:
                    log.error(
                        "The job reached --max-hours, and was stopped. Run this command again to resume it."
                    )
                if self._exists and (status == OUT_OF_TIME or not self.keep):
                    self._delete()
                return status
            finally:
                self._account_for_resource()

    def _account_for_resource(self) -> None:
        """However the launcher ends, a request that runs no job is withdrawn, and anything else is named."""
        if self._is_unused and self._exists:
            with contextlib.suppress(UserError):
                self._last_state = ""  # So the service is asked once, with no waiting.
                if self._state()[0] not in (ABSENT, "DELETING"):
                    self._delete()
        if self._exists:
            idle = "" if self.keep else f" {tpu_watchdog.IDLE_SECONDS // 60} minutes after the job ends, or"
            ending = (
                f"It deletes itself{idle} at --max-hours." if self.watchdog else "Nothing else deletes it."
            )
            log.warning(
                "%s still exists, and is billed while it is active. %s Run this command again to carry on, "
                "or delete it now: %s",
                self.resource.name,
                ending,
                self.resource.delete(),
            )

    @property
    def _running(self) -> str:
        """What `STATUS` says of a host that runs this very job."""
        return f"{tpu_host.RUNNING} {self._fingerprint}"

    def _starting(self, seconds_left: float) -> shell.Command:
        return self.resource.ssh(tpu_host.start(*self._limits(seconds_left)))

    def _limits(self, seconds_left: float) -> tuple[int, bool]:
        """The watchdog's minutes, and whether it keeps an idle TPU. An earlier launch may have left one."""
        return (math.ceil(seconds_left / 60), self.keep) if self.watchdog else (10**8, True)

    def _pack(self, folder: Path) -> None:
        (folder / tpu_host.SCRIPT).write_bytes(os.fsencode(self._script))
        (folder / tpu_host.FINGERPRINT).write_text(self._fingerprint)
        (folder / tpu_watchdog.SCRIPT).write_text(tpu_watchdog.script(self.resource, self.job.max_hours))
        (folder / tpu_host.SECRETS).touch(0o600)  # scp keeps the mode.
        (folder / tpu_host.SECRETS).write_bytes(self._secrets)
        with tarfile.open(folder / tpu_host.ARCHIVE, "w:gz") as archive:
            for name in (
                tpu_host.FINGERPRINT,
                bundle.WHEEL,
                bundle.CONSTRAINTS,
                bundle.FILES,
                tpu_host.SCRIPT,
            ):
                archive.add(folder / name, name)

    def _supervise(self, folder: Path) -> int:
        restarts = Restarts(self.job.restarts)
        while True:
            if self.watchdog and self._seconds_left <= 0:
                return OUT_OF_TIME
            self._acquire(folder)  # Time in the queue is not billed, and does not count.
            deadline = time.monotonic() + self._seconds_left
            try:
                status = self._attempt(folder, deadline)
            except UserError:
                if self._exists or not self.watchdog or time.monotonic() < deadline:
                    raise
                status = OUT_OF_TIME  # It deleted itself between two polls.
            self._seconds_left = deadline - time.monotonic()
            if status in (FINISHED, MISTAKE, OUT_OF_TIME):
                return status
            if status != START_AGAIN and self._exists:
                # Hosts fail a moment before the service reports that they were preempted.
                time.sleep(POLL_SECONDS)
                status = START_AGAIN if self._preempted() else status
            if status == START_AGAIN:
                log.info("The job was interrupted. Starting it again.")
                continue
            if not restarts.allow(status):
                return status

    def _acquire(self, folder: Path) -> None:
        """Returns once the resource is ACTIVE."""
        waited = False
        while (state := self._state())[0] != "ACTIVE":
            name, details = state
            if waited and _deleted(name, details):
                raise self._deleted_by_user()
            if name == "FAILED":
                self._delete()
                if waited:
                    raise UserError(
                        f"Cloud TPU could not provide {self.resource.name}: {json.dumps(details)}"
                    )
            elif name == "SUSPENDED":  # This is for good: only a new request gets hosts again.
                self._delete()
                waited = False
            elif name == ABSENT:
                self._exists = self._is_unused = waited = True
                self._request(folder)
            else:
                waited |= name not in ("DELETING", "SUSPENDING")
                time.sleep(POLL_SECONDS)

    def _request(self, folder: Path) -> None:
        try:
            self._create.check(folder)
        except UserError:
            self._is_unused = False  # Another launcher may have been first.
            raise

    def _attempt(self, folder: Path, deadline: float) -> int:
        """Starts the job, or joins it if it is running, and watches it until any host stops."""
        started = failing = False
        silent_since = None
        while not self._preempted():
            asked = time.monotonic()
            # States come first: the output fetched after them then holds a host's last words.
            states = self._host_states()
            if tpu_host.EXPIRED in states and not any(state.startswith(tpu_host.RUNNING) for state in states):
                return OUT_OF_TIME
            if self._running in states and not started:
                started, self._is_unused = True, False
                self._ssh(tpu_host.limits(*self._limits(deadline - time.monotonic())))
            silent = len(states) < self.job.hosts
            if started and not silent:
                self._show_output()
            if (
                silent
                and silent_since is not None
                and time.monotonic() - silent_since >= PATIENCE * POLL_SECONDS
            ):
                log.warning("Only %d of %d hosts answer.", len(states), self.job.hosts)
                self._delete()
                return CRASHED
            silent_since = (asked if silent_since is None else silent_since) if silent else None
            if not silent and not started:
                with self._showing_life():
                    is_started = self._start(folder, deadline)
                if not is_started:
                    self._ssh(tpu_host.KILL)
                    return CRASHED
                started = True
            elif not silent and tpu_host.EXPIRED not in states:
                # An idle host has rebooted, or was never started.
                ended = [state for state in states if not state.startswith(tpu_host.RUNNING)]
                statuses = [int(state) if state.isdecimal() else CRASHED for state in ended]
                if len(ended) == len(states):
                    return job_status(statuses)
                if failing:
                    self._ssh(tpu_host.KILL)
                    return job_status(statuses or [CRASHED])
                failing = any(statuses)  # The others get one more poll in which to finish saving.
            time.sleep(POLL_SECONDS)
        return START_AGAIN

    @contextlib.contextmanager
    def _showing_life(self) -> Iterator[None]:
        """A large upload can outlast the time after which the watchdog takes the TPU for abandoned."""
        done = threading.Event()

        def poll() -> None:
            while not done.wait(tpu_watchdog.IDLE_SECONDS / 5):
                self._ssh(tpu_host.STATUS)

        threading.Thread(target=poll, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _start(self, folder: Path, deadline: float) -> bool:
        if self.watchdog and not self._check_watchdog():
            return False
        log.info("Installing on %d host(s), then starting the job.", self.job.hosts)
        # gcloud copies nothing if an ssh-agent runs without its key. It then works without the agent.
        without_agent = {name: value for name, value in os.environ.items() if name != "SSH_AUTH_SOCK"}
        if not (self._copy(folder) or self._copy(folder, env=without_agent)):
            log.error("The job's files did not reach every host.")
            return False
        if _run(self.resource.ssh(tpu_host.INSTALL), stdout=subprocess.DEVNULL).returncode:
            return False
        self._is_unused = False
        return not _run(self._starting(deadline - time.monotonic()), stdout=subprocess.DEVNULL).returncode

    def _copy(self, folder: Path, **options: object) -> bool:
        for file in (tpu_host.ARCHIVE, tpu_host.SECRETS):
            _run(self.resource.copy(file), stdout=subprocess.DEVNULL, cwd=folder, **options)
        return tpu_host.states(self._ssh(tpu_host.RECEIVED)).count(self._fingerprint) == self.job.hosts

    def _check_watchdog(self) -> bool:
        """False if no host answered. One host that can delete the TPU is enough."""
        answers = tpu_host.states(self._ssh(tpu_watchdog.check(self.resource)))
        if answers and tpu_watchdog.READY not in answers:
            self._delete()
            raise UserError(
                f"{self.resource.name} could not delete itself if this launcher died, for the reason above, "
                "and has been deleted. If permission was denied, give its service account roles/tpu.admin. "
                "Or add --no-watchdog, and keep the launcher running."
            )
        return bool(answers)

    def _host_states(self) -> list[str]:
        states = tpu_host.states(self._ssh(tpu_host.STATUS))
        if any(state.startswith(tpu_host.RUNNING) and state != self._running for state in states):
            self._exists = False  # It is not this command's to carry on with.
            raise UserError(
                f"{self.resource.name} is running a different command, or other code, files or --env values "
                "than these. Choose another --name, or end that job with --delete."
            )
        return states

    def _show_output(self) -> None:
        _run(self.resource.ssh(tpu_host.NEW_OUTPUT), timeout=LONGEST_POLL_SECONDS)

    def _ssh(self, script: str) -> str:
        return _run(self.resource.ssh(script), stdout=subprocess.PIPE, timeout=LONGEST_POLL_SECONDS).stdout

    def _preempted(self) -> bool:
        name, details = self._state()
        if _deleted(name, details):
            raise self._deleted_by_user()
        return name != "ACTIVE"

    def _deleted_by_user(self) -> UserError:
        self._exists = False
        return UserError(
            f"Someone deleted {self.resource.name}, or it deleted itself once its job had ended or "
            "run out of time. Run this command again to resume the job."
        )

    def _state(self) -> tuple[str, dict]:
        listing = self.resource.listing()
        # A failure of the very first call is a wrong zone, project or login, and waiting will not mend it.
        for _ in range(PATIENCE + 1 if self._last_state else 0):
            if (
                result := _run(listing, stdout=subprocess.PIPE, timeout=LONGEST_POLL_SECONDS)
            ).returncode == 0:
                output = result.stdout
                break
            time.sleep(POLL_SECONDS)
        else:
            if self._last_state:
                raise TransientError("Cloud TPU does not answer.")
            output = listing.check()
        name, details = self.resource.state(output)
        if name != self._last_state:
            log.info("%s is %s.", self.resource.name, name)
        self._last_state, self._exists = name, name != ABSENT
        return name, details

    def _delete(self) -> None:
        log.info("Deleting %s.", self.resource.name)
        self.resource.delete().check()
        self._exists = self._is_unused = False


def _deleted(state: str, details: dict) -> bool:
    """A preemption suspends a resource too, but the service initiates that."""
    if state in ("SUSPENDING", "SUSPENDED"):
        return details.get("stateInitiator") == "USER"
    return state in (ABSENT, "DELETING")


def _run(command: shell.Command, **options: object) -> subprocess.CompletedProcess[str]:
    """Runs gcloud, and passes on its messages and the hosts', less a line of progress per host and poll."""
    try:
        result = command.run(stderr=subprocess.PIPE, **options)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command.words, CRASHED, "", "")
    sys.stderr.write(_GCLOUD_PROGRESS.sub("", result.stderr))
    return result
