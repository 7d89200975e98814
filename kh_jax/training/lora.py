"""LoRA: which weights are frozen, which get adapters, and how the adapters are merged into the model.

The adapters are merged into their kernels before the weights are bound to the model. So no layer needs to
know about them, and attention can still fuse its projections. The backward pass therefore still computes the
full gradient of each adapted kernel: LoRA saves optimiser state, checkpoint size and weight memory, but
little computation.
"""

import fnmatch
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kh_jax.backbones.weights import pretrained_name
from kh_jax.config.sections import Config, Lora
from kh_jax.errors import UserError, did_you_mean
from kh_jax.models.parameters import Weights
from kh_jax.training.optimizers import frozen_names

_A, _B = "/lora_a", "/lora_b"


def split(config: Config, shapes: Weights) -> tuple[Weights, Weights]:
    """Splits a model's abstract weights into those that checkpoints hold, including the new adapters, and the
    frozen base. Without LoRA, checkpoints hold all weights and the base is empty."""
    rank, backbone = config.lora.rank, config.backbone
    if not (rank and backbone):
        return shapes, {}
    kernels = [name for name in shapes if name.endswith("/kernel")]
    backbone_names = {name for name in shapes if pretrained_name(backbone, name)}
    for pattern in config.lora.targets:
        if not fnmatch.filter(kernels, pattern):
            raise UserError(f"Lora.targets: no kernel matches {pattern!r}.{did_you_mean(pattern, kernels)}")
    targets = {name for pattern in config.lora.targets for name in fnmatch.filter(kernels, pattern)}
    frozen = frozen_names(config.optimizer, shapes)
    if not (adapted := (targets or backbone_names.intersection(kernels)) - frozen):
        raise UserError(
            "Lora.rank is bound, but no kernel is left to adapt. Check Lora.targets and Optimizer.frozen."
        )
    base = {name: shape for name, shape in shapes.items() if name in backbone_names | adapted | frozen}
    trained = {name: shape for name, shape in shapes.items() if name not in base}
    for name in sorted(adapted):
        inputs, outputs = shapes[name].shape
        trained[name + _A] = jax.ShapeDtypeStruct((inputs, rank), np.float32)
        trained[name + _B] = jax.ShapeDtypeStruct((rank, outputs), np.float32)
    return trained, base


def is_adapter(name: str) -> bool:
    return name.endswith((_A, _B))


def is_adapted(name: str, weights: Mapping[str, Any]) -> bool:
    return name + _A in weights


def initial_adapters(shapes: Weights, key: jax.Array) -> Weights:
    """Initialises the adapters in `shapes`. A is uniform and B is zero, so the model starts as its base."""

    def draw(name: str, shape: tuple[int, ...]) -> jax.Array:
        limit = shape[0] ** -0.5
        adapter_key = jax.random.fold_in(key, zlib.crc32(name.encode()))
        return jax.random.uniform(adapter_key, shape, minval=-limit, maxval=limit)

    return {
        name: draw(name, x.shape) if name.endswith(_A) else jnp.zeros(x.shape)
        for name, x in shapes.items()
        if is_adapter(name)
    }


def merge(settings: Lora, weights: Mapping[str, Any], base: Mapping[str, Any]) -> Weights:
    """Returns the model's ordinary weights, with each adapter's product added to its kernel. `weights` and
    `base` are the two parts that `split` describes. NumPy arrays stay on the host."""
    merged = {**base, **{name: x for name, x in weights.items() if not is_adapter(name)}}
    for name in base:
        if is_adapted(name, weights):
            with jax.default_matmul_precision("highest"):
                update = weights[name + _A] @ weights[name + _B]
            merged[name] = _dithered_float32(base[name]) + settings.alpha / settings.rank * update
    return merged


def _dithered_float32(kernel: Any) -> Any:
    """Casts a bfloat16 kernel to float32, and fills the 16 new bits with a fixed, evenly spread pattern.

    Layers round the merged kernel back to bfloat16. If the base held exact bfloat16 values, that rounding
    would erase every update smaller than half the gap between two of them. With the pattern, each weight
    still rounds to itself, and small updates survive on average, as they do in a float32 weight.
    """
    if kernel.dtype != jnp.bfloat16:
        return kernel
    index = jnp.arange(kernel.size, dtype=jnp.uint32).reshape(kernel.shape)
    offsets = jnp.maximum((index * np.uint32(0x9E3779B9) >> 16).astype(jnp.int32), 1) - 2**15
    bits = jax.lax.bitcast_convert_type(jnp.asarray(kernel, jnp.float32), jnp.int32)
    return jax.lax.bitcast_convert_type(bits + jnp.where(kernel == 0, 0, offsets), jnp.float32)
