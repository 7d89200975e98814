import importlib.util
import json
import os
import subprocess
import sys

import pytest

from kh_jax.devices.collectives import collectives

ISOLATED = ["unshare", "--net"]
needs_compiler = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the tpu extra")


def plan(hardware, configs, *bindings):
    """In a process of its own, and with no network where that is allowed."""
    isolated = ISOLATED * (subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0)
    more = [part for binding in bindings for part in ("--gin", binding)]
    words = [sys.executable, "-m", "kh_jax", "plan", *configs, *more, "--hardware", hardware, "--json"]
    done = subprocess.run([*isolated, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@needs_compiler
def test_fsdp_divides_the_memory_that_the_tpu_compiler_reports(tiny):
    wide = ["Backbone.vocabulary_size=262144", "Backbone.width=128", "Training.batch_size=16"]
    short = ["Features.target_length=4", "Features.source_length=8"]
    whole, divided = (
        plan("v5e-16", ["models/add_fuse_key", *tiny], *wide, *short, f"Mesh.fsdp={ways}") for ways in (1, 16)
    )
    assert whole["method"] == "compiled" and whole["fits"]
    assert whole["state_bytes"] / divided["state_bytes"] == pytest.approx(16, rel=0.01)
    # A matrix is whole while it is in use, and here one matrix is nearly all the model.
    assert divided["memory_bytes"] < whole["memory_bytes"] - 0.5 * whole["state_bytes"]
    assert whole["traffic_bytes"]["all-reduce"] > 0 and divided["traffic_bytes"]["all-gather"] > 0


@pytest.mark.slow
@needs_compiler
def test_the_attention_kernel_compiles_for_a_pod_and_spares_the_scores_memory(tiny):
    long = ["Features.source_length=1024", "Backbone.positions=1024", "Backbone.head_width=64"]
    more = ["Training.batch_size=128", "Training.dtype='bfloat16'", "Features.target_length=4"]
    fused, plain = (
        plan("v5e-16", ["models/slot", *tiny], *long, *more, f"Mesh.fused_attention={on}")
        for on in (True, False)
    )
    scores = 8 * 2 * 1024**2 * 2
    assert fused["memory_bytes"] < plain["memory_bytes"] - scores
    assert "all-gather" not in fused["traffic_bytes"]


@pytest.fixture
def no_gpu_compiler(monkeypatch):
    monkeypatch.setattr("kh_jax.training.plan.has_gpu_compiler", lambda: False)
    monkeypatch.setattr("kh_jax.training.plan.has_tpu_compiler", lambda: False)
    monkeypatch.setattr("os.environ", os.environ.copy())  # The command sets variables.


def test_a_plan_explains_its_usable_memory(kh, tiny, no_gpu_compiler):
    command = ["plan", "models/base", *tiny, "--hardware", "h100-1"]
    assert "of 60.00 GiB" in (text := kh(*command).out) and "JAX takes 75% of 80.00 GiB" in text
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = ".9"
    assert kh(*command, "--json").rows[0]["capacity_bytes"] == 72 * 2**30
    assert "kh_jax[cuda]" in kh(*command, "--hlo", "step.txt", status=2).err
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "90%"
    assert "must be a number such as 0.9" in kh(*command, status=2).err
    os.environ["XLA_CLIENT_MEM_FRACTION"] = ".5"
    assert kh(*command, "--json").rows[0]["capacity_bytes"] == 40 * 2**30


def test_a_plan_gives_a_runs_hours_and_cost_and_estimates_for_a_tpu(kh, tiny, corpus, no_gpu_compiler):
    command = ["plan", "models/base", *tiny, "--hardware", "v5e-1", "--price", "12"]
    (found,) = kh(*command, "--gin", "Training.steps=7200", "--mfu", "0.5", "--json").rows
    assert found["method"] == "estimate" and found["hours"] == pytest.approx(4 * found["compute_seconds"])
    assert found["cost"] == pytest.approx(12 * found["hours"])
    command += ["--gin", "Training.steps=None", "--gin", "Training.epochs=3"]
    assert "--data CORPUS" in kh(*command, status=2).err
    assert (
        "18 steps on full-length batches" in (text := kh(*command, "--data", corpus).out)
        and "tpu extra" in text
    )


def test_without_the_compiler_a_gpu_plan_is_an_estimate_and_its_advice_helps(kh, tiny, no_gpu_compiler):
    command = ["plan", "models/base", *tiny, "--hardware", "h100-8", "--gin", f"Training.batch_size={2**24}"]
    text = kh(*command).out
    assert "does not fit (an estimate" in text
    (binding,) = (line.split(": ")[1] for line in text.splitlines() if "Training.microbatches" in line)
    assert kh(*command, "--gin", binding, "--json").rows[0]["fits"]


def test_traffic_counts_loops_and_rings():
    hlo = """
%body (p: f32[8]) -> f32[8] {
  %a = bf16[4,10]{1,0} all-gather(%x), channel_id=1, replica_groups=[2,4]<=[8], dimensions={0}
}
ENTRY %main (p: f32[8]) -> f32[8] {
  %w = f32[8] while(%p), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %s = ((f32[1], f32[2]), (f32[4], f32[8])) all-gather-start(%u, %v), replica_groups=[2,4]<=[8]
  %r = f32[100]{0} all-reduce(%y), replica_groups={{0,1},{2,3},{4,5},{6,7}}
}"""
    found = [(each.kind, each.received) for each in collectives(hlo, 8)]
    assert found == [("all-gather", 3 * 80 * 3 / 4), ("all-gather", 48 * 3 / 4), ("all-reduce", 2 * 400 / 2)]
