"""Compile-only devices, which let a machine compile programs for TPUs or GPUs that it does not have.

Nothing can run on these devices. `kh-jax plan` uses them to measure a train step's memory and communication.
"""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import topologies

from kh_jax.devices.hardware import Hardware

_GPU_TARGET_CONFIG = """
platform_name: "CUDA" device_description_str: "{gpu.kind}"
dnn_version_info {{ major: 9 minor: 22 }} runtime_version {{ major: 13 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} }}
  core_count: {gpu.cores} fpus_per_core: {gpu.fpus_per_core}
  clock_rate_ghz: {gpu.gigahertz} device_memory_size: {memory} memory_bandwidth: {gpu.memory_bandwidth}
  l2_cache_size: {gpu.l2_cache_bytes} shared_memory_per_core: {gpu.shared_memory_bytes}
  shared_memory_per_block_optin: {block}
  shared_memory_per_block: 49152 threads_per_warp: 32 threads_per_block_limit: 1024
  threads_per_core_limit: 2048 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}"""


def has_gpu_compiler() -> bool:
    plugins = ("jax_plugins.xla_cuda12", "jax_plugins.xla_cuda13")
    return bool(importlib.util.find_spec("jax_plugins")) and any(map(importlib.util.find_spec, plugins))


def has_tpu_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


@contextlib.contextmanager
def compile_only_devices(hardware: Hardware) -> Iterator[list[Any]]:
    """Yields compile-only devices for `hardware`. Trace the program inside the block.

    The process must have started with JAX_PLATFORMS=cpu. For a TPU it also needs TPU_SKIP_MDS_QUERY=1,
    because libtpu otherwise queries a cloud metadata server.
    """
    if hardware.gpu is None:
        yield topologies.get_topology_desc(hardware.topology, "tpu").devices
        return
    jax.devices()  # This loads the CUDA plugin.
    gpu = hardware.gpu
    major, minor = f"{gpu.compute_capability:.1f}".split(".")
    target_config = _GPU_TARGET_CONFIG.format(
        gpu=gpu, major=major, minor=minor, memory=hardware.memory, block=gpu.shared_memory_bytes - 1024
    )
    topology = topologies.get_topology_desc(
        hardware.name, "cuda", target_config=target_config, topology=hardware.topology
    )
    # JAX's cuDNN wrapper queries the local GPU for its capabilities, and has no public way to override them.
    with mock.patch.multiple(
        cudnn,
        check_cudnn_version=lambda: 92200,  # As in `_GPU_TARGET_CONFIG`.
        check_compute_capability=lambda minimum: gpu.compute_capability >= float(minimum),
        is_cuda_compute_capability_equal=lambda other: gpu.compute_capability == float(other),
    ):
        yield topology.devices
