"""Chooses the `Execution` for some devices, and tries their attention kernel before trusting it."""

import functools
import logging
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from kh_jax.devices import compiling, hosts
from kh_jax.devices.precision import compute_dtype, to_float32
from kh_jax.layers.attention_kernels import AttentionMask, Scoring, attend
from kh_jax.layers.cpu import CpuExecution
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution, Kernel

_KERNELS: dict[str, Kernel] = {"gpu": "cudnn", "tpu": "pallas"}

log = logging.getLogger(__name__)


def execution_for(
    mesh: jax.sharding.Mesh,
    dtype: str = "auto",
    rematerialize: bool = False,
    fused_attention: bool = True,
    transposed_kernels: bool = False,
    deterministic: bool = False,
) -> Execution:
    devices = list(mesh.devices.flat)
    platform, dtype = devices[0].platform, compute_dtype(dtype, devices)
    kernel = _KERNELS.get(platform, "plain") if fused_attention and dtype == "bfloat16" else "plain"

    def passes(biased: bool) -> bool:
        # `plan` compiles for devices that are not there, and so cannot try the kernel.
        if platform != jax.default_backend():
            return True
        own = kernel_fault(kernel, biased, deterministic)
        # The hosts of one mesh must run one program.
        if fault := next(filter(None, hosts.gather(own) if mesh.is_multi_process else [own]), ""):
            which = "Attention with a bias" if biased else "Attention"
            log.warning("%s is not fused, since the %s kernel failed its check: %s", which, kernel, fault)
        return not fault

    if kernel != "plain" and not passes(biased=False):
        kernel = "plain"
    fuses_bias = kernel != "cudnn" or passes(biased=True)
    kind = CpuExecution if platform == "cpu" else Execution
    return kind(
        dtype, rematerialize, kernel, mesh if len(devices) > 1 else None, transposed_kernels, fuses_bias
    )


def _cases(kernel: Kernel) -> Iterator[tuple[str, int, int, AttentionMask]]:
    """Each use that the models make of a kernel: its name, queries, keys and mask."""

    def padded(keys: int) -> jax.Array:
        return jnp.arange(keys) < jnp.array([[keys], [keys // 2 + 3], [0]])

    def bias(length: int) -> jax.Array:
        return jnp.asarray(np.random.default_rng(0).standard_normal((2, length, length), np.float32))

    yield "padding", 200, 200, AttentionMask(padded(200))
    yield "a causal mask", 136, 136, AttentionMask(causal=True)
    if kernel == "cudnn":
        yield "a bias", 200, 200, AttentionMask(padded(200), bias(200))
        yield "a causal bias", 24, 24, AttentionMask(None, bias(24), causal=True)
        yield "a bias for each example", 4, 24, AttentionMask(None, bias(24)[0, :12].reshape(3, 1, 4, 24))
        yield "a few queries", 5, 200, AttentionMask(padded(200))
        yield "a few keys", 200, 12, AttentionMask(padded(12))


@functools.cache
def kernel_fault(kernel: Kernel, biased: bool = False, deterministic: bool = False) -> str:
    """Runs the kernel beside plain attention, forwards and backwards. Returns what went wrong, or "".

    The cases with a bias are tried apart, and under the run's own compiler options: on some cards cuDNN has
    no deterministic gradient for a bias, and does everything else."""

    def results(attention: Kernel, queries: int, keys: int, mask: AttentionMask) -> list[jax.Array]:
        random = np.random.default_rng(0)
        arrays = [
            jnp.asarray(random.standard_normal((3, 2, n, 64)), "bfloat16") for n in (queries, keys, keys)
        ]
        scoring = Scoring(0.125, 0.0, Execution("bfloat16", attention=attention))
        # A row with no keys may give any finite result.
        counts = 1 if mask.real is None else mask.real[:, :1, None, None]

        def total(arrays: list[jax.Array], bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
            mixed = to_float32(attend(scoring, *arrays, mask._replace(bias=bias), Dropout())[0]) * counts
            return jnp.square(mixed).sum(), mixed

        if queries < 8:  # Beams, which are never trained.
            return [total(arrays, mask.bias)[1]]
        return jax.tree.leaves(to_float32(jax.grad(total, (0, 1), has_aux=True)(arrays, mask.bias)))

    def errors() -> dict[str, jax.Array]:
        found = {}
        for name, *case in (case for case in _cases(kernel) if (case[-1].bias is not None) == biased):
            pairs = zip(results(kernel, *case), results("plain", *case), strict=True)  # type: ignore[arg-type]
            found[name] = jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs])
        return found

    try:
        compiled = jax.jit(errors, compiler_options=compiling.options(jax.local_devices()[:1], deterministic))
        wrong = [name for name, error in jax.device_get(compiled()).items() if not (error < 0.05).all()]
    except Exception as error:  # Drivers and compilers raise many kinds.
        return (str(error).strip() or type(error).__name__).splitlines()[0]
    return f"with {' or '.join(wrong)}, its results differ from plain attention's." if wrong else ""
