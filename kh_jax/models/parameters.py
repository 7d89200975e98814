"""A model as a pure function of a flat dictionary of weights, keyed by paths such as `encoder/norm/scale`."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from kh_jax.devices.sharding import Axes
from kh_jax.errors import UserError
from kh_jax.layers.execution import Execution
from kh_jax.models.interface import Vocabulary

Weights = dict[str, Any]


class AbstractModel:
    """A model's structure and weight shapes, without the weights. Creating one allocates no arrays.

    `config` is a `ModelConfig`, or any other object with the same `build` method.
    """

    def __init__(self, config: Any, vocabulary: Vocabulary, execution: Execution) -> None:
        self.config, self.vocabulary, self.execution = config, vocabulary, execution
        self._graph, state = nnx.split(
            nnx.eval_shape(lambda: config.build(vocabulary, execution, nnx.Rngs(0)))
        )
        for path, variable in nnx.to_flat_state(state):
            if not isinstance(variable, nnx.Param):
                raise UserError(
                    f"The model holds {'/'.join(map(str, path))}, which is not an nnx.Param. A model keeps "
                    "no state but its weights: for dropout, use the `dropout` that it is handed."
                )
        self._structure = jax.tree.structure(state)
        self.shapes: dict[str, jax.ShapeDtypeStruct] = {
            name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for name, leaf in _by_name(state).items()
        }
        # The logical axis names of each matrix. Small weights have none, and are replicated.
        self.axes: dict[str, Axes] = {
            "/".join(map(str, path)): weight.axes
            for path, weight in nnx.to_flat_state(state)
            if weight.has_metadata("axes")
        }

    def initial_weights(self, key: jax.Array) -> Weights:
        return _by_name(nnx.state(self.config.build(self.vocabulary, self.execution, nnx.Rngs(key))))

    def for_inference(self, weights: Mapping[str, Any]) -> Weights:
        """Casts the dense kernels and token embeddings to the compute dtype.

        Layers cast these weights anyway when they use them, so casting once beforehand gives the same results
        from half the bytes.
        """
        dtype = self.execution.dtype
        # A matrix with an unnamed axis, such as a table of positions, is not cast.
        names_to_cast = {name for name, axes in self.axes.items() if all(axes)}
        return {
            name: x.astype(dtype, copy=False) if name in names_to_cast else x for name, x in weights.items()
        }

    def transposed(self, weights: Mapping[str, Any]) -> Weights:
        """Transposes each dense kernel if `Execution.transposed_kernels` is set. It is its own inverse.

        Inference keeps a Transformer's kernels as [outputs, inputs], and transposes them back inside the
        compiled program, where XLA folds that into each product. A product with few rows spends its time
        reading the kernel, which is fastest when the contracted axis is contiguous.
        """
        kernels = self.axes if self.execution.transposed_kernels else ()
        return {
            name: x.T if name in kernels and name.endswith("/kernel") else x for name, x in weights.items()
        }

    def bind(self, weights: Mapping[str, Any]) -> Any:
        """Returns the NNX module with these weights."""
        state = jax.tree.unflatten(self._structure, [weights[name] for name in self.shapes])
        return nnx.merge(self._graph, state)


def _by_name(state: nnx.State) -> Weights:
    return {
        "/".join(str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey)): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
