"""A run's mesh of devices, and the places of its state and its batches on it."""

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
    """`fsdp` and `tensor` count the devices along those axes. The data axis takes those that are left, and
    spans the slices. `rematerialize` computes each block's activations again in the backward pass. `pmap`
    is pure data parallelism, with dropout masks of its own.

    `fused_attention` allows cuDNN's or Pallas's kernel where the device has one. `deterministic` makes a
    GPU give the same bits for the same seed, as other devices do, at some cost in speed."""

    fsdp: int = 1
    tensor: int = 1
    rematerialize: bool = False
    pmap: bool = False
    fused_attention: bool = True
    deterministic: bool = False

    def __post_init__(self) -> None:
        require_between(self, "fsdp tensor", 1)
        if self.pmap and self.fsdp * self.tensor > 1:
            raise UserError("Mesh.pmap is pure data parallelism: Mesh.fsdp and Mesh.tensor must be 1.")


def mesh_shape(config: Mesh, devices: int, slices: int = 1) -> tuple[int, int, int]:
    """Of one slice, along `sharding.MESH_AXES`."""
    data, left = divmod(devices // slices, config.fsdp * config.tensor)
    if left or not data:
        raise UserError(
            f"Mesh.fsdp x Mesh.tensor is {config.fsdp * config.tensor}, which does not divide the "
            f"{devices // slices} devices{' of a slice' * (slices > 1)}."
        )
    return data, config.fsdp, config.tensor


def check_rows(ways: int, microbatches: int, rows: int, setting: str = "batch_size") -> None:
    if rows % ways:
        raise UserError(
            f"A microbatch of {rows} examples cannot be split over {ways} devices. Make Training.{setting} "
            f"a multiple of {ways * microbatches}{', or lower Training.microbatches' * (microbatches > 1)}."
        )


def make_mesh(config: Mesh, devices: Sequence[Any]) -> jax.sharding.Mesh:
    if config.pmap:  # The mesh that pmap makes for itself: one program cannot hold two.
        return jax.sharding.Mesh(devices, ("data",), axis_types=(AxisType.Auto,))
    return jax.sharding.Mesh(
        device_grid(config, devices), sharding.MESH_AXES, axis_types=(AxisType.Auto,) * 3
    )


def device_grid(config: Mesh, devices: Sequence[Any]) -> np.ndarray:
    """Only the data axis crosses slices, whose links are slower than those within one."""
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
    state: Any, weights: Mapping[str, Any], axes: Mapping[str, sharding.Axes], ways: sharding.Ways
) -> Any:
    """The place of each array in a tree of weights or optimiser state. One that stands under a weight's name,
    and has its shape, lies as that weight does. The rest, such as Adafactor's factors, are small."""

    def spec(path: tuple, leaf: Any) -> PartitionSpec:
        name = getattr(path[-1], "key", "")
        if name in axes and leaf.shape == weights[name].shape:
            return sharding.stored(axes[name], leaf.shape, ways)
        return PartitionSpec()

    return jax.tree.map_with_path(spec, state)


def send(place: NamedSharding, own: Any, shape: tuple[int, ...] | None = None) -> Any:
    """Puts this host's part of an array on its devices. Nothing else in the loop moves data to a device, or
    between two outside the step, and the tests hold it to that with JAX's transfer guard."""
    with jax.transfer_guard_host_to_device("allow"):
        return jax.make_array_from_process_local_data(place, own, shape)


def abstract_batch(shapes: Shapes, microbatches: int) -> dict[str, jax.ShapeDtypeStruct]:
    """[microbatch, row, ...]. A feature with one number for each row is a float, and the others are token
    ids."""
    return {
        name: jax.ShapeDtypeStruct(
            (microbatches, rows // microbatches, *rest), np.int32 if rest else np.float32
        )
        for name, (rows, *rest) in shapes.items()
    }


class BatchLayout:
    """Which rows of a [microbatch, row, ...] batch this host holds, and how they reach its devices. Every
    batch's size is a multiple of `rows`."""

    def __init__(
        self, mesh: jax.sharding.Mesh, microbatches: int, rows: int, setting: str = "batch_size"
    ) -> None:
        axes = tuple(axis for axis in sharding.RULES["batch"] if axis in mesh.shape)
        check_rows(math.prod(mesh.shape[axis] for axis in axes), microbatches, rows // microbatches, setting)
        self.sharding = NamedSharding(mesh, PartitionSpec(None, axes))
        self.microbatches, self.rows = microbatches, rows
        self.own_rows = functools.cache(self._own_rows)

    def _own_rows(self, size: int) -> np.ndarray:
        """This host's row numbers in a flat batch of that size, rising."""
        numbers = np.arange(size).reshape(self.microbatches, -1)
        places = self.sharding.addressable_devices_indices_map(numbers.shape).values()
        return np.unique(np.concatenate([numbers[place].ravel() for place in places]))

    def abstract(self, shapes: Shapes) -> dict[str, jax.ShapeDtypeStruct]:
        """What `to_devices` makes of a whole batch of these shapes."""
        return abstract_batch(shapes, self.microbatches)

    def flat_shapes(self, batch: Mapping[str, Any]) -> Shapes:
        """The reverse of `abstract`."""
        return {name: (math.prod(ids.shape[:2]), *ids.shape[2:]) for name, ids in batch.items()}

    def to_devices(self, batch: dict[str, np.ndarray]) -> dict[str, jax.Array]:
        """`batch` holds `own_rows`."""
        shares = self.rows // len(self.own_rows(self.rows))
        return {
            name: send(
                self.sharding,
                rows.reshape(self.microbatches, -1, *rows.shape[1:]),
                (self.microbatches, len(rows) * shares // self.microbatches, *rows.shape[1:]),
            )
            for name, rows in batch.items()
        }
