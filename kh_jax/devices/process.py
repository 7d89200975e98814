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
    """Whether a launcher started this process as one host of a JAX cluster."""
    return bool(os.environ.get("KH_JAX_COORDINATOR") or os.environ.get("KH_JAX_CLUSTER"))


def start() -> None:
    """Sets the process up, and joins the cluster that the launcher's environment variables describe, if any.
    Call it before the first use of a device."""
    keep_freed_memory()
    compiling.use_cache()
    if jax.distributed.is_initialized() or not is_launched():
        return
    coordinator, cluster = os.environ.get("KH_JAX_COORDINATOR"), os.environ.get("KH_JAX_CLUSTER")
    # The trainer handles SIGTERM itself.
    jax.config.update("jax_enable_preemption_service", False)
    timeouts: dict[str, Any] = {
        "heartbeat_timeout_seconds": hosts.heartbeat_timeout_seconds(),
        "initialization_timeout": hosts.join_timeout_seconds(),
    }
    if coordinator:
        try:
            count, index = int(os.environ["KH_JAX_PROCESSES"]), int(os.environ["KH_JAX_PROCESS_ID"])
        except (KeyError, ValueError):
            raise UserError(
                "KH_JAX_COORDINATOR needs the numbers KH_JAX_PROCESSES and KH_JAX_PROCESS_ID."
            ) from None
        is_loopback = coordinator.startswith(("127.", "localhost:"))
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if is_loopback else None,
            **timeouts,
        )
    elif cluster in ("auto", "slurm"):
        jax.distributed.initialize(
            cluster_detection_method=None if cluster == "auto" else cluster,
            local_device_ids=slurm_task_gpus(os.environ) if cluster == "slurm" else None,
            **timeouts,
        )
    else:
        raise UserError(f"KH_JAX_CLUSTER must be auto or slurm, not {cluster!r}.")
    _redirect_native_stdout()
    if jax.process_index():
        logging.getLogger("kh_jax").setLevel(logging.ERROR)


def slurm_task_gpus(variables: Mapping[str, str]) -> list[int] | None:
    """Returns the indices of this Slurm task's GPUs on its node, or None to leave the choice to JAX. By
    default JAX gives each task one GPU, which would leave seven of eight idle on a node that runs one
    task."""
    visible = len(list(filter(None, variables.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    # Slurm abbreviates the task counts of the nodes: "2(x2),1" means 2, 2 and 1.
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if not visible or not counts or "JAX_LOCAL_DEVICE_IDS" in variables:
        return None
    tasks_by_node = [int(count) for count, nodes in counts for _ in range(int(nodes or 1))]
    tasks = tasks_by_node[int(variables["SLURM_NODEID"])]
    if visible * tasks <= int(variables.get("SLURM_GPUS_ON_NODE", visible)) or visible < tasks:
        # The task is alone on its node, or Slurm has already hidden the other tasks' GPUs.
        return list(range(visible))
    gpus_per_task, rank = visible // tasks, int(variables["SLURM_LOCALID"])
    return list(range(rank * gpus_per_task, (rank + 1) * gpus_per_task))


def _redirect_native_stdout() -> None:
    """Sends what C++ libraries such as Gloo and NCCL print to standard error. Python's `sys.stdout` still
    writes to the original standard output, which therefore holds only the command's results."""
    if (original := sys.stdout) is sys.__stdout__ and original:
        original.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", encoding=original.encoding, errors=original.errors)
        os.dup2(2, 1)


def keep_freed_memory() -> None:
    """Tells glibc's allocator to keep freed memory instead of returning it to the operating system.

    On a CPU, every step allocates gigabytes of scratch memory. Faulting those pages in again at each step
    costs a fifth of the step or more. Call this before any thread starts: an earlier thread gets its own
    malloc arena, which later threads share and which still returns its memory.
    """
    accelerated = any(importlib.util.find_spec(name) for name in ("libtpu", "jax_plugins"))
    if platform.libc_ver()[0] == "glibc" and (not accelerated or os.environ.get("JAX_PLATFORMS") == "cpu"):
        # These are the option numbers M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX in glibc's malloc.h.
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
