"""LoRA: which weights are frozen and which get adapters, and how the two are merged.

The adapters are merged into their kernels where weights are bound to the model, so no layer knows of them,
and attention can go on fusing its projections. The backward pass therefore still forms each adapted kernel's
gradient: LoRA saves optimiser state, checkpoint size and weight memory, and little arithmetic.
"""

import fnmatch
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kh_jax.backbones.weights import stored_name
from kh_jax.config.sections import Config, Lora
from kh_jax.errors import UserError, suggestion
from kh_jax.models.parameters import Weights
from kh_jax.training.optimizers import frozen_names

_A, _B = "/lora_a", "/lora_b"


def split(config: Config, shapes: Weights) -> tuple[Weights, Weights]:
    """Divides a model's weights into those that a checkpoint holds, to which the adapters are added, and the
    frozen base. Without LoRA a checkpoint holds them all."""
    rank, backbone = config.lora.rank, config.backbone
    if not (rank and backbone):
        return shapes, {}
    kernels = [name for name in shapes if name.endswith("/kernel")]
    of_backbone = {name for name in shapes if stored_name(backbone, name)}
    for pattern in config.lora.targets:
        if not fnmatch.filter(kernels, pattern):
            raise UserError(f"Lora.targets: no kernel matches {pattern!r}.{suggestion(pattern, kernels)}")
    targets = {name for pattern in config.lora.targets for name in fnmatch.filter(kernels, pattern)}
    frozen = frozen_names(config.optimizer, shapes)
    if not (adapted := (targets or of_backbone.intersection(kernels)) - frozen):
        raise UserError(
            "Lora.rank is bound, but no kernel is left to adapt. Check Lora.targets and Optimizer.frozen."
        )
    base = {name: shape for name, shape in shapes.items() if name in of_backbone | adapted | frozen}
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
    """B starts at zero, so that the model starts as its base."""

    def draw(name: str, shape: tuple[int, ...]) -> jax.Array:
        limit = shape[0] ** -0.5
        own_key = jax.random.fold_in(key, zlib.crc32(name.encode()))
        return jax.random.uniform(own_key, shape, minval=-limit, maxval=limit)

    return {
        name: draw(name, x.shape) if name.endswith(_A) else jnp.zeros(x.shape)
        for name, x in shapes.items()
        if is_adapter(name)
    }


def merge(settings: Lora, weights: Mapping[str, Any], base: Mapping[str, Any]) -> Weights:
    """The model's plain weights, from the two parts of `split`. NumPy arrays stay on the host."""
    merged = {**base, **{name: x for name, x in weights.items() if not is_adapter(name)}}
    for name in base:
        if is_adapted(name, weights):
            with jax.default_matmul_precision("highest"):
                update = weights[name + _A] @ weights[name + _B]
            merged[name] = _to_float32(base[name]) + settings.alpha / settings.rank * update
    return merged


def _to_float32(kernel: Any) -> Any:
    """Layers round the merged kernel to bfloat16. If the base lay exactly on bfloat16's grid, that would undo
    every update smaller than half a step of the grid. So the 16 bits that a bfloat16 base lacks are filled
    with a fixed, evenly spread pattern. Each weight still rounds to itself, and small updates survive on
    average, as they do in a float32 weight."""
    if kernel.dtype != jnp.bfloat16:
        return kernel
    index = jnp.arange(kernel.size, dtype=jnp.uint32).reshape(kernel.shape)
    offsets = jnp.maximum((index * np.uint32(0x9E3779B9) >> 16).astype(jnp.int32), 1) - 2**15
    bits = jax.lax.bitcast_convert_type(jnp.asarray(kernel, jnp.float32), jnp.int32)
    return jax.lax.bitcast_convert_type(bits + jnp.where(kernel == 0, 0, offsets), jnp.float32)
