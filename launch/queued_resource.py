"""The gcloud commands for one Cloud TPU queued resource."""

import dataclasses
import json
from collections.abc import Sequence

from kh_jax.launch import shell
from kh_jax.launch.cloud import CloudJob, check_name

ABSENT = "ABSENT"
_EVERY_HOST = ("--node=all", "--worker=all")
# By default SSH waits minutes for a host that is gone, at each of gcloud's tries, and hours for one that
# vanishes in the middle of a command.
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
        # The launcher deletes what it uses. The prefix keeps it off TPUs that were made by hand.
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

    def listing(self) -> shell.Command:
        # `describe` fails alike for a resource that is gone and for a network that is down.
        return self._command("list", "--format=json")

    def copy(self, file: str) -> shell.Command:
        return self._command("scp", file, f"{self.name}:", *self._reaching("scp"))

    def ssh(self, script: str) -> shell.Command:
        return self._command("ssh", self.name, *self._reaching("ssh"), f"--command={script.rstrip()}")

    def _reaching(self, program: str) -> list[str]:
        tunnel = ["--tunnel-through-iap"] if self.through_iap else []
        return [*_EVERY_HOST, *(f"--{program}-flag={option}" for option in _SSH_OPTIONS), *tunnel]

    def delete(self, name: str | None = None) -> shell.Command:
        return self._command("delete", name or self.name, "--force")

    def state(self, listing: str) -> tuple[str, dict]:
        """This resource's state in the output of `listing`, and all that the service says about it."""
        for resource in json.loads(listing):
            if resource["name"].rpartition("/")[2] == self.name:
                details = resource.get("state", {})
                return details.get("state", "STATE_UNSPECIFIED"), details
        return ABSENT, {}

    def _command(self, *words: str) -> shell.Command:
        place = [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]
        return shell.Command(["gcloud", "compute", "tpus", "queued-resources", *words, *place, "--quiet"])
