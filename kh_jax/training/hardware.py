"""The makers' published figures for each accelerator."""

from dataclasses import dataclass

from kh_jax.launch.machines import machines

GIB = 2**30
# JAX takes this share of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.
_GPU_SHARE = 0.75

# Memory in bytes, dense bfloat16 FLOP/s, and the bytes a second that all of a chip's links can bring in.
_CHIPS = {
    "v4": (32 * GIB, 275e12, 300e9),
    "v5e": (16 * GIB, 197e12, 200e9),
    "v5p": (95 * GIB, 459e12, 600e9),
    "v6e": (32 * GIB, 918e12, 400e9),
    "a100": (int(_GPU_SHARE * 80 * GIB), 312e12, 300e9),
    "h100": (int(_GPU_SHARE * 80 * GIB), 989e12, 450e9),
    "h200": (int(_GPU_SHARE * 141 * GIB), 989e12, 450e9),
}

# What JAX's `device_kind` holds. The PCIe and NVL cards of the H100 and H200 are slower, and are not listed.
_KINDS = {
    "TPU v4": "v4",
    "TPU v5 lite": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "NVIDIA A100-SXM4-80GB": "a100",
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA H200": "h200",
}


def published_flops(device_kind: str) -> float | None:
    return _CHIPS[_KINDS[device_kind]][1] if device_kind in _KINDS else None


@dataclass(frozen=True)
class Hardware:
    """The last three are per chip. `topology` is the TPU compiler's name for a slice, and None for GPUs."""

    name: str
    chips: int
    topology: str | None
    memory: int
    flops: float
    bandwidth: float


def hardware(name: str) -> Hardware:
    """Takes the launchers' names, such as `v5e-16` and `h100-8`."""
    found = machines(name)
    name = name.lower().replace("v5litepod", "v5e")
    family = name.split("-")[0]
    topology = f"{family}:{found.topology}" if found.is_tpu else None
    return Hardware(name, found.hosts * found.chips_per_host, topology, *_CHIPS[family])
