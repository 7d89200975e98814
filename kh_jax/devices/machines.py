"""Maps a hardware name such as `v5e-16` to its number of hosts and to its names in Cloud TPU and GKE."""

import dataclasses
import math

from kh_jax.errors import UserError, did_you_mean


@dataclasses.dataclass(frozen=True)
class Machines:
    """One TPU slice, or one group of GPU hosts."""

    hosts: int
    chips_per_host: int
    gke_accelerator: str
    # The remaining fields are empty for GPUs.
    topology: str = ""
    accelerator_type: str = ""
    runtime: str = ""

    @property
    def is_tpu(self) -> bool:
        return bool(self.topology)


_2D_TOPOLOGIES = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_3D_TOPOLOGIES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8", "8x8x16", "8x16x16")
# For each TPU family: its name in Cloud TPU, its runtime version, its name in GKE, its topologies, and its
# cores per chip. The number in a slice's name counts cores, so v4-8 has four chips.
_TPUS = {
    "v4": ("v4", "tpu-ubuntu2204-base", "tpu-v4-podslice", _3D_TOPOLOGIES, 2),
    "v5e": ("v5litepod", "v2-alpha-tpuv5-lite", "tpu-v5-lite-podslice", _2D_TOPOLOGIES, 1),
    "v5p": ("v5p", "v2-alpha-tpuv5", "tpu-v5p-slice", _3D_TOPOLOGIES, 2),
    "v6e": ("v6e", "v2-alpha-tpuv6e", "tpu-v6e-slice", _2D_TOPOLOGIES, 1),
    "tpu7x": ("tpu7x", "", "tpu7x", _3D_TOPOLOGIES, 2),  # Only GKE offers it.
}
_GPUS = {
    "a100": "nvidia-a100-80gb",
    "h100": "nvidia-h100-80gb",
    "h200": "nvidia-h200-141gb",
    "b200": "nvidia-b200",
    "l4": "nvidia-l4",
}


def machines(name: str) -> Machines:
    """Parses a hardware name such as `v5e-16` or `h100-8`."""
    family, _, digits = name.lower().replace("v5litepod", "v5e").partition("-")
    known = [*_TPUS, *_GPUS]
    if family not in known or not digits.isdecimal():
        hint = "" if family in known else did_you_mean(family, known)
        raise UserError(
            f"Unknown hardware {name!r}. Give one of {', '.join(known)} and a size, as in v5e-16.{hint}"
        )
    size = int(digits)
    if family in _GPUS:
        if size not in (1, 2, 4) and (size % 8 or not size):
            raise UserError(f"There is no {name}: GPUs come as 1, 2, 4 or a multiple of 8.")
        return Machines(math.ceil(size / 8), min(size, 8), _GPUS[family])

    prefix, runtime, gke_accelerator, topologies, cores_per_chip = _TPUS[family]
    by_size = {math.prod(map(int, topology.split("x"))) * cores_per_chip: topology for topology in topologies}
    if size not in by_size:
        raise UserError(f"Unknown slice {name}. The sizes of {family} are {', '.join(map(str, by_size))}.")
    chips = size // cores_per_chip
    chips_per_host = chips if topologies is _2D_TOPOLOGIES and chips <= 8 else 4
    return Machines(
        chips // chips_per_host, chips_per_host, gke_accelerator, by_size[size], f"{prefix}-{size}", runtime
    )
