"""A saved model on this host's devices, and the batches in which articles go through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from kh_jax.config.resolve import vocabulary_of
from kh_jax.data.features import Featurizer, Source, pad_rows
from kh_jax.devices import compiling
from kh_jax.devices.sharding import MESH_AXES, RULES
from kh_jax.inference.saved_model import SavedModel
from kh_jax.layers.platforms import execution_for
from kh_jax.models.parameters import AbstractModel, Weights

# What one device takes at once: beams on a CPU, and on an accelerator articles, as far as its memory allows.
_CPU_BEAMS, _MOST_ARTICLES = 128, 256
# The share of an accelerator's memory, less the weights, that a batch may plan to use.
_MEMORY_SHARE = 0.8


def local_mesh(devices: Sequence[Any]) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.reshape(devices, (-1, 1, 1)), MESH_AXES, (AxisType.Auto,) * 3)


class Runner:
    """Each device holds all the weights, and takes its share of a batch."""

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
            # A recurrent layer reads its kernel in a loop of its own, into which a transpose would not fold.
            transposed_kernels=is_transformer,
            deterministic=saved.config.mesh.deterministic,
        )
        self.abstract_model = AbstractModel(saved.config.model, self.vocabulary, execution)
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._by_row = NamedSharding(mesh, PartitionSpec(RULES["batch"]))
        self.use(saved.weights)

    def use(self, weights: Weights) -> None:
        """Other weights for the same model run in the programs that are already compiled."""
        self.weights = self.replicate(
            self.abstract_model.transposed(self.abstract_model.for_inference(weights))
        )

    def replicate(self, tree: Any) -> Any:
        return jax.device_put(tree, self._replicated)

    def split(self, tree: Any) -> Any:
        return jax.device_put(tree, self._by_row)

    def free_bytes(self) -> int | None:
        """What a device has for a batch, or None if it does not say, as a CPU does not. It counts this model
        alone, so that a batch's size, and with it the rounding, does not depend on what else has run."""
        limit = (self._devices[0].memory_stats() or {}).get("bytes_limit")
        return limit and int(_MEMORY_SHARE * (limit - sum(weight.nbytes for weight in self.weights.values())))

    def batches(
        self, sources: Sequence[Source], beams: int, article_bytes: Callable[[], int], few: bool = False
    ) -> Iterator[tuple[list[int], np.ndarray]]:
        """Yields the numbers of sources of like length, and their padded ids. `beams` is how many an article
        has, and `article_bytes` gives the memory that one takes. `few` go one to a device. The sizes depend
        on nothing that ran before, so neither does the rounding."""
        if (free := self.free_bytes()) is None:
            full = max(1, _CPU_BEAMS // beams)
        else:
            full = min(_MOST_ARTICLES, 1 << max(1, free // article_bytes()).bit_length() - 1)
        # Few sizes come up, since each is compiled: powers of four, and the full one.
        each = 1
        while not few and each * len(self._devices) < len(sources):
            each *= 4
        size = (full if 2 * each > full and not few else each) * len(self._devices)
        order = sorted(range(len(sources)), key=lambda number: len(sources[number].ids))
        for first in range(0, len(order), size):
            numbers = order[first : first + size]
            rows = [sources[number].ids for number in numbers]
            yield numbers, pad_rows(rows, (size, *self._shape(len(rows[-1]))))

    def padding(self, lengths: Iterable[int]) -> list[np.ndarray]:
        """An empty batch of few articles for each shape that sources of these lengths have."""
        return [
            pad_rows([], (len(self._devices), *shape)) for shape in sorted(set(map(self._shape, lengths)))
        ]

    def _shape(self, longest: int) -> tuple[int, ...]:
        if self.features.hierarchical:
            return self.features.segments, self.features.source_length
        return (min(self.features.source_length, max(256, 1 << (longest - 1).bit_length())),)

    def jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function(model, ...)`, compiled, and called without the model."""
        return self.jit_loop(lambda bind, *arguments: function(bind(), *arguments))

    def jit_loop(self, function: Callable[..., Any], static: tuple[str, ...] = ()) -> Callable[..., Any]:
        """The same for `function(bind, ...)`, where `bind()` gives the model. A loop's body must call that
        itself, or else all kernels are transposed in memory before the loop."""

        def with_weights(weights: Any, *args: Any, **kwargs: Any) -> Any:
            return function(
                lambda: self.abstract_model.bind(self.abstract_model.transposed(weights)), *args, **kwargs
            )

        options = compiling.options(self._devices, self.saved.config.mesh.deterministic)
        compiled = jax.jit(with_weights, static_argnames=static, compiler_options=options)
        return lambda *args, **kwargs: jax.device_get(compiled(self.weights, *args, **kwargs))
