"""Chooses the length buckets: the few shapes to which batches are padded.

More shapes waste less work on padding, but the step is compiled once for each. A shape and an example's
lengths are each four numbers: the number of segments, the source length, the keyphrase length and the target
length. Segments are the sentences or extracts of a hierarchical model's source. A flat source has just one.
"""

import itertools

import numpy as np

from kh_jax.config.sections import Config
from kh_jax.data.collate import target_length

# A target token costs about two source tokens, since it goes through the decoder and the output layer.
_TARGET_COST = 2
# A further shape is worth compiling only if it saves this fraction of the work. If a run allows more than
# `DEFAULT_BUCKETS` shapes, the threshold is lowered in proportion.
_MIN_SAVING, DEFAULT_BUCKETS = 0.02, 4


def _cost(shapes: np.ndarray) -> np.ndarray:
    return shapes[..., 0] * shapes[..., 1] + _TARGET_COST * shapes[..., 3]


def choose_shapes(lengths: np.ndarray, max_shapes: int, config: Config) -> np.ndarray:
    """Returns at most `max_shapes` shapes [shape, 4] for examples of these `lengths` [example, 4].

    It starts from a shape that fits every example, and greedily adds the shape that saves the most work. The
    result is sorted from cheapest to most expensive.
    """
    features = config.features
    limits = [features.segments, features.source_length, features.keyphrase_length, target_length(config)]
    multiples = np.array([1, 8, 4, 2 if features.target == "span" else 4])
    lengths = np.minimum(-(-np.maximum(lengths, 1) // multiples) * multiples, limits)
    largest = lengths.max(0)
    sample = lengths[:: max(1, len(lengths) // 20_000)].copy()
    sample[:, 2] = largest[2]  # All shapes have the same keyphrase length.
    distinct, counts = np.unique(sample, axis=0, return_counts=True)
    grid = [np.unique(np.quantile(axis, np.linspace(0.1, 1, 19), method="higher")) for axis in sample.T]
    candidates = np.array(list(itertools.product(*grid)))
    fits = (distinct[None] <= candidates[:, None]).all(-1)

    chosen, current_costs = [largest], np.full(len(distinct), _cost(largest))
    min_saving = _MIN_SAVING * min(1, DEFAULT_BUCKETS / max_shapes)
    while len(chosen) < max_shapes:
        costs = np.where(fits, np.minimum(current_costs, _cost(candidates)[:, None]), current_costs)
        best = (costs @ counts).argmin()
        if costs[best] @ counts > (1 - min_saving) * (current_costs @ counts):
            break
        chosen.append(candidates[best])
        current_costs = costs[best]
    return np.array(sorted(chosen, key=_cost))


def cheapest_shape(lengths: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """Returns, for each of `lengths` [..., 4], the index of the cheapest shape that fits it.

    `shapes` must be sorted from cheapest to most expensive, as `choose_shapes` returns them.
    """
    return (lengths[..., None, :] <= shapes).all(-1).argmax(-1)
