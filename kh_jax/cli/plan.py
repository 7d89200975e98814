"""kh-jax plan."""

import argparse
import dataclasses
import json
import os
from typing import TYPE_CHECKING

from kh_jax.cli.configuring import add_config_arguments, add_teacher_argument, read_config, read_teacher
from kh_jax.devices.hardware import GIB, MEMORY_SHARE, hardware

if TYPE_CHECKING:
    from kh_jax.training.plan import Plan

# Planning takes no accelerator, even on a machine that has one. Without the second variable, libtpu would ask
# a cloud metadata server which TPU this is; the rest spare its warnings, log files and lock.
_COMPILE_ONLY = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--hardware", required=True, metavar="NAME", help="such as v5e-16, v5p-128, v6e-256 or h100-8"
    )
    add_teacher_argument(parser)
    parser.add_argument("--hlo", metavar="FILE", help="write the compiled program there, as text")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    target = hardware(args.hardware)
    # Before JAX is imported, which reading the config does.
    os.environ.update(_COMPILE_ONLY)
    # Tuning each kernel takes half of the TPU compiler's time. Without it, memory comes out a little high.
    if target.gpu is None:
        os.environ.setdefault("JAX_OPTIMIZATION_LEVEL", "O1")
    config = read_config(args)

    from kh_jax.training.plan import plan

    found = plan(config, target, args.hlo, read_teacher(args, config))
    print(json.dumps(dataclasses.asdict(found)) if args.json else _as_text(found))


def _as_text(plan: "Plan") -> str:
    def gib(size: float) -> str:
        return f"{size / GIB:,.2f} GiB"

    method = f"compiled, with {plan.attention} attention"
    if plan.method != "compiled":
        method = "an estimate, from shapes alone; with the cuda extra installed, it is compiled"
    memory = "too much" if plan.memory_bytes is None else gib(plan.memory_bytes)
    traffic = ", ".join(f"{kind} {gib(size)}" for kind, size in sorted((plan.traffic_bytes or {}).items()))
    limit = "arithmetic" if plan.compute_seconds >= plan.traffic_seconds else "traffic"
    share = plan.capacity_bytes / plan.device_bytes
    rows = {
        "Mesh": " x ".join(f"{axis} {size}" for axis, size in plan.mesh.items()),
        "Model": f"{plan.weights:,} weights; {plan.trained_weights:,} are trained",
        "Batch": f"{plan.batch_size} examples" + f" in {plan.microbatches} parts" * (plan.microbatches > 1),
        "Memory per chip": f"{memory} of {gib(plan.capacity_bytes)}; "
        f"weights and optimiser state take {gib(plan.state_bytes)}",
        "Frozen weights": f"{gib(plan.frozen_bytes)} of that",
        "Usable memory": f"JAX takes {share:.0%} of {gib(plan.device_bytes)}; {MEMORY_SHARE} changes that",
        "Arithmetic": f"{plan.flops / 1e12:,.2f} TFLOP a step, over all chips",
        "Traffic per chip": "unknown" if plan.traffic_bytes is None else traffic or "none",
        "Step time": f"at least {1000 * plan.least_step_seconds:,.1f} ms, bound by {limit}",
    }
    if not plan.frozen_bytes:
        del rows["Frozen weights"]
    if share == 1:
        del rows["Usable memory"]
    lines = [f"{plan.hardware}: {'fits' if plan.fits else 'does not fit'} ({method})"]
    lines += [f"  {name:<18}{value}" for name, value in rows.items()]
    if plan.advice:
        lines += ["What to change:", *(f"  {line}" for line in plan.advice)]
    return "\n".join(lines)
