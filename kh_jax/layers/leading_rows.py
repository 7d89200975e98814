"""Work on only the first rows of an array, where their number is known at run time alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# The work is compiled for this many eighths of the rows.
_EIGHTHS = range(9)


def _switch(work: Callable[[Callable, Callable], Any], rows: Any, count: jax.Array) -> Any:
    """Calls `work(cut, pad)` for the fewest rows that cover `count`."""
    total = len(jax.tree.leaves(rows)[0])
    sizes = sorted({-(-total * eighths // 8) for eighths in _EIGHTHS})

    def branch(size: int) -> Any:
        return work(
            lambda tree: jax.tree.map(lambda x: x[:size], tree),
            lambda tree: jax.tree.map(lambda x: jnp.pad(x, ((0, total - size), (0, 0))), tree),
        )

    branches = [functools.partial(branch, size) for size in sizes]
    return jax.lax.switch((count > jnp.array(sizes)).sum(), branches)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def on_leading_rows(function: Callable[[Any, Any], Any], weights: Any, rows: Any, count: jax.Array) -> Any:
    """`function(weights, rows)`, right in its first `count` rows. Rows and results are trees of matrices.

    The gradient is taken inside the chosen branch, from the inputs alone. So give a function whose gradient
    needs no results, such as a matrix product, or one that is cheap to run again.
    """
    return _switch(lambda cut, pad: pad(function(weights, cut(rows))), rows, count)


def _forward(function: Callable[[Any, Any], Any], *arguments: Any) -> tuple[Any, Any]:
    return on_leading_rows(function, *arguments), arguments


def _backward(function: Callable[[Any, Any], Any], arguments: Any, cotangent: Any) -> tuple:
    weights, rows, count = arguments

    def pull(cut: Callable, pad: Callable) -> tuple:
        of_weights, of_rows = jax.vjp(function, weights, cut(rows))[1](cut(cotangent))
        return of_weights, pad(of_rows)

    return *_switch(pull, rows, count), None


on_leading_rows.defvjp(_forward, _backward)
