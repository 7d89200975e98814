"""The compiler's options, its cache on disk, and compiling several programs at once."""

import concurrent.futures
import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as jax_cache
from jax.experimental.compilation_cache import compilation_cache

from kh_jax import storage

_CACHE_BYTES = 4 << 30
# A large model's compilation holds a few gigabytes.
_MOST_AT_ONCE = 8
# The folder of `sharing_cache`, while its block lasts.
_SHARED: list[Any] = []


def use_cache() -> None:
    """Keeps compiled programs on disk, unless the user has chosen a place for them already. Those used
    longest ago make room for new ones."""
    for name, value in _cache_settings().items():
        jax.config.update(name, value)


@contextlib.contextmanager
def borrowing_cache() -> Iterator[None]:
    """`use_cache` for one block, inside a program whose JAX settings are its own."""
    settings = _cache_settings()
    before = {name: jax.config.values[name] for name in settings}

    def apply(values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        if values:  # JAX looks for a cache once, and remembers.
            compilation_cache.reset_cache()

    apply(settings)
    try:
        yield
    finally:
        apply(before)


@contextlib.contextmanager
def sharing_cache(folder: storage.PathLike) -> Iterator[None]:
    """In the block, programs are also kept in a folder that all hosts see and that outlasts them. JAX lets
    only the first host write its cache, so the others, and any new machine, would compile at every start."""
    # XLA's own caches would put the local folder's path into each program's key.
    name = "jax_persistent_cache_enable_xla_caches"
    before = jax.config.values[name]
    jax.config.update(name, "none")
    _SHARED.append(storage.path(folder))
    try:
        yield
    finally:
        _SHARED.pop()
        jax.config.update(name, before)


def _cache_settings() -> dict[str, Any]:
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return {}
    folder = storage.cache_folder("programs")
    _adopt(folder)
    size = jax.config.values["jax_compilation_cache_max_size"]
    return {
        "jax_compilation_cache_dir": str(folder),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_compilation_cache_max_size": _CACHE_BYTES if size < 0 else size,
    }


@functools.cache
def _adopt(folder: Path) -> None:
    """Has the entries of this folder carry a checksum. JAX would run a damaged program, or else compile it at
    every start and never replace it, and has no public way to give it another cache."""
    usual = jax_cache.get_file_cache

    def checked(path: str) -> Any:
        found = usual(path)
        return (_Checked(found[0], folder), path) if found and path == str(folder) else found

    jax_cache.get_file_cache = checked
    # A kill or a full disk can leave an entry without its time stamp, which would fail every later write.
    names = set(os.listdir(folder))
    for name in names:
        if name.endswith("-cache") and f"{name.removesuffix('cache')}atime" not in names:
            (folder / name).unlink(missing_ok=True)


class _Checked:
    def __init__(self, cache: Any, folder: Path) -> None:
        self._cache, self._path = cache, folder

    def get(self, key: str) -> bytes | None:
        # The hosts of a job tune GPU kernels together, so all must find a program, or none.
        if not _SHARED or jax.process_count() == 1:
            entry = self._cache.get(key)
            if entry is not None and (program := _unsealed(entry)):
                return program
            if entry is not None:
                (self._path / f"{key}-cache").unlink(missing_ok=True)
        for folder in _SHARED[-1:]:
            with contextlib.suppress(Exception):  # Whatever the storage's fault, compiling is the remedy.
                return _unsealed((folder / key).read_bytes())
        return None

    def put(self, key: str, program: bytes) -> None:
        self._cache.put(key, entry := hashlib.sha256(program).digest() + program)
        for folder in _SHARED[-1:]:
            with contextlib.suppress(Exception):
                if not storage.is_remote(folder):
                    folder.mkdir(exist_ok=True)
                storage.write_bytes(folder / key, entry)


def _unsealed(entry: bytes) -> bytes | None:
    return entry[32:] if hashlib.sha256(entry[32:]).digest() == entry[:32] else None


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
