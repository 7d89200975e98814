"""What `launch gke` writes, on a real Kubernetes API server in a namespace that has nothing but loopback.

JobSet's schema is made from the models that Kubeflow generates of JobSet's published OpenAPI description.
JobSet's controller and webhooks do not run, so each Job is also given to the server by itself.
"""

import base64
import json
import os
import shutil
import subprocess
import time

import pytest

from kh_jax.cli.main import main

pytestmark = pytest.mark.slow

UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
START = """
set -e
ip link set lo up
openssl genrsa -out accounts.key 2048
echo 'made-up,tester,1,system:masters' >tokens.csv
etcd --data-dir=etcd --listen-client-urls=http://127.0.0.1:2379 \\
  --advertise-client-urls=http://127.0.0.1:2379 --listen-peer-urls=http://127.0.0.1:2380 &
touch isolated
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir=certificates --bind-address=127.0.0.1 \\
  --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=tokens.csv \\
  --service-account-issuer=test --service-account-key-file=accounts.key \\
  --service-account-signing-key-file=accounts.key --service-cluster-ip-range=10.0.0.0/24
"""
SERVER = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
CONFIG = {
    "clusters": [{"name": "test", "cluster": SERVER}],
    "users": [{"name": "test", "user": {"token": "made-up"}}],
    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    "current-context": "test",
}
LAUNCHES = {
    "slices": "--hardware v5p-128 --slices 2 --spot --service-account trainer",
    "eight": "--hardware v6e-8 --max-hours 0.5",
    "gpus": "--hardware h100-32 --volume shared:/mnt --selector example.org/policy=near",
    "table": "--hardware l4-1 --parallel 2",
}


def job_set_definition():
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSetSpec

    published = JobsetV1alpha2JobSetSpec.model_json_schema(by_alias=True)

    def structural(schema):
        """Kubernetes wants a schema with no references, and with one type for each field."""
        if "$ref" in schema:
            if schema["$ref"].endswith(("Quantity", "IntOrString")):
                return {"x-kubernetes-int-or-string": True}
            return structural(published["$defs"][schema["$ref"].rpartition("/")[2]])
        if "anyOf" in schema:
            return structural(schema["anyOf"][0])
        found = {name: schema[name] for name in ("type", "required") if name in schema}
        if "properties" in schema:
            found["properties"] = {name: structural(each) for name, each in schema["properties"].items()}
        for name in ("items", "additionalProperties"):
            if isinstance(schema.get(name), dict):
                found[name] = structural(schema[name])
        return found

    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": structural(published)}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "jobsets.jobset.x-k8s.io"},
        "spec": {
            "group": "jobset.x-k8s.io",
            "names": {"kind": "JobSet", "plural": "jobsets", "singular": "jobset"},
            "scope": "Namespaced",
            "versions": [{"name": "v1alpha2", "served": True, "storage": True, "schema": schema}],
        },
    }


def kubectl(*words, given=None):
    done = subprocess.run(["kubectl", *words], input=json.dumps(given), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    programs = ("etcd", "kube-apiserver", "kubectl", "openssl", "unshare", "nsenter", "ip")
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)} (conda-forge: etcd kubernetes-server kubernetes-client)")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make namespaces with unshare")
    folder = tmp_path_factory.mktemp("kubernetes")
    (folder / "config").write_text(json.dumps(CONFIG))
    with (folder / "log").open("w") as log, pytest.MonkeyPatch.context() as patch:
        servers = subprocess.Popen([*UNSHARE, "bash", "-c", START], cwd=folder, stdout=log, stderr=log)
        try:
            # The only kubectl on PATH runs inside the namespace, and knows only this server.
            enter = f"nsenter --net=/proc/{servers.pid}/ns/net {shutil.which('kubectl')}"
            (folder / "kubectl").write_text(
                f"#!/bin/sh\ntest -e {folder}/isolated && exec {enter} --kubeconfig={folder}/config "
                f'--cache-dir={folder}/cache "$@"\n'
            )
            (folder / "kubectl").chmod(0o755)
            patch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
            patch.setenv("NO_PROXY", "127.0.0.1")
            deadline = time.monotonic() + 180
            while subprocess.run(["kubectl", "get", "namespace", "default"], capture_output=True).returncode:
                assert servers.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.5)
            kubectl("create", "--filename=-", given=job_set_definition())
            while subprocess.run(["kubectl", "get", "jobset"], capture_output=True).returncode:
                assert time.monotonic() < deadline
                time.sleep(0.5)
            yield
        finally:
            servers.kill()
            servers.wait()


def launch(name, *options):
    command = ["sweep", "s"] if "--parallel" in options else ["train", "models/base"]
    words = ["launch", "gke", "--no-preflight", "--name", name, "--image", "images.example/kh:1", *options]
    return main([*words, "--", *command, "--data", "gs://b/corpus", "--out", "gs://b/out"])


def stored(kind, name):
    return json.loads(kubectl("get", kind, f"--selector=kh-jax-job={name}", "--output=json"))["items"]


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_server_accepts_each_jobset_with_its_jobs_and_its_secret(name, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "planted $(HOME)\n#=")
    assert launch(name, *LAUNCHES[name].split(), "--env", "HF_TOKEN", "--env", "KUBECONFIG=") == 0
    job_sets, (secret,) = stored("jobset", name), stored("secret", name)
    assert {each["uid"] for each in secret["metadata"]["ownerReferences"]} == {
        each["metadata"]["uid"] for each in job_sets
    }
    assert len(job_sets) == (2 if name == "table" else 1) and "planted" not in json.dumps(job_sets)
    for job_set in job_sets:
        job = job_set["spec"]["replicatedJobs"][0]["template"]["spec"]
        alone = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": job}
        kubectl("create", "--dry-run=server", "--filename=-", given=alone)
        variables = {each["name"]: each for each in job["template"]["spec"]["containers"][0]["env"]}
        source = variables["HF_TOKEN"]["valueFrom"]["secretKeyRef"]
        assert source["name"] == secret["metadata"]["name"]
        assert base64.b64decode(secret["data"][source["key"]]).decode() == os.environ["HF_TOKEN"]


def test_a_name_that_is_taken_leaves_the_running_job_its_secret_and_no_other():
    assert [launch("taken", "--hardware", "v6e-4", "--env", f"NOTE={n}") for n in (1, 2)] == [0, 2]
    (secret,) = stored("secret", "taken")
    assert list(map(base64.b64decode, secret["data"].values())) == [b"1"]


def test_the_dry_run_is_a_script_that_takes_the_values_from_its_environment(capsys):
    assert launch("by-hand", "--hardware", "v6e-4", "--env", "NOTE=first", "--dry-run") == 0
    script = ["bash", "-c", capsys.readouterr().out]
    assert subprocess.run(script, capture_output=True).returncode and not stored("jobset", "by-hand")
    subprocess.run(script, env=os.environ | {"NOTE": "second"}, check=True)
    assert list(map(base64.b64decode, stored("secret", "by-hand")[0]["data"].values())) == [b"second"]


def test_the_schema_refuses_a_field_that_jobset_lacks(monkeypatch, capfd):
    monkeypatch.setattr("kh_jax.launch.gke._JOB_SET_RULES", [{"name": "a", "action": "b", "onFailure": []}])
    assert launch("wrong", "--hardware", "v6e-4") == 2 and "unknown field" in capfd.readouterr().err
