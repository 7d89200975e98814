"""Where arrays lie on a mesh. Weights and activations name their axes, and `RULES` maps names to the mesh."""

import math
from collections.abc import Mapping, Sequence

from jax.sharding import PartitionSpec

MESH_AXES = ("data", "fsdp", "tensor")

# As in Megatron-LM, a layer's first product is split by its outputs and its second by its inputs, so that
# attention and the feed-forward layer each sum over the tensor axis once.
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "width": ("fsdp",),
    "heads": ("tensor",),
    "units": ("tensor",),  # Of a feed-forward layer, or of a recurrent cell's gates.
    "vocabulary": ("tensor",),
}

# A name for each of an array's axes. None stays whole.
Axes = tuple[str | None, ...]
# The number of devices along each of the mesh's axes. pmap's mesh has only the first.
Ways = Mapping[str, int]


def stored(axes: Axes, shape: Sequence[int], ways: Ways) -> PartitionSpec:
    """How a weight and its optimiser state are kept. A mesh axis that does not divide its own side takes
    another that it does: BERT's 30,522 words do not split four ways, and their 768 columns do."""
    sides: list[tuple[str, ...]] = [() for _ in axes]
    named = [side for side, name in enumerate(axes) if name]

    def take(side: int, axis: str) -> bool:
        fits = shape[side] % math.prod(ways[each] for each in (*sides[side], axis)) == 0
        sides[side] += (axis,) * fits
        return fits

    wanted = [(side, axis) for side in named for axis in RULES[axes[side] or ""] if ways.get(axis, 1) > 1]
    for axis in [axis for side, axis in wanted if not take(side, axis)]:
        any(take(side, axis) for side in named)
    return PartitionSpec(*(side or None for side in sides))


def in_use(axes: Axes, shape: Sequence[int], ways: Ways) -> PartitionSpec:
    """How a weight enters its product: gathered along the FSDP axis, which divides the batch there."""
    return stored(axes, shape, {**ways, "fsdp": 1})


def activation(axes: Axes, shape: Sequence[int], ways: Ways) -> PartitionSpec:
    """Only the batch lies along the data and FSDP axes. Left alone, the compiler would split activations as
    the weights are stored, and gather the whole batch on every device."""

    def side(name: str | None, size: int) -> tuple[str, ...] | None:
        found = tuple(axis for axis in RULES[name] if name == "batch" or axis == "tensor") if name else ()
        return found if found and size % math.prod(ways[axis] for axis in found) == 0 else None

    return PartitionSpec(*map(side, axes, shape))
