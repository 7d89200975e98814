import json
import re
import subprocess
from pathlib import Path

import pytest

from kh_jax.cli.main import main
from kh_jax.launch import bundle, gke

LAUNCH = ["launch", "gke", "--no-preflight", "--name", "job", "--image", "images.example/kh:1"]

# The fields that the manifest may use, with their types or allowed values. JobSet's were checked against
# api/jobset/v1alpha2/jobset_types.go of kubernetes-sigs/jobset at commit 816ba51e81df, and those of Job and
# Pod against the models of the `kubernetes` Python client 37.0.3. Check any new field there first.
CONTAINER = {
    "name": str,
    "image": str,
    "imagePullPolicy": {"Always", "IfNotPresent", "Never"},
    "command": [str],
    "args": [str],
    "env": [{"name": str, "value": str, "valueFrom": {"fieldRef": {"fieldPath": str}}}],
    "resources": {"limits": {"google.com/tpu": int, "nvidia.com/gpu": int}},
    "volumeMounts": [{"name": str, "mountPath": str}],
}
POD = {
    "restartPolicy": {"Never"},  # A podFailurePolicy allows no other.
    "terminationGracePeriodSeconds": int,
    "serviceAccountName": str,
    "nodeSelector": {"*": str},
    "tolerations": [{"key": str, "operator": {"Equal", "Exists"}, "value": str, "effect": {"NoSchedule"}}],
    "containers": [CONTAINER],
    "volumes": [
        {"name": str, "emptyDir": {"medium": {"", "Memory"}}, "persistentVolumeClaim": {"claimName": str}}
    ],
}
POD_RULE = {
    "action": {"FailJob", "FailIndex", "Ignore", "Count"},
    "onExitCodes": {"operator": {"In", "NotIn"}, "values": [int]},
}
JOB = {
    "parallelism": int,
    "completions": int,
    "completionMode": {"Indexed", "NonIndexed"},
    "backoffLimit": int,
    "podFailurePolicy": {"rules": [POD_RULE]},
    "template": {"metadata": {"labels": {"*": str}}, "spec": POD},
}
JOBSET_RULE = {
    "name": str,
    "action": {"FailJobSet", "RestartJobSet", "RestartJobSetAndIgnoreMaxRestarts"},
    "onJobFailureReasons": [{"PodFailurePolicy", "BackoffLimitExceeded"}],
}
JOBSET = {
    "apiVersion": {"jobset.x-k8s.io/v1alpha2"},
    "kind": {"JobSet"},
    "metadata": {
        "name": str,
        "labels": {"*": str},
        "annotations": {"alpha.jobset.sigs.k8s.io/exclusive-topology": str},
    },
    "spec": {
        "failurePolicy": {
            "maxRestarts": int,
            "restartStrategy": {"Recreate", "BlockingRecreate"},
            "rules": [JOBSET_RULE],
        },
        "network": {"enableDNSHostnames": bool, "publishNotReadyAddresses": bool},
        "replicatedJobs": [{"name": str, "replicas": int, "template": {"spec": JOB}}],
    },
}


def check_fields(value, allowed, where="manifest"):
    if isinstance(allowed, dict):
        for name, inner in value.items():
            assert name in allowed or "*" in allowed, f"{where} has no field {name}"
            check_fields(inner, allowed.get(name) or allowed["*"], f"{where}.{name}")
    elif isinstance(allowed, list):
        assert isinstance(value, list), where
        for inner in value:
            check_fields(inner, allowed[0], f"{where}[]")
    else:
        assert value in allowed if isinstance(allowed, set) else type(value) is allowed, where


def expand(text):
    """What the kubelet does to an argument, in a container where every variable is set."""
    return re.sub(r"\$\$|\$\([^)]*\)", lambda match: "$" if match[0] == "$$" else "EXPANDED", text)


def submit(stand_ins, job, *options):
    """Returns the manifest that kubectl was given, and in it the Job, the Pod and the container."""
    assert main([*LAUNCH, *options, "--", *job]) == 0
    assert stand_ins.calls("kubectl") == [["create", "--filename=-"]]
    manifest = json.loads(stand_ins.stdin("kubectl"))
    check_fields(manifest, JOBSET)
    one_slice = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]
    pod = one_slice["template"]["spec"]
    return manifest, one_slice, pod, pod["containers"][0]


def variables(container):
    return {entry["name"]: entry.get("value") for entry in container["env"]}


def test_tpu_slices(stand_ins, job):
    options = ["--hardware", "v5p-128", "--slices", "2", "--spot", "--service-account", "trainer"]
    manifest, one_slice, pod, container = submit(stand_ins, job, *options)
    assert manifest["spec"]["replicatedJobs"][0]["replicas"] == 2
    assert list(manifest["metadata"]["annotations"].values()) == ["cloud.google.com/gke-nodepool"]
    assert one_slice["parallelism"] == one_slice["completions"] == 16
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": "tpu-v5p-slice",
        "cloud.google.com/gke-tpu-topology": "4x4x4",
        "cloud.google.com/gke-spot": "true",
    }
    assert pod["serviceAccountName"] == "trainer"
    assert container["resources"]["limits"] == {"google.com/tpu": 4}
    assert variables(container)["KH_JAX_CLUSTER"] == "auto"


def test_gpu_hosts_are_told_their_coordinator(stand_ins, job):
    manifest, one_slice, _, container = submit(stand_ins, job, "--hardware", "h100-32")
    replicated = manifest["spec"]["replicatedJobs"][0]["name"]
    assert variables(container)["KH_JAX_COORDINATOR"].startswith(f"job-{replicated}-0-0.job:")
    assert variables(container)["KH_JAX_PROCESSES"] == str(one_slice["completions"]) == "4"
    assert "job-completion-index" in container["env"][-1]["valueFrom"]["fieldRef"]["fieldPath"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 8}


def test_one_host_runs_alone(stand_ins, job):
    *_, container = submit(stand_ins, job, "--hardware", "v6e-4")
    assert not [name for name in variables(container) if name.startswith("KH_JAX")]


def test_arguments_survive_expansion(stand_ins, job):
    *_, container = submit(stand_ins, job, "--hardware", "v5e-16", "--env", "NOTE=$(HOME)=$$")
    assert [expand(word) for word in job] != job
    assert [expand(word) for word in container["args"]] == job
    assert expand(variables(container)["NOTE"]) == "$(HOME)=$$"


def test_only_a_mistake_is_not_retried(stand_ins, job):
    manifest, one_slice, *_ = submit(stand_ins, job, "--hardware", "v5e-16", "--restarts", "40")
    policy = manifest["spec"]["failurePolicy"]
    assert (policy["maxRestarts"], one_slice["backoffLimit"]) == (40, 0)
    assert [rule["onExitCodes"]["values"] for rule in one_slice["podFailurePolicy"]["rules"]] == [[2]]
    assert [(rule["onJobFailureReasons"], rule["action"]) for rule in policy["rules"]] == [
        (["PodFailurePolicy"], "FailJobSet")
    ]


@pytest.mark.parametrize(("hardware", "extra"), [("v6e-16", "tpu"), ("h100-8", "cuda")])
def test_build_gives_docker_what_the_dockerfile_copies(stand_ins, job, hardware, extra):
    Path("mine.gin").write_text("mine")
    submit(stand_ins, job, "--hardware", hardware, "--build", "--include", "mine.gin")
    build, push = stand_ins.calls("docker")
    assert {f"--build-arg=EXTRA={extra}", "--tag=images.example/kh:1"} <= set(build)
    assert push == ["push", "images.example/kh:1"]
    context = stand_ins.folder / "calls" / "docker.1.context"
    dockerfile = (context / "Dockerfile").read_text()
    assert all(list(context.glob(source)) for source in re.findall(r"^COPY (\S\S+)", dockerfile, re.M))
    assert f"WORKDIR /job/{bundle.FILES}\n" in dockerfile
    assert (context / bundle.FILES / "mine.gin").read_text() == "mine"


def test_a_failed_build_submits_nothing(stand_ins, job):
    (stand_ins.folder / "docker.fails").touch()
    assert main([*LAUNCH, "--hardware", "v6e-16", "--build", "--", *job]) == 2
    assert stand_ins.calls("kubectl") == []


def test_dry_run_prints_the_very_calls(stand_ins, job, capsys, shellcheck):
    options = [*LAUNCH, "--hardware", "v6e-16", "--build"]
    assert main([*options, "--dry-run", "--", *job]) == 0
    printed = capsys.readouterr().out
    assert stand_ins.calls("docker") == stand_ins.calls("kubectl") == []
    subprocess.run(["bash", "-c", printed], check=True)
    main([*options, "--", *job])
    assert stand_ins.calls("docker")[:2] == stand_ins.calls("docker")[2:]
    assert stand_ins.stdin("kubectl", 1) == stand_ins.stdin("kubectl", 2)
    shellcheck(printed)
    (run,) = re.findall(r"^RUN (.*)", gke.DOCKERFILE.read_text(), re.M)
    shellcheck(run)


@pytest.mark.parametrize(
    ("hardware", "label", "hosts"),
    [("tpu7x-32", "tpu7x", 4), ("b200-16", "nvidia-b200", 2), ("l4-2", "nvidia-l4", 1)],
)
def test_volumes_selectors_and_newer_hardware(stand_ins, job, hardware, label, hosts):
    options = ["--hardware", hardware, "--volume", "shared:/mnt/", "--selector", "example.org/policy=near"]
    _, one_slice, pod, container = submit(stand_ins, [*job, "--out", "/mnt/run"], *options)
    assert {label, "near"} <= set(pod["nodeSelector"].values()) and one_slice["completions"] == hosts
    volume, mount = pod["volumes"][-1], container["volumeMounts"][-1]
    assert (volume["name"], volume["persistentVolumeClaim"], mount["mountPath"]) == (
        mount["name"],
        {"claimName": "shared"},
        "/mnt",
    )


def test_a_parallel_sweep_is_a_jobset_for_each_worker(stand_ins):
    assert (
        main([*LAUNCH, "--hardware", "h100-16", "--parallel", "3", "--", "sweep", "s", "--out", "gs://b/s"])
        == 0
    )
    job_sets, shares = json.loads(stand_ins.stdin("kubectl"))["items"], set()
    for number, each in enumerate(job_sets):
        check_fields(each, JOBSET)
        (container,) = each["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"]
        assert variables(container)["KH_JAX_COORDINATOR"].startswith(f"job-{number}-host-0-0.job-{number}:")
        shares.add(tuple(container["args"][-2:]))
    assert [each["metadata"]["name"] for each in job_sets] == ["job-0", "job-1", "job-2"] and len(shares) == 1
