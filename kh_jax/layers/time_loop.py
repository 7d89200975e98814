"""A loop over time whose dense layers cast their weights once, and get their gradients from one product.

Left to JAX, each step would cast each weight, and the backward loop would add a small product to the whole
float32 gradient at every step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kh_jax.devices.precision import wide
from kh_jax.devices.sharding import Axes
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import Linear, add_to_each

# Stand-ins for a layer's inputs and outputs. They are never read: only their cotangents matter.
_Taps = tuple[jax.Array, jax.Array]
_ROWS = "abcdefgh"


def scan(step: Callable, carry: Any, inputs: Any, layers: Sequence[Linear], reverse: bool = False) -> Any:
    """`lax.scan` of `step(carry, inputs, *layers)`, with a float32 carry.

    The step calls each of the layers that it is handed once, on an array with the carry's rows.
    """
    execution = layers[0].execution
    length, rows = len(jax.tree.leaves(inputs)[0]), jax.tree.leaves(carry)[0].shape[:-1]
    weights = [layer.kernel[...] for layer in layers]
    kernels = [
        execution.gather(execution.cast(jax.lax.stop_gradient(weight), layer.axes), layer.axes)
        for layer, weight in zip(layers, weights, strict=True)
    ]
    taps = [
        _taps((length, *rows), layer.axes, execution, weight)
        for layer, weight in zip(layers, weights, strict=True)
    ]

    def call(layer: Linear, kernel: jax.Array, taps: _Taps, x: jax.Array) -> jax.Array:
        y = _tapped_product(execution, execution.place(x.astype(execution.dtype), "width"), kernel, taps)
        return y if layer.bias is None else add_to_each(y, layer.bias[...], execution)

    def body(carry: Any, sliced: tuple) -> tuple:
        calls = [functools.partial(call, *each) for each in zip(layers, kernels, sliced[1], strict=True)]
        carry, outputs = step(carry, sliced[0], *calls)
        return wide(carry), outputs

    # Rematerialised, the backward pass keeps only each step's carry.
    run = jax.checkpoint(body, prevent_cse=False) if execution.rematerialize else body
    return jax.lax.scan(run, wide(carry), (inputs, taps), reverse=reverse, unroll=execution.unroll)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tapped_product(execution: Execution, x: jax.Array, kernel: jax.Array, taps: _Taps) -> jax.Array:
    rows = _ROWS[: x.ndim - 1]
    return execution.product(f"{rows}i,io->{rows}o", x, kernel, x.dtype)


def _tapped_backward(execution: Execution, kept: tuple, grad: jax.Array) -> tuple:
    """Hands the two factors of the weight's gradient to the taps, which the scan stacks over time."""
    x, kernel = kept
    rows = _ROWS[: x.ndim - 1]
    return execution.product(f"{rows}o,io->{rows}i", grad, kernel, x.dtype), None, (x, grad)


_tapped_product.defvjp(
    lambda execution, x, kernel, taps: (_tapped_product(execution, x, kernel, taps), (x, kernel)),
    _tapped_backward,
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _taps(leading: tuple[int, ...], axes: Axes, execution: Execution, weight: jax.Array) -> _Taps:
    inputs, outputs = (jnp.zeros((*leading, side), execution.dtype) for side in weight.shape)
    return inputs, outputs


def _taps_backward(
    leading: tuple[int, ...], axes: Axes, execution: Execution, _: None, factors: _Taps
) -> tuple:
    rows = _ROWS[: len(leading)]
    return (execution.gather(execution.product(f"{rows}i,{rows}o->io", *factors, jnp.float32), axes),)


_taps.defvjp(lambda *arguments: (_taps(*arguments), None), _taps_backward)
