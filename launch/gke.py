"""A JobSet on Google Kubernetes Engine, one pod per host, and the image that it runs."""

import dataclasses
import functools
import json
import logging
import math
import shutil
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kh_jax.devices.machines import Machines
from kh_jax.errors import UserError
from kh_jax.launch import bundle, shell
from kh_jax.launch.cloud import CloudJob
from kh_jax.launch.status import MISTAKE, START_AGAIN, UNAVAILABLE

log = logging.getLogger(__name__)

DOCKERFILE = Path(__file__).with_name("Dockerfile")
# A Spot node gives a pod 15 s whatever it asks for, unless its node pool is set to allow up to this many.
SECONDS_TO_SAVE, SPOT_SECONDS_TO_SAVE = 180, 120
# A JobSet cannot count them, and a pod that fills its node is evicted at every try. So the job counts.
MOST_INTERRUPTIONS = 100
_LABEL = "kh-jax-job"
_COORDINATOR_PORT = 8482
_HOSTS = "host"  # The name of the one replicated job, which is part of each pod's name.
# Autopilot would give a pod 1 GiB, and evict it when a backbone and the caches outgrow that.
_DISK = "20Gi"
# kubectl reads a secret from its own environment, under this prefix so that kubectl itself ignores it.
_SECRET_PREFIX = "KH_JAX_ENV_"
_CHIP_COUNT = "cloud.google.com/gke-accelerator-count"

# A pod that was preempted, or that ends with one of these statuses, fails its Job with the reason
# PodFailurePolicy and a message that names the cause. Any other failure exceeds the Job's backoff limit.
_POD_RULES = [
    {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [MISTAKE, UNAVAILABLE, START_AGAIN]}},
]
# The first rule that matches decides. A failure that matches none restarts all pods, and uses up a restart.
_JOB_SET_RULES = [
    {
        "name": "mistake",
        "action": "FailJobSet",
        "onJobFailureReasons": ["PodFailurePolicy"],
        "onJobFailureMessagePatterns": [f"exit code {MISTAKE} "],
    },
    {"name": "timeLimit", "action": "FailJobSet", "onJobFailureReasons": ["DeadlineExceeded"]},
    {
        "name": "interrupted",
        "action": "RestartJobSetAndIgnoreMaxRestarts",
        "onJobFailureReasons": ["PodFailurePolicy"],
    },
]


def on_gke(machines: Machines, selectors: Mapping[str, str]) -> Machines:
    """Eight v5e or v6e chips are one machine on Cloud TPU. On GKE they are two machines of four, as xpk
    builds them, unless a selector asks for the machine of eight."""
    if machines.topology == "2x4" and selectors.get(_CHIP_COUNT) != "8":
        return dataclasses.replace(machines, hosts=2, chips_per_host=4)
    return machines


@dataclasses.dataclass(frozen=True)
class GkeLauncher:
    job: CloudJob
    image: str
    build: bool = False
    service_account: str | None = None
    selectors: Mapping[str, str] = dataclasses.field(default_factory=dict)
    parallel: int | None = None
    # Each launch has a Secret of its own, so that none changes the values under a running job.
    _launch: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:8])

    def __post_init__(self) -> None:
        if self.job.bundle.include and not self.build:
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
        one_slice = {
            "parallelism": machines.hosts,
            "completions": machines.hosts,
            "completionMode": "Indexed",
            "backoffLimit": 0,
            "activeDeadlineSeconds": math.ceil(3600 * job.max_hours),
            "podFailurePolicy": {"rules": _POD_RULES},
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
                    "rules": _JOB_SET_RULES,
                },
                "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
                "replicatedJobs": [{"name": _HOSTS, "replicas": job.slices, "template": {"spec": one_slice}}],
            },
        }

    @functools.cached_property
    def _pinned_image(self) -> str:
        """A build also gets a tag of its own. Under the user's tag alone, a running job would take up the
        next build's code at its next restart."""
        if not self.build:
            return self.image
        has_tag = ":" in self.image.rpartition("/")[2]
        return f"{self.image}{'-' if has_tag else ':'}{self.job.bundle.digest(self._extras.encode())}"

    @property
    def _extras(self) -> str:
        return bundle.extras("tpu" if self.job.machines.is_tpu else "cuda")

    @property
    def _secret(self) -> str:
        return f"{self.job.name}-env-{self._launch}"

    def describe(self) -> str:
        parts = [(shell.HEADER + shell.required_variables(self.job.env)).rstrip()]
        if self.build:
            held = "\n  ".join(
                ["In a temporary folder that holds:", *self.job.bundle.names(), DOCKERFILE.name]
            )
            parts += [shell.comment(held), *map(str, self._building())]
        parts += [f'export {_SECRET_PREFIX}{name}="${name}"' for name in self.job.env]
        return "\n".join([*parts, *map(str, self._storing_secret()), str(self._submission())])

    def launch(self) -> None:
        shell.require("kubectl", "Install it")
        if self.build:
            shell.require("docker", "Install it")
            with self.job.bundle.staged() as folder:
                shutil.copy(DOCKERFILE, folder)
                for command in self._building():
                    sys.stderr.write(command.check(folder))
        selector = f"--selector={_LABEL}={self.job.name}"
        try:
            for command in self._storing_secret():
                command.check()
            created = self._submission().check()
        except BaseException:
            if self.job.env:
                shell.Command(["kubectl", "delete", "secret", self._secret]).run(capture_output=True)
            log.warning("To see whether a job of this name exists: kubectl get jobset %s", selector)
            raise
        print(created, end="")
        log.info(
            "Follow it: kubectl logs %s --prefix --tail=-1\nStop it:   kubectl delete jobset %s",
            selector,
            selector,
        )
        if self.job.env:
            self._hand_secret_to_job_sets(selector)

    def _building(self) -> list[shell.Command]:
        arguments = [f"--build-arg=EXTRA={self._extras}", f"--build-arg=PYTHON={bundle.PYTHON}"]
        images = (self.image, self._pinned_image)
        tags = [f"--tag={image}" for image in images]
        return [
            shell.Command(["docker", "build", "--platform=linux/amd64", *arguments, *tags, "."]),
            *(shell.Command(["docker", "push", image]) for image in images),
        ]

    def _storing_secret(self) -> list[shell.Command]:
        """For a line of an env file that has only a name, kubectl takes the value from its environment."""
        if not (values := {_SECRET_PREFIX + name: value for name, value in self.job.env.items()}):
            return []
        create = ["kubectl", "create", "secret", "generic", self._secret, "--from-env-file=/dev/stdin"]
        return [
            shell.Command(create, "".join(f"{name}\n" for name in values), values),
            shell.Command(["kubectl", "label", "secret", self._secret, f"{_LABEL}={self.job.name}"]),
        ]

    def _hand_secret_to_job_sets(self, selector: str) -> None:
        """Kubernetes deletes an object once all its owners are gone."""
        listed = shell.Command(["kubectl", "get", "jobset", selector, "--output=json"]).check()
        owners = [
            {"apiVersion": each["apiVersion"], "kind": "JobSet"}
            | {key: each["metadata"][key] for key in ("name", "uid")}
            for each in json.loads(listed)["items"]
        ]
        patch = json.dumps({"metadata": {"ownerReferences": owners}})
        shell.Command(
            ["kubectl", "patch", "secret", self._secret, "--type=merge", f"--patch={patch}"]
        ).check()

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
            "image": self._pinned_image,
            "imagePullPolicy": "Always",  # Nodes would keep running an older build under the same tag.
            "command": ["python", "-m", "kh_jax"],
            "args": [_literal(word) for word in self.job.command],
            "env": self._env(name),
            "resources": {
                "limits": {resource: machines.chips_per_host},
                "requests": {"ephemeral-storage": _DISK},
            },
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
        def annotation(name: str) -> dict[str, Any]:
            return {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{name}']"}}}

        job = self.job
        sources: dict[str, dict[str, Any]] = {
            "PYTHONUNBUFFERED": {"value": "1"},
            "KH_JAX_RESTARTS": annotation("jobset.sigs.k8s.io/restart-attempt"),
            "KH_JAX_MOST_RESTARTS": {"value": str(job.restarts + MOST_INTERRUPTIONS)},
        }
        if job.hosts > 1 and job.machines.is_tpu:
            sources["KH_JAX_CLUSTER"] = {"value": "auto"}  # GKE tells each TPU pod its peers.
        elif job.hosts > 1:
            # JAX's own detection would need the `kubernetes` package and the right to list pods.
            sources["KH_JAX_COORDINATOR"] = {"value": f"{job_set}-{_HOSTS}-0-0.{job_set}:{_COORDINATOR_PORT}"}
            sources["KH_JAX_PROCESSES"] = {"value": str(job.hosts)}
            sources["KH_JAX_PROCESS_ID"] = annotation("batch.kubernetes.io/job-completion-index")
        for name in job.env:
            sources[name] = {
                "valueFrom": {"secretKeyRef": {"name": self._secret, "key": _SECRET_PREFIX + name}}
            }
        return [{"name": name, **source} for name, source in sources.items()]


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` in arguments, and reads `$$` as `$`."""
    return text.replace("$", "$$")
