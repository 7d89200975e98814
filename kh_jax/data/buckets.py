"""Chooses the few shapes to which batches are padded. Each is compiled once."""

import itertools

import numpy as np

from kh_jax.config.sections import Config
from kh_jax.data.collate import target_length

# A target token costs about as much as two source tokens: it passes the decoder and the vocabulary.
_TARGET_COST = 2
# Another shape has to save this share of the work to be worth compiling. A run that allows more than the
# usual number of shapes asks proportionally less of each.
_LEAST_SAVING, USUAL_BUCKETS = 0.02, 4


def _cost(shapes: np.ndarray) -> np.ndarray:
    return shapes[..., 0] * shapes[..., 1] + _TARGET_COST * shapes[..., 3]


def choose_shapes(lengths: np.ndarray, most: int, config: Config) -> np.ndarray:
    """[shape, 4], cheapest first. The last fits every example; each other is the one that saves most."""
    features = config.features
    limits = [features.segments, features.source_length, features.keyphrase_length, target_length(config)]
    multiples = np.array([1, 8, 4, 2 if features.target == "span" else 4])
    lengths = np.minimum(-(-np.maximum(lengths, 1) // multiples) * multiples, limits)
    largest = lengths.max(0)
    sample = lengths[:: max(1, len(lengths) // 20_000)].copy()
    sample[:, 2] = largest[2]
    distinct, counts = np.unique(sample, axis=0, return_counts=True)
    grid = [np.unique(np.quantile(axis, np.linspace(0.1, 1, 19), method="higher")) for axis in sample.T]
    candidates = np.array(list(itertools.product(*grid)))
    fits = (distinct[None] <= candidates[:, None]).all(-1)

    chosen, paid = [largest], np.full(len(distinct), _cost(largest))
    least_saving = _LEAST_SAVING * min(1, USUAL_BUCKETS / most)
    while len(chosen) < most:
        costs = np.where(fits, np.minimum(paid, _cost(candidates)[:, None]), paid)
        best = (costs @ counts).argmin()
        if costs[best] @ counts > (1 - least_saving) * (paid @ counts):
            break
        chosen.append(candidates[best])
        paid = costs[best]
    return np.array(sorted(chosen, key=_cost))


def cheapest_shape(lengths: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """For each of `lengths` [..., 4], the number of the first shape that fits it."""
    return (lengths[..., None, :] <= shapes).all(-1).argmax(-1)
