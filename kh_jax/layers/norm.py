"""Layer norm, and T5's RMS norm, which has no bias and does not subtract the mean."""

import functools

import jax
import jax.numpy as jnp

from kh_jax.devices.precision import to_float32


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def normalize(x: jax.Array, scale: jax.Array, bias: jax.Array | None, epsilon: float) -> jax.Array:
    """Applies layer norm over the last axis of x, or RMS norm if `bias` is None.

    The custom gradient keeps only x and two statistics for each row. JAX's default gradient would keep
    float32 copies of x.
    """
    return _forward(x, scale, bias, epsilon)[0]


def _forward(x: jax.Array, scale: jax.Array, bias: jax.Array | None, epsilon: float) -> tuple:
    # Both statistics come from one pass over x.
    variance = jnp.square(to_float32(x)).mean(-1, keepdims=True)
    mean = None if bias is None else to_float32(x).mean(-1, keepdims=True)
    if mean is not None:
        variance = jnp.maximum(variance - jnp.square(mean), 0)
    x, inverse_stddev = jax.lax.optimization_barrier((x, jax.lax.rsqrt(variance + epsilon)))
    y = _centred(x, mean) * inverse_stddev * scale
    return (y if bias is None else y + bias).astype(x.dtype), (x, mean, inverse_stddev, scale)


def _centred(x: jax.Array, mean: jax.Array | None) -> jax.Array:
    return to_float32(x) if mean is None else to_float32(x) - mean


def _backward(_: float, residuals: tuple, grad: jax.Array) -> tuple:
    (x, mean, inverse_stddev, scale), grad = jax.lax.optimization_barrier((residuals, grad))
    normalized, grad, leading_axes = (
        _centred(x, mean) * inverse_stddev,
        to_float32(grad),
        tuple(range(x.ndim - 1)),
    )
    normalized_grad = grad * scale
    x_grad = normalized_grad - normalized * (normalized_grad * normalized).mean(-1, keepdims=True)
    if mean is not None:
        x_grad -= normalized_grad.mean(-1, keepdims=True)
    return (
        (x_grad * inverse_stddev).astype(x.dtype),
        (grad * normalized).sum(leading_axes),
        None if mean is None else grad.sum(leading_axes),
    )


normalize.defvjp(_forward, _backward)
