"""XLA's compiler flags, the persistent compilation cache, and compiling several programs in parallel."""

import atexit
import concurrent.futures
import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from kh_jax import storage

_CACHE_BYTES = 4 << 30
_ZSTD_HEADER_BYTES = 18
# Compiling one program of a large model takes a few gigabytes of host memory.
_MAX_PARALLEL_COMPILATIONS = 8


def use_cache() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has configured it already. When it is
    full, the least recently used programs are evicted."""
    _update_config(_local_cache_settings())


def temporary_cache() -> contextlib.AbstractContextManager[None]:
    """Like `use_cache`, but restores JAX's settings after the block. This is for when kh_jax runs as a
    library inside a program that has its own JAX settings."""
    return _temporary_config(_local_cache_settings())


def shared_cache(folder: storage.PathLike) -> contextlib.AbstractContextManager[None]:
    """Within the block, keeps the compilation cache in `folder`, which all hosts see and which outlives them.
    JAX writes its cache from the first host only, so with a local cache the other hosts would compile at
    every start."""
    if jax.config.values["jax_compilation_cache_dir"] != str(storage.cache_folder("compiled")):
        return contextlib.nullcontext()  # The user has configured another cache folder.
    if not storage.is_remote(folder):  # An object store keeps checksums of its own.
        atexit.register(_add_checksums, Path(folder))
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
    _maintain(folder)
    size = jax.config.values["jax_compilation_cache_max_size"]
    return {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_compilation_cache_max_size": _CACHE_BYTES if size < 0 else size,
    }


@functools.cache
def _maintain(folder: Path) -> None:
    """Deletes the cache entries that have no time stamp file, and has checksums added when the process ends.

    JAX writes an entry and then its time stamp, so a kill or a full disk can leave an entry without one. JAX
    would never replace such an entry, and its eviction would fail on it at every later write.
    """
    names = set(os.listdir(folder))
    for name in names:
        if name.endswith("-cache") and f"{name.removesuffix('cache')}atime" not in names:
            (folder / name).unlink(missing_ok=True)
    atexit.register(_add_checksums, folder)


def _add_checksums(folder: Path) -> None:
    """Gives each cache entry a checksum, so that JAX compiles a damaged program again instead of running it.

    JAX compresses entries with zlib, whose format has a checksum. If the zstandard package is installed, it
    uses that instead and leaves the optional checksum out. It does verify one that is there.
    """
    if zstd := sys.modules.get("zstandard"):
        for entry in folder.glob("*-cache"):
            # Another process may have evicted the entry or still be writing it, or zlib may have written it.
            with contextlib.suppress(OSError, zstd.ZstdError), entry.open("rb") as file:
                if not zstd.get_frame_parameters(header := file.read(_ZSTD_HEADER_BYTES)).has_checksum:
                    program = zstd.decompress(header + file.read())
                    storage.write_bytes(entry, zstd.ZstdCompressor(write_checksum=True).compress(program))


def xla_options(devices: Sequence[Any], deterministic: bool = False) -> dict[str, Any] | None:
    """Returns the XLA flags to compile with for these devices, or None if there are none. Flags that the user
    has set in XLA_FLAGS are left out, so that the user's values apply."""
    flags: dict[str, Any] = {}
    if devices[0].platform == "cpu":
        # XLA's own loops would otherwise use half of an AVX-512 register. Other processors ignore it.
        flags["xla_cpu_prefer_vector_width"] = 512
    elif devices[0].platform == "gpu":
        # Matrix multiplications go to cuBLAS, which avoids autotuning a Triton kernel for each.
        flags["xla_gpu_enable_triton_gemm"] = False
        # The layers already fuse the matrix multiplications that are worth fusing. When XLA merges others, it
        # needs extra copies to split their results.
        flags["xla_gpu_dot_merger_threshold_mb"] = 0
        # XLA would otherwise skip roundings to bfloat16, and pass float32 arrays from kernel to kernel.
        flags["xla_allow_excess_precision"] = False
        if len(devices) > 1:  # Overlaps collectives with computation, as the TPU compiler does by default.
            flags["xla_gpu_enable_latency_hiding_scheduler"] = True
        if deterministic:
            flags["xla_gpu_deterministic_ops"] = True
        if jax.default_backend() != "gpu":  # Compile-only devices cannot time kernels.
            flags["xla_gpu_autotune_level"] = 0
    user_flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in flags.items() if name not in user_flags} or None


def compile_in_parallel(
    programs: Iterable[jax.stages.Lowered], xla_flags: dict[str, Any] | None
) -> list[Any]:
    """Compiles the programs in a thread pool, and returns them in order.

    XLA compiles mostly on one core, and releases the GIL. If `programs` is lazy, each program starts
    compiling while the next is being traced.
    """
    pool = concurrent.futures.ThreadPoolExecutor(
        min(_MAX_PARALLEL_COMPILATIONS, len(os.sched_getaffinity(0)))
    )
    try:
        return list(pool.map(lambda program: program.compile(xla_flags), programs))
    finally:
        pool.shutdown(cancel_futures=True)
