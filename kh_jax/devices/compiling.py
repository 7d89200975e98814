"""The compiler's options, its cache on disk, and compiling several programs at once."""

import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from kh_jax import storage

_CACHE_BYTES = 4 << 30
# Compiling one program of a large model takes a few gigabytes of host memory.
_MOST_AT_ONCE = 8


def use_cache() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has configured it already. When it is
    full, the least recently used programs are evicted."""
    _update_config(_local_cache_settings())


def borrowing_cache() -> contextlib.AbstractContextManager[None]:
    """`use_cache` for one block only, for when kh_jax runs inside a program that has its own JAX settings."""
    return _temporary_config(_local_cache_settings())


def shared_cache(folder: storage.PathLike) -> contextlib.AbstractContextManager[None]:
    """Within the block, the compilation cache is a folder that all hosts see and that outlasts them. JAX
    writes its cache from the first host only, so with a local cache the other hosts would compile at every
    start."""
    if jax.config.values["jax_compilation_cache_dir"] != str(storage.cache_folder("compiled")):
        return contextlib.nullcontext()  # The user has chosen a place.
    return _temporary_config(
        {
            "jax_compilation_cache_dir": str(storage.path(folder)),
            # Eviction needs a file lock, which an object store does not have.
            "jax_compilation_cache_max_size": -1,
            # XLA's own caches must be on a local disk, and would put their path into each program's key.
            "jax_persistent_cache_enable_xla_caches": "none",
        }
    )


@contextlib.contextmanager
def _temporary_config(settings: dict[str, Any]) -> Iterator[None]:
    before = {name: jax.config.values[name] for name in settings}
    _update_config(settings)
    try:
        yield
    finally:
        _update_config(before)


def _update_config(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    if settings:  # JAX opens its cache at the first compilation, and would keep using that one.
        compilation_cache.reset_cache()


def _local_cache_settings() -> dict[str, Any]:
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return {}
    folder = storage.cache_folder("compiled")
    _remove_unfinished_entries(folder)
    size = jax.config.values["jax_compilation_cache_max_size"]
    return {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_compilation_cache_max_size": _CACHE_BYTES if size < 0 else size,
    }


@functools.cache
def _remove_unfinished_entries(folder: Path) -> None:
    """JAX writes an entry and then its time stamp. A kill or a full disk can leave the entry without one. JAX
    would never replace such an entry, and its eviction would fail on it at every later write."""
    names = set(os.listdir(folder))
    for name in names:
        if name.endswith("-cache") and f"{name.removesuffix('cache')}atime" not in names:
            (folder / name).unlink(missing_ok=True)


def options(devices: Sequence[Any], deterministic: bool = False) -> dict[str, Any] | None:
    """A flag that the user has set in XLA_FLAGS stays as it is."""
    chosen: dict[str, Any] = {}
    if devices[0].platform == "cpu":
        # XLA's own loops would otherwise use half of an AVX-512 register. Other processors ignore it.
        chosen["xla_cpu_prefer_vector_width"] = 512
    elif devices[0].platform == "gpu":
        # Products go to cuBLAS, which spares tuning a Triton kernel for each.
        chosen["xla_gpu_enable_triton_gemm"] = False
        # The layers choose which products to join. The results of those that XLA joins must be copied apart.
        chosen["xla_gpu_dot_merger_threshold_mb"] = 0
        # XLA would otherwise skip roundings to bfloat16, and pass float32 arrays from kernel to kernel.
        chosen["xla_allow_excess_precision"] = False
        if len(devices) > 1:  # Lets collectives run beside arithmetic, as the TPU compiler does by default.
            chosen["xla_gpu_enable_latency_hiding_scheduler"] = True
        if deterministic:
            chosen["xla_gpu_deterministic_ops"] = True
        if jax.default_backend() != "gpu":  # There is no card to time kernels on.
            chosen["xla_gpu_autotune_level"] = 0
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in chosen.items() if name not in flags} or None


def side_by_side(programs: Iterable[jax.stages.Lowered], chosen: dict[str, Any] | None) -> list[Any]:
    """XLA compiles mostly on one core, and without Python's lock. So each program starts compiling in a
    thread as soon as `programs` has traced it."""
    pool = concurrent.futures.ThreadPoolExecutor(min(_MOST_AT_ONCE, len(os.sched_getaffinity(0))))
    try:
        return list(pool.map(lambda program: program.compile(chosen), programs))
    finally:
        pool.shutdown(cancel_futures=True)
