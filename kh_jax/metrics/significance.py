"""Significance tests of whether one system beats another on the same articles.

`compare` is for two fixed sets of headlines, where only the articles are a random sample.
`compare_over_seeds` is for two training configs, where the seeds are a sample too. It models a system's
scores as a table of seeds by articles, with a random effect for each. The seeds' part of the variance gets
Welch's degrees of freedom, and each part gets its own t quantile (Banerjee, 1961). One quantile for both
parts gives too many false positives with two or three seeds.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kh_jax.errors import UserError

_ALPHA = 0.05
_RESAMPLES = 10_000
_MIN_P_VALUE, _MIN_VARIANCE = 1e-10, 1e-20


@dataclass(frozen=True)
class Comparison:
    """The mean of first minus second, its 95% interval, and a two-tailed p-value."""

    difference: float
    low: float
    high: float
    p_value: float


def compare(first: ArrayLike, second: ArrayLike, *, seed: int = 0, comparisons: int = 1) -> Comparison:
    """Tests whether two systems differ on the same articles.

    Args:
        first, second: the two systems' scores, [article].
        seed: the seed of the bootstrap.
        comparisons: how many comparisons are made together. The interval and the p-value get Bonferroni's
            correction for that number.

    Returns:
        A `Comparison` with the mean `difference` of first minus second, its 95% bootstrap interval (`low`,
        `high`), and the `p_value` of a two-tailed paired t-test.
    """
    first, second = np.asarray(first, float), np.asarray(second, float)
    if first.ndim != 1 or first.shape != second.shape or len(first) < 2:
        raise UserError(
            "A paired test needs both systems' scores on the same articles, and at least two articles; "
            f"got {first.size} and {second.size} scores."
        )
    differences = first - second
    low, high = _paired_bootstrap(differences, confidence=1 - _ALPHA / comparisons, seed=seed)
    p_value = min(1.0, comparisons * _paired_t_test(differences))
    return Comparison(float(differences.mean()), low, high, p_value)


class SeedNoise(NamedTuple):
    """How much a system's scores vary from seed to seed.

    Attributes:
        variance: the variance between seeds of a run's mean over articles.
        residual: the part of `variance` that comes from per-article noise, and shrinks with more articles.
        degrees: the estimate's degrees of freedom.
    """

    variance: float
    residual: float
    degrees: int


def seed_noise(systems: Iterable[np.ndarray]) -> SeedNoise | None:
    """Estimates the variance between seeds, pooled over `systems`, which each hold scores [seed, article].

    Returns None if no system has more than one seed.
    """
    variance, residual, degrees = 0.0, 0.0, 0
    for scores in systems:
        seeds, articles = scores.shape
        means = scores.mean(axis=1, keepdims=True)
        variance += np.sum((means - means.mean()) ** 2)
        residuals = scores - means - scores.mean(axis=0) + means.mean()
        residual += np.sum(residuals**2) / (articles * max(articles - 1, 1))
        degrees += seeds - 1
    return SeedNoise(variance / degrees, residual / degrees, degrees) if degrees else None


def compare_over_seeds(
    differences: np.ndarray, noises: Sequence[tuple[SeedNoise, float]], comparisons: int = 1
) -> Comparison:
    """A t interval and a two-tailed t-test that cover both the articles and the seeds.

    Args:
        differences: one system's mean over seeds minus the other's, [article].
        noises: each independent source of seed variance, with the number of seeds to divide it by. There is
            one for each trained system, or a single one if the seeds are paired or the variance is pooled.
        comparisons: how many are made together. The interval and p-value get Bonferroni's correction.
    """
    from scipy.optimize import brentq
    from scipy.special import stdtrit

    mean, articles = float(differences.mean()), len(differences)
    seed_variance = sum(noise.variance / seeds for noise, seeds in noises)
    # The residual is part of both the seeds' variance and the articles', so it is subtracted from the latter.
    residual_variance = sum(noise.residual / seeds for noise, seeds in noises)
    parts = [(max(0.0, differences.var(ddof=1) / articles - residual_variance), articles - 1.0)]
    if seed_variance > _MIN_VARIANCE:
        welch_degrees = seed_variance**2 / sum(
            (noise.variance / seeds) ** 2 / noise.degrees for noise, seeds in noises
        )
        parts.append((seed_variance, welch_degrees))

    def margin(alpha: float) -> float:
        return math.sqrt(sum(stdtrit(degrees, alpha / 2) ** 2 * variance for variance, degrees in parts))

    if abs(mean) < math.sqrt(_MIN_VARIANCE):
        p_value = 1.0
    elif margin(_MIN_P_VALUE) < abs(mean):
        p_value = 0.0
    else:
        p_value = brentq(lambda alpha: margin(alpha) - abs(mean), _MIN_P_VALUE, 1)
    half_width = margin(_ALPHA / comparisons)
    return Comparison(mean, mean - half_width, mean + half_width, min(1.0, comparisons * p_value))


def _paired_t_test(differences: np.ndarray) -> float:
    """The two-tailed p-value."""
    from scipy.special import stdtr

    error = differences.std(ddof=1) / np.sqrt(len(differences))
    if error == 0:
        return 1.0 if differences[0] == 0 else 0.0
    return float(2 * stdtr(len(differences) - 1, -abs(differences.mean()) / error))


def _paired_bootstrap(differences: np.ndarray, confidence: float, seed: int) -> tuple[float, float]:
    """The percentile interval of the mean of `differences` [article], resampled with replacement."""
    rng = np.random.default_rng(seed)
    size = len(differences)
    chunk_size = max(1, 1_000_000 // size)  # Bounds the memory.
    means = [
        differences[rng.integers(size, size=(min(chunk_size, _RESAMPLES - start), size))].mean(axis=1)
        for start in range(0, _RESAMPLES, chunk_size)
    ]
    low, high = np.quantile(np.concatenate(means), [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)
