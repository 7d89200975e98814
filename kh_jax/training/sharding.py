"""The device mesh, and the rules that place each array on it. Models know nothing of either."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from kh_jax.config.sections import Mesh
from kh_jax.errors import UserError
from kh_jax.models.interface import Shapes

AXES = ("data", "fsdp", "tensor")
BATCH_AXES = ("data", "fsdp")
# A matrix with a side below this is a few vectors, such as BERT's token types, and not worth splitting.
_LEAST_SIDE = 16


def mesh_shape(config: Mesh, devices: int, slices: int = 1) -> tuple[int, int, int]:
    """Of one slice, along `AXES`."""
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
    """Only the data axis crosses slices, whose links are slower than those within one."""
    slices = (
        len({getattr(device, "slice_index", 0) for device in devices}) if devices[0].platform == "tpu" else 1
    )
    shape = mesh_shape(config, len(devices), slices)
    if slices > 1:
        grid = mesh_utils.create_hybrid_device_mesh(
            shape, (slices, 1, 1), devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return jax.sharding.Mesh(grid, AXES, axis_types=(AxisType.Auto,) * 3)


def weight_spec(shape: Sequence[int], ways: Mapping[str, int]) -> PartitionSpec:
    """Tensor parallelism splits a matrix's longer side (hidden units, the vocabulary) or else its outputs
    (heads), so that only the narrower activations travel. FSDP splits the other side, or the same one if only
    that divides. What does not divide stays whole, as vectors do. `ways` is the mesh's shape."""
    if len(shape) != 2 or min(shape) < _LEAST_SIDE:
        return PartitionSpec()
    longer = int(shape[1] >= shape[0])
    sides: list[tuple[str, ...]] = [(), ()]
    for axis, choices in (("tensor", [longer]), ("fsdp", [1 - longer, longer])):
        for side in choices:
            if ways[axis] > 1 and shape[side] % math.prod(ways[name] for name in (*sides[side], axis)) == 0:
                sides[side] += (axis,)
                break
    return PartitionSpec(*(axes or None for axes in sides))


def state_shardings(state: Any, mesh: jax.sharding.Mesh) -> Any:
    """Optimiser state has its weight's shape, and so is placed like that weight."""
    return jax.tree.map(lambda leaf: NamedSharding(mesh, weight_spec(leaf.shape, mesh.shape)), state)


class MeshPlacement:
    """Has weights gathered along the FSDP axis where they are used, and keeps the width of activations off
    that axis, so that the batch's split spreads to all of them.

    Left alone, the compiler splits activations as the weights are split, and gathers the whole batch on
    every device.
    """

    def __init__(self, mesh: jax.sharding.Mesh) -> None:
        self._mesh = mesh

    def activations(self, x: jax.Array) -> jax.Array:
        width = "tensor" if x.shape[-1] % self._mesh.shape["tensor"] == 0 else None
        return self._constrained(x, PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1), width))

    def weight(self, matrix: jax.Array) -> jax.Array:
        return self._constrained(matrix, weight_spec(matrix.shape, {**self._mesh.shape, "fsdp": 1}))

    def by_example(self, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        rows = PartitionSpec(BATCH_AXES)
        return jax.shard_map(function, mesh=self._mesh, in_specs=rows, out_specs=rows, check_vma=False)

    def _constrained(self, x: jax.Array, spec: PartitionSpec) -> jax.Array:
        return jax.lax.with_sharding_constraint(x, NamedSharding(self._mesh, spec))


class BatchLayout:
    """Which rows of a [microbatch, row, ...] batch this host holds, and how they reach its devices. Every
    batch's size is a multiple of `rows`."""

    def __init__(
        self, mesh: jax.sharding.Mesh, microbatches: int, rows: int, setting: str = "batch_size"
    ) -> None:
        check_rows(mesh.shape["data"] * mesh.shape["fsdp"], microbatches, rows // microbatches, setting)
        self.sharding = NamedSharding(mesh, PartitionSpec(None, BATCH_AXES))
        self.microbatches, self.rows = microbatches, rows
        self.own_rows = functools.cache(self._own_rows)

    def _own_rows(self, size: int) -> np.ndarray:
        """This host's row numbers in a flat batch of that size, rising."""
        numbers = np.arange(size).reshape(self.microbatches, -1)
        places = self.sharding.addressable_devices_indices_map(numbers.shape).values()
        return np.unique(np.concatenate([numbers[place].ravel() for place in places]))

    def abstract(self, shapes: Shapes) -> dict[str, jax.ShapeDtypeStruct]:
        """What `to_devices` makes of a whole batch of these shapes."""
        return {
            name: jax.ShapeDtypeStruct(
                (self.microbatches, shape[0] // self.microbatches, *shape[1:]), np.int32
            )
            for name, shape in shapes.items()
        }

    def flat_shapes(self, batch: Mapping[str, Any]) -> Shapes:
        """The reverse of `abstract`."""
        return {name: (math.prod(ids.shape[:2]), *ids.shape[2:]) for name, ids in batch.items()}

    def to_devices(self, batch: dict[str, np.ndarray]) -> dict[str, jax.Array]:
        """`batch` holds `own_rows`."""
        shares = self.rows // len(self.own_rows(self.rows))
        return {
            name: jax.make_array_from_process_local_data(
                self.sharding,
                rows.reshape(self.microbatches, -1, *rows.shape[1:]),
                (self.microbatches, len(rows) * shares // self.microbatches, *rows.shape[1:]),
            )
            for name, rows in batch.items()
        }
