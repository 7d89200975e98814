"""The manufacturers' published specifications of each accelerator: memory, peak FLOP/s and bandwidth."""

import os
from dataclasses import dataclass

from kh_jax.devices.machines import machines
from kh_jax.errors import UserError

GIB = 2**30
# The environment variable that sets the fraction of a GPU's memory that JAX allocates.
MEMORY_FRACTION_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
_DEPRECATED_MEMORY_FRACTION_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
# For each family: memory in bytes, dense bfloat16 FLOP/s, and the bytes per second that a chip can receive
# over all its links.
_CHIPS = {
    "v4": (32 * GIB, 275e12, 300e9),
    "v5e": (16 * GIB, 197e12, 200e9),
    "v5p": (95 * GIB, 459e12, 600e9),
    "v6e": (32 * GIB, 918e12, 400e9),
    "tpu7x": (96 * GIB, 1153e12, 300e9),  # For each of a chip's two cores, which JAX shows as devices.
    "a100": (80 * GIB, 312e12, 300e9),
    "h100": (80 * GIB, 989e12, 450e9),
    "h200": (141 * GIB, 989e12, 450e9),
    "b200": (180 * GIB, 2250e12, 900e9),
    "l4": (24 * 10**9, 121e12, 32e9),
}


@dataclass(frozen=True)
class Gpu:
    """What XLA needs to know about a GPU to compile for it. `kind` is JAX's `device_kind`. `cores` counts the
    streaming multiprocessors, and `shared_memory_bytes` is for each of them."""

    kind: str
    compute_capability: float
    cores: int
    fpus_per_core: int
    gigahertz: float
    shared_memory_bytes: int
    l2_cache_bytes: int
    memory_bandwidth: int


# The PCIe and NVL cards of the H100 and H200 are slower, and are not listed.
_GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 164 << 10, 40 << 20, 2039 * 10**9),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 228 << 10, 50 << 20, 3352 * 10**9),
    "h200": Gpu("NVIDIA H200", 9, 132, 128, 1.98, 228 << 10, 50 << 20, 4800 * 10**9),
    "b200": Gpu("NVIDIA B200", 10, 148, 128, 1.98, 228 << 10, 126 << 20, 7700 * 10**9),
    "l4": Gpu("NVIDIA L4", 8.9, 58, 128, 2.04, 100 << 10, 48 << 20, 300 * 10**9),
}
_FAMILY_BY_DEVICE_KIND = {
    "TPU v4": "v4",
    "TPU v5 lite": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "TPU7x": "tpu7x",
    **{gpu.kind: name for name, gpu in _GPUS.items()},
}


def published_flops(device_kind: str) -> float | None:
    """Returns one device's peak dense bfloat16 FLOP/s, or None if this kind of device is not listed."""
    return _CHIPS[_FAMILY_BY_DEVICE_KIND[device_kind]][1] if device_kind in _FAMILY_BY_DEVICE_KIND else None


@dataclass(frozen=True)
class Hardware:
    """A TPU slice or a group of GPUs. `topology` is the compiler's name for the chips' layout. `memory`
    (bytes), `flops` (FLOP/s) and `bandwidth` (bytes per second) are per chip. `gpu` is None for a TPU.

    A chip here is one JAX device, so each of the two cores of a tpu7x counts as a chip.
    """

    name: str
    chips: int
    topology: str
    memory: int
    flops: float
    bandwidth: float
    gpu: Gpu | None

    @property
    def extra(self) -> str:
        """The pip extra of kh_jax that installs the compiler for this hardware."""
        return "cuda" if self.gpu else "tpu"

    @property
    def usable_memory(self) -> int:
        """The bytes of a chip that JAX may use. On a GPU it leaves a fraction to CUDA and NCCL."""
        name = (
            MEMORY_FRACTION_VARIABLE
            if os.environ.get(MEMORY_FRACTION_VARIABLE)
            else _DEPRECATED_MEMORY_FRACTION_VARIABLE
        )
        fraction = (os.environ.get(name) or "0.75") if self.gpu else "1"
        try:
            return int(float(fraction) * self.memory)
        except ValueError:
            raise UserError(f"{name} must be a number such as 0.9, not {fraction!r}.") from None


def hardware(name: str) -> Hardware:
    """Looks up a hardware name as the launchers take it, such as `v5e-16` or `h100-8`."""
    layout = machines(name)
    name = name.lower().replace("v5litepod", "v5e")
    family = name.split("-")[0]
    topology = f"{family}:{layout.topology}" if layout.is_tpu else f"1x{layout.hosts}x{layout.chips_per_host}"
    devices = layout.hosts * layout.chips_per_host * (2 if family == "tpu7x" else 1)
    return Hardware(name, devices, topology, *_CHIPS[family], _GPUS.get(family))
