import json
import re
import subprocess
from pathlib import Path

import pytest

from kh_jax.cli.main import main
from kh_jax.errors import TransientError
from kh_jax.launch import bundle, gke

LAUNCH = ["launch", "gke", "--no-preflight", "--name", "job", "--image", "images.example/kh:1"]


def expand(text):
    """What the kubelet does to an argument, in a container where every variable is set."""
    return re.sub(r"\$\$|\$\([^)]*\)", lambda match: "$" if match[0] == "$$" else "EXPANDED", text)


def submit(stand_ins, job, *options):
    """Returns the manifest that kubectl was given, and in it the Job, the Pod and the container."""
    assert main([*LAUNCH, *options, "--", *job]) == 0
    assert stand_ins.calls("kubectl") == [["create", "--filename=-"]]
    manifest = json.loads(stand_ins.stdin("kubectl"))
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
    assert not [name for name in variables(container) if name.startswith(("KH_JAX_C", "KH_JAX_P"))]


def test_arguments_survive_expansion(stand_ins, job):
    *_, container = submit(stand_ins, job, "--hardware", "v5e-16")
    assert [expand(word) for word in job] != job
    assert [expand(word) for word in container["args"]] == job


@pytest.mark.parametrize(
    ("failure", "action"),
    [
        (2, "FailJobSet"),
        ("deadline", "FailJobSet"),
        *((each, "RestartJobSetAndIgnoreMaxRestarts") for each in (69, 75, "preempted")),
        *((status, "RestartJobSet") for status in (1, 137, 255)),
    ],
)
def test_only_a_crash_uses_up_a_restart(stand_ins, job, failure, action):
    """The reasons and messages are those of Kubernetes' Job controller."""
    manifest, one_slice, *_ = submit(stand_ins, job, "--hardware", "v5e-16", "--restarts", "40")
    policy, rules = manifest["spec"]["failurePolicy"], one_slice["podFailurePolicy"]["rules"]
    assert (policy["maxRestarts"], one_slice["backoffLimit"], one_slice["activeDeadlineSeconds"]) == (
        40,
        0,
        86400,
    )
    reason, message = "DeadlineExceeded" if failure == "deadline" else "BackoffLimitExceeded", ""
    if failure == "preempted" and rules[0]["onPodConditions"][0]["type"] == "DisruptionTarget":
        reason, message = (
            "PodFailurePolicy",
            "Pod n/p has condition DisruptionTarget matching FailJob rule at index 0",
        )
    elif failure in rules[1]["onExitCodes"]["values"]:
        reason, message = (
            "PodFailurePolicy",
            f"Container c for pod n/p failed with exit code {failure} matching",
        )
    matching = (
        rule["action"]
        for rule in policy["rules"]
        if reason in rule["onJobFailureReasons"]
        and any(re.search(pattern, message) for pattern in rule.get("onJobFailureMessagePatterns", [""]))
    )
    assert next(matching, "RestartJobSet") == action


def test_a_transient_error_counts_as_a_crash_after_twenty_restarts(kh, monkeypatch):
    def fail(_):
        raise TransientError("No route.")

    monkeypatch.setattr("kh_jax.cli.status.run", fail)
    for restarts, status in (("", 69), ("19", 69), ("20", 1)):
        monkeypatch.setenv("KH_JAX_RESTARTS", restarts)
        assert "No route." in kh("status", "run", status=status).err
    monkeypatch.setenv("KH_JAX_MAX_RESTARTS", "19")
    assert "gives up" in kh("status", "run", status=2).err


@pytest.mark.parametrize(("hardware", "extra"), [("v6e-16", "tpu"), ("h100-8", "cuda")])
def test_build_gives_docker_what_the_dockerfile_copies(stand_ins, job, hardware, extra):
    Path("mine.gin").write_text("mine")
    *_, container = submit(stand_ins, job, "--hardware", hardware, "--build", "--include", "mine.gin")
    build, *pushes = stand_ins.calls("docker")
    assert {f"--build-arg=EXTRA={extra},s3,wandb", f"--tag={container['image']}"} <= set(build)
    assert pushes == [["push", "images.example/kh:1"], ["push", container["image"]]]
    context = stand_ins.folder / "calls" / "docker.1.context"
    dockerfile = (context / "Dockerfile").read_text()
    assert all(list(context.glob(source)) for source in re.findall(r"^COPY (\S\S+)", dockerfile, re.M))
    assert f"WORKDIR /job/{bundle.FILES}\n" in dockerfile
    assert (context / bundle.FILES / "mine.gin").read_text() == "mine"


def test_a_build_after_an_edit_cannot_replace_a_running_jobs_image(stand_ins, job, capsys):
    def image(text):
        Path("mine.gin").write_text(text)
        main([*LAUNCH, "--hardware", "v6e-4", "--build", "--include", "mine.gin", "--dry-run", "--", *job])
        return re.search(r'"image": "(.*)"', capsys.readouterr().out)[1]

    assert image("old") == image("old") != image("new")


@pytest.mark.parametrize(
    ("selector", "hosts"), [([], 2), (["--selector", "cloud.google.com/gke-accelerator-count=8"], 1)]
)
def test_eight_chips_are_two_machines_of_four_unless_the_one_of_eight_is_selected(
    stand_ins, job, selector, hosts
):
    _, one_slice, _, container = submit(stand_ins, job, "--hardware", "v6e-8", *selector)
    assert (one_slice["completions"], container["resources"]["limits"]["google.com/tpu"]) == (
        hosts,
        8 // hosts,
    )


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
    assert stand_ins.calls("docker")[:3] == stand_ins.calls("docker")[3:]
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
        (container,) = each["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"]
        assert variables(container)["KH_JAX_COORDINATOR"].startswith(f"job-{number}-host-0-0.job-{number}:")
        shares.add(tuple(container["args"][-2:]))
    assert [each["metadata"]["name"] for each in job_sets] == ["job-0", "job-1", "job-2"] and len(shares) == 1
