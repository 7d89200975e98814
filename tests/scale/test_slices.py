"""Data parallelism across two slices, compiled for CPU devices that carry slice indices."""

import json
import os
import subprocess
import sys

import pytest

COMPILE = r"""
import json, re, sys, types
import jax, numpy as np
from kh_jax.config.gin_files import load_config
from kh_jax.config.resolve import resolve
from kh_jax.devices import mesh
from kh_jax.devices.collectives import collectives
from kh_jax.models.interface import Vocabulary
from kh_jax.training.tracing import batch_shapes
from kh_jax.training.engine import make_engine

grid = mesh.device_grid
def sliced(config, devices):
    # Odd and even devices, so that no plain reshape gives the right mesh.
    facts = {"platform": "tpu", "device_kind": "TPU v5 lite", "process_index": 0, "core_on_chip": 0}
    places = [{"slice_index": n % 2, "coords": (n // 2 % 2, n // 4, 0)} for n in range(8)]
    found = grid(config, [types.SimpleNamespace(id=d.id, **places[d.id], **facts) for d in devices])
    return np.vectorize(lambda each: devices[each.id])(found)
mesh.device_grid = sliced
config = resolve(load_config(["models/add_fuse_key"], [*sys.argv[1:], "Mesh.fsdp=4"]))
engine = make_engine(config, Vocabulary(config.backbone.vocabulary_size, 1, 2, 0))
text = engine.compile(engine.layout.abstract(batch_shapes(engine.train_step))).as_text()
slices = [[device.id % 2 for device in row.flat] for row in engine.mesh.devices]
print(json.dumps([slices, [(each.kind, each.group) for each in collectives(text, 8)]]))
"""


@pytest.mark.slow
def test_only_the_data_axis_and_its_sums_cross_slices(tiny):
    command = [sys.executable, "-c", COMPILE, *tiny[1::2]]
    done = subprocess.run(
        command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    slices, collectives = json.loads(done.stdout)
    assert slices == [[0] * 4, [1] * 4]
    # A group of four is one slice's fsdp axis. The groups of two and of eight span both slices.
    assert {kind for kind, group in collectives if group != 4} == {"all-reduce"}
    assert ["all-gather", 4] in collectives
