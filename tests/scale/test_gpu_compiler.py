"""What XLA makes of the paper's model for H100s, on a machine with none. Bounds are for 2 + 2 layers."""

import json
import math
import os
import pathlib
import re
import subprocess
import sys

import jax
import pytest

from kh_jax.devices.compile_only import has_gpu_compiler

BESIDE = pathlib.Path(sys.prefix, "gpu-compiler")
SCRIPT = pathlib.Path(__file__).parents[2] / "benchmarks" / "compiled_for_gpu.py"
SHALLOW = ["Backbone.encoder_layers=2", "Backbone.decoder_layers=2"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (BESIDE.exists() or has_gpu_compiler()), reason="needs the cuda extra"),
]
needs_cudnn = pytest.mark.skipif(
    jax.__version_info__ >= (0, 12), reason="this JAX compiles cuDNN's attention only where there is a card"
)


def python(*words, compiler=True):
    variables = os.environ | {"XLA_FLAGS": "", "PYTHONPATH": str(BESIDE) if compiler else ""}
    done = subprocess.run([sys.executable, *map(str, words)], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@needs_cudnn
def test_a_training_step_moves_and_keeps_little():
    found = python(SCRIPT, "train", *SHALLOW)
    assert found["other_gb"] < 13.5 and found["products_gb"] < 10 and found["temporaries_gib"] < 2.9
    # Forwards and backwards: two in the encoder, the filter, and three in each decoder block, less one.
    assert found["fused_attention_calls"] == 2 * 8


def test_three_lstm_layers_launch_few_kernels_for_each_position():
    found = python(
        SCRIPT, "train", "--size=summ_hieratt", "Features.source_length=22", "Features.target_length=6"
    )
    assert found["kernels"] < 700


@needs_cudnn
def test_on_eight_cards_weights_are_divided_and_each_layer_sums_once():
    found = python(SCRIPT, "train", *SHALLOW, "Mesh.fsdp=2", "Mesh.tensor=4", "--hardware", "h100-8")
    assert found["fused_attention_calls"] == 2 * 8
    # Only the table of positions, with its two moments, has no axis for tensor parallelism.
    assert found["pieces"].keys() == {"2", "8"} and found["pieces"]["2"] == 3
    # The filter is the fifth layer at the length of the article. Each look-up of words gathers its columns.
    assert found["forward_sums"] == {
        "all-reduce inputs": 2 * 2 + 1,
        "all-reduce targets": 2 * 4,
        **{f"all-gather {name}": 1 for name in ("inputs", "keyphrases", "targets")},
    }


@needs_cudnn
def test_the_decoding_loop_converts_no_weight_and_no_memory():
    found = python(SCRIPT, "decode", *SHALLOW)
    for shape in found["converted_shapes"]:
        sides = [int(side) for side in re.findall(r"[\[,](\d+)", shape)]
        # What is large belongs to the 640 beams: their activations, or their scores over the article.
        assert math.prod(sides) < 100_000 or (
            math.prod(sides) % 640 == 0 and math.prod(sides) <= 640 * 12 * 1024
        )
    assert found["step_gb"] < 2.2
    assert found["temporaries_gib"] < found["planned_gib"]


KEY = """
import hashlib, json, sys
sys.path.insert(0, sys.argv[1])
from paper_sizes import sized
from kh_jax.devices.compile_only import compile_only_devices
from kh_jax.devices.hardware import hardware
from kh_jax.models.interface import Vocabulary
from kh_jax.training.tracing import batch_shapes
from kh_jax.training.engine import Engine, _Program
config = sized("flan_t5_base", {"Backbone.encoder_layers": 1, "Backbone.decoder_layers": 1, "Mesh.tensor": 2})
with compile_only_devices(hardware("h100-8")) as devices:
    engine = Engine(config, Vocabulary(32128, 1, 2, 0), devices)
    text = engine._lower(_Program.of(engine.layout.abstract(batch_shapes(engine.train_step)))).as_text()
print(json.dumps([hashlib.sha256(text.encode()).hexdigest(), "__cudnn$fmha" in text]))
"""


def test_two_processes_write_the_same_program_so_the_second_finds_it_in_the_cache():
    first, second = (python("-c", KEY, SCRIPT.parent) for _ in range(2))
    assert first == second and first[1]


@pytest.mark.parametrize("pmap", [False, True])
def test_plan_compiles_and_writes_its_program(tiny, tmp_path, pmap):
    words = ["-m", "kh_jax", "plan", "models/add_fuse_key", *tiny, "--gin", "Training.dtype='auto'", "--json"]
    found = python(*words, f"--gin=Mesh.pmap={pmap}", "--hardware", "a100-2", "--hlo", tmp_path / "step.txt")
    assert found["method"] == "compiled" and found["fits"] and found["traffic_bytes"]["all-reduce"] > 0
    assert ("__cudnn$fmha" in (tmp_path / "step.txt").read_text()) == (found["attention"] == "cudnn")


@needs_cudnn
def test_without_the_compiler_the_estimate_is_near_its_figure(tiny):
    sizes = {"width": 256, "heads": 4, "mlp_width": 1024, "encoder_layers": 3, "positions": 512}
    bindings = [f"Backbone.{name}={size}" for name, size in sizes.items()]
    bindings += ["Features.source_length=512", "Training.batch_size=64", "Training.dtype='auto'"]
    words = ["-m", "kh_jax", "plan", "models/base", *tiny, *(f"--gin={each}" for each in bindings), "--json"]
    compiled, estimate = (python(*words, "--hardware", "h100-1", compiler=on) for on in (True, False))
    if not has_gpu_compiler():
        assert estimate["method"] == "estimate"
    assert estimate["memory_bytes"] == pytest.approx(compiled["memory_bytes"], rel=0.25)
