"""The precision policy, for training and inference alike.

The compute dtype is used for the operands of every matrix multiplication, and for the activations between
layers.

float32 is used for the weights and the optimiser state, the accumulators of matrix multiplications,
normalisation statistics, attention scores and logits with their softmax, the loss, the state of recurrent
cells, and each weight's gradient with its sums over rows, steps and devices.

The arithmetic between two matrix multiplications is done in float32, and rounded once. The compiler fuses it
into one kernel, so float32 costs no extra memory traffic there.

Layers use `jax.lax.optimization_barrier` to make the compiler materialise an array in its current dtype. When
several kernels read an array, the compiler would otherwise recompute it in each of them, or pass them its
float32 value from before rounding.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp


def compute_dtype(choice: str, devices: Sequence[Any]) -> str:
    """Returns the compute dtype for a `dtype` setting. "auto" becomes bfloat16 where that is faster: on TPUs,
    on GPUs from Ampere on, and on a single CPU device with AVX-512 BF16. Elsewhere it becomes float32."""
    device = devices[0]
    if choice != "auto":
        return choice
    if device.platform == "cpu":
        cpu_info = Path("/proc/cpuinfo")
        bfloat16_is_faster = len(devices) == 1 and cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    else:
        capability = str(getattr(device, "compute_capability", "")) if device.platform == "gpu" else ""
        bfloat16_is_faster = not capability[:1].isdigit() or float(capability) >= 8
    return "bfloat16" if bfloat16_is_faster else "float32"


def to_float32(tree: Any) -> Any:
    """Casts the floating-point arrays of a tree to float32, and leaves the others unchanged."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)
