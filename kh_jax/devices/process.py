"""Process-wide JAX set-up: the allocator, the compile cache, and joining a cluster."""

import ctypes
import importlib.util
import logging
import os
import platform
import re
import sys
from collections.abc import Mapping
from typing import Any

import jax

from kh_jax.devices import compiling, hosts
from kh_jax.errors import UserError


def is_launched() -> bool:
    return bool(os.environ.get("KH_JAX_COORDINATOR") or os.environ.get("KH_JAX_CLUSTER"))


def start() -> None:
    """Call before the first use of a device. The launchers set the variables that this reads."""
    keep_freed_memory()
    compiling.use_cache()
    if jax.distributed.is_initialized() or not is_launched():
        return
    coordinator, cluster = os.environ.get("KH_JAX_COORDINATOR"), os.environ.get("KH_JAX_CLUSTER")
    # The trainer handles SIGTERM itself.
    jax.config.update("jax_enable_preemption_service", False)
    patience: dict[str, Any] = {
        "heartbeat_timeout_seconds": hosts.patience_seconds(),
        "initialization_timeout": hosts.joining_seconds(),
    }
    if coordinator:
        try:
            count, index = int(os.environ["KH_JAX_PROCESSES"]), int(os.environ["KH_JAX_PROCESS_ID"])
        except (KeyError, ValueError):
            raise UserError(
                "KH_JAX_COORDINATOR needs the numbers KH_JAX_PROCESSES and KH_JAX_PROCESS_ID."
            ) from None
        local = coordinator.startswith(("127.", "localhost:"))
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if local else None,
            **patience,
        )
    elif cluster in ("auto", "slurm"):
        jax.distributed.initialize(
            cluster_detection_method=None if cluster == "auto" else cluster,
            local_device_ids=slurm_task_gpus(os.environ) if cluster == "slurm" else None,
            **patience,
        )
    else:
        raise UserError(f"KH_JAX_CLUSTER must be auto or slurm, not {cluster!r}.")
    _keep_stdout_for_results()
    if jax.process_index():
        logging.getLogger("kh_jax").setLevel(logging.ERROR)


def slurm_task_gpus(variables: Mapping[str, str]) -> list[int] | None:
    """This task's share of its node's GPUs, or None to leave the choice to JAX. JAX would give each task one
    GPU, and so leave seven of eight idle where a node has one task."""
    visible = len(list(filter(None, variables.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    # Slurm writes the tasks of three nodes as "2(x2),1".
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if not visible or not counts or "JAX_LOCAL_DEVICE_IDS" in variables:
        return None
    tasks = [int(count) for count, nodes in counts for _ in range(int(nodes or 1))][
        int(variables["SLURM_NODEID"])
    ]
    if visible * tasks <= int(variables.get("SLURM_GPUS_ON_NODE", visible)) or visible < tasks:
        return list(range(visible))  # It is alone, or Slurm has already hidden the other tasks' GPUs.
    share, rank = visible // tasks, int(variables["SLURM_LOCALID"])
    return list(range(rank * share, (rank + 1) * share))


def _keep_stdout_for_results() -> None:
    """Gloo and NCCL print to standard output from C++. That goes to standard error from now on."""
    if (original := sys.stdout) is sys.__stdout__ and original:
        original.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=original.encoding, errors=original.errors)
        os.dup2(2, 1)


def keep_freed_memory() -> None:
    """On a CPU, every step asks for its gigabytes of scratch memory anew. glibc would hand them back to the
    system each time, and faulting them in again costs a fifth of the step or more. Call this before any
    thread starts: a thread gets an arena of its own, which later threads share and which keeps nothing."""
    accelerated = any(importlib.util.find_spec(name) for name in ("libtpu", "jax_plugins"))
    if platform.libc_ver()[0] == "glibc" and (not accelerated or os.environ.get("JAX_PLATFORMS") == "cpu"):
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
