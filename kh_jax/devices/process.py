"""Process-wide JAX set-up: the allocator, the compile cache, and joining a cluster."""

import ctypes
import importlib.util
import logging
import os
import platform
import sys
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
            cluster_detection_method=None if cluster == "auto" else cluster, **patience
        )
    else:
        raise UserError(f"KH_JAX_CLUSTER must be auto or slurm, not {cluster!r}.")
    _keep_stdout_for_results()
    if jax.process_index():
        logging.getLogger("kh_jax").setLevel(logging.ERROR)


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
