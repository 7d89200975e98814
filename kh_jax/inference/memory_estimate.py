"""Estimates the device memory that one article needs during inference, which sets the batch size."""

import functools
from typing import Any

import jax
import numpy as np

from kh_jax.config.sections import Features
from kh_jax.models.parameters import AbstractModel

# Shapes are traced at this batch size, and their bytes divided by it. Each article thus bears a share of the
# memory that does not grow with the batch, such as the padded output embedding.
_ASSUMED_BATCH_SIZE = 64
# The number of float32 arrays of the vocabulary's size that one beam holds at once during a step.
_VOCABULARY_ARRAYS_PER_BEAM = 4
# The widest activation that is assumed for a custom model whose weights have no logical axis names.
_DEFAULT_WIDTH = 2048


def encoder_bytes(abstract_model: AbstractModel, features: Features) -> int:
    """Returns the bytes of one encoder layer's widest activations and attention logits, per sequence."""
    tokens = features.source_length * (features.segments if features.hierarchical else 1)
    axes = abstract_model.axes
    widths = [
        x.shape[1]
        for name, x in abstract_model.shapes.items()
        if name in axes and axes[name][1] != "vocabulary"
    ]
    widest = max(widths, default=_DEFAULT_WIDTH)
    heads = backbone.heads if (backbone := getattr(abstract_model.config, "backbone", None)) else 0
    return 4 * tokens * (3 * widest + 2 * heads * tokens)


@functools.lru_cache(32)
def search_bytes(
    abstract_model: AbstractModel, features: Features, groups: int, beams: int, length: int
) -> int:
    """Returns the bytes that beam search needs for one article with `groups` keyphrases.

    This counts the encoder's output, two copies of the decoding cache, and each beam's distributions. Once
    half of a batch's articles have finished, the search copies the encoder's output for the other half, so
    that copy counts too. So do the encoder's activations: the search does not need them, but the compiler
    might not reuse their memory.
    """

    def live_arrays(weights: Any, inputs: jax.Array, keyphrases: jax.Array) -> Any:
        model = abstract_model.bind(weights)
        memory = model.condition(model.encode(inputs), keyphrases)
        cache = model.start(memory, groups, beams, length)
        half = (
            model.take_rows(memory, cache, np.arange(_ASSUMED_BATCH_SIZE // 2))[0]
            if model.can_take_rows
            else None
        )
        return memory, half, [cache] * 2

    source = (
        (features.segments, features.source_length) if features.hierarchical else (features.source_length,)
    )
    ids = [
        jax.ShapeDtypeStruct((_ASSUMED_BATCH_SIZE, *shape), np.int32)
        for shape in (source, (groups, features.keyphrase_length))
    ]
    leaves = jax.tree.leaves(jax.eval_shape(live_arrays, abstract_model.shapes, *ids))
    return (
        sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) // _ASSUMED_BATCH_SIZE
        + 4 * _VOCABULARY_ARRAYS_PER_BEAM * groups * beams * abstract_model.vocabulary.size
        + groups * encoder_bytes(abstract_model, features)
    )
