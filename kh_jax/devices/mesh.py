"""The device mesh of a run, and how its train state and its batches are sharded over that mesh."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from kh_jax.devices import sharding
from kh_jax.errors import UserError, require_between

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Mesh:
    """How training is parallelised over the devices. The mesh has a data, an FSDP and a tensor axis. The data
    axis takes the devices that the other two leave, and is the only one that spans TPU slices."""

    #: The number of devices along the FSDP axis, which shards the weights, the optimiser state and the
    #: batch. 1 turns FSDP off.
    fsdp: int = 1
    #: The number of devices along the tensor axis, which shards attention heads, feed-forward units and the
    #: vocabulary. 1 turns tensor parallelism off.
    tensor: int = 1
    #: Whether to recompute each block's activations in the backward pass, which saves memory and costs time.
    rematerialize: bool = False
    #: Whether to train with `jax.pmap`: pure data parallelism on one host, so `fsdp` and `tensor` must be 1.
    #: Its dropout masks differ from those of a run without it.
    pmap: bool = False
    #: Whether to use the fused attention kernel of cuDNN or Pallas on devices that have one.
    fused_attention: bool = True
    #: Whether a GPU must give bit-identical results for the same seed, as other devices always do. It costs
    #: some speed.
    deterministic: bool = False

    def __post_init__(self) -> None:
        require_between(self, "fsdp tensor", 1)
        if self.pmap and self.fsdp * self.tensor > 1:
            raise UserError("Mesh.pmap is pure data parallelism: Mesh.fsdp and Mesh.tensor must be 1.")


def mesh_shape(config: Mesh, devices: int, slices: int = 1) -> tuple[int, int, int]:
    """Returns the sizes of the data, FSDP and tensor axes within one slice."""
    data, remainder = divmod(devices // slices, config.fsdp * config.tensor)
    if remainder or not data:
        raise UserError(
            f"Mesh.fsdp x Mesh.tensor is {config.fsdp * config.tensor}, which does not divide the "
            f"{devices // slices} devices{' of a slice' if slices > 1 else ''}."
        )
    return data, config.fsdp, config.tensor


def check_microbatch_divides(shards: int, microbatches: int, rows: int, setting: str = "batch_size") -> None:
    """Raises unless a microbatch of `rows` examples divides evenly into `shards`. `setting` is the field of
    `Training` that the message tells the user to change."""
    if rows % shards:
        raise UserError(
            f"A microbatch of {rows} examples cannot be split over {shards} devices. Make Training.{setting} "
            f"a multiple of {shards * microbatches}"
            f"{', or lower Training.microbatches' if microbatches > 1 else ''}."
        )


def make_mesh(config: Mesh, devices: Sequence[Any]) -> jax.sharding.Mesh:
    # This must equal the mesh that pmap builds internally, because one program cannot use two meshes.
    if config.pmap:
        return jax.sharding.Mesh(devices, ("data",), axis_types=(AxisType.Auto,))
    return jax.sharding.Mesh(
        device_grid(config, devices), sharding.MESH_AXES, axis_types=(AxisType.Auto,) * 3
    )


def device_grid(config: Mesh, devices: Sequence[Any]) -> np.ndarray:
    """Arranges the devices as a [data, fsdp, tensor] array. Only the data axis crosses slices, because the
    links between slices are slower than those within one."""
    slices = (
        len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1
    )
    shape = mesh_shape(config, len(devices), slices)
    if slices > 1:
        return mesh_utils.create_hybrid_device_mesh(
            shape, (slices, 1, 1), devices, allow_split_physical_axes=True
        )
    return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)


def state_specs(
    state: Any, weights: Mapping[str, Any], axes: Mapping[str, sharding.Axes], axis_sizes: sharding.AxisSizes
) -> Any:
    """Returns a PartitionSpec for each array in a tree of weights or optimiser state.

    An array that has a weight's name as its key, and that weight's shape, is sharded like the weight. All
    other arrays, such as Adafactor's factors, are small and are replicated.
    """

    def spec(path: tuple, leaf: Any) -> PartitionSpec:
        name = getattr(path[-1], "key", "")
        if name in axes and leaf.shape == weights[name].shape:
            return sharding.weight_spec(axes[name], leaf.shape, axis_sizes)
        return PartitionSpec()

    return jax.tree.map_with_path(spec, state)


def make_global_array(named_sharding: NamedSharding, local_data: Any, shape: tuple[int, ...]) -> Any:
    """Builds a global array from this host's part of it.

    This is the training loop's only transfer to a device, and nothing moves between devices outside the step.
    The tests enforce both with JAX's transfer guard.
    """
    with jax.transfer_guard_host_to_device("allow"):
        return jax.make_array_from_process_local_data(named_sharding, local_data, shape)


def abstract_batch(shapes: Shapes, microbatches: int) -> dict[str, jax.ShapeDtypeStruct]:
    """Turns [batch, ...] shapes into abstract [microbatch, row, ...] arrays. A feature with one number per
    example is float32, and the others are int32 token ids."""
    return {
        name: jax.ShapeDtypeStruct(
            (microbatches, rows // microbatches, *rest), np.int32 if rest else np.float32
        )
        for name, (rows, *rest) in shapes.items()
    }


class BatchLayout:
    """How a [microbatch, row, ...] batch is sharded: which rows this host loads, and how they reach its
    devices.

    The argument `rows` is the global batch size, over all hosts and microbatches. If batches vary in size,
    `rows` is a number that divides every size.
    """

    def __init__(
        self, mesh: jax.sharding.Mesh, microbatches: int, rows: int, setting: str = "batch_size"
    ) -> None:
        axes = tuple(axis for axis in sharding.LOGICAL_AXIS_RULES["batch"] if axis in mesh.shape)
        check_microbatch_divides(
            math.prod(mesh.shape[axis] for axis in axes), microbatches, rows // microbatches, setting
        )
        self.sharding = NamedSharding(mesh, PartitionSpec(None, axes))
        self.microbatches, self.rows = microbatches, rows
        self.local_rows = functools.cache(self._local_rows)

    def _local_rows(self, size: int) -> np.ndarray:
        """Returns the sorted indices of the rows that this host loads, in a global batch of `size` rows."""
        indices = np.arange(size).reshape(self.microbatches, -1)
        shards = self.sharding.addressable_devices_indices_map(indices.shape).values()
        return np.unique(np.concatenate([indices[shard].ravel() for shard in shards]))

    def abstract(self, shapes: Shapes) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the abstract arrays that `to_devices` would give for a global batch of these shapes."""
        return abstract_batch(shapes, self.microbatches)

    def flat_shapes(self, batch: Mapping[str, Any]) -> Shapes:
        """Returns the [batch, ...] shapes of a [microbatch, row, ...] batch. It is the inverse of
        `abstract`."""
        return {name: (math.prod(ids.shape[:2]), *ids.shape[2:]) for name, ids in batch.items()}

    def to_devices(self, batch: dict[str, np.ndarray]) -> dict[str, jax.Array]:
        """Turns this host's `local_rows` of each feature into a global [microbatch, row, ...] array."""
        host_shards = self.rows // len(self.local_rows(self.rows))
        return {
            name: make_global_array(
                self.sharding,
                array.reshape(self.microbatches, -1, *array.shape[1:]),
                (self.microbatches, len(array) * host_shards // self.microbatches, *array.shape[1:]),
            )
            for name, array in batch.items()
        }
