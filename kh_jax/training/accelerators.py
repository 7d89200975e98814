"""The compiler's options and the attention kernel, by kind of device."""

import functools
import logging
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kh_jax import hosts
from kh_jax.config.sections import Mesh
from kh_jax.layers import attention_kernels
from kh_jax.layers.attention_kernels import Kernel, Visible
from kh_jax.layers.dropout import Noise

# Lets collectives run beside arithmetic. The TPU compiler does so by default.
_SEVERAL_GPUS = {"xla_gpu_enable_latency_hiding_scheduler": True}
# XLA's own loops would otherwise use half of an AVX-512 register. Other processors ignore it.
_CPU = {"xla_cpu_prefer_vector_width": 512}

log = logging.getLogger(__name__)


def compiler_options(devices: Sequence[Any]) -> dict[str, Any] | None:
    """A flag that the user has set in XLA_FLAGS stays as it is."""
    by_platform: dict[str, dict[str, Any]] = {"cpu": _CPU, "gpu": _SEVERAL_GPUS if len(devices) > 1 else {}}
    options = by_platform.get(devices[0].platform, {})
    return {
        name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")
    } or None


def attention_kernel(mesh: Mesh, dtype: str, devices: Sequence[Any]) -> Kernel:
    platform = devices[0].platform
    if not mesh.fused_attention or mesh.tensor > 1 or dtype != "bfloat16" or platform not in ("gpu", "tpu"):
        return "plain"
    kernel: Kernel = "cudnn" if platform == "gpu" else "pallas"
    # `plan` compiles for devices that are not there, and so cannot try the kernel.
    if platform == jax.default_backend() and (
        fault := next(filter(None, hosts.gather(kernel_fault(kernel))), "")
    ):
        log.warning("Attention is not fused, since the %s kernel failed its check: %s", kernel, fault)
        return "plain"
    return kernel


@functools.cache
def kernel_fault(kernel: Kernel) -> str:
    """Runs the kernel beside plain attention, forwards and backwards, with padding and an empty row.
    Returns what went wrong, or ""."""
    random = np.random.default_rng(0)
    real = np.arange(512) < np.array([[512], [300], [0]])
    arrays = [0.5 * random.standard_normal((3, 2, 512, 64), np.float32) for _ in range(3)]
    biases = [None, random.standard_normal((2, 512, 512), np.float32)][: 1 + (kernel == "cudnn")]

    def total(fused: bool, arrays: list[jax.Array], bias: jax.Array | None) -> jax.Array:
        arguments: Any = *arrays, Visible(jnp.asarray(real), bias), Noise(), 0.0, "bfloat16"
        mixed = (
            attention_kernels.fused(kernel, *arguments) if fused else attention_kernels.plain(*arguments)[0]
        )
        return jnp.square(mixed * real[:, :1, None, None]).sum()

    both = jax.jit(jax.value_and_grad(total, (1, 2)), static_argnums=0)
    try:
        found, wanted = (jax.tree.leaves([both(fused, arrays, b) for b in biases]) for fused in (True, False))
        close = all(
            np.linalg.norm(a - b) < 0.05 * np.linalg.norm(b) for a, b in zip(found, wanted, strict=True)
        )
    except Exception as error:  # Drivers and compilers raise many kinds.
        return (str(error).strip() or type(error).__name__).splitlines()[0]
    return "" if close else "its results differ from plain attention's."
