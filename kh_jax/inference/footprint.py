"""The device memory that one article takes while it is read and decoded, which decides a batch's size."""

import functools
from typing import Any

import jax
import numpy as np

from kh_jax.config.sections import Features
from kh_jax.models.parameters import AbstractModel

# What does not grow with the batch, such as the padded output table, is spread over this many articles.
_ARTICLES = 64
# Float32 arrays over the vocabulary that a beam's step holds at once.
_DISTRIBUTIONS = 4
# For a user's model whose weights do not name their axes.
_UNNAMED_WIDTH = 2048


def reading_bytes(abstract_model: AbstractModel, features: Features) -> int:
    """What one layer of an encoder holds for one sequence: its widest activations, and its scores."""
    tokens = features.source_length * (features.segments if features.hierarchical else 1)
    inner = [
        shape.shape[1] for name, shape in abstract_model.shapes.items() if _is_inner(name, abstract_model)
    ]
    widest = max(inner, default=_UNNAMED_WIDTH)
    heads = backbone.heads if (backbone := getattr(abstract_model.config, "backbone", None)) else 0
    return 4 * tokens * (3 * widest + 2 * heads * tokens)


def _is_inner(name: str, abstract_model: AbstractModel) -> bool:
    return name in abstract_model.axes and abstract_model.axes[name][1] != "vocabulary"


@functools.lru_cache(32)
def search_bytes(
    abstract_model: AbstractModel, features: Features, groups: int, beams: int, length: int
) -> int:
    """The memory that decoding reads, the half of it that is taken once other rows have finished, two copies
    of the cache, and each beam's distributions. The reading is over by then, but the compiler need not reuse
    its space."""

    def held(weights: Any, inputs: jax.Array, keyphrases: jax.Array) -> Any:
        model = abstract_model.bind(weights)
        memory = model.condition(model.encode(inputs), keyphrases)
        cache = model.start(memory, groups, beams, length)
        half = model.take_rows(memory, cache, np.arange(_ARTICLES // 2))[0] if model.can_take_rows else None
        return memory, half, [cache] * 2

    source = (*[features.segments] * features.hierarchical, features.source_length)
    ids = [
        jax.ShapeDtypeStruct((_ARTICLES, *shape), np.int32)
        for shape in (source, (groups, features.keyphrase_length))
    ]
    leaves = jax.tree.leaves(jax.eval_shape(held, abstract_model.shapes, *ids))
    return (
        sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) // _ARTICLES
        + 4 * _DISTRIBUTIONS * groups * beams * abstract_model.vocabulary.size
        + groups * reading_bytes(abstract_model, features)
    )
