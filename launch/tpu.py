"""Runs a job on Cloud TPU: requests slices, sends the code, polls the hosts, restarts, and deletes the TPU.

The job does not depend on the launcher staying alive. The same command attaches to a job that is still
running, and the hosts delete the TPU themselves if the launcher is gone (see tpu_watchdog.py).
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

from kh_jax.errors import USER_ERROR, TransientError, UserError
from kh_jax.launch import bundle, shell, tpu_host, tpu_watchdog
from kh_jax.launch.cloud import CloudJob
from kh_jax.launch.exit_status import CRASHED, FINISHED, OUT_OF_TIME, START_AGAIN, RestartPolicy, job_status
from kh_jax.launch.queued_resource import ABSENT, QueuedResource, require_gcloud

log = logging.getLogger(__name__)

POLL_SECONDS = 60.0
MAX_MISSED_POLLS = 8  # A host, or the Cloud TPU service, may fail to answer for this many poll intervals.
POLL_TIMEOUT_SECONDS = 180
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
        self._create_command = resource.create(job, [*startup, *gcloud])
        self._script, self._secrets = tpu_host.script(job), tpu_host.secrets(job)
        # A hash of the code, files, command and variables. The launcher attaches to a running job only if
        # that job has the same hash.
        self._fingerprint = job.bundle.digest(os.fsencode(self._script), self._secrets)
        # The state that `tpu_host.STATUS` reports for a host that is running this same job.
        self._running_state = f"{tpu_host.RUNNING} {self._fingerprint}"
        self._exists = False
        # Whether this launcher requested the resource, and has not yet started the job on it.
        self._is_unused = False
        self._seconds_left = 3600 * job.max_hours
        self._last_state = ""

    def describe(self) -> str:
        """Returns the commands that `launch` would run, as commented Bash for a person to read."""
        resource = self.resource
        packed = "\n  ".join([*self.job.bundle.names(), tpu_host.SCRIPT, tpu_host.FINGERPRINT])
        watchdog_steps = [
            ("Check that the TPU can delete itself.", resource.ssh(tpu_watchdog.check(resource)))
        ]
        steps = [
            ("Read the state, now and at every poll.", resource.list_command()),
            ("If it is absent, ask for it. Poll until it is ACTIVE.", self._create_command),
            ("Ask each host for its state, now and at every poll.", resource.ssh(tpu_host.STATUS)),
            *(watchdog_steps if self.watchdog else []),
            ("Unless the job is running there: copy, install and start.", resource.copy(tpu_host.ARCHIVE)),
            ("", resource.copy(tpu_host.SECRETS)),
            ("", resource.ssh(tpu_host.RECEIVED)),
            ("", resource.ssh(tpu_host.INSTALL)),
            ("", self._start_command(self._seconds_left)),
            (f"Poll every {POLL_SECONDS:g} seconds, and show new output.", resource.ssh(tpu_host.NEW_OUTPUT)),
            (
                f"When a host fails, end the rest. Start again after status {START_AGAIN}, and after a crash "
                f"up to {self.job.restarts} times.",
                resource.ssh(tpu_host.KILL),
            ),
            (
                "After a preemption or a lost host, delete the TPU and go back to the top."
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
        parts += [
            f"\n{shell.comment(reason)}\n{command}" if reason else str(command) for reason, command in steps
        ]
        return "\n".join(parts)

    def launch(self) -> int:
        """Runs the job, with restarts, and returns its final exit status."""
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
                self._release_or_report_resource()

    def _release_or_report_resource(self) -> None:
        """Deletes a resource that never got its job, and warns the user about any resource that remains.

        This runs however the launcher ends, including on an exception or a signal.
        """
        if self._is_unused and self._exists:
            with contextlib.suppress(UserError):
                self._last_state = ""  # This makes `_list_resources` ask once, without retries.
                if self._resource_state()[0] not in (ABSENT, "DELETING"):
                    self._delete()
        if self._exists:
            when_idle = (
                "" if self.keep else f" {tpu_watchdog.IDLE_SECONDS // 60} minutes after the job ends, or"
            )
            deletion_note = (
                f"It deletes itself{when_idle} at --max-hours."
                if self.watchdog
                else "Nothing else deletes it."
            )
            log.warning(
                "%s still exists, and is billed while it is active. %s Run this command again to carry on, "
                "or delete it now: %s",
                self.resource.name,
                deletion_note,
                self.resource.delete(),
            )

    def _start_command(self, seconds_left: float) -> shell.Command:
        return self.resource.ssh(tpu_host.start(*self._watchdog_limits(seconds_left)))

    def _watchdog_limits(self, seconds_left: float) -> tuple[int, bool]:
        """Returns the minutes until the watchdog's deadline, and whether it should keep an idle TPU.

        With --no-watchdog, the limits disable any watchdog that an earlier launch left on the hosts.
        """
        return (math.ceil(seconds_left / 60), self.keep) if self.watchdog else (10**8, True)

    def _pack(self, folder: Path) -> None:
        """Writes the archive, the secrets file and the watchdog's script into `folder`."""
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
        """Acquires the TPU and runs the job, repeatedly, until it ends or has no restarts or time left."""
        restarts = RestartPolicy(self.job.restarts)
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
                status = OUT_OF_TIME  # The watchdog deleted the TPU between two polls.
            self._seconds_left = deadline - time.monotonic()
            if status in (FINISHED, USER_ERROR, OUT_OF_TIME):
                return status
            if status != START_AGAIN and self._exists:
                # Hosts fail a moment before the service reports that they were preempted.
                time.sleep(POLL_SECONDS)
                status = START_AGAIN if self._preempted() else status
            if status == START_AGAIN:
                log.info("The job was interrupted. Starting it again.")
            elif not restarts.should_restart(status):
                return status

    def _acquire(self, folder: Path) -> None:
        """Requests the resource if necessary, and returns once it is ACTIVE."""
        was_queued = False
        # A failure or a deletion is an error only after this call has made or seen a pending request. Before
        # that, it is left over from an earlier attempt.
        while (report := self._resource_state())[0] != "ACTIVE":
            state, details = report
            if was_queued and _is_deleted(state, details):
                raise self._deleted_error()
            if state == "FAILED":
                self._delete()
                if was_queued:
                    raise UserError(
                        f"Cloud TPU could not provide {self.resource.name}: {json.dumps(details)}"
                    )
            elif state == "SUSPENDED":  # A suspended resource never resumes, so a new request is needed.
                self._delete()
                was_queued = False
            elif state == ABSENT:
                self._exists = self._is_unused = was_queued = True
                self._request(folder)
            else:
                was_queued |= state not in ("DELETING", "SUSPENDING")
                time.sleep(POLL_SECONDS)

    def _request(self, folder: Path) -> None:
        try:
            self._create_command.check(folder)
        except UserError:
            self._is_unused = False  # Another launcher may have created it first, so it must not be deleted.
            raise

    def _attempt(self, folder: Path, deadline: float) -> int:
        """Starts the job, or attaches to it if it is running, and polls until it stops. Returns its status.

        A preemption gives `START_AGAIN`.
        """
        started = peer_failed = False
        missing_since = None
        while not self._preempted():
            poll_time = time.monotonic()
            # Read the states before the output, so that the output of a host that has ended is complete.
            states = self._host_states()
            # A host is EXPIRED once its watchdog has stopped the job at --max-hours. Hosts that are still
            # running may be saving, so polling continues until they have stopped too.
            if tpu_host.EXPIRED in states and not any(state.startswith(tpu_host.RUNNING) for state in states):
                return OUT_OF_TIME
            if self._running_state in states and not started:
                started, self._is_unused = True, False
                self._ssh(tpu_host.set_limits(*self._watchdog_limits(deadline - time.monotonic())))
            hosts_missing = len(states) < self.job.hosts
            if started and not hosts_missing:
                _run_gcloud(self.resource.ssh(tpu_host.NEW_OUTPUT), timeout=POLL_TIMEOUT_SECONDS)
            if not hosts_missing:
                missing_since = None
            elif missing_since is None:
                missing_since = poll_time
            elif time.monotonic() - missing_since >= MAX_MISSED_POLLS * POLL_SECONDS:
                log.warning("Only %d of %d hosts answer.", len(states), self.job.hosts)
                self._delete()
                return CRASHED
            if not hosts_missing and not started:
                with self._heartbeat():
                    started = self._start(folder, deadline)
                if not started:
                    self._ssh(tpu_host.KILL)
                    return CRASHED
            elif not hosts_missing and tpu_host.EXPIRED not in states:
                # A host in the state "idle" has rebooted or was never started, which counts as a crash.
                ended = [state for state in states if not state.startswith(tpu_host.RUNNING)]
                statuses = [int(state) if state.isdecimal() else CRASHED for state in ended]
                if len(ended) == len(states):
                    return job_status(statuses)
                if peer_failed:
                    self._ssh(tpu_host.KILL)
                    return job_status(statuses or [CRASHED])
                peer_failed = any(statuses)  # The others get one more poll in which to finish saving.
            time.sleep(POLL_SECONDS)
        return START_AGAIN

    @contextlib.contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Polls the hosts in the background, to show the watchdog that the launcher is alive.

        Otherwise the watchdog could delete the TPU as idle during a long upload.
        """
        stop = threading.Event()

        def poll() -> None:
            while not stop.wait(tpu_watchdog.IDLE_SECONDS / 5):
                self._ssh(tpu_host.STATUS)

        threading.Thread(target=poll, daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def _start(self, folder: Path, deadline: float) -> bool:
        """Copies, installs and starts the job on every host, and returns whether that succeeded."""
        if self.watchdog and not self._check_watchdog():
            return False
        log.info("Installing on %d host(s), then starting the job.", self.job.hosts)
        # gcloud copies nothing if an ssh-agent is running without gcloud's key. So a failed copy is retried
        # without the agent.
        without_agent = {name: value for name, value in os.environ.items() if name != "SSH_AUTH_SOCK"}
        if not (self._copy(folder) or self._copy(folder, env=without_agent)):
            log.error("The job's files did not reach every host.")
            return False
        if _run_gcloud(self.resource.ssh(tpu_host.INSTALL), stdout=subprocess.DEVNULL).returncode:
            return False
        self._is_unused = False
        return not _run_gcloud(
            self._start_command(deadline - time.monotonic()), stdout=subprocess.DEVNULL
        ).returncode

    def _copy(self, folder: Path, **options: object) -> bool:
        """Copies the archive and the secrets, and returns whether every host received them."""
        for file in (tpu_host.ARCHIVE, tpu_host.SECRETS):
            _run_gcloud(self.resource.copy(file), stdout=subprocess.DEVNULL, cwd=folder, **options)
        return tpu_host.parse_states(self._ssh(tpu_host.RECEIVED)).count(self._fingerprint) == self.job.hosts

    def _check_watchdog(self) -> bool:
        """Returns whether any host answered the watchdog check.

        If some answered but none is able to delete the TPU, this deletes it and raises `UserError`.
        """
        answers = tpu_host.parse_states(self._ssh(tpu_watchdog.check(self.resource)))
        if answers and tpu_watchdog.READY not in answers:
            self._delete()
            raise UserError(
                f"{self.resource.name} could not delete itself if this launcher died, for the reason above, "
                "and has been deleted. If permission was denied, give its service account roles/tpu.admin. "
                "Or add --no-watchdog, and keep the launcher running."
            )
        return bool(answers)

    def _host_states(self) -> list[str]:
        states = tpu_host.parse_states(self._ssh(tpu_host.STATUS))
        if any(state.startswith(tpu_host.RUNNING) and state != self._running_state for state in states):
            self._exists = False  # The TPU belongs to another job, so do not delete it or offer to resume it.
            raise UserError(
                f"{self.resource.name} is running a different command, or other code, files or --env values "
                "than these. Choose another --name, or end that job with --delete."
            )
        return states

    def _ssh(self, script: str) -> str:
        return _run_gcloud(
            self.resource.ssh(script), stdout=subprocess.PIPE, timeout=POLL_TIMEOUT_SECONDS
        ).stdout

    def _preempted(self) -> bool:
        state, details = self._resource_state()
        if _is_deleted(state, details):
            raise self._deleted_error()
        return state != "ACTIVE"

    def _deleted_error(self) -> UserError:
        self._exists = False
        return UserError(
            f"Someone deleted {self.resource.name}, or it deleted itself once its job had ended or "
            "run out of time. Run this command again to resume the job."
        )

    def _resource_state(self) -> tuple[str, dict]:
        """Returns the queued resource's state, such as "ACTIVE" or `ABSENT`, and the service's details."""
        state, details = self.resource.parse_state(self._list_resources())
        if state != self._last_state:
            log.info("%s is %s.", self.resource.name, state)
        self._last_state, self._exists = state, state != ABSENT
        return state, details

    def _list_resources(self) -> str:
        """Returns gcloud's list of queued resources, and retries if the service does not answer."""
        command = self.resource.list_command()
        if not self._last_state:
            # If the very first call fails, the zone, project or login is wrong, and retrying will not help.
            return command.check()
        for _ in range(MAX_MISSED_POLLS + 1):
            result = _run_gcloud(command, stdout=subprocess.PIPE, timeout=POLL_TIMEOUT_SECONDS)
            if result.returncode == 0:
                return result.stdout
            time.sleep(POLL_SECONDS)
        raise TransientError("Cloud TPU does not answer.")

    def _delete(self) -> None:
        log.info("Deleting %s.", self.resource.name)
        self.resource.delete().check()
        self._exists = self._is_unused = False


def _is_deleted(state: str, details: dict) -> bool:
    """Returns whether the resource was deleted, as opposed to preempted.

    Both can suspend it, but a preemption is initiated by the service and a deletion by a user.
    """
    if state in ("SUSPENDING", "SUSPENDED"):
        return details.get("stateInitiator") == "USER"
    return state in (ABSENT, "DELETING")


def _run_gcloud(command: shell.Command, **options: object) -> subprocess.CompletedProcess[str]:
    """Runs gcloud, and forwards its stderr without the progress lines that it prints for every host.

    A timeout is returned as a failed command with no output.
    """
    try:
        result = command.run(stderr=subprocess.PIPE, **options)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command.words, CRASHED, "", "")
    sys.stderr.write(_GCLOUD_PROGRESS.sub("", result.stderr))
    return result
