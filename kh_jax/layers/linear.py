"""Matrix products and look-ups, under the policy in devices/precision.py."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.sharding import Axes
from kh_jax.layers.execution import Execution


def einsum(
    spec: str, a: jax.Array, b: jax.Array, execution: Execution, *, axes: Axes = (), wide: bool = False
) -> jax.Array:
    """The result has the compute dtype, or float32 if `wide`. Each axis stands in two of the terms. If b is a
    weight, `axes` are its names."""
    return _einsum(spec, execution, axes, "float32" if wide else execution.dtype, a, b)


# JAX's own gradient would round a weight's to the compute dtype, and would multiply a float32 cotangent by a
# bfloat16 operand, which misses the fast kernels.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def _einsum(
    spec: str, execution: Execution, axes: Axes, result: Any, a: jax.Array, b: jax.Array
) -> jax.Array:
    return execution.product(spec, a, execution.gather(execution.cast(b, axes), axes), result)


def _forward(spec: str, execution: Execution, axes: Axes, result: Any, *operands: jax.Array) -> tuple:
    cast = operands[0].astype(execution.dtype), execution.cast(operands[1], axes)
    return _einsum(spec, execution, axes, result, *cast), (*cast, [jnp.zeros((), x.dtype) for x in operands])


def _backward(spec: str, execution: Execution, axes: Axes, _: Any, kept: tuple, grad: jax.Array) -> tuple:
    a, b, (like_a, like_b) = kept
    left, right, out = spec.replace("->", ",").split(",")
    return (
        _einsum(f"{out},{right}->{left}", execution, axes, like_a.dtype, grad, b),
        execution.gather(execution.product(f"{left},{out}->{right}", a, grad, like_b.dtype), axes),
    )


_einsum.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def add_to_each(rows: jax.Array, shared: jax.Array, execution: Execution) -> jax.Array:
    """`rows + shared` in the rows' dtype, for a float32 `shared` that lacks their leading axes."""
    return rows + shared.astype(rows.dtype)


add_to_each.defvjp(
    lambda rows, shared, execution: (add_to_each(rows, shared, execution), shared),
    lambda execution, shared, grad: (grad, execution.sum_rows(grad, grad.ndim - shared.ndim)),
)


class Projection(NamedTuple):
    """A dense layer's arrays."""

    kernel: jax.Array
    bias: jax.Array | None

    def __call__(self, x: jax.Array, axes: Axes, execution: Execution, wide: bool = False) -> jax.Array:
        rows, x = "abcdefgh"[: x.ndim - 1], execution.with_logical_constraint(x, axes[0])
        y = execution.with_logical_constraint(
            einsum(f"{rows}i,io->{rows}o", x, self.kernel, execution, axes=axes, wide=wide), axes[1]
        )
        return y if self.bias is None else add_to_each(y, self.bias, execution)


class Linear(nnx.Module):
    """`axes` name the kernel's inputs and outputs, for the rules in devices/sharding.py."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        init: nnx.Initializer,
        execution: Execution,
        rngs: nnx.Rngs,
        axes: Axes = ("width", "units"),
        bias: bool = True,
    ) -> None:
        self.execution, self.axes = execution, axes
        self.kernel = nnx.Param(init(rngs.params(), (inputs, outputs), jnp.float32), axes=axes)
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def arrays(self) -> Projection:
        return Projection(self.kernel[...], None if self.bias is None else self.bias[...])

    def __call__(self, x: jax.Array, wide: bool = False) -> jax.Array:
        return self.arrays()(x, self.axes, self.execution, wide)


def table(rows: jax.Array, name: str | None = "vocabulary") -> nnx.Param:
    """A weight for `lookup`. `name` is that of its rows."""
    return nnx.Param(rows, axes=(name, "width"))


def lookup(weight: nnx.Param, ids: jax.Array, execution: Execution) -> jax.Array:
    """Rows of a `table`. Padding reads row 0, and its reader masks it. Words come in the compute dtype, and
    positions, which the whole batch shares, in float32."""
    rows = jnp.take(execution.gather(weight[...], weight.axes), ids, axis=0, mode="clip")
    return execution.with_logical_constraint(
        rows.astype(execution.dtype) if all(weight.axes) else rows, "width"
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def fan_out(x: jax.Array, copies: int, execution: Execution) -> tuple[jax.Array, ...]:
    """Copies of x, of which all but the last go into products. It fixes the order of their gradients' sum."""
    return (x,) * copies


def _fan_in(_: int, execution: Execution, __: None, grads: tuple[jax.Array, ...]) -> tuple[jax.Array]:
    if execution.mesh and execution.mesh.shape["tensor"] > 1:  # So they cross the devices as one sum.
        return (functools.reduce(jnp.add, grads),)
    # So each product adds its result to the sum so far, with no kernel of its own for that.
    return (functools.reduce(lambda total, grad: grad + total, reversed(grads)),)


fan_out.defvjp(lambda x, copies, _: ((x,) * copies, None), _fan_in)
