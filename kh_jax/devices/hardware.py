"""The makers' published figures for each accelerator."""

import os
from dataclasses import dataclass

from kh_jax.devices.machines import machines
from kh_jax.errors import UserError

GIB = 2**30
MEMORY_SHARE = "XLA_CLIENT_MEM_FRACTION"
# JAX also reads this one, and calls it deprecated.
_OTHER_MEMORY_SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
# Memory in bytes, dense bfloat16 FLOP/s, and the bytes a second that all of a chip's links can bring in.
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
    """What the compiler asks of a card. `kind` is JAX's `device_kind`, and `generation` the compute
    capability. Each of the `cores` has so many arithmetic `units` and bytes of `shared` memory."""

    kind: str
    generation: float
    cores: int
    units: int
    gigahertz: float
    shared: int
    cache: int
    memory_bandwidth: int


# The PCIe and NVL cards of the H100 and H200 are slower, and are not listed.
_GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 164 << 10, 40 << 20, 2039 * 10**9),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 228 << 10, 50 << 20, 3352 * 10**9),
    "h200": Gpu("NVIDIA H200", 9, 132, 128, 1.98, 228 << 10, 50 << 20, 4800 * 10**9),
    "b200": Gpu("NVIDIA B200", 10, 148, 128, 1.98, 228 << 10, 126 << 20, 7700 * 10**9),
    "l4": Gpu("NVIDIA L4", 8.9, 58, 128, 2.04, 100 << 10, 48 << 20, 300 * 10**9),
}
_KINDS = {
    "TPU v4": "v4",
    "TPU v5 lite": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "TPU7x": "tpu7x",
}
_KINDS |= {gpu.kind: name for name, gpu in _GPUS.items()}


def published_flops(device_kind: str) -> float | None:
    return _CHIPS[_KINDS[device_kind]][1] if device_kind in _KINDS else None


@dataclass(frozen=True)
class Hardware:
    """`topology` is the compiler's name for the chips' layout. `memory`, `flops` and `bandwidth` are per
    chip. `gpu` is None for a TPU."""

    name: str
    chips: int
    topology: str
    memory: int
    flops: float
    bandwidth: float
    gpu: Gpu | None

    @property
    def extra(self) -> str:
        """The extra of kh_jax that brings its compiler."""
        return "cuda" if self.gpu else "tpu"

    @property
    def usable_memory(self) -> int:
        """JAX takes only a share of a GPU's memory. CUDA and NCCL work in the rest."""
        name = MEMORY_SHARE if os.environ.get(MEMORY_SHARE) else _OTHER_MEMORY_SHARE
        share = (os.environ.get(name) or "0.75") if self.gpu else "1"
        try:
            return int(float(share) * self.memory)
        except ValueError:
            raise UserError(f"{name} must be a number such as 0.9, not {share!r}.") from None


def hardware(name: str) -> Hardware:
    """Takes the launchers' names, such as `v5e-16` and `h100-8`."""
    found = machines(name)
    name = name.lower().replace("v5litepod", "v5e")
    family = name.split("-")[0]
    topology = f"{family}:{found.topology}" if found.is_tpu else f"1x{found.hosts}x{found.chips_per_host}"
    devices = found.hosts * found.chips_per_host * (2 if family == "tpu7x" else 1)
    return Hardware(name, devices, topology, *_CHIPS[family], _GPUS.get(family))
