"""Sees a job through on Cloud TPU: asks for slices, ships the code, watches, restarts, and deletes."""

import json
import logging
import re
import subprocess
import sys
import tarfile
import time
from collections.abc import Sequence
from pathlib import Path

from kh_jax.errors import PassingFault, UserError
from kh_jax.launch import bundle, shell, tpu_host
from kh_jax.launch.cloud import CloudJob
from kh_jax.launch.queued_resource import ABSENT, QueuedResource, require_gcloud
from kh_jax.launch.status import CRASHED, FINISHED, MISTAKE, START_AGAIN, Restarts, job_status

log = logging.getLogger(__name__)

POLL_SECONDS = 60.0
PATIENCE = 8  # A host, or the service, may stay silent for the time of this many polls.
LONGEST_POLL_SECONDS = 180
_GCLOUD_PROGRESS = re.compile(r"^(SSH: Attempting|Using ssh batch size|Completed execution in).*\n", re.M)


class TpuLauncher:
    def __init__(
        self, job: CloudJob, resource: QueuedResource, *, gcloud: Sequence[str] = (), keep: bool = False
    ) -> None:
        if not job.machines.is_tpu:
            raise UserError("Cloud TPU has no GPUs. Use `launch gke` or `launch slurm` for them.")
        if not job.machines.runtime:
            raise UserError(f"Only GKE offers {job.machines.accelerator_type}. Use `launch gke`.")
        self.job, self.resource, self.keep = job, resource, keep
        self._create = resource.create(job, gcloud)
        self._exists = False
        self._last_state = ""

    def describe(self) -> str:
        resource = self.resource
        packed = ", ".join([*bundle.contents(self.job.include), tpu_host.SCRIPT])
        steps = [
            ("Read the state, now and at every poll.", resource.listing()),
            ("If it is absent, ask for it. Poll until it is ACTIVE.", self._create),
            ("Ask each host for its state, now and at every poll.", resource.ssh(tpu_host.STATUS)),
            ("Unless the job is running there: copy, install and start.", resource.copy(tpu_host.ARCHIVE)),
            ("", resource.ssh(tpu_host.INSTALL)),
            ("", resource.ssh(tpu_host.START)),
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
            shell.comment(f"Pack {tpu_host.ARCHIVE} in a temporary folder, from {packed}."),
            shell.comment(f"{tpu_host.SCRIPT} is:\n\n{tpu_host.script(self.job)}"),
        ]
        for reason, command in steps:
            parts.append(f"\n{shell.comment(reason)}\n{command}" if reason else str(command))
        return "\n".join(parts)

    def launch(self) -> int:
        """Returns the job's exit status once it has ended for good."""
        require_gcloud()
        with bundle.staged(self.job.include) as folder:
            self._pack(folder)
            try:
                status = self._supervise(folder)
                if self._exists and not self.keep:
                    self._delete()
                return status
            finally:
                if self._exists:
                    log.warning(
                        "%s still exists, and is billed while it is active. Run this command again to "
                        "carry on, or delete it: %s",
                        self.resource.name,
                        self.resource.delete(),
                    )

    def _pack(self, folder: Path) -> None:
        (folder / tpu_host.SCRIPT).write_text(tpu_host.script(self.job), encoding="utf-8")
        with tarfile.open(folder / tpu_host.ARCHIVE, "w:gz") as archive:
            for name in (bundle.WHEEL, bundle.CONSTRAINTS, bundle.FILES, tpu_host.SCRIPT):
                archive.add(folder / name, name)

    def _supervise(self, folder: Path) -> int:
        restarts = Restarts(self.job.restarts)
        while True:
            self._acquire()
            status = self._attempt(folder)
            if status in (FINISHED, MISTAKE):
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

    def _acquire(self) -> None:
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
                self._create.check()
                self._exists = waited = True
            else:
                waited |= name not in ("DELETING", "SUSPENDING")
                time.sleep(POLL_SECONDS)

    def _attempt(self, folder: Path) -> int:
        """Starts the job, or joins it if it is running, and watches it until any host stops."""
        started = failing = False
        silent_since = None
        while not self._preempted():
            asked = time.monotonic()
            # States come first: the output fetched after them then holds a host's last words.
            states = self._host_states()
            started |= tpu_host.running(self.job) in states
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
                if not self._start(folder):
                    self._ssh(tpu_host.KILL)
                    return CRASHED
                started = True
            elif not silent:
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

    def _start(self, folder: Path) -> bool:
        log.info("Installing on %d host(s), then starting the job.", self.job.hosts)
        steps = [
            self.resource.copy(tpu_host.ARCHIVE),
            self.resource.ssh(tpu_host.INSTALL),
            self.resource.ssh(tpu_host.START),
        ]
        return all(_run(step, stdout=subprocess.DEVNULL, cwd=folder).returncode == 0 for step in steps)

    def _host_states(self) -> list[str]:
        states = tpu_host.states(self._ssh(tpu_host.STATUS))
        if any(
            state.startswith(tpu_host.RUNNING) and state != tpu_host.running(self.job) for state in states
        ):
            self._exists = False  # It is not this command's to carry on with.
            raise UserError(
                f"{self.resource.name} is running a different command. Choose another --name, or end that "
                "job with --delete."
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
        return UserError(f"Someone deleted {self.resource.name}. Run this command again to resume the job.")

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
                raise PassingFault("Cloud TPU does not answer.")
            output = listing.check()
        name, details = self.resource.state(output)
        if name != self._last_state:
            log.info("%s is %s.", self.resource.name, name)
        self._last_state, self._exists = name, name != ABSENT
        return name, details

    def _delete(self) -> None:
        log.info("Deleting %s.", self.resource.name)
        self.resource.delete().check()
        self._exists = False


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
