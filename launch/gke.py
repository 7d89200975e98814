"""Launches a job as a JobSet on Google Kubernetes Engine, with one pod per host, and builds its image."""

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
from kh_jax.errors import UNAVAILABLE, USER_ERROR, UserError
from kh_jax.launch import bundle, shell
from kh_jax.launch.cloud import CloudJob
from kh_jax.launch.exit_status import FINISHED, START_AGAIN

log = logging.getLogger(__name__)

DOCKERFILE = Path(__file__).with_name("Dockerfile")
# A pod's grace period after SIGTERM. A Spot node allows only 15 s whatever the pod asks for, unless its node
# pool is configured for more, up to 120 s.
SECONDS_TO_SAVE, SPOT_SECONDS_TO_SAVE = 180, 120
# A JobSet cannot limit the restarts that follow preemptions and evictions, and a pod that exhausts its
# node's memory or disk is evicted on every attempt. So the job enforces this limit itself, in cli/main.py.
MAX_INTERRUPTIONS = 100
_JOB_LABEL = "kh-jax-job"
_COORDINATOR_PORT = 8482
_REPLICATED_JOB = "host"  # The name of the JobSet's one replicated job. It is part of each pod's name.
# By default GKE Autopilot gives a pod 1 GiB of disk, and evicts it when pretrained weights and caches outgrow
# that.
_EPHEMERAL_STORAGE = "20Gi"
# The values of --env reach kubectl in its environment. The prefix stops them from configuring kubectl itself.
_SECRET_PREFIX = "KH_JAX_ENV_"
_CHIP_COUNT_LABEL = "cloud.google.com/gke-accelerator-count"

# A pod that was preempted, or that ends with one of these statuses, fails its Job with the reason
# PodFailurePolicy and a message that names the cause. Any other failure exceeds the Job's backoff limit.
_POD_RULES = [
    {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
    {
        "action": "FailJob",
        "onExitCodes": {"operator": "In", "values": [USER_ERROR, UNAVAILABLE, START_AGAIN]},
    },
]
# The first matching rule applies. A failure that matches none restarts all pods, and counts towards
# maxRestarts.
_JOB_SET_RULES = [
    {
        "name": "mistake",
        "action": "FailJobSet",
        "onJobFailureReasons": ["PodFailurePolicy"],
        "onJobFailureMessagePatterns": [f"exit code {USER_ERROR} "],
    },
    {"name": "timeLimit", "action": "FailJobSet", "onJobFailureReasons": ["DeadlineExceeded"]},
    {
        "name": "interrupted",
        "action": "RestartJobSetAndIgnoreMaxRestarts",
        "onJobFailureReasons": ["PodFailurePolicy"],
    },
]


def on_gke(machines: Machines, selectors: Mapping[str, str]) -> Machines:
    """Returns the layout of `machines` on GKE, where it differs from that on Cloud TPU.

    Eight v5e or v6e chips are one machine on Cloud TPU. On GKE they are two machines of four chips, as
    Google's xpk tool creates them, unless a selector asks for the machine of eight.
    """
    if machines.topology == "2x4" and selectors.get(_CHIP_COUNT_LABEL) != "8":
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
    # Each launch names its Secret with this id, so that a later launch cannot change a running job's values.
    _launch_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:8])

    def __post_init__(self) -> None:
        if self.job.bundle.include and not self.build:
            raise UserError("--include puts files in the image, so it needs --build.")
        if self.job.slices > 1 and self.job.machines.hosts == 1:
            raise UserError("GKE joins only slices of several hosts. Ask for one larger slice instead.")

    def manifest(self) -> dict[str, Any]:
        """Returns the Kubernetes manifest.

        `--parallel N` divides a sweep among N jobs. Each is a JobSet, with its own hosts and restarts.
        """
        if not self.parallel:
            return self._job_set(self.job.name)
        return {
            "apiVersion": "v1",
            "kind": "List",
            "items": [self._job_set(f"{self.job.name}-{n}") for n in range(self.parallel)],
        }

    def _job_set(self, name: str) -> dict[str, Any]:
        job, machines = self.job, self.job.machines
        metadata: dict[str, Any] = {"name": name, "labels": {_JOB_LABEL: job.name}}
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
            "template": {"metadata": {"labels": {_JOB_LABEL: job.name}}, "spec": self._pod_spec(name)},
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
                "replicatedJobs": [
                    {"name": _REPLICATED_JOB, "replicas": job.slices, "template": {"spec": one_slice}}
                ],
            },
        }

    @functools.cached_property
    def _pinned_image(self) -> str:
        """The image that the pods run. With `build`, its tag ends in a hash of its contents.

        With only the user's tag, a running job would switch to a later build's code at its next restart.
        """
        if not self.build:
            return self.image
        has_tag = ":" in self.image.rpartition("/")[2]
        return f"{self.image}{'-' if has_tag else ':'}{self.job.bundle.digest(self._extras.encode())}"

    @property
    def _extras(self) -> str:
        return bundle.extras("tpu" if self.job.machines.is_tpu else "cuda")

    @property
    def _secret_name(self) -> str:
        return f"{self.job.name}-env-{self._launch_id}"

    def describe(self) -> str:
        """Returns a Bash script of the commands that `launch` would run."""
        parts = [(shell.HEADER + shell.required_variables(self.job.env)).rstrip()]
        if self.build:
            contents = "\n  ".join(
                ["In a temporary folder that holds:", *self.job.bundle.names(), DOCKERFILE.name]
            )
            parts += [shell.comment(contents), *map(str, self._build_commands())]
        parts += [f'export {_SECRET_PREFIX}{name}="${name}"' for name in self.job.env]
        return "\n".join([*parts, *map(str, self._secret_commands()), str(self._submit_command())])

    def launch(self) -> int:
        """Submits the job, and returns the launcher's exit status without waiting for the job to end."""
        shell.require("kubectl", "Install it")
        if self.build:
            shell.require("docker", "Install it")
            with self.job.bundle.staged() as folder:
                shutil.copy(DOCKERFILE, folder)
                for command in self._build_commands():
                    sys.stderr.write(command.check(folder))
        selector = f"--selector={_JOB_LABEL}={self.job.name}"
        try:
            for command in self._secret_commands():
                command.check()
            created = self._submit_command().check()
        except BaseException:
            if self.job.env:
                shell.Command(["kubectl", "delete", "secret", self._secret_name]).run(capture_output=True)
            log.warning("To see whether a job of this name exists: kubectl get jobset %s", selector)
            raise
        print(created, end="")
        log.info(
            "Follow it: kubectl logs %s --prefix --tail=-1\nStop it:   kubectl delete jobset %s",
            selector,
            selector,
        )
        if self.job.env:
            self._set_secret_owners(selector)
        return FINISHED

    def _build_commands(self) -> list[shell.Command]:
        arguments = [f"--build-arg=EXTRA={self._extras}", f"--build-arg=PYTHON={bundle.PYTHON}"]
        images = (self.image, self._pinned_image)
        tags = [f"--tag={image}" for image in images]
        return [
            shell.Command(["docker", "build", "--platform=linux/amd64", *arguments, *tags, "."]),
            *(shell.Command(["docker", "push", image]) for image in images),
        ]

    def _secret_commands(self) -> list[shell.Command]:
        """Returns the commands that store the values of `--env` in a Kubernetes Secret.

        The env file on stdin lists only names. kubectl then takes the values from its environment, so they
        appear on no command line.
        """
        if not (values := {_SECRET_PREFIX + name: value for name, value in self.job.env.items()}):
            return []
        create = ["kubectl", "create", "secret", "generic", self._secret_name, "--from-env-file=/dev/stdin"]
        return [
            shell.Command(create, "".join(f"{name}\n" for name in values), values),
            shell.Command(["kubectl", "label", "secret", self._secret_name, f"{_JOB_LABEL}={self.job.name}"]),
        ]

    def _set_secret_owners(self, selector: str) -> None:
        """Makes the JobSets the Secret's owners, so that Kubernetes deletes it once they are all gone."""
        listed = shell.Command(["kubectl", "get", "jobset", selector, "--output=json"]).check()
        owners = [
            {"apiVersion": each["apiVersion"], "kind": "JobSet"}
            | {key: each["metadata"][key] for key in ("name", "uid")}
            for each in json.loads(listed)["items"]
        ]
        patch = json.dumps({"metadata": {"ownerReferences": owners}})
        shell.Command(
            ["kubectl", "patch", "secret", self._secret_name, "--type=merge", f"--patch={patch}"]
        ).check()

    def _submit_command(self) -> shell.Command:
        # The manifest is JSON, because YAML parsers disagree on whether arguments such as `1e-3` and `n` are
        # strings. `kubectl apply` is not used, because it would leave a finished JobSet of this name
        # unchanged and report success.
        manifest = json.dumps(self.manifest(), indent=2)
        return shell.Command(["kubectl", "create", "--filename=-"], stdin=manifest + "\n")

    def _pod_spec(self, name: str) -> dict[str, Any]:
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
            "args": [_escape_dollars(word) for word in self.job.command],
            "env": self._container_env(name),
            "resources": {
                "limits": {resource: machines.chips_per_host},
                "requests": {"ephemeral-storage": _EPHEMERAL_STORAGE},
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
            # By default a container has 64 MB of shared memory, which is too little for NCCL.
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

    def _container_env(self, job_set: str) -> list[dict[str, Any]]:
        def annotation(name: str) -> dict[str, Any]:
            return {"valueFrom": {"fieldRef": {"fieldPath": f"metadata.annotations['{name}']"}}}

        job = self.job
        sources: dict[str, dict[str, Any]] = {
            "PYTHONUNBUFFERED": {"value": "1"},
            "KH_JAX_RESTARTS": annotation("jobset.sigs.k8s.io/restart-attempt"),
            "KH_JAX_MAX_RESTARTS": {"value": str(job.restarts + MAX_INTERRUPTIONS)},
        }
        if job.hosts > 1 and job.machines.is_tpu:
            sources["KH_JAX_CLUSTER"] = {"value": "auto"}  # GKE tells each TPU pod its peers.
        elif job.hosts > 1:
            # JAX's own detection would need the `kubernetes` package and the right to list pods.
            sources["KH_JAX_COORDINATOR"] = {
                "value": f"{job_set}-{_REPLICATED_JOB}-0-0.{job_set}:{_COORDINATOR_PORT}"
            }
            sources["KH_JAX_PROCESSES"] = {"value": str(job.hosts)}
            sources["KH_JAX_PROCESS_ID"] = annotation("batch.kubernetes.io/job-completion-index")
        for name in job.env:
            sources[name] = {
                "valueFrom": {"secretKeyRef": {"name": self._secret_name, "key": _SECRET_PREFIX + name}}
            }
        return [{"name": name, **source} for name, source in sources.items()]


def _escape_dollars(text: str) -> str:
    """Escapes `$` as `$$`, because Kubernetes expands `$(NAME)` in a container's arguments."""
    return text.replace("$", "$$")
