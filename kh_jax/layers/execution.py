"""How layers are run: the compute dtype, the attention kernel, rematerialisation and scanning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.attention_kernels import Kernel


@dataclass(frozen=True)
class Execution:
    """How a model computes. It never changes the parameters' names or shapes."""

    dtype: str = "float32"
    rematerialize: bool = False
    scan_layers: bool = False
    single_device: bool = False
    attention: Kernel = "plain"


def run_layers(
    layers: Sequence[Any], apply: Callable[[Any, Any, Any], Any], carry: Any, execution: Execution
) -> Any:
    """Threads `carry` through `apply(layer, index, carry)`, for layers of one shape.

    A scan stacks the layers' weights as it runs, so that checkpoints are the same with and without it.
    """
    graph = nnx.graphdef(layers[0])
    weights = [nnx.state(layer) for layer in layers]

    def body(carry: Any, layer: tuple[Any, Any]) -> tuple[Any, None]:
        return apply(nnx.merge(graph, layer[0]), layer[1], carry), None

    run = jax.checkpoint(body, prevent_cse=not execution.scan_layers) if execution.rematerialize else body
    if execution.scan_layers:
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *weights)
        return jax.lax.scan(run, carry, (stacked, jnp.arange(len(layers))))[0]
    for index, layer in enumerate(weights):
        carry, _ = run(carry, (layer, index))
    return carry
