"""Puts a saved model on this host's devices, and groups articles into padded batches for it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from kh_jax.config.resolve import vocabulary_of
from kh_jax.data.features import Featurizer, Source, pad_rows
from kh_jax.devices import compiling
from kh_jax.devices.sharding import LOGICAL_AXIS_RULES, MESH_AXES
from kh_jax.inference.saved_model import SavedModel
from kh_jax.layers.platforms import execution_for
from kh_jax.models.parameters import AbstractModel, Weights

# The limits on one device's batch. On an accelerator, free memory also limits the batch.
_MAX_CPU_BEAMS, _MAX_ACCELERATOR_ARTICLES = 128, 256
# A batch may use this fraction of the accelerator memory that the weights leave free.
_MEMORY_SHARE = 0.8


def local_mesh(devices: Sequence[Any]) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.reshape(devices, (-1, 1, 1)), MESH_AXES, (AxisType.Auto,) * 3)


class Runner:
    """Runs a model with data parallelism: the weights are replicated, and batches are sharded by row."""

    def __init__(self, saved: SavedModel, dtype: str = "auto") -> None:
        self.saved, self.features = saved, saved.config.features
        self.featurizer = Featurizer(self.features, saved.tokenizer)
        self.vocabulary = vocabulary_of(saved.config, saved.tokenizer)
        self._devices = jax.local_devices()
        mesh = local_mesh(self._devices)
        is_transformer = saved.config.backbone is not None
        execution = execution_for(
            mesh,
            dtype,
            fused_attention=saved.config.mesh.fused_attention and is_transformer,
            # A recurrent layer reads its kernel inside a scan, where the transpose would not be fused away.
            transposed_kernels=is_transformer,
            deterministic=saved.config.mesh.deterministic,
        )
        self.abstract_model = AbstractModel(saved.config.model, self.vocabulary, execution)
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._batch_sharding = NamedSharding(mesh, PartitionSpec(LOGICAL_AXIS_RULES["batch"]))
        self.use(saved.weights)

    def use(self, weights: Weights) -> None:
        """Replaces the weights with others for the same model. Nothing is recompiled."""
        self.weights = self.replicate(
            self.abstract_model.transposed(self.abstract_model.for_inference(weights))
        )

    def replicate(self, tree: Any) -> Any:
        return jax.device_put(tree, self._replicated)

    def shard_batch(self, tree: Any) -> Any:
        return jax.device_put(tree, self._batch_sharding)

    def free_bytes(self) -> int | None:
        """Returns the memory that one device has for a batch, or None if it reports no limit, as on a CPU.

        Only this model's weights are subtracted, so that the batch size, and with it the rounding of results,
        does not depend on what else has run.
        """
        limit = (self._devices[0].memory_stats() or {}).get("bytes_limit")
        return limit and int(_MEMORY_SHARE * (limit - sum(weight.nbytes for weight in self.weights.values())))

    def batches(
        self, sources: Sequence[Source], beams: int, article_bytes: Callable[[], int], unbatched: bool = False
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields batches of sources of similar length, as their indices in `sources` and their padded ids.

        `beams` is the number of beams per article, and `article_bytes()` is the memory that one article
        needs. With `unbatched`, each device gets one article at a time. Batch sizes do not depend on earlier
        calls, so neither does the rounding of results.
        """
        if (free := self.free_bytes()) is None:
            max_per_device = max(1, _MAX_CPU_BEAMS // beams)
        else:
            max_per_device = min(
                _MAX_ACCELERATOR_ARTICLES, 1 << max(1, free // article_bytes()).bit_length() - 1
            )
        # Each batch size is compiled, so only powers of four and the maximum are used.
        per_device = 1
        while not unbatched and per_device * len(self._devices) < len(sources):
            per_device *= 4
        batch_size = (
            max_per_device if 2 * per_device > max_per_device and not unbatched else per_device
        ) * len(self._devices)
        order = sorted(range(len(sources)), key=lambda index: len(sources[index].ids))
        for start in range(0, len(order), batch_size):
            indices = order[start : start + batch_size]
            rows = [sources[index].ids for index in indices]
            yield indices, pad_rows(rows, (batch_size, *self._padded_shape(len(rows[-1]))))

    def empty_batches(self, lengths: Iterable[int]) -> list[np.ndarray]:
        """Returns a batch of padding, one row per device, for each shape that these lengths are padded to."""
        return [
            pad_rows([], (len(self._devices), *shape))
            for shape in sorted(set(map(self._padded_shape, lengths)))
        ]

    def _padded_shape(self, longest: int) -> tuple[int, ...]:
        if self.features.hierarchical:
            return self.features.segments, self.features.source_length
        return (min(self.features.source_length, max(256, 1 << (longest - 1).bit_length())),)

    def jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compiles `function(model, ...)`. The result takes the other arguments, and returns host arrays."""
        return self.jit_loop(lambda bind, *arguments: function(bind(), *arguments))

    def jit_loop(self, function: Callable[..., Any], static: tuple[str, ...] = ()) -> Callable[..., Any]:
        """Like `jit`, but for `function(bind, ...)`, where `bind()` returns the model.

        A Transformer's kernels are stored transposed, and `bind()` transposes them back. The body of a loop
        must call `bind()` itself, so that XLA folds each transpose into its product. Otherwise XLA copies all
        kernels before the loop.
        """

        def with_weights(weights: Any, *args: Any, **kwargs: Any) -> Any:
            return function(
                lambda: self.abstract_model.bind(self.abstract_model.transposed(weights)), *args, **kwargs
            )

        options = compiling.xla_options(self._devices, self.saved.config.mesh.deterministic)
        compiled = jax.jit(with_weights, static_argnames=static, compiler_options=options)
        return lambda *args, **kwargs: jax.device_get(compiled(self.weights, *args, **kwargs))
