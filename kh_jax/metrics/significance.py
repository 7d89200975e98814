"""Whether one system beats another on the same articles."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from kh_jax.errors import UserError


@dataclass(frozen=True)
class Comparison:
    """The mean of first minus second, its 95% bootstrap interval, and the paired t-test's p-value."""

    difference: float
    low: float
    high: float
    p_value: float


def compare(first: ArrayLike, second: ArrayLike, *, seed: int = 0) -> Comparison:
    """`first` and `second` are two systems' scores, [article]. Gives the mean `difference`, its 95% bootstrap
    interval (`low`, `high`), and the `p_value` of a two-tailed paired t-test."""
    low, high = paired_bootstrap(first, second, seed=seed)
    return Comparison(float(_differences(first, second).mean()), low, high, paired_t_test(first, second))


def paired_t_test(first: ArrayLike, second: ArrayLike) -> float:
    """The two-tailed p-value."""
    from scipy.special import stdtr

    differences = _differences(first, second)
    error = differences.std(ddof=1) / np.sqrt(len(differences))
    if error == 0:
        return float(differences[0] == 0)
    return float(2 * stdtr(len(differences) - 1, -abs(differences.mean()) / error))


def paired_bootstrap(
    first: ArrayLike, second: ArrayLike, *, confidence: float = 0.95, resamples: int = 10_000, seed: int = 0
) -> tuple[float, float]:
    """The percentile interval of the mean of first minus second, with articles drawn with replacement."""
    differences = _differences(first, second)
    random = np.random.default_rng(seed)
    size = len(differences)
    at_once = max(1, 1_000_000 // size)  # Bounds the memory.
    means = [
        differences[random.integers(size, size=(min(at_once, resamples - done), size))].mean(axis=1)
        for done in range(0, resamples, at_once)
    ]
    low, high = np.quantile(np.concatenate(means), [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)


def _differences(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    first, second = np.asarray(first, float), np.asarray(second, float)
    if first.ndim != 1 or first.shape != second.shape or len(first) < 2:
        raise UserError(
            "A paired test needs both systems' scores on the same articles, and at least two articles; "
            f"got {first.size} and {second.size} scores."
        )
    return first - second
