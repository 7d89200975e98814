"""Lets whoever traces a model for several devices say where its arrays lie. Models know no mesh."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Protocol

import jax


class Placement(Protocol):
    def activations(self, x: jax.Array) -> jax.Array:
        """Places x [..., width]. Any of its leading axes may be the batch."""

    def weight(self, matrix: jax.Array) -> jax.Array:
        """Places a weight matrix that is about to be used, or its gradient."""

    def by_example(self, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        """Has each device call `function` on its own rows, for a kernel that the compiler cannot divide."""


_PLACEMENT: contextvars.ContextVar[Placement | None] = contextvars.ContextVar("placement", default=None)


def current_placement() -> Placement | None:
    return _PLACEMENT.get()


@contextlib.contextmanager
def placing(placement: Placement | None) -> Iterator[None]:
    token = _PLACEMENT.set(placement)
    try:
        yield
    finally:
        _PLACEMENT.reset(token)


def placed(x: jax.Array) -> jax.Array:
    placement = current_placement()
    return placement.activations(x) if placement else x


def gathered(matrix: jax.Array) -> jax.Array:
    placement = current_placement()
    return placement.weight(matrix) if placement else matrix
