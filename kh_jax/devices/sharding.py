"""Maps the logical axes of weights and activations to mesh axes, like T5X's logical axis rules."""

import math
from collections.abc import Iterable, Mapping, Sequence

from jax.sharding import PartitionSpec

MESH_AXES = ("data", "fsdp", "tensor")

# As in Megatron-LM, a layer's first matrix is sharded by its outputs and its second by its inputs. Attention
# and the feed-forward layer then each need one all-reduce over the tensor axis.
LOGICAL_AXIS_RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "width": ("fsdp",),
    "heads": ("tensor",),
    "units": ("tensor",),  # The hidden units of a feed-forward layer, or a recurrent cell's gates.
    "vocabulary": ("tensor",),
}

# The logical name of each dimension of an array. A dimension named None is not sharded.
Axes = tuple[str | None, ...]
# The number of devices along each mesh axis. pmap's mesh has only the data axis.
AxisSizes = Mapping[str, int]


def weight_spec(axes: Axes, shape: Sequence[int], axis_sizes: AxisSizes) -> PartitionSpec:
    """Returns the sharding of a weight and its optimiser state in the train state.

    If a mesh axis does not divide the dimension that the rules give it, it shards another named dimension
    that it does divide. For example, BERT's 30,522 tokens do not split four ways, but its 768 columns do.
    """
    mesh_axes: list[tuple[str, ...]] = [() for _ in axes]
    named = {dim: name for dim, name in enumerate(axes) if name}

    def assign(axis: str, candidates: Iterable[int]) -> bool:
        """Gives a mesh axis to the first of these dimensions that it divides. Returns whether one did."""
        for dim in candidates:
            if shape[dim] % math.prod(axis_sizes[each] for each in (*mesh_axes[dim], axis)) == 0:
                mesh_axes[dim] += (axis,)
                return True
        return False

    preferred = [
        (axis, dim) for dim in named for axis in LOGICAL_AXIS_RULES[named[dim]] if axis_sizes.get(axis, 1) > 1
    ]
    unassigned = [axis for axis, dim in preferred if not assign(axis, [dim])]
    for axis in unassigned:
        assign(axis, named)
    return PartitionSpec(*(assigned or None for assigned in mesh_axes))


def gathered_weight_spec(axes: Axes, shape: Sequence[int], axis_sizes: AxisSizes) -> PartitionSpec:
    """Returns the sharding of a weight while a layer multiplies by it. The weight is all-gathered along the
    FSDP axis, because that axis shards the batch during the computation."""
    return weight_spec(axes, shape, {**axis_sizes, "fsdp": 1})


def activation_spec(axes: Axes, shape: Sequence[int], axis_sizes: AxisSizes) -> PartitionSpec:
    """Returns the sharding of an array of activations. Only its batch dimension uses the data and FSDP axes.

    Without this constraint, the compiler would shard activations like the weights, and gather the whole batch
    on every device.
    """

    def mesh_axes_for(name: str | None, size: int) -> tuple[str, ...] | None:
        wanted = (
            tuple(axis for axis in LOGICAL_AXIS_RULES[name] if name == "batch" or axis == "tensor")
            if name
            else ()
        )
        return wanted if wanted and size % math.prod(axis_sizes[axis] for axis in wanted) == 0 else None

    return PartitionSpec(*map(mesh_axes_for, axes, shape))
