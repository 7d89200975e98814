"""A JobSet on Google Kubernetes Engine, one pod per host, and the image that it runs."""

import dataclasses
import json
import logging
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kh_jax.errors import UserError
from kh_jax.launch import bundle, shell
from kh_jax.launch.cloud import CloudJob
from kh_jax.launch.status import MISTAKE

log = logging.getLogger(__name__)

DOCKERFILE = Path(__file__).with_name("Dockerfile")
# A Spot node gives a pod 15 s whatever it asks for, unless its node pool is set to allow up to this many.
SECONDS_TO_SAVE, SPOT_SECONDS_TO_SAVE = 180, 120
_LABEL = "kh-jax-job"
_COORDINATOR_PORT = 8482
_HOSTS = "host"  # The name of the one replicated job, which is part of each pod's name.


@dataclasses.dataclass(frozen=True)
class GkeLauncher:
    job: CloudJob
    image: str
    build: bool = False
    service_account: str | None = None
    selectors: Mapping[str, str] = dataclasses.field(default_factory=dict)
    parallel: int | None = None

    def __post_init__(self) -> None:
        if self.job.include and not self.build:
            raise UserError("--include puts files in the image, so it needs --build.")
        if self.job.slices > 1 and self.job.machines.hosts == 1:
            raise UserError("GKE joins only slices of several hosts. Ask for one larger slice instead.")

    def manifest(self) -> dict[str, Any]:
        """Parallel workers get a JobSet each, so that each has its own hosts and restarts."""
        if not self.parallel:
            return self._job_set(self.job.name)
        return {
            "apiVersion": "v1",
            "kind": "List",
            "items": [self._job_set(f"{self.job.name}-{n}") for n in range(self.parallel)],
        }

    def _job_set(self, name: str) -> dict[str, Any]:
        job, machines = self.job, self.job.machines
        metadata: dict[str, Any] = {"name": name, "labels": {_LABEL: job.name}}
        if machines.is_tpu and machines.hosts > 1:
            # A node pool is a slice, and each Job must have one to itself.
            metadata["annotations"] = {
                "alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"
            }
        # A mistake fails its Job with the reason PodFailurePolicy, which fails the JobSet. Any other failed
        # pod exceeds the backoff limit, which restarts every pod together.
        on_mistake = {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [MISTAKE]}}
        give_up = {"name": "mistake", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}
        one_slice = {
            "parallelism": machines.hosts,
            "completions": machines.hosts,
            "completionMode": "Indexed",
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": [on_mistake]},
            "template": {"metadata": {"labels": {_LABEL: job.name}}, "spec": self._pod(name)},
        }
        return {
            "apiVersion": "jobset.x-k8s.io/v1alpha2",
            "kind": "JobSet",
            "metadata": metadata,
            "spec": {
                "failurePolicy": {
                    "maxRestarts": job.restarts,
                    # Old pods must be gone before new ones start, or both would write to the run.
                    "restartStrategy": "BlockingRecreate",
                    "rules": [give_up],
                },
                "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
                "replicatedJobs": [{"name": _HOSTS, "replicas": job.slices, "template": {"spec": one_slice}}],
            },
        }

    def describe(self) -> str:
        parts = [shell.HEADER.rstrip()]
        if self.build:
            held = ", ".join([*bundle.contents(self.job.include), str(DOCKERFILE)])
            parts += [shell.comment(f"In a temporary folder that holds {held}:"), *map(str, self._building())]
        return "\n".join([*parts, str(self._submission())])

    def launch(self) -> None:
        shell.require("kubectl", "Install it")
        if self.build:
            shell.require("docker", "Install it")
            with bundle.staged(self.job.include) as folder:
                shutil.copy(DOCKERFILE, folder)
                for command in self._building():
                    sys.stderr.write(command.check(folder))
        print(self._submission().check(), end="")
        selector = f"--selector={_LABEL}={self.job.name}"
        log.info(
            "Follow it: kubectl logs %s --prefix --tail=-1\nStop it:   kubectl delete jobset %s",
            selector,
            selector,
        )

    def _building(self) -> list[shell.Command]:
        extra = "tpu" if self.job.machines.is_tpu else "cuda"
        arguments = [f"--build-arg=EXTRA={extra}", f"--build-arg=PYTHON={bundle.PYTHON}"]
        return [
            shell.Command(
                ["docker", "build", "--platform=linux/amd64", *arguments, f"--tag={self.image}", "."]
            ),
            shell.Command(["docker", "push", self.image]),
        ]

    def _submission(self) -> shell.Command:
        # JSON, because YAML readers disagree on whether arguments such as `1e-3` and `n` are text. `create`,
        # because `apply` would leave a finished JobSet of this name as it is, and report success.
        manifest = json.dumps(self.manifest(), indent=2)
        return shell.Command(["kubectl", "create", "--filename=-"], stdin=manifest + "\n")

    def _pod(self, name: str) -> dict[str, Any]:
        machines = self.job.machines
        if machines.is_tpu:
            resource = "google.com/tpu"
            selector = {
                "cloud.google.com/gke-tpu-accelerator": machines.gke_accelerator,
                "cloud.google.com/gke-tpu-topology": machines.topology,
            }
        else:
            resource = "nvidia.com/gpu"
            selector = {"cloud.google.com/gke-accelerator": machines.gke_accelerator}
        selector |= self.selectors
        claims = {f"volume-{number}": claim for number, claim in enumerate(self.job.volumes)}
        container = {
            "name": "kh-jax",
            "image": self.image,
            "imagePullPolicy": "Always",  # Nodes would keep running an older build under the same tag.
            "command": ["python", "-m", "kh_jax"],
            "args": [_literal(word) for word in self.job.command],
            "env": self._env(name),
            "resources": {"limits": {resource: machines.chips_per_host}},
            "volumeMounts": [
                {"name": "shm", "mountPath": "/dev/shm"},
                *({"name": volume, "mountPath": self.job.volumes[claim]} for volume, claim in claims.items()),
            ],
        }
        pod = {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": SPOT_SECONDS_TO_SAVE if self.job.spot else SECONDS_TO_SAVE,
            "nodeSelector": selector,
            "containers": [container],
            # A container's own shared memory is 64 MB, too little for NCCL.
            "volumes": [
                {"name": "shm", "emptyDir": {"medium": "Memory"}},
                *(
                    {"name": volume, "persistentVolumeClaim": {"claimName": claim}}
                    for volume, claim in claims.items()
                ),
            ],
        }
        if self.job.spot:
            spot = "cloud.google.com/gke-spot"
            selector[spot] = "true"
            pod["tolerations"] = [{"key": spot, "operator": "Equal", "value": "true", "effect": "NoSchedule"}]
        if self.service_account:
            pod["serviceAccountName"] = self.service_account
        return pod

    def _env(self, job_set: str) -> list[dict[str, Any]]:
        job = self.job
        values = {"PYTHONUNBUFFERED": "1"}
        from_pod: list[dict[str, Any]] = []
        if job.hosts > 1 and job.machines.is_tpu:
            values["KH_JAX_CLUSTER"] = "auto"  # GKE tells each TPU pod its peers.
        elif job.hosts > 1:
            # JAX's own detection would need the `kubernetes` package and the right to list pods.
            values["KH_JAX_COORDINATOR"] = f"{job_set}-{_HOSTS}-0-0.{job_set}:{_COORDINATOR_PORT}"
            values["KH_JAX_PROCESSES"] = str(job.hosts)
            index = {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            from_pod.append({"name": "KH_JAX_PROCESS_ID", "valueFrom": {"fieldRef": index}})
        values.update(job.env)
        return [{"name": name, "value": _literal(value)} for name, value in values.items()] + from_pod


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in arguments and variables, and reads `$$` as `$`."""
    return text.replace("$", "$$")
