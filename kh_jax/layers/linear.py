"""Matrix products in the compute dtype, with float32 weights and float32 sums."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental.layout import Layout, with_layout_constraint

from kh_jax.layers.placement import current_placement, gathered, placed

_LEAST_BFLOAT16_SIDE = 32
_PLATFORM: contextvars.ContextVar[str | None] = contextvars.ContextVar("platform", default=None)


@contextlib.contextmanager
def tracing_for(platform: str) -> Iterator[None]:
    """Names the platform that code traced in this block will run on, where that is not the default one.

    `jax.lax.platform_dependent` would need no telling, but it triples the time that compiling takes.
    """
    token = _PLATFORM.set(platform)
    try:
        yield
    finally:
        _PLATFORM.reset(token)


def on_cpu() -> bool:
    return (_PLATFORM.get() or jax.default_backend()) == "cpu"


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def contract(spec: str, a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    """`einsum` of operands cast to `dtype`, with a float32 result. Each axis stands in two of the terms.

    JAX's own gradient would multiply the float32 cotangent by a bfloat16 operand, which misses the fast
    kernels. This one casts the cotangent too. A `b` with two axes is a weight: on several devices it is
    gathered after the cast, and again for the backward pass, so that no whole copy is kept in between.
    """
    if b.ndim == 2 and current_placement():
        b = gathered(b.astype(dtype))
    return _product(spec, a, b, dtype)


def _product(spec: str, a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    if dtype != "float32" and on_cpu():
        return _einsum_on_cpu(spec, dtype, a, b)
    return _einsum(spec, dtype, a, b)


def _einsum(spec: str, dtype: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def _einsum_on_cpu(spec: str, dtype: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA's CPU kernels double their speed in bfloat16 for one form only: two matrices, of which the first
    is summed along its rows. Batched products and small ones gain nothing, and stay in float32."""
    left, right, out = spec.replace("->", ",").split(",")
    if {len(left), len(right), len(out)} != {2} or min(*a.shape, *b.shape) < _LEAST_BFLOAT16_SIDE:
        return _einsum(spec, "float32", a, b)
    if out[0] not in left:
        left, right, a, b = right, left, b, a
    if left[0] != out[0]:
        # A weight's gradient. Asking for a layout gets XLA's blocked transpose, where `.T` gets a slow loop.
        a = jax.lax.optimization_barrier(with_layout_constraint(a.astype(dtype), Layout((1, 0))).T)
        left = left[::-1]
    return _einsum(f"{left},{right}->{out}", dtype, a, b)


def _contract_forward(spec: str, a: jax.Array, b: jax.Array, dtype: str) -> tuple[jax.Array, tuple]:
    types = jnp.zeros((), a.dtype), jnp.zeros((), b.dtype)
    if b.ndim == 2:
        a, b = a.astype(dtype), b.astype(dtype)
    return contract(spec, a, b, dtype), (a, b, types)


def _contract_backward(spec: str, dtype: str, saved: tuple, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    a, b, (a_type, b_type) = saved
    left, right, out = spec.replace("->", ",").split(",")
    b_grad = _product(f"{left},{out}->{right}", a, grad, dtype).astype(b_type.dtype)
    return (
        contract(f"{out},{right}->{left}", grad, b, dtype).astype(a_type.dtype),
        gathered(b_grad) if b.ndim == 2 else b_grad,
    )


contract.defvjp(_contract_forward, _contract_backward)


def matmul(x: jax.Array, kernel: jax.Array, dtype: str) -> jax.Array:
    """[..., in] times [in, out], as float32."""
    if current_placement():
        # Merging the leading axes would scatter a batch that is not the first of them.
        leading = "abcdefgh"[: x.ndim - 1]
        return placed(contract(f"{leading}i,io->{leading}o", placed(x), kernel, dtype))
    rows = contract("ni,io->no", x.reshape(-1, x.shape[-1]), kernel, dtype)
    return rows.reshape(*x.shape[:-1], kernel.shape[-1])


def add_to_each(batch: jax.Array, shared: jax.Array) -> jax.Array:
    """`batch + shared`, where `shared` may lack the first axis. XLA's CPU kernel for the gradient's sum over
    a few long rows is twenty times slower than a product with ones."""
    if shared.shape != batch.shape[1:] or current_placement() or not on_cpu():
        return batch + shared
    return _add_to_each(batch, shared)


@jax.custom_vjp
def _add_to_each(batch: jax.Array, shared: jax.Array) -> jax.Array:
    return batch + shared


_add_to_each.defvjp(
    lambda batch, shared: (batch + shared, None),
    lambda _, grad: (grad, (jnp.ones((1, len(grad))) @ grad.reshape(len(grad), -1)).reshape(grad.shape[1:])),
)


class Linear(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        init: nnx.Initializer,
        dtype: str,
        rngs: nnx.Rngs,
        bias: bool = True,
    ) -> None:
        self.dtype = dtype
        self.kernel = nnx.Param(init(rngs.params(), (inputs, outputs), jnp.float32))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = matmul(x, self.kernel[...], self.dtype)
        return y if self.bias is None else y + self.bias[...]


def lookup(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Rows of an embedding table. Padding reads row 0, and its reader masks it."""
    return placed(jnp.take(gathered(table), ids, axis=0, mode="clip"))
