"""CPU-specific implementations of a few operations.

Each gives the same result as the accelerator's implementation, and is here because it makes some model at
least 10% faster (see docs/performance.md). Layers reach them only through `Execution`. In this module,
a "kernel" is a weight matrix.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental.layout import Layout, with_layout_constraint

from kh_jax.devices.precision import to_float32
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import einsum, lookup
from kh_jax.layers.lstm import LSTM, gates
from kh_jax.layers.lstm_stack import encode_sequences
from kh_jax.layers.recurrence import State

_MIN_BFLOAT16_DIMENSION = 32
# A product is memory-bound if the kernel has at least _MIN_MEMORY_BOUND_SIZE weights and the input has at
# most _MAX_MEMORY_BOUND_ROWS rows, such as one article's beams. Its time then goes into reading the kernel.
# A vector register holds _LANES floats.
_MIN_MEMORY_BOUND_SIZE = 1 << 17
_MAX_MEMORY_BOUND_ROWS, _LANES = 48, 8
# The threshold is in rows times LSTM width. Below it, skipping padding saves less time than compiling the
# extra branches takes.
_MIN_UNITS_TO_SKIP_PADDING = 1 << 14


@dataclass(frozen=True)
class CpuExecution(Execution):
    unroll: ClassVar[int] = 1  # The time steps of recurrent layers are not unrolled.

    def product(self, spec: str, a: jax.Array, b: jax.Array, output_dtype: Any) -> jax.Array:
        """Rewrites the product into the form that XLA's CPU routines run fastest.

        bfloat16 doubles their speed for one form only: a product of two matrices that contracts the last axis
        of the first. All other products are faster in float32.
        """
        left, right, out = spec.replace("->", ",").split(",")
        a, b = a.astype(self.dtype), b.astype(self.dtype)
        if out[0] not in left:
            left, right, a, b = right, left, b, a
        contracted = "".join(axis for axis in left if axis in right)
        free = [axes.removeprefix(contracted).removesuffix(contracted) for axes in (left, right)]
        # `transposed_kernels` means that kernels are held as [outputs, inputs], for faster decoding.
        if self.transposed_kernels and self.dtype == "float32" and not self.mesh:
            if b.ndim == 2 and left.endswith(contracted) and "".join(free) == out and _is_memory_bound(a, b):
                return _product_with_kernel_first(a, b.T if right.startswith(contracted) else b).astype(
                    output_dtype
                )
            # Attention logits for a few queries: the keys are the large operand, so they go first too.
            if spec == "bhqd,bhkd->bhqk" and a.shape[2] <= _MAX_MEMORY_BOUND_ROWS < b.shape[2]:
                return (
                    jax.lax.optimization_barrier(jnp.einsum("bhkd,bhqd->bhkq", b, a))
                    .swapaxes(2, 3)
                    .astype(output_dtype)
                )
        if self.mesh or self.dtype == "float32" or "".join(free) != out or not a.size:
            return jnp.einsum(f"{left},{right}->{out}", *to_float32((a, b))).astype(output_dtype)
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        contracted_size = math.prod(sizes[axis] for axis in contracted)
        a, left = (
            (a.reshape(contracted_size, -1), "km")
            if left.startswith(contracted)
            else (a.reshape(-1, contracted_size), "mk")
        )
        b, right = (
            (b.reshape(contracted_size, -1), "kn")
            if right.startswith(contracted)
            else (b.reshape(-1, contracted_size), "nk")
        )
        if min(b.shape) < _MIN_BFLOAT16_DIMENSION or (
            min(a.shape) < _MIN_BFLOAT16_DIMENSION and b.size < _MIN_MEMORY_BOUND_SIZE
        ):
            a, b = to_float32((a, b))
        elif left == "km":
            # This is a weight's gradient. A layout constraint gets XLA's blocked transpose, whereas `.T`
            # alone gets a slow loop.
            a, left = jax.lax.optimization_barrier(with_layout_constraint(a, Layout((1, 0))).T), "mk"
        matrix = jnp.einsum(f"{left},{right}->mn", a, b, preferred_element_type="float32")
        return matrix.astype(output_dtype).reshape([sizes[axis] for axis in out])

    def sum_leading_axes(self, x: jax.Array, count: int) -> jax.Array:
        """Sums by a product with ones. For a few long rows, XLA's reduction is twenty times slower."""
        if self.mesh or x.ndim - count < 2:
            return super().sum_leading_axes(x, count)
        rows = x.reshape(math.prod(x.shape[:count]), -1).astype("float32")
        return (jnp.ones((1, len(rows))) @ rows).reshape(x.shape[count:])

    def implementation_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Replaces `encode_sequences` with a version that skips padding, if there is no mesh."""
        if function is inspect.unwrap(encode_sequences) and self.mesh is None:
            return functools.partial(_encode_longest_first, function)
        return function


def _is_memory_bound(rows: jax.Array, kernel: jax.Array) -> bool:
    return kernel.size >= _MIN_MEMORY_BOUND_SIZE and math.prod(rows.shape[:-1]) <= _MAX_MEMORY_BOUND_ROWS


def _product_with_kernel_first(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """Multiplies `rows` [..., inputs] by `kernel` [outputs, inputs], with the kernel as the left operand.

    XLA repacks a product's right operand at every call, so that should be the small one. The rows are padded
    to whole vector registers.
    """
    matrix = rows.reshape(-1, rows.shape[-1])
    padded = jnp.pad(matrix, ((0, -len(matrix) % _LANES), (0, 0)))
    product = jax.lax.optimization_barrier(
        jnp.einsum("oi,ni->on", kernel, jax.lax.optimization_barrier(padded))
    )
    return product.T[: len(matrix)].reshape(*rows.shape[:-1], -1)


def _encode_longest_first(
    default: Callable,
    execution: Execution,
    cells: Sequence[LSTM],
    words: nnx.Param,
    inputs: jax.Array,
    dropout: Dropout,
    rate: float,
) -> tuple[jax.Array, State]:
    """Computes `encode_sequences` with the sequences sorted by length, so that steps skip finished ones.

    `words` is the embedding table. `inputs` may be [batch, extract, word], where the extracts are an
    article's extractive summaries. Without dropout, those that are identical are encoded only once.
    """
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) * cells[0].width < _MIN_UNITS_TO_SKIP_PADDING:
        return default(execution, cells, words, inputs, dropout, rate)
    row_index = first_equal = jnp.arange(len(rows)).reshape(inputs.shape[:-1])
    if inputs.ndim == 3 and (dropout.seed is None or not rate):
        first_equal = row_index[:, :1] + (inputs[:, :, None] == inputs[:, None]).all(-1).argmax(-1)
    rows = jnp.where((first_equal == row_index).reshape(-1, 1), rows, -1)
    order = jnp.argsort((rows < 0).sum(-1))
    ids = rows[order].T
    x = lookup(words, ids, execution)
    for index, cell in enumerate(cells):
        x, final_state = _run_sorted(execution, cell, dropout.fold(index)(x, rate), ids >= 0)
    sorted_index = jnp.argsort(order)[first_equal]
    return x.swapaxes(0, 1)[sorted_index], tuple(part[sorted_index] for part in final_state)


def _run_sorted(execution: Execution, cell: LSTM, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, State]:
    """Runs one LSTM layer over x [time, row, inputs], whose rows are sorted longest first."""
    kernel = jnp.concatenate([cell.input.kernel[...], cell.recurrent.kernel[...]])
    bias_and_peepholes = cell.input.arrays().bias, cell.peephole_weights()

    def product(kernel: jax.Array, x: jax.Array) -> jax.Array:
        return einsum("ni,io->no", x, kernel, execution, float32_output=True)

    def biased_gates(weights: tuple, rows: tuple) -> State:
        """`weights` is (bias, peepholes), and `rows` is (projected inputs, previous cell state)."""
        return gates(rows[0], weights[0], rows[1], weights[1])

    def step(old: State, inputs: tuple) -> tuple[State, jax.Array]:
        words, is_token = inputs  # One time step of `x` and of `mask`.
        count = jnp.where(is_token, jnp.arange(1, len(is_token) + 1), 0).max()
        projected = _on_leading_rows(product, kernel, jnp.concatenate([words, old[0]], -1), count)
        new = _on_leading_rows(biased_gates, bias_and_peepholes, (projected, old[1]), count)
        new = jax.tree.map(lambda a, b: jnp.where(is_token[:, None], a, b), new, old)
        return new, new[0].astype(x.dtype)

    run = jax.checkpoint(step, prevent_cse=False) if execution.rematerialize else step
    final_state, outputs = jax.lax.scan(run, cell.zeros(x.shape[1:2]), (x, mask))
    return outputs, final_state


def _switch_on_row_count(function: Callable[[Callable, Callable], Any], rows: Any, count: jax.Array) -> Any:
    """Calls `function(truncate, pad)` in a branch that is compiled for just enough rows.

    Shapes must be static, so there is a branch for each eighth of the rows. `truncate` keeps that branch's
    leading rows, which are at least `count`, and `pad` restores the full number with zeros.
    """
    total = len(jax.tree.leaves(rows)[0])

    def branch(size: int) -> Any:
        return function(
            lambda tree: jax.tree.map(lambda x: x[:size], tree),
            lambda tree: jax.tree.map(lambda x: jnp.pad(x, ((0, total - size), (0, 0))), tree),
        )

    sizes = sorted({-(-total * eighths // 8) for eighths in range(9)})
    # The number of sizes below `count` is the index of the smallest size that is large enough.
    return jax.lax.switch(
        (count > jnp.array(sizes)).sum(), [functools.partial(branch, size) for size in sizes]
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _on_leading_rows(function: Callable, weights: Any, rows: Any, count: jax.Array) -> Any:
    """Returns `function(weights, rows)`, of which only the first `count` rows are valid.

    The backward pass recomputes the function.
    """
    return _switch_on_row_count(lambda truncate, pad: pad(function(weights, truncate(rows))), rows, count)


def _leading_rows_backward(function: Callable, arguments: Any, cotangent: Any) -> tuple:
    weights, rows, count = arguments

    def backward(truncate: Callable, pad: Callable) -> tuple:
        weights_grad, rows_grad = jax.vjp(function, weights, truncate(rows))[1](truncate(cotangent))
        return weights_grad, pad(rows_grad)

    return *_switch_on_row_count(backward, rows, count), None


_on_leading_rows.defvjp(
    lambda function, *arguments: (_on_leading_rows(function, *arguments), arguments), _leading_rows_backward
)
