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
    """How a model computes on its devices. It never changes the names or shapes of the weights.

    Args:
        dtype: The compute dtype, "float32" or "bfloat16". Weights are trained in float32 either way.
        rematerialize: Whether the backward pass recomputes each layer's activations instead of storing them.
        attention: The attention kernel: "plain" JAX, or the fused "cudnn" (GPU) or "pallas" (TPU).
        mesh: The device mesh. It is None on a single device and under pmap.
        transposed_kernels: Whether the weight matrices of dense layers are held in memory as [outputs,
            inputs], for faster decoding. See `AbstractModel.transposed`.
        fuses_bias: Whether attention with an additive bias also uses the fused kernel, if that supports one.
    """

    dtype: str = "float32"
    rematerialize: bool = False
    attention: Kernel = "plain"
    mesh: jax.sharding.Mesh | None = None
    transposed_kernels: bool = False
    fuses_bias: bool = True

    # How many time steps of a recurrent layer `lax.scan` unrolls. XLA fuses kernels across them.
    unroll: ClassVar[int] = 8

    def with_logical_constraint(self, x: jax.Array, *axes: str | None) -> jax.Array:
        """Returns the activation x with a sharding constraint on its last axes.

        Args:
            x: An array with at least as many axes as there are names. XLA chooses the sharding of its leading
                axes.
            *axes: The logical names of the last axes, such as "batch", "heads" or "width". None replicates an
                axis.
        """
        if self.mesh is None:
            return x
        num_leading = x.ndim - len(axes)
        named = sharding.activation_spec(axes, x.shape[num_leading:], self.mesh.shape)
        spec = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * num_leading, *named)
        return jax.lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))

    def cast(self, weight: jax.Array, axes: Axes) -> jax.Array:
        """Casts a weight to the compute dtype while it is still sharded, which halves the bytes to gather."""
        return self._constrain_weight(weight.astype(self.dtype), axes, sharding.weight_spec)

    def gather(self, weight: jax.Array, axes: Axes) -> jax.Array:
        """Gathers a weight, or its gradient, along the FSDP axis, ready for a matrix multiplication."""
        return self._constrain_weight(weight, axes, sharding.gathered_weight_spec)

    def _constrain_weight(
        self, weight: jax.Array, axes: Axes, rule: Callable[..., PartitionSpec]
    ) -> jax.Array:
        if self.mesh is None or not axes:
            return weight
        spec = rule(axes, weight.shape, self.mesh.shape)
        return jax.lax.with_sharding_constraint(weight, NamedSharding(self.mesh, spec))

    def run_layers(self, layers: Sequence[Any], apply: Callable[[Any, Any, Any], Any], x: Any) -> Any:
        """Applies `x = apply(layer, index, x)` for each layer in turn, and returns the last x.

        The layers must have the same structure and shapes, so that they are traced only once.
        """
        if not layers:
            return x
        graph = nnx.graphdef(layers[0])

        def block(weights: Any, index: jax.Array, x: Any) -> Any:
            return apply(nnx.merge(graph, weights), index, x)

        run = jax.jit(jax.checkpoint(block) if self.rematerialize else block)
        for index, layer in enumerate(layers):
            x = run(nnx.state(layer), index, x)
        return x

    # A platform may override the methods below with faster equivalents. See cpu.py.

    def product(self, spec: str, a: jax.Array, b: jax.Array, output_dtype: Any) -> jax.Array:
        """Multiplies matrices, as an einsum of operands cast to the compute dtype. Layers call it through
        `linear.einsum`, which defines a custom gradient.
        """
        return jnp.einsum(
            spec, a.astype(self.dtype), b.astype(self.dtype), preferred_element_type=output_dtype
        )

    def sum_leading_axes(self, x: jax.Array, count: int) -> jax.Array:
        """Sums x over its first `count` axes, in float32."""
        return x.sum(tuple(range(count)), dtype=jnp.float32)

    def implementation_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the implementation to run for a `replaceable` function: by default, the function itself."""
        return function


def replaceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function that `Execution.implementation_of` may replace with an equivalent implementation.

    The function's first argument must be an `Execution`, or have one as its `execution` attribute.
    """

    @functools.wraps(function)
    def call(first: Any, *others: Any) -> Any:
        return getattr(first, "execution", first).implementation_of(function)(first, *others)

    return call
