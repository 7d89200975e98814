"""`kh-jax plan`: estimates a config's memory, time and cost on hardware that need not be present."""

import argparse
import dataclasses
import json
import math
import os
from typing import TYPE_CHECKING, Any

from kh_jax.cli.common_flags import add_config_arguments, add_teacher_argument, read_config, read_teacher
from kh_jax.devices.hardware import GIB, MEMORY_FRACTION_VARIABLE, hardware
from kh_jax.errors import UserError

if TYPE_CHECKING:
    from kh_jax.config.sections import Config
    from kh_jax.training.plan import Plan

# The model FLOPs utilisation (MFU) that Transformers of this size roughly reach on a GPU. `kh-jax benchmark`
# measures it for a given job.
_DEFAULT_MFU = 0.25
# Planning only compiles, so it uses no accelerator even if the machine has one. TPU_SKIP_MDS_QUERY stops
# libtpu from asking a cloud metadata server which TPU this is. The variables after it avoid libtpu's
# warnings, log files and lock.
_COMPILE_ONLY_ENV = {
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
        "--hardware",
        required=True,
        metavar="NAME",
        help="the hardware to plan for, such as v5e-16, v5p-128, v6e-256 or h100-8",
    )
    add_teacher_argument(parser)
    parser.add_argument(
        "--data",
        metavar="CORPUS",
        help="the training corpus, to count the steps of a run whose length is set in epochs",
    )
    parser.add_argument(
        "--mfu",
        type=float,
        default=_DEFAULT_MFU,
        metavar="SHARE",
        help=f"the model FLOPs utilisation to assume for the run's duration (default: {_DEFAULT_MFU})",
    )
    parser.add_argument(
        "--price",
        type=float,
        metavar="P",
        help="the price of one hour of all the chips in --hardware, to estimate the run's cost",
    )
    parser.add_argument(
        "--hlo", metavar="FILE", help="write the compiled training step to this file, as HLO text"
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(args: argparse.Namespace) -> None:
    target = hardware(args.hardware)
    if not 0 < args.mfu <= 1:
        raise UserError("--mfu is a share of the peak, above 0 and at most 1, such as 0.3.")
    if args.price is not None and not 0 <= args.price < math.inf:
        raise UserError("--price must be 0 or more.")
    # Set these before reading the config, because that imports JAX.
    os.environ.update(_COMPILE_ONLY_ENV)
    # O1 skips kernel tuning, which takes half of the TPU compiler's time. The memory estimate is then a
    # little high.
    if target.gpu is None:
        os.environ.setdefault("JAX_OPTIMIZATION_LEVEL", "O1")
    config = read_config(args)
    steps = _total_steps(config, args.data)
    if args.price is not None and steps is None:
        raise UserError("--price needs the run's length. Add --data CORPUS, or bind Training.steps.")

    from kh_jax.training.plan import plan

    result = plan(config, target, args.hlo, read_teacher(args, config))
    step_seconds = max(result.compute_seconds / args.mfu, result.traffic_seconds)
    hours = None if steps is None else steps * step_seconds / 3600
    cost = None if hours is None or args.price is None else hours * args.price
    whole_run = {"steps": steps, "assumed_mfu": args.mfu, "hours": hours, "cost": cost}
    print(json.dumps(dataclasses.asdict(result) | whole_run) if args.json else _as_text(result, whole_run))


def _total_steps(config: "Config", corpus: str | None) -> int | None:
    from kh_jax.corpus.store import Corpus
    from kh_jax.data.batches import max_length_batch_size

    if config.training.steps or not corpus:
        return config.training.steps
    return math.ceil(
        config.training.epochs
        * math.ceil(len(Corpus.open(corpus).records("train")) / max_length_batch_size(config))
    )


def _as_text(plan: "Plan", whole_run: dict[str, Any]) -> str:
    def gib(size: float) -> str:
        return f"{size / GIB:,.2f} GiB"

    method = f"compiled, with {plan.attention} attention"
    if plan.method != "compiled":
        method = f"an estimate from shapes; install the {hardware(plan.hardware).extra} extra to compile it"
    memory = "too much" if plan.memory_bytes is None else gib(plan.memory_bytes)
    traffic = ", ".join(f"{kind} {gib(size)}" for kind, size in sorted((plan.traffic_bytes or {}).items()))
    bottleneck = "arithmetic" if plan.compute_seconds >= plan.traffic_seconds else "traffic"
    usable_share = plan.capacity_bytes / plan.device_bytes
    parts = f" in {plan.microbatches} parts" if plan.microbatches > 1 else ""
    rows = {
        "Mesh": " x ".join(f"{axis} {size}" for axis, size in plan.mesh.items()),
        "Model": f"{plan.weights:,} weights; {plan.trained_weights:,} are trained",
        "Batch": f"{plan.batch_size} examples{parts}",
        "Memory per chip": f"{memory} of {gib(plan.capacity_bytes)}; "
        f"weights and optimiser state take {gib(plan.state_bytes)}",
        "Frozen weights": f"{gib(plan.frozen_bytes)} of that",
        "Usable memory": f"JAX takes {usable_share:.0%} of {gib(plan.device_bytes)}; "
        f"{MEMORY_FRACTION_VARIABLE} changes that",
        "Arithmetic": f"{plan.flops / 1e12:,.2f} TFLOP a step, over all chips",
        "Traffic per chip": "unknown" if plan.traffic_bytes is None else traffic or "none",
        "Step time": f"at least {1000 * plan.least_step_seconds:,.1f} ms, bound by {bottleneck}",
    }
    if whole_run["steps"] is None:
        rows["Whole run"] = "add --data CORPUS, or bind Training.steps, for its hours"
    else:
        rows["Whole run"] = (
            "{steps:,} steps on full-length batches take {hours:,.2f} hours at {assumed_mfu:.0%} MFU".format(
                **whole_run
            )
        )
    if whole_run["cost"] is not None:
        rows["Cost"] = f"{whole_run['cost']:,.2f}, without start-up, validation and restarts"
    if not plan.frozen_bytes:
        del rows["Frozen weights"]
    if usable_share == 1:
        del rows["Usable memory"]
    lines = [f"{plan.hardware}: {'fits' if plan.fits else 'does not fit'} ({method})"]
    lines += [f"  {name:<18}{value}" for name, value in rows.items()]
    if plan.advice:
        lines += ["What to change:", *(f"  {line}" for line in plan.advice)]
    return "\n".join(lines)
