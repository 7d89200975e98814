"""Measures training throughput: examples and tokens per second, padding, memory, and model FLOPs utilisation
(MFU)."""

import math
import resource
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax

from kh_jax.devices.hardware import published_flops
from kh_jax.models.interface import Shapes, Trainable
from kh_jax.training.engine import Engine
from kh_jax.training.step import StepMetrics
from kh_jax.training.tracing import forward_passes


def peak_flops(dtype: str) -> float | None:
    """Returns the published peak FLOP/s of all the job's devices together. It is None unless the accelerator
    is a known one and `dtype` is bfloat16."""
    published = published_flops(jax.local_devices()[0].device_kind) if dtype == "bfloat16" else None
    return published and jax.device_count() * published


def forward_flops(model: Trainable, shapes: Shapes, tokens: Mapping[str, int]) -> float:
    """Returns the FLOPs of one forward pass, at each feature's mean length without padding. `tokens` counts
    each feature's non-padding tokens."""
    return model.flops(
        {name: (*shapes[name][:-1], round(n / math.prod(shapes[name][:-1]))) for name, n in tokens.items()}
    )


def peak_memory() -> int:
    """Returns the peak bytes in use on this host's fullest accelerator, or on a CPU this process's peak
    RSS."""
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()]
    return max(peaks) or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class ThroughputMeter:
    """Accumulates the throughput of train steps. `shapes` are those of a typical batch.

    MFU is the model's FLOPs on non-padding tokens, over the devices' peak. It is left out if either is
    unknown.
    """

    def __init__(self, engine: Engine, shapes: Shapes) -> None:
        self._engine, self._model = engine, engine.abstract_model.bind(engine.abstract_model.shapes)
        self._peak_flops = peak_flops(engine.abstract_model.execution.dtype)
        # The cost of a train step, as a multiple of the FLOPs of one forward pass.
        self._forward_passes = forward_passes(engine.train_step, shapes) if self._peak_flops else math.nan
        self._totals: Counter[str] = Counter()
        self.steps = 0

    def add(self, shapes: Shapes, metrics: StepMetrics, seconds: float, wait: float) -> dict[str, Any]:
        """Records a step that took `seconds`, of which `wait` went on waiting for input. Returns its
        metrics."""
        tokens = {name: int(count) for name, count in metrics.tokens.items()}
        step = {
            "examples": int(metrics.examples),
            "tokens": sum(tokens.values()),
            "positions": sum(math.prod(shapes[name]) for name in tokens),
            "flops": self._forward_passes * forward_flops(self._model, shapes, tokens),
            "seconds": seconds,
            "wait": wait,
        }
        self._totals.update(step)
        self.steps += 1
        return {
            "examples": step["examples"],
            "seconds": seconds,
            "input_wait_seconds": wait,
            **self._rates(step),
        }

    def summary(self) -> dict[str, Any]:
        """Returns the throughput over all recorded steps, or {} if there are none."""
        totals = self._totals
        if not self.steps:
            return {}
        flops = {
            "model_flops_per_second": totals["flops"] / totals["seconds"],
            "peak_flops_per_second": self._peak_flops,
        }
        return (
            self._rates(totals)
            | {
                "step_seconds": totals["seconds"] / self.steps,
                "input_wait_share": totals["wait"] / totals["seconds"],
            }
            | (flops if math.isfinite(totals["flops"]) else {})
        )

    def _rates(self, sums: Mapping[str, float]) -> dict[str, Any]:
        mfu = sums["flops"] / sums["seconds"] / (self._peak_flops or math.nan)
        return {
            "examples_per_second": sums["examples"] / sums["seconds"],
            "tokens_per_second": sums["tokens"] / sums["seconds"],
            "padding_share": 1 - sums["tokens"] / sums["positions"],
            **({"mfu": mfu} if math.isfinite(mfu) else {}),
            "compile_seconds": self._engine.compile_seconds,
            "peak_memory_bytes": peak_memory(),
        }


def describe(summary: Mapping[str, Any]) -> str:
    """Formats a `ThroughputMeter.summary` as one line for the log."""
    mfu_clause = ", at an MFU of {mfu:.0%}" if "mfu" in summary else ""
    return (
        "{examples_per_second:,.1f} examples/s and {tokens_per_second:,.0f} real tokens/s"
        + mfu_clause
        + ". Padding {padding_share:.1%}, input wait "
        "{input_wait_share:.1%}, compiling {compile_seconds:.0f} s, peak memory {gib:.1f} GiB."
    ).format(**summary, gib=summary["peak_memory_bytes"] / 2**30)
