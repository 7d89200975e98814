"""Matrix products, dense layers and embedding lookups, under the precision policy in devices/precision.py."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.sharding import Axes
from kh_jax.layers.execution import Execution


def pad_axis(x: jax.Array, axis: int, count: int) -> jax.Array:
    """Appends `count` zeros along a non-negative `axis`."""
    return jnp.pad(x, [(0, count if index == axis else 0) for index in range(x.ndim)])


def einsum(
    spec: str,
    a: jax.Array,
    b: jax.Array,
    execution: Execution,
    *,
    axes: Axes = (),
    float32_output: bool = False,
) -> jax.Array:
    """A two-operand `jnp.einsum` that runs in the compute dtype, in the forward and the backward pass.

    Args:
        spec: The einsum specification. Each axis must appear in exactly two of its three terms.
        a: The left operand.
        b: The right operand, which may be a weight.
        execution: Gives the compute dtype and the mesh.
        axes: The logical axis names of `b`, if it is a weight.
        float32_output: Whether the result is float32 instead of the compute dtype.
    """
    return _einsum(spec, execution, axes, "float32" if float32_output else execution.dtype, a, b)


# JAX's default gradient would round a weight's gradient to the compute dtype. It would also multiply a
# float32 cotangent by a bfloat16 operand, for which there are no fast kernels.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def _einsum(
    spec: str, execution: Execution, axes: Axes, output_dtype: Any, a: jax.Array, b: jax.Array
) -> jax.Array:
    return execution.product(spec, a, execution.gather(execution.cast(b, axes), axes), output_dtype)


def _einsum_forward(
    spec: str, execution: Execution, axes: Axes, output_dtype: Any, *operands: jax.Array
) -> tuple:
    cast = operands[0].astype(execution.dtype), execution.cast(operands[1], axes)
    # Residuals must be arrays, so two scalars carry the operands' original dtypes to the backward pass.
    return _einsum(spec, execution, axes, output_dtype, *cast), (
        *cast,
        [jnp.zeros((), x.dtype) for x in operands],
    )


def _einsum_backward(
    spec: str, execution: Execution, axes: Axes, _: Any, residuals: tuple, grad: jax.Array
) -> tuple:
    a, b, (a_scalar, b_scalar) = residuals
    left, right, out = spec.replace("->", ",").split(",")
    return (
        _einsum(f"{out},{right}->{left}", execution, axes, a_scalar.dtype, grad, b),
        execution.gather(execution.product(f"{left},{out}->{right}", a, grad, b_scalar.dtype), axes),
    )


_einsum.defvjp(_einsum_forward, _einsum_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def add_broadcast(rows: jax.Array, shared: jax.Array, execution: Execution) -> jax.Array:
    """Returns `rows + shared` in the dtype of `rows`.

    `shared`, such as a bias, is float32 and is broadcast over the leading axes. Its gradient is summed in
    float32.
    """
    return rows + shared.astype(rows.dtype)


add_broadcast.defvjp(
    lambda rows, shared, execution: (add_broadcast(rows, shared, execution), shared),
    lambda execution, shared, grad: (grad, execution.sum_leading_axes(grad, grad.ndim - shared.ndim)),
)


class Projection(NamedTuple):
    """A dense layer as plain arrays: `kernel` [inputs, outputs] and `bias` [outputs]."""

    kernel: jax.Array
    bias: jax.Array | None

    def __call__(
        self, x: jax.Array, axes: Axes, execution: Execution, float32_output: bool = False
    ) -> jax.Array:
        leading, x = "abcdefgh"[: x.ndim - 1], execution.with_logical_constraint(x, axes[0])
        y = execution.with_logical_constraint(
            einsum(
                f"{leading}i,io->{leading}o",
                x,
                self.kernel,
                execution,
                axes=axes,
                float32_output=float32_output,
            ),
            axes[1],
        )
        return y if self.bias is None else add_broadcast(y, self.bias, execution)


class Linear(nnx.Module):
    """A dense layer. `axes` are the kernel's logical axis names, which devices/sharding.py maps to
    the mesh.
    """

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

    def __call__(self, x: jax.Array, float32_output: bool = False) -> jax.Array:
        return self.arrays()(x, self.axes, self.execution, float32_output)


def embedding_table(rows: jax.Array, row_axis: str | None = "vocabulary") -> nnx.Param:
    """Wraps `rows` [row, width] as a weight for `lookup`.

    `row_axis` is the logical name of the first axis. It is None for a table of positions.
    """
    return nnx.Param(rows, axes=(row_axis, "width"))


def lookup(weight: nnx.Param, ids: jax.Array, execution: Execution) -> jax.Array:
    """Returns the rows of an `embedding_table` at `ids`.

    Padding ids read row 0, so the caller must mask them. Token embeddings are returned in the compute dtype.
    Position embeddings, which the whole batch shares, stay in float32.
    """
    # `execution.gather` is FSDP's all-gather. Only a table of positions has an unnamed axis.
    rows = jnp.take(execution.gather(weight[...], weight.axes), ids, axis=0, mode="clip")
    return execution.with_logical_constraint(
        rows.astype(execution.dtype) if all(weight.axes) else rows, "width"
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def fan_out(x: jax.Array, copies: int, execution: Execution) -> tuple[jax.Array, ...]:
    """Returns `copies` copies of x, and fixes the order in which the backward pass sums their gradients.

    The order suits a caller that feeds all copies but the last into matrix products, and the last into a
    residual connection.
    """
    return (x,) * copies


def _fan_out_backward(
    _: int, execution: Execution, __: None, grads: tuple[jax.Array, ...]
) -> tuple[jax.Array]:
    if execution.mesh and execution.mesh.shape["tensor"] > 1:
        # Summing the products' gradients first lets them share one all-reduce.
        return (functools.reduce(jnp.add, grads),)
    # In this order each product accumulates into the running sum, so the additions need no separate kernel.
    return (functools.reduce(lambda total, grad: grad + total, reversed(grads)),)


fan_out.defvjp(lambda x, copies, _: ((x,) * copies, None), _fan_out_backward)
