"""The precision policy, for training and inference alike.

    the compute dtype   the operands of every matrix product, and the activations between layers
    float32             weights and optimiser state; what a product accumulates; norm statistics; attention
                        scores and logits, with their softmax; the loss; every weight's gradient, and its sums
                        over rows, steps and devices; the state that a recurrent cell carries

Arithmetic between two products is done in float32, and rounded once. The compiler fuses it into one kernel,
so float32 there costs no memory traffic.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp


def compute_dtype(choice: str, devices: Sequence[Any]) -> str:
    """The choice "auto" is bfloat16 where that is the faster: on TPUs, on GPUs from Ampere on, and on a CPU
    with instructions for it."""
    device = devices[0]
    if choice != "auto":
        return choice
    if device.platform == "cpu":
        flags = Path("/proc/cpuinfo")
        fast = len(devices) == 1 and flags.exists() and "avx512_bf16" in flags.read_text()
    else:
        capability = str(getattr(device, "compute_capability", "")) if device.platform == "gpu" else ""
        fast = not capability[:1].isdigit() or float(capability) >= 8
    return "bfloat16" if fast else "float32"


def to_float32(tree: Any) -> Any:
    """The same arrays, with the floating-point ones in float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


def optimization_barrier(tree: Any) -> Any:
    """Has these arrays written to memory as they are. Where several kernels read one, the compiler would
    otherwise have each compute it again, or hand them the float32 that it was rounded from."""
    return jax.lax.optimization_barrier(tree)
