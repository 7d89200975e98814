"""What a CPU does in its own way. Each case gives the accelerator's result, and is here because it is at
least a tenth quicker for some model; docs/performance.md has the figures. No layer knows of this module."""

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

from kh_jax.devices.precision import optimization_barrier, to_float32
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import einsum, lookup
from kh_jax.layers.lstm import LSTM, gates
from kh_jax.layers.lstm_stack import read_sequences
from kh_jax.layers.recurrence import State

_LEAST_BFLOAT16_SIDE = 32
# With few rows, as for one article's beams, the time goes into reading a matrix of this many weights.
_LARGE = 1 << 17
_FEW_ROWS, _LANES = 48, 8
# Rows times width. Below this, skipping padding saves less time than compiling its branches takes.
_MANY_UNITS = 1 << 14


@dataclass(frozen=True)
class CpuExecution(Execution):
    unroll: ClassVar[int] = 1

    def product(self, spec: str, a: jax.Array, b: jax.Array, result: Any) -> jax.Array:
        """XLA's CPU kernels double their speed in bfloat16 for one form only: two matrices, of which the
        first is summed along its rows. All other products are quicker in float32."""
        left, right, out = spec.replace("->", ",").split(",")
        a, b = a.astype(self.dtype), b.astype(self.dtype)
        if out[0] not in left:
            left, right, a, b = right, left, b, a
        summed = "".join(axis for axis in left if axis in right)
        own = [axes.removeprefix(summed).removesuffix(summed) for axes in (left, right)]
        if self.transposed_kernels and self.dtype == "float32" and not self.mesh:
            if b.ndim == 2 and left.endswith(summed) and "".join(own) == out and _is_thin(a, b):
                return _kernel_first(a, b.T if right.startswith(summed) else b).astype(result)
            if (
                spec == "bhqd,bhkd->bhqk" and a.shape[2] <= _FEW_ROWS < b.shape[2]
            ):  # The same for attention's keys.
                return optimization_barrier(jnp.einsum("bhkd,bhqd->bhkq", b, a)).swapaxes(2, 3).astype(result)
        if self.mesh or self.dtype == "float32" or "".join(own) != out or not a.size:
            return jnp.einsum(f"{left},{right}->{out}", *to_float32((a, b))).astype(result)
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        depth = math.prod(sizes[axis] for axis in summed)
        a, left = (a.reshape(depth, -1), "km") if left.startswith(summed) else (a.reshape(-1, depth), "mk")
        b, right = (b.reshape(depth, -1), "kn") if right.startswith(summed) else (b.reshape(-1, depth), "nk")
        if min(b.shape) < _LEAST_BFLOAT16_SIDE or (min(a.shape) < _LEAST_BFLOAT16_SIDE and b.size < _LARGE):
            a, b = to_float32((a, b))
        elif left == "km":
            # A weight's gradient. Asking for a layout gets XLA's blocked transpose; `.T` gets a slow loop.
            a, left = jax.lax.optimization_barrier(with_layout_constraint(a, Layout((1, 0))).T), "mk"
        matrix = jnp.einsum(f"{left},{right}->mn", a, b, preferred_element_type="float32")
        return matrix.astype(result).reshape([sizes[axis] for axis in out])

    def sum_rows(self, x: jax.Array, axes: int) -> jax.Array:
        """XLA's sum over a few long rows is twenty times slower than a product with ones."""
        if self.mesh or x.ndim - axes < 2:
            return super().sum_rows(x, axes)
        rows = x.reshape(math.prod(x.shape[:axes]), -1).astype("float32")
        return (jnp.ones((1, len(rows))) @ rows).reshape(x.shape[axes:])

    def shortcut(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if function is inspect.unwrap(read_sequences) and self.mesh is None:
            return functools.partial(_read_longest_first, function)
        return function


def _is_thin(rows: jax.Array, kernel: jax.Array) -> bool:
    return kernel.size >= _LARGE and math.prod(rows.shape[:-1]) <= _FEW_ROWS


def _kernel_first(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """rows [..., inputs] times kernel [outputs, inputs]. XLA repacks a product's right operand at every call,
    so the large one goes on the left. The rows are padded to whole vector registers."""
    matrix = rows.reshape(-1, rows.shape[-1])
    padded = jnp.pad(matrix, ((0, -len(matrix) % _LANES), (0, 0)))
    product = optimization_barrier(jnp.einsum("oi,ni->on", kernel, optimization_barrier(padded)))
    return product.T[: len(matrix)].reshape(*rows.shape[:-1], -1)


def _read_longest_first(
    usual: Callable,
    execution: Execution,
    cells: Sequence[LSTM],
    words: nnx.Param,
    inputs: jax.Array,
    dropout: Dropout,
    rate: float,
) -> tuple[jax.Array, State]:
    """Sorts the sequences by length, so that each step can leave out those that have ended. Without dropout,
    it also reads an article's equal extracts only once."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) * cells[0].width < _MANY_UNITS:
        return usual(execution, cells, words, inputs, dropout, rate)
    own = first = jnp.arange(len(rows)).reshape(inputs.shape[:-1])
    if inputs.ndim == 3 and (dropout.seed is None or not rate):
        first = own[:, :1] + (inputs[:, :, None] == inputs[:, None]).all(-1).argmax(-1)
    rows = jnp.where((first == own).reshape(-1, 1), rows, -1)
    order = jnp.argsort((rows < 0).sum(-1))
    ids = rows[order].T
    x = lookup(words, ids, execution)
    for number, cell in enumerate(cells):
        x, last = _read_sorted(execution, cell, dropout.fold(number)(x, rate), ids >= 0)
    place = jnp.argsort(order)[first]
    return x.swapaxes(0, 1)[place], tuple(part[place] for part in last)


def _read_sorted(execution: Execution, cell: LSTM, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, State]:
    kernel = jnp.concatenate([cell.input.kernel[...], cell.recurrent.kernel[...]])
    small = cell.input.arrays().bias, cell.peephole_weights()

    def product(kernel: jax.Array, x: jax.Array) -> jax.Array:
        return einsum("ni,io->no", x, kernel, execution, wide=True)

    def biased_gates(weights: tuple, rows: tuple) -> State:
        return gates(rows[0], weights[0], rows[1], weights[1])

    def step(old: State, inputs: tuple) -> tuple[State, jax.Array]:
        words, real = inputs
        count = jnp.where(real, jnp.arange(1, len(real) + 1), 0).max()
        summed = _on_leading_rows(product, kernel, jnp.concatenate([words, old[0]], -1), count)
        new = _on_leading_rows(biased_gates, small, (summed, old[1]), count)
        new = jax.tree.map(lambda a, b: jnp.where(real[:, None], a, b), new, old)
        return new, new[0].astype(x.dtype)

    run = jax.checkpoint(step, prevent_cse=False) if execution.rematerialize else step
    last, outputs = jax.lax.scan(run, cell.zeros(x.shape[1:2]), (x, mask))
    return outputs, last


def _in_eighths(work: Callable[[Callable, Callable], Any], rows: Any, count: jax.Array) -> Any:
    """Calls `work(cut, pad)`, where `cut` leaves at least `count` rows."""
    total = len(jax.tree.leaves(rows)[0])

    def branch(size: int) -> Any:
        return work(
            lambda tree: jax.tree.map(lambda x: x[:size], tree),
            lambda tree: jax.tree.map(lambda x: jnp.pad(x, ((0, total - size), (0, 0))), tree),
        )

    sizes = sorted({-(-total * eighths // 8) for eighths in range(9)})
    return jax.lax.switch(
        (count > jnp.array(sizes)).sum(), [functools.partial(branch, size) for size in sizes]
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _on_leading_rows(function: Callable, weights: Any, rows: Any, count: jax.Array) -> Any:
    """`function(weights, rows)`, right in its first `count` rows. Its gradient runs it again."""
    return _in_eighths(lambda cut, pad: pad(function(weights, cut(rows))), rows, count)


def _leading_rows_backward(function: Callable, arguments: Any, cotangent: Any) -> tuple:
    weights, rows, count = arguments

    def pull(cut: Callable, pad: Callable) -> tuple:
        of_weights, of_rows = jax.vjp(function, weights, cut(rows))[1](cut(cotangent))
        return of_weights, pad(of_rows)

    return *_in_eighths(pull, rows, count), None


_on_leading_rows.defvjp(
    lambda function, *arguments: (_on_leading_rows(function, *arguments), arguments), _leading_rows_backward
)
