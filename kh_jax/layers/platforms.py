"""Chooses the `Execution` for a mesh: the compute dtype, attention kernel and other options of the layers.

A fused attention kernel is checked against plain attention on the device before it is used.
"""

import functools
import logging
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from kh_jax.devices import compiling, hosts
from kh_jax.devices.precision import compute_dtype, to_float32
from kh_jax.layers.attention_kernels import AttentionConfig, AttentionMask, attend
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
    """Returns the `Execution` for the mesh's platform.

    Attention is fused only in bfloat16, and only if the kernel agrees with plain attention on every host.
    `transposed_kernels` is about dense layers: it means that their weights are held as [outputs, inputs].
    """
    devices = list(mesh.devices.flat)
    platform, dtype = devices[0].platform, compute_dtype(dtype, devices)
    kernel = _KERNELS.get(platform, "plain") if fused_attention and dtype == "bfloat16" else "plain"

    def kernel_passes_check(biased: bool) -> bool:
        # The `plan` command compiles for devices that are not attached, so it cannot run the check.
        if platform != jax.default_backend():
            return True
        local_failure = kernel_failure(kernel, biased, deterministic)
        # All hosts of a mesh must run the same program, so a failure on any host counts for all.
        if failure := next(
            filter(None, hosts.gather(local_failure) if mesh.is_multi_process else [local_failure]), ""
        ):
            subject = "Attention with a bias" if biased else "Attention"
            log.warning("%s is not fused, since the %s kernel failed its check: %s", subject, kernel, failure)
        return not failure

    if kernel != "plain" and not kernel_passes_check(biased=False):
        kernel = "plain"
    # Only the cuDNN kernel takes a bias, so the other kernels ignore `fuses_bias`.
    fuses_bias = kernel != "cudnn" or kernel_passes_check(biased=True)
    execution_class = CpuExecution if platform == "cpu" else Execution
    return execution_class(
        dtype, rematerialize, kernel, mesh if len(devices) > 1 else None, transposed_kernels, fuses_bias
    )


def _test_cases(kernel: Kernel) -> Iterator[tuple[str, int, int, AttentionMask]]:
    """Yields each way in which models use a kernel, as (name, query length, key length, mask)."""

    def padding_mask(keys: int) -> jax.Array:
        return jnp.arange(keys) < jnp.array([[keys], [keys // 2 + 3], [0]])

    def bias(length: int) -> jax.Array:
        return jnp.asarray(np.random.default_rng(0).standard_normal((2, length, length), np.float32))

    yield "padding", 200, 200, AttentionMask(padding_mask(200))
    yield "a causal mask", 136, 136, AttentionMask(causal=True)
    if kernel == "cudnn":
        yield "a bias", 200, 200, AttentionMask(padding_mask(200), bias(200))
        yield "a causal bias", 24, 24, AttentionMask(None, bias(24), causal=True)
        yield "a bias for each example", 4, 24, AttentionMask(None, bias(24)[0, :12].reshape(3, 1, 4, 24))
        yield "a few queries", 5, 200, AttentionMask(padding_mask(200))
        yield "a few keys", 200, 12, AttentionMask(padding_mask(12))


@functools.cache
def kernel_failure(kernel: Kernel, biased: bool = False, deterministic: bool = False) -> str:
    """Compares a fused kernel with plain attention, forwards and backwards. Returns what went wrong, or "".

    `biased` selects the test cases with an attention bias. They are checked separately, and with the run's
    compiler options, because on some GPUs cuDNN lacks a deterministic gradient for a bias but supports
    everything else.
    """

    def results(attention: Kernel, queries: int, keys: int, mask: AttentionMask) -> list[jax.Array]:
        random = np.random.default_rng(0)
        arrays = [
            jnp.asarray(random.standard_normal((3, 2, n, 64)), "bfloat16") for n in (queries, keys, keys)
        ]
        config = AttentionConfig(0.125, 0.0, Execution("bfloat16", attention=attention))
        # A row with no keys may give any finite result.
        has_keys = 1 if mask.padding_mask is None else mask.padding_mask[:, :1, None, None]

        def loss(arrays: list[jax.Array], bias: jax.Array | None) -> tuple[jax.Array, jax.Array]:
            output = to_float32(attend(config, *arrays, mask._replace(bias=bias), Dropout())[0]) * has_keys
            return jnp.square(output).sum(), output

        if queries < 8:  # So few queries occur only in decoding, which needs no gradient.
            return [loss(arrays, mask.bias)[1]]
        return jax.tree.leaves(to_float32(jax.grad(loss, (0, 1), has_aux=True)(arrays, mask.bias)))

    def errors() -> dict[str, jax.Array]:
        relative_errors = {}
        for name, *case in (case for case in _test_cases(kernel) if (case[-1].bias is not None) == biased):
            pairs = zip(results(kernel, *case), results("plain", *case), strict=True)  # type: ignore[arg-type]
            relative_errors[name] = jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs])
        return relative_errors

    try:
        compiled = jax.jit(
            errors, compiler_options=compiling.xla_options(jax.local_devices()[:1], deterministic)
        )
        failed_cases = [
            name for name, error in jax.device_get(compiled()).items() if not (error < 0.05).all()
        ]
    except Exception as error:  # Drivers and compilers raise many kinds.
        return (str(error).strip() or type(error).__name__).splitlines()[0]
    return (
        f"with {' or '.join(failed_cases)}, its results differ from plain attention's."
        if failed_cases
        else ""
    )
