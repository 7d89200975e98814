"""Predicts whether a config fits some hardware, and its best possible step time, without that hardware.

If the hardware's compiler is installed, the figures come from compiling the real train step for compile-only
devices. Otherwise they are estimated from the arrays' shapes.
"""

import inspect
import logging
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from kh_jax import storage
from kh_jax.config.resolve import placeholder_vocabulary, resolve
from kh_jax.config.sections import Config
from kh_jax.data.batches import max_length_batch_size
from kh_jax.devices.collectives import collectives
from kh_jax.devices.compile_only import compile_only_devices, has_gpu_compiler, has_tpu_compiler
from kh_jax.devices.hardware import GIB, MEMORY_FRACTION_VARIABLE, Hardware
from kh_jax.devices.mesh import abstract_batch, check_microbatch_divides, mesh_shape, state_specs
from kh_jax.devices.sharding import MESH_AXES
from kh_jax.errors import UserError
from kh_jax.layers.attention_kernels import attend
from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Execution
from kh_jax.models.parameters import AbstractModel
from kh_jax.training.engine import make_engine
from kh_jax.training.lora import is_adapted
from kh_jax.training.step import State, TrainStep
from kh_jax.training.tracing import batch_shapes, forward_passes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """The result of `kh-jax plan`. Byte counts are per chip, and `flops` is for one step over all chips.

    Args:
        method: "compiled" or "estimate".
        attention: the attention kernel, "plain", "cudnn" or "pallas".
        weights: the number of the model's parameters.
        trained_weights: the number of parameters that have optimiser state, including LoRA's adapters.
        memory_bytes: the peak memory of a step. It is None if the compiler ran out of memory without saying
            how much it needed.
        state_bytes: the size of the weights and the optimiser state.
        frozen_bytes: the part of `state_bytes` that holds frozen weights: LoRA's base model, an objective's
            reference model (as in DPO), and a teacher.
        capacity_bytes: the part of a chip's `device_bytes` that JAX may use.
        traffic_bytes: the bytes received in one step, by kind of collective. It is None if the compiler ran
            out of memory.
    """

    hardware: str
    method: str
    attention: str
    mesh: dict[str, int]
    weights: int
    trained_weights: int
    batch_size: int
    microbatches: int
    fits: bool
    memory_bytes: int | None
    state_bytes: int
    frozen_bytes: int
    capacity_bytes: int
    device_bytes: int
    flops: float
    traffic_bytes: dict[str, int] | None
    compute_seconds: float
    traffic_seconds: float
    least_step_seconds: float
    advice: list[str]


class _Footprint(NamedTuple):
    """A step's attention kernel, and its peak memory and communication in bytes per chip."""

    attention: str
    memory: int | None
    traffic: dict[str, int] | None


@dataclass(frozen=True)
class _SimulatedFusedAttention(Execution):
    """Saves the same residuals for the backward pass as a fused attention kernel would, without needing
    one."""

    def implementation_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function is not inspect.unwrap(attend):
            return function
        return lambda attention_config, queries, keys, values, *rest: jax.checkpoint(
            lambda *arrays: function(attention_config, *arrays, *rest)
        )(queries, keys, values)


class _AbstractJob:
    """A training job as abstract arrays, with no devices. Batches are full, at the lengths of `Features`.

    `rows` is the global size of one microbatch.
    """

    def __init__(self, config: Config, hardware: Hardware, teacher: Config | None, slices: int = 1) -> None:
        training, chips = config.training, hardware.chips * slices
        self.config, self.teacher = config, teacher
        self.axis_sizes = dict(zip(MESH_AXES, mesh_shape(config.mesh, chips), strict=True))
        self.rows, self.batch_shards = (
            max_length_batch_size(config) // training.microbatches,
            chips // config.mesh.tensor,
        )
        check_microbatch_divides(self.batch_shards, training.microbatches, self.rows)
        self.vocabulary = placeholder_vocabulary(config)
        dtype = "bfloat16" if training.dtype == "auto" else training.dtype
        backbone = config.backbone if config.mesh.fused_attention and dtype == "bfloat16" else None
        # The TPU's kernel takes no position bias.
        fuses = backbone and (hardware.gpu or not backbone.relative_buckets)
        self.attention = ("cudnn" if hardware.gpu else "pallas") if fuses else "plain"
        execution = (_SimulatedFusedAttention if fuses else Execution)(dtype, config.mesh.rematerialize)
        self.abstract_model = AbstractModel(config.model, self.vocabulary, execution)
        self.step = TrainStep(self.abstract_model, config, teacher)
        self.state, self.shapes = self.step.abstract_state(), batch_shapes(self.step)
        self.trained = self.step.weight_split.trained(self.state.weights)

    def batch(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        whole = abstract_batch(self.shapes, 1)
        return {name: jax.ShapeDtypeStruct((rows, *x.shape[2:]), x.dtype) for name, x in whole.items()}

    def frozen_bytes(self) -> int:
        models = self.step.weight_split.abstract_models
        return sum(self.bytes_per_chip(weights, models[name]) for name, weights in self.state.frozen.items())

    def state_bytes(self) -> int:
        return self.bytes_per_chip((self.state.weights, self.state.optimizer)) + self.frozen_bytes()

    def bytes_per_chip(
        self, tree: Any, abstract_model: AbstractModel | None = None, **axis_overrides: int
    ) -> int:
        """Returns the size of one chip's shards of a tree of weights or optimiser state. `axis_overrides`
        changes the mesh: `fsdp=1` gives the size after an all-gather along the FSDP axis."""
        abstract_model = abstract_model or self.abstract_model
        axis_sizes = self.axis_sizes | axis_overrides
        mesh = jax.sharding.AbstractMesh(tuple(axis_sizes.values()), tuple(axis_sizes))
        specs = state_specs(tree, abstract_model.shapes, abstract_model.axes, axis_sizes)
        return sum(
            math.prod(jax.sharding.NamedSharding(mesh, spec).shard_shape(leaf.shape)) * leaf.dtype.itemsize
            for leaf, spec in zip(jax.tree.leaves(tree), jax.tree.leaves(specs), strict=True)
        )


def plan(
    config: Config, hardware: Hardware, hlo: storage.PathLike | None = None, teacher: Config | None = None
) -> Plan:
    """Returns the memory, communication and best step time of `config` on `hardware`.

    Args:
        hlo: a file to write the compiled program's HLO text to.
        teacher: the teacher's config, for distillation. If it is None, the teacher is assumed to have the
            model's own size.
    """
    has_compiler, usable = has_gpu_compiler() if hardware.gpu else has_tpu_compiler(), hardware.usable_memory
    if hlo and not has_compiler:
        raise UserError(
            f"--hlo needs the compiler. Install the extra: pip install 'kh_jax[{hardware.extra}]'."
        )
    if hlo and (storage.path(hlo).is_dir() or not storage.path(hlo).parent.is_dir()):
        raise UserError(f"--hlo must name a file in a folder that exists, and {hlo} does not.")
    config = resolve(config)
    job = _AbstractJob(config, hardware, teacher)
    attention, memory, traffic = (
        _compiled_footprint(job, hardware, hlo) if has_compiler else _estimated_footprint(job)
    )
    fits = traffic is not None and memory is not None and memory <= usable
    flops = forward_passes(job.step, job.shapes) * job.abstract_model.bind(job.abstract_model.shapes).flops(
        job.shapes
    )
    compute_seconds = flops / (hardware.chips * hardware.flops)
    traffic_seconds = sum((traffic or {}).values()) / hardware.bandwidth
    return Plan(
        hardware=hardware.name,
        method="compiled" if has_compiler else "estimate",
        attention=attention,
        mesh=job.axis_sizes,
        weights=sum(weight.size for weight in job.abstract_model.shapes.values()),
        trained_weights=sum(weight.size for weight in job.trained.values()),
        batch_size=max_length_batch_size(config),
        microbatches=config.training.microbatches,
        fits=fits,
        memory_bytes=memory,
        state_bytes=job.state_bytes(),
        frozen_bytes=job.frozen_bytes(),
        capacity_bytes=usable,
        device_bytes=hardware.memory,
        flops=flops,
        traffic_bytes=traffic,
        compute_seconds=compute_seconds,
        traffic_seconds=traffic_seconds,
        least_step_seconds=max(compute_seconds, traffic_seconds),
        advice=[] if fits else _advice(job, hardware, memory),
    )


def memory_warning(
    config: Config, hardware: Hardware, slices: int, teacher: Config | None = None
) -> str | None:
    """Returns a warning if the resolved `config` is estimated not to fit, and otherwise None. It needs no
    compiler."""
    job = _AbstractJob(config, hardware, teacher, slices)
    if (memory := _estimated_footprint(job).memory or 0) <= hardware.usable_memory:
        return None
    return (
        f"By an estimate this needs {memory / GIB:,.0f} GiB on each chip, and {hardware.name} gives "
        f"{hardware.usable_memory / GIB:.0f}. {'. '.join(_advice(job, hardware, memory))}. `kh-jax plan` "
        f"can tell more."
    )


def _compiled_footprint(job: _AbstractJob, hardware: Hardware, hlo: storage.PathLike | None) -> _Footprint:
    """Compiles the real train step for `hardware`, and reads the footprint from the compiled program."""
    log.info("Compiling for %s. A large model takes a minute or more.", hardware.name)
    with compile_only_devices(hardware) as devices:
        engine = make_engine(job.config, job.vocabulary, devices, job.teacher)
        attention = engine.abstract_model.execution.attention
        try:
            step = engine.compile(engine.layout.abstract(job.shapes))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                if hlo:
                    log.warning("The compiler gave up for lack of memory, so %s is not written.", hlo)
                return _Footprint(attention, _requested_bytes(str(error)), None)
            if attention != "cudnn":
                raise
            # Some releases of JAX compile cuDNN's attention only on a machine that has a GPU.
            log.warning(
                "Planning with plain attention, which takes more memory: %s", str(error).splitlines()[0]
            )
            plain = replace(job.config, mesh=replace(job.config.mesh, fused_attention=False))
            return _compiled_footprint(_AbstractJob(plain, hardware, job.teacher), hardware, hlo)
    text, sizes = step.as_text(), step.memory_analysis()
    if hlo:
        storage.write_output(hlo, text.encode())
    traffic: Counter[str] = Counter()
    for collective in collectives(text, len(devices)):
        traffic[collective.kind] += round(collective.received)
    # On a GPU the temporaries are one allocation, which exists alongside the arguments for the whole step.
    memory = (
        sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
        if hardware.gpu
        else sizes.peak_memory_in_bytes
    )
    ran_fused = "__cudnn$fmha" in text or "tpu_custom_call" in text
    return _Footprint(attention if ran_fused else "plain", memory, dict(+traffic))


def _requested_bytes(error: str) -> int | None:
    """Returns the memory that the compiler's out-of-memory message says the program needs, if it says."""
    if used := re.search(r"(?:Used |temporaries \()([\d.]+)([MGT])", error):
        return int(float(used[1]) * 1024 ** (2 + "MGT".index(used[2])))
    size = re.search(r"size=(\d+)", error)
    return int(size[1]) if size else None


def _estimated_footprint(job: _AbstractJob) -> _Footprint:
    """Estimates the footprint from shapes alone.

    Memory is the sum of the state, the gradients, the weights cast to the compute dtype, and the residuals of
    the backward pass. Traffic counts weights and gradients only, and leaves out what tensor parallelism adds.
    """
    training, axis_sizes = job.config.training, job.axis_sizes

    def residual_bytes(rows: int) -> int:
        def pullback(state: State, batch: Any, seed: Any) -> Any:
            def loss_fn(trained: Any) -> jax.Array:
                # `sums` maps "loss" and each metric to a pair: its sum over the batch, and its weight.
                return job.step.sums(trained, state, batch, Dropout(seed))["loss"][0]

            return jax.tree.leaves(jax.vjp(loss_fn, job.step.weight_split.trained(state.weights))[1])

        traced = jax.make_jaxpr(pullback)(job.state, job.batch(rows), np.uint32(0))
        arrays = {id(each): each.aval for each in traced.jaxpr.outvars}.values()
        return sum(array.size * array.dtype.itemsize for array in arrays)  # type: ignore[attr-defined]

    # Some residuals are copies of weights, and do not grow with the batch. Subtracting the residuals at batch
    # size 1 from those at batch size 2 leaves one example's activations.
    activations = (residual_bytes(2) - residual_bytes(1)) * (job.rows // job.batch_shards)
    # The estimate assumes that the tensor axis shards two thirds of the activations. The other third have the
    # model's width, and are replicated along that axis.
    activations = activations // 3 + 2 * activations // 3 // axis_sizes["tensor"]
    cast_weights = jax.eval_shape(job.abstract_model.for_inference, job.abstract_model.shapes)
    cast_bytes, gradient_bytes = job.bytes_per_chip(cast_weights, fsdp=1), job.bytes_per_chip(job.trained)
    # The model's weights are gathered for both passes, and a frozen model's for one.
    gathered_bytes = 2 * (cast_bytes - job.bytes_per_chip(cast_weights))
    for name in job.step.objective.requirements.frozen:
        abstract_model = job.step.weight_split.abstract_models[name]
        weights = jax.eval_shape(abstract_model.for_inference, abstract_model.shapes)
        gathered_bytes += job.bytes_per_chip(weights, abstract_model, fsdp=1) - job.bytes_per_chip(
            weights, abstract_model
        )
    # A weight matrix with a LoRA adapter counts in full, because the matrix's gradient is summed over devices
    # before the adapter's gradient is computed from it.
    summed = {
        name: x
        for name, x in job.abstract_model.shapes.items()
        if name in job.trained or is_adapted(name, job.trained)
    }
    traffic = {
        "all-gather": gathered_bytes,
        "reduce-scatter": job.bytes_per_chip(summed, fsdp=1) - job.bytes_per_chip(summed),
        "all-reduce": 2 * job.bytes_per_chip(summed) * (axis_sizes["data"] - 1) // axis_sizes["data"],
    }
    memory = job.state_bytes() + gradient_bytes * min(2, training.microbatches) + cast_bytes + activations
    traffic = {kind: size * training.microbatches for kind, size in traffic.items() if size}
    return _Footprint(job.attention, memory, traffic)


def _advice(job: _AbstractJob, hardware: Hardware, memory: int | None) -> list[str]:
    """Suggests changes that could make a job fit into memory."""
    config, axis_sizes, advice = job.config, job.axis_sizes, []
    usable = hardware.usable_memory
    if hardware.gpu and memory and memory < 0.9 * hardware.memory:
        advice.append(f"Let JAX take more of each card: {MEMORY_FRACTION_VARIABLE}=0.9")
    fixed_bytes = job.state_bytes() + job.bytes_per_chip(job.trained)
    if fixed_bytes > usable / 4 and axis_sizes["data"] > 1:
        advice.append(f"Divide the weights and optimiser state further: Mesh.fsdp = {job.batch_shards}")
    elif fixed_bytes > usable / 4 and config.optimizer.name != "adafactor":
        advice.append("Keep less optimiser state: Optimizer.name = 'adafactor'")
    if fixed_bytes < usable:
        if not config.mesh.rematerialize:
            advice.append("Recompute activations in the backward pass: Mesh.rematerialize = True")
        rows_per_shard = job.rows // job.batch_shards
        excess_factor = ((memory or 2 * usable) - fixed_bytes) / (usable - fixed_bytes)
        if rows_per_shard > 1:
            parts = next(
                (n for n in range(2, rows_per_shard) if n > excess_factor and rows_per_shard % n == 0),
                rows_per_shard,
            )
            microbatches = parts * config.training.microbatches
            advice.append(f"Take the same batch in smaller parts: Training.microbatches = {microbatches}")
        else:
            advice += [
                "Split each example over more chips, with a higher Mesh.tensor",
                "Lower Features.source_length or Features.target_length",
            ]
    return advice or ["Choose more chips or larger ones, or a smaller model"]
