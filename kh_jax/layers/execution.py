"""How layers are run: in which dtype, with which kernels, and on which mesh."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from kh_jax.devices import sharding
from kh_jax.devices.sharding import Axes

Kernel = Literal["plain", "cudnn", "pallas"]


@dataclass(frozen=True)
class Execution:
    """How a model computes on an accelerator. It never changes the weights' names or shapes.

    `mesh` is None on one device, and under pmap. With `transposed_kernels`, the dense layers' kernels lie in
    memory as [outputs, inputs]: see `AbstractModel.transposed`.
    """

    dtype: str = "float32"
    rematerialize: bool = False
    attention: Kernel = "plain"
    mesh: jax.sharding.Mesh | None = None
    transposed_kernels: bool = False
    # Whether attention with a bias is fused too, where the kernel takes one.
    fuses_bias: bool = True

    # Steps of a recurrent layer in one trip of its loop. The compiler fuses kernels across them.
    unroll: ClassVar[int] = 8

    def with_logical_constraint(self, x: jax.Array, *axes: str | None) -> jax.Array:
        """Names the last axes of an activation. The compiler places those before them."""
        if self.mesh is None:
            return x
        free = x.ndim - len(axes)
        named = sharding.activation(axes, x.shape[free:], self.mesh.shape)
        spec = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * free, *named)
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))

    def cast(self, weight: jax.Array, axes: Axes) -> jax.Array:
        """Rounds a weight to the compute dtype where it is stored, so that half as many bytes travel."""
        return self._weight(weight.astype(self.dtype), axes, sharding.stored)

    def gather(self, weight: jax.Array, axes: Axes) -> jax.Array:
        """Places a weight that is about to be used, or its gradient."""
        return self._weight(weight, axes, sharding.in_use)

    def _weight(self, weight: jax.Array, axes: Axes, rule: Callable[..., PartitionSpec]) -> jax.Array:
        if self.mesh is None or not axes:
            return weight
        spec = rule(axes, weight.shape, self.mesh.shape)
        return jax.lax.with_sharding_constraint(weight, NamedSharding(self.mesh, spec))

    def run_layers(self, layers: Sequence[Any], apply: Callable[[Any, Any, Any], Any], x: Any) -> Any:
        """Threads x through `apply(layer, index, x)`. The layers have one shape, so one trace serves all."""
        if not layers:
            return x
        graph = nnx.graphdef(layers[0])

        def block(weights: Any, index: jax.Array, x: Any) -> Any:
            return apply(nnx.merge(graph, weights), index, x)

        run = jax.jit(jax.checkpoint(block) if self.rematerialize else block)
        for index, layer in enumerate(layers):
            x = run(nnx.state(layer), index, x)
        return x

    # A platform may replace what follows with a quicker way to the same result. See cpu.py.

    def product(self, spec: str, a: jax.Array, b: jax.Array, result: Any) -> jax.Array:
        """`einsum` of operands cast to the compute dtype. Layers call `linear.einsum`, for its gradient."""
        return jnp.einsum(spec, a.astype(self.dtype), b.astype(self.dtype), preferred_element_type=result)

    def sum_rows(self, x: jax.Array, axes: int) -> jax.Array:
        """The float32 sum over that many leading axes."""
        return x.sum(tuple(range(axes)), dtype=jnp.float32)

    def shortcut(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What runs in place of a function that is marked `replaceable`."""
        return function


def replaceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets an `Execution` run an equal function in this one's place. The first argument is, or has, one."""

    @functools.wraps(function)
    def call(first: Any, *others: Any) -> Any:
        return getattr(first, "execution", first).shortcut(function)(first, *others)

    return call
