"""How fast steps go, and how much of the devices' arithmetic they use."""

import functools
import math
import resource
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from kh_jax.devices.hardware import published_flops
from kh_jax.models.interface import Shapes, Trainable
from kh_jax.training.engine import Engine
from kh_jax.training.step import Report


@functools.cache
def peak_flops(dtype: str) -> float:
    """Of all the job's devices: the maker's figure where it is known, and else a large matrix product's."""
    device = jax.local_devices()[0]
    on_cpu = device.platform == "cpu"
    count = jax.process_count() if on_cpu else jax.device_count()
    if dtype == "bfloat16" and (published := published_flops(device.device_kind)):
        return count * published
    side = 1024 if on_cpu else 8192
    matrix, product = (
        jnp.ones((side, side), dtype),
        jax.jit(functools.partial(jnp.dot, preferred_element_type="float32")),
    )
    times = []
    for _ in range(12):
        started = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - started)
    return count * 2 * side**3 / min(times)


def real_flops(model: Trainable, shapes: Shapes, tokens: Mapping[str, int]) -> float:
    """Three forward passes, whatever is frozen or recomputed, at each feature's mean real length."""
    real = {
        name: (*shape[:-1], round(tokens[name] / math.prod(shape[:-1]))) for name, shape in shapes.items()
    }
    return 3 * model.flops(real)


def peak_memory() -> int:
    """Bytes on the fullest of this host's accelerators, or else of this process."""
    peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.local_devices()]
    return max(peaks) or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Meter:
    """Adds up steps."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._model = engine, engine.blueprint.bind(engine.blueprint.shapes)
        self._peak = peak_flops(engine.blueprint.execution.dtype)
        self._totals: Counter[str] = Counter()
        self.steps = 0

    def add(self, shapes: Shapes, report: Report, seconds: float, wait: float) -> dict[str, Any]:
        """Returns this step's own figures."""
        tokens = {name: int(count) for name, count in report.tokens.items()}
        step = {
            "examples": int(report.examples),
            "tokens": sum(tokens.values()),
            "places": sum(map(math.prod, shapes.values())),
            "flops": real_flops(self._model, shapes, tokens),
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
        totals = self._totals
        if not self.steps:
            return {}
        return self._rates(totals) | {
            "step_seconds": totals["seconds"] / self.steps,
            "input_wait_share": totals["wait"] / totals["seconds"],
            "model_flops_per_second": totals["flops"] / totals["seconds"],
            "peak_flops_per_second": self._peak,
        }

    def _rates(self, sums: Mapping[str, float]) -> dict[str, Any]:
        return {
            "examples_per_second": sums["examples"] / sums["seconds"],
            "tokens_per_second": sums["tokens"] / sums["seconds"],
            "padding_share": 1 - sums["tokens"] / sums["places"],
            "utilisation": sums["flops"] / sums["seconds"] / self._peak,
            "compile_seconds": self._engine.compile_seconds,
            "peak_memory_bytes": peak_memory(),
        }


def describe(summary: Mapping[str, Any]) -> str:
    share = ", at {utilisation:.0%} of the peak FLOP rate" * math.isfinite(summary["utilisation"])
    return (
        "{examples_per_second:,.1f} examples/s and {tokens_per_second:,.0f} real tokens/s"
        + share
        + ". Padding {padding_share:.1%}, input wait "
        "{input_wait_share:.1%}, compiling {compile_seconds:.0f} s, peak memory {gib:.1f} GiB."
    ).format(**summary, gib=summary["peak_memory_bytes"] / 2**30)
