"""A `lax.scan` over time that casts each weight once, and computes its gradient with a single product.

In a plain scan, every step would cast every weight, and every backward step would read and write the whole
float32 gradient, only to add one step's share. Here the loop treats the weights as constants. Each dense
layer also gets a pair of dummy arrays, called taps. The backward pass returns the layer's input and its
output's gradient as the taps' cotangents, which the scan stacks over time. One product of those two stacks is
the weight's gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kh_jax.devices.precision import to_float32
from kh_jax.devices.sharding import Axes
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import Linear, Projection

# Dummy arrays in the shapes of a layer's inputs and outputs. Only their cotangents are used.
_Taps = tuple[jax.Array, jax.Array]


class StackedLinear(NamedTuple):
    """Dense layers that run as one batched product on x [layer, row, inputs].

    `kernel` is [layer, inputs, outputs], and `bias` is [layer, outputs].
    """

    kernel: jax.Array
    bias: jax.Array | None
    axes: Axes
    execution: Execution

    def arrays(self) -> Projection:
        return Projection(self.kernel, self.bias)


def scan(
    step: Callable, carry: Any, inputs: Any, layers: Sequence[Linear | StackedLinear], reverse: bool = False
) -> Any:
    """Runs `lax.scan` over `step(carry, inputs, *layers)`, with a float32 carry.

    The step receives a function for each of `layers`. It must call each exactly once, on an array with the
    same leading axes as the carry.
    """
    execution = layers[0].execution
    length, rows = len(jax.tree.leaves(inputs)[0]), jax.tree.leaves(carry)[0].shape[:-1]
    taps = [_taps((length, *rows), layer.axes, execution, layer.arrays()) for layer in layers]

    def constant(layer: Linear | StackedLinear) -> Projection:
        kernel, bias = jax.lax.stop_gradient(layer.arrays())
        return Projection(execution.gather(execution.cast(kernel, layer.axes), layer.axes), bias)

    constants = list(map(constant, layers))

    def call(weights: Projection, taps: _Taps, x: jax.Array) -> jax.Array:
        x = execution.with_logical_constraint(x.astype(execution.dtype), "width")
        y = _tapped_product(execution, x, weights.kernel, taps)
        return y if weights.bias is None else y + weights.bias[..., None, :].astype(y.dtype)

    def body(carry: Any, sliced: tuple) -> tuple:
        calls = [functools.partial(call, *each) for each in zip(constants, sliced[1], strict=True)]
        carry, outputs = step(carry, sliced[0], *calls)
        return to_float32(carry), outputs

    # With rematerialisation, the backward pass keeps only each step's carry.
    run = jax.checkpoint(body, prevent_cse=False) if execution.rematerialize else body
    return jax.lax.scan(run, to_float32(carry), (inputs, taps), reverse=reverse, unroll=execution.unroll)


def _einsum_terms(num_row_axes: int, kernel_ndim: int) -> tuple[str, str, str]:
    """Returns the einsum terms of a step's input, kernel and output. A stacked kernel has a layer axis."""
    rows = "abcdefgh"[:num_row_axes]
    return f"{rows}i", f"{rows[: kernel_ndim - 2]}io", f"{rows}o"


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tapped_product(execution: Execution, x: jax.Array, kernel: jax.Array, taps: _Taps) -> jax.Array:
    return execution.product("{},{}->{}".format(*_einsum_terms(x.ndim - 1, kernel.ndim)), x, kernel, x.dtype)


def _tapped_backward(execution: Execution, residuals: tuple, grad: jax.Array) -> tuple:
    """Returns the two factors of the weight's gradient as the taps' cotangents, for the scan to stack."""
    x, kernel = residuals
    spec = "{2},{1}->{0}".format(*_einsum_terms(x.ndim - 1, kernel.ndim))
    return execution.product(spec, grad, kernel, x.dtype), None, (x, grad)


_tapped_product.defvjp(
    lambda execution, x, kernel, taps: (_tapped_product(execution, x, kernel, taps), (x, kernel)),
    _tapped_backward,
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _taps(leading: tuple[int, ...], axes: Axes, execution: Execution, weights: Projection) -> _Taps:
    """Returns a layer's taps. The backward pass turns their cotangents into the gradient of `weights`."""
    inputs, outputs = (jnp.zeros((*leading, side), execution.dtype) for side in weights.kernel.shape[-2:])
    return inputs, outputs


def _taps_backward(
    leading: tuple[int, ...], axes: Axes, execution: Execution, bias: jax.Array | None, factors: _Taps
) -> tuple[Projection]:
    inputs, kernel, outputs = _einsum_terms(len(leading) - 1, len(axes))
    kernel_grad = execution.product(f"t{inputs},t{outputs}->{kernel}", *factors, jnp.float32)
    summed_axes = tuple(index for index, axis in enumerate(f"t{outputs}") if axis not in kernel)
    bias_grad = None if bias is None else factors[1].sum(summed_axes, dtype=jnp.float32)
    return (Projection(execution.gather(kernel_grad, axes), bias_grad),)


_taps.defvjp(lambda *arguments: (_taps(*arguments), arguments[-1].bias), _taps_backward)
