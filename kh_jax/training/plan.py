"""Whether a config fits some hardware, and how fast it could be at best, without that hardware."""

import importlib.util
import logging
import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from kh_jax.config.resolve import resolve
from kh_jax.config.sections import Config
from kh_jax.errors import UserError
from kh_jax.layers.dropout import Noise
from kh_jax.layers.linear import tracing_for
from kh_jax.models.interface import Execution, Vocabulary
from kh_jax.models.parameters import Blueprint
from kh_jax.training import sharding
from kh_jax.training.batches import full_rows
from kh_jax.training.benchmark import batch_shapes
from kh_jax.training.collectives import collectives
from kh_jax.training.engine import Engine
from kh_jax.training.hardware import Hardware
from kh_jax.training.step import Update

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """Bytes are per chip, and FLOPs for all chips. `method` is "compiled" or "estimate". Where the compiler
    gives up for lack of memory, `traffic_bytes` is None, and so is `memory_bytes` if it names no figure."""

    hardware: str
    method: str
    mesh: dict[str, int]
    weights: int
    batch_size: int
    microbatches: int
    fits: bool
    memory_bytes: int | None
    state_bytes: int
    capacity_bytes: int
    flops: float
    traffic_bytes: dict[str, int] | None
    compute_seconds: float
    traffic_seconds: float
    least_step_seconds: float
    advice: list[str]


class _Job:
    """What follows from the shapes alone. Batches are full, at `Features`' lengths."""

    def __init__(self, config: Config, chips: int) -> None:
        training = config.training
        self.config = config
        self.ways = dict(zip(sharding.AXES, sharding.mesh_shape(config.mesh, chips), strict=True))
        self.rows, self.batch_ways = full_rows(config) // training.microbatches, chips // config.mesh.tensor
        sharding.check_rows(self.batch_ways, training.microbatches, self.rows)
        size = config.backbone.vocabulary_size if config.backbone else config.words.size  # type: ignore[union-attr]
        self.vocabulary = Vocabulary(size, start=1, end=2, unknown=0)
        dtype = "bfloat16" if training.dtype == "auto" else training.dtype
        self.blueprint = Blueprint(config.model, self.vocabulary, Execution(dtype, config.mesh.rematerialize))
        update = Update(self.blueprint, config)
        self.weights, self.trained = self.blueprint.shapes, update.trained(self.blueprint.shapes)
        self.state = self.weights, jax.eval_shape(update.initial_optimizer, self.weights)

    def batch(self, *leading: int) -> dict[str, jax.ShapeDtypeStruct]:
        shapes = batch_shapes(self.config)
        return {name: jax.ShapeDtypeStruct(leading + shape[1:], np.int32) for name, shape in shapes.items()}

    def bytes_per_chip(self, tree: Any, **other_ways: int) -> int:
        ways = self.ways | other_ways
        mesh = jax.sharding.AbstractMesh(tuple(ways.values()), tuple(ways))

        def share(leaf: Any) -> int:
            place = jax.sharding.NamedSharding(mesh, sharding.weight_spec(leaf.shape, ways))
            return math.prod(place.shard_shape(leaf.shape)) * leaf.dtype.itemsize

        return sum(map(share, jax.tree.leaves(tree)))


def plan(config: Config, hardware: Hardware) -> Plan:
    config = resolve(config)
    job = _Job(config, hardware.chips)
    memory, traffic = _compiled(job, hardware) if hardware.topology else _estimated(job)
    fits = traffic is not None and memory is not None and memory <= hardware.memory
    # The backward pass costs two forward passes, and nothing where the weights and all below are frozen.
    passes = 3 if len(job.trained) == len(job.weights) else 1
    flops = passes * job.blueprint.bind(job.weights).flops(batch_shapes(config))
    compute_seconds = flops / (hardware.chips * hardware.flops)
    traffic_seconds = sum((traffic or {}).values()) / hardware.bandwidth
    return Plan(
        hardware=hardware.name,
        method="compiled" if hardware.topology else "estimate",
        mesh=job.ways,
        weights=sum(weight.size for weight in job.weights.values()),
        batch_size=full_rows(config),
        microbatches=config.training.microbatches,
        fits=fits,
        memory_bytes=memory,
        state_bytes=job.bytes_per_chip(job.state),
        capacity_bytes=hardware.memory,
        flops=flops,
        traffic_bytes=traffic,
        compute_seconds=compute_seconds,
        traffic_seconds=traffic_seconds,
        least_step_seconds=max(compute_seconds, traffic_seconds),
        advice=[] if fits else _advice(job, hardware, memory),
    )


def _compiled(job: _Job, hardware: Hardware) -> tuple[int | None, dict[str, int] | None]:
    """Memory and traffic of the trainer's own step, by the TPU compiler."""
    if importlib.util.find_spec("libtpu") is None:
        raise UserError(
            "Planning for a TPU needs its compiler. Install the extra: pip install 'kh_jax[tpu]'."
        )
    devices = topologies.get_topology_desc(hardware.topology or "", "tpu").devices
    engine = Engine(job.config, job.vocabulary, devices)
    log.info("Compiling for %s. A large model takes minutes; Mesh.scan_layers shortens that.", hardware.name)
    try:
        step = engine.compile(engine.layout.abstract(batch_shapes(job.config)))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _bytes_wanted(str(error)), None
    traffic: Counter[str] = Counter()
    for collective in collectives(step.as_text(), len(devices)):
        traffic[collective.kind] += round(collective.received)
    return step.memory_analysis().peak_memory_in_bytes, dict(+traffic)


def _bytes_wanted(error: str) -> int | None:
    if used := re.search(r"(?:Used |temporaries \()([\d.]+)([MGT])", error):
        return int(float(used[1]) * 1024 ** (2 + "MGT".index(used[2])))
    size = re.search(r"size=(\d+)", error)
    return int(size[1]) if size else None


def _estimated(job: _Job) -> tuple[int, dict[str, int]]:
    """Memory is the state, the gradients, and all that JAX keeps for the backward pass before any fusion.
    Traffic is that of the weights and gradients; what tensor parallelism adds is left out."""
    training, ways = job.config.training, job.ways

    def kept(rows: int) -> int:
        def pullback(weights: Any, batch: Any, seed: Any) -> Any:
            def objective(trained: Any) -> jax.Array:
                model = job.blueprint.bind(weights | trained)
                return model.loss(batch, Noise(seed), training.label_smoothing).objective

            return jax.tree.leaves(jax.vjp(objective, {name: weights[name] for name in job.trained})[1])

        with tracing_for("gpu"):
            leaves = jax.eval_shape(pullback, job.weights, job.batch(rows), np.uint32(0))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)

    # The difference leaves out the copies of weights.
    activations = (kept(2) - kept(1)) * (job.rows // job.batch_ways) // ways["tensor"]
    gradients = job.bytes_per_chip(job.trained)
    others = job.bytes_per_chip(job.weights, fsdp=1) - job.bytes_per_chip(job.weights)
    traffic = {
        "all-gather": 2 * others * jax.numpy.dtype(job.blueprint.execution.dtype).itemsize // 4,
        "reduce-scatter": job.bytes_per_chip(job.trained, fsdp=1) - gradients,
        "all-reduce": 2 * gradients * (ways["data"] - 1) // ways["data"],
    }
    memory = job.bytes_per_chip(job.state) + gradients * min(2, training.microbatches) + activations
    return memory, {kind: size * training.microbatches for kind, size in traffic.items() if size}


def _advice(job: _Job, hardware: Hardware, memory: int | None) -> list[str]:
    config, ways, advice = job.config, job.ways, []
    fixed = job.bytes_per_chip((job.state, job.trained))
    if fixed > hardware.memory / 4 and ways["data"] > 1:
        advice.append(f"Divide the weights and optimiser state further: Mesh.fsdp = {job.batch_ways}")
    elif fixed > hardware.memory / 4 and config.optimizer.name != "adafactor":
        advice.append("Keep less optimiser state: Optimizer.name = 'adafactor'")
    if fixed < hardware.memory:
        if not config.mesh.rematerialize:
            advice.append("Recompute activations in the backward pass: Mesh.rematerialize = True")
        own_rows = job.rows // job.batch_ways
        too_large = ((memory or 2 * hardware.memory) - fixed) / (hardware.memory - fixed)
        if own_rows > 1:
            parts = next((n for n in range(2, own_rows) if n > too_large and own_rows % n == 0), own_rows)
            microbatches = parts * config.training.microbatches
            advice.append(f"Take the same batch in smaller parts: Training.microbatches = {microbatches}")
        else:
            advice.append("Split each example over more chips, with a higher Mesh.tensor")
            advice.append("Lower Features.source_length or Features.target_length")
    return advice or ["Choose more chips or larger ones, or a smaller model"]
