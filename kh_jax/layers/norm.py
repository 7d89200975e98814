"""Layer norm, and T5's RMS norm, which has no bias and takes no mean away."""

import functools

import jax
import jax.numpy as jnp

from kh_jax.devices.precision import optimization_barrier, to_float32


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def normalize(x: jax.Array, scale: jax.Array, bias: jax.Array | None, epsilon: float) -> jax.Array:
    """The backward pass keeps only x and two numbers a row. JAX's own would keep float32 copies of x."""
    return _forward(x, scale, bias, epsilon)[0]


def _forward(x: jax.Array, scale: jax.Array, bias: jax.Array | None, epsilon: float) -> tuple:
    # Both statistics come from one pass over x.
    variance = jnp.square(to_float32(x)).mean(-1, keepdims=True)
    if (mean := None if bias is None else to_float32(x).mean(-1, keepdims=True)) is not None:
        variance = jnp.maximum(variance - jnp.square(mean), 0)
    x, factor = optimization_barrier((x, jax.lax.rsqrt(variance + epsilon)))
    y = _centred(x, mean) * factor * scale
    return (y if bias is None else y + bias).astype(x.dtype), (x, mean, factor, scale)


def _centred(x: jax.Array, mean: jax.Array | None) -> jax.Array:
    return to_float32(x) if mean is None else to_float32(x) - mean


def _backward(_: float, kept: tuple, grad: jax.Array) -> tuple:
    (x, mean, factor, scale), grad = optimization_barrier((kept, grad))
    unit, grad, rows = _centred(x, mean) * factor, to_float32(grad), tuple(range(x.ndim - 1))
    pulled = grad * scale
    of_x = pulled - unit * (pulled * unit).mean(-1, keepdims=True)
    if mean is not None:
        of_x -= pulled.mean(-1, keepdims=True)
    return (of_x * factor).astype(x.dtype), (grad * unit).sum(rows), None if mean is None else grad.sum(rows)


normalize.defvjp(_forward, _backward)
