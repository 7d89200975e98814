"""The gcloud commands for one Cloud TPU queued resource."""

import dataclasses
import json
from collections.abc import Sequence

from kh_jax.launch import shell
from kh_jax.launch.cloud import CloudJob, check_name

# The state of a resource that does not exist. All other state names are Cloud TPU's.
ABSENT = "ABSENT"
_EVERY_HOST = ("--node=all", "--worker=all")
# By default SSH waits minutes for a host that is gone, on each of gcloud's attempts, and hours for a host
# that disappears in the middle of a command.
_SSH_OPTIONS = ("-oConnectTimeout=10", "-oServerAliveInterval=30")


def require_gcloud() -> None:
    shell.require("gcloud", "Install the Google Cloud CLI")


@dataclasses.dataclass(frozen=True)
class QueuedResource:
    job_name: str
    zone: str
    project: str | None = None
    through_iap: bool = False

    def __post_init__(self) -> None:
        check_name(self.job_name)

    @property
    def name(self) -> str:
        # The launcher deletes the resource that it uses. The prefix keeps it from deleting a TPU that was
        # created by hand.
        return f"kh-jax-{self.job_name}"

    def create(self, job: CloudJob, options: Sequence[str]) -> shell.Command:
        nodes = [f"--node-id={self.name}"]
        if job.slices > 1:
            nodes = [f"--node-count={job.slices}", f"--node-prefix={self.name}"]
        return self._command(
            "create",
            self.name,
            *nodes,
            f"--accelerator-type={job.machines.accelerator_type}",
            f"--runtime-version={job.machines.runtime}",
            *(["--spot"] if job.spot else []),
            *options,
        )

    def list_command(self) -> shell.Command:
        # `describe` is not used, because it fails in the same way for a deleted resource and for a network
        # outage.
        return self._command("list", "--format=json")

    def copy(self, file: str) -> shell.Command:
        return self._command("scp", file, f"{self.name}:", *self._connection_flags("scp"))

    def ssh(self, script: str) -> shell.Command:
        return self._command("ssh", self.name, *self._connection_flags("ssh"), f"--command={script.rstrip()}")

    def _connection_flags(self, program: str) -> list[str]:
        tunnel = ["--tunnel-through-iap"] if self.through_iap else []
        return [*_EVERY_HOST, *(f"--{program}-flag={option}" for option in _SSH_OPTIONS), *tunnel]

    def delete(self, name: str | None = None) -> shell.Command:
        return self._command("delete", name or self.name, "--force")

    def parse_state(self, listing: str) -> tuple[str, dict]:
        """Returns this resource's state and the details of that state, from the output of `list_command`."""
        for resource in json.loads(listing):
            if resource["name"].rpartition("/")[2] == self.name:
                details = resource.get("state", {})
                return details.get("state", "STATE_UNSPECIFIED"), details
        return ABSENT, {}

    def _command(self, *words: str) -> shell.Command:
        location = [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]
        return shell.Command(["gcloud", "compute", "tpus", "queued-resources", *words, *location, "--quiet"])
