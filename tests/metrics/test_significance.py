import math

import numpy as np
import pytest

from kh_jax.errors import UserError
from kh_jax.metrics.significance import Comparison, compare


def test_t_test():
    # Differences 1, 2, 3 give t = 2 sqrt(3). With two degrees of freedom, p = 1 - t / sqrt(t^2 + 2).
    assert compare([11, 52, 33], [10, 50, 30]).p_value == pytest.approx(1 - math.sqrt(12 / 14))
    assert compare([10, 50, 30], [11, 52, 33]).p_value == pytest.approx(1 - math.sqrt(12 / 14))


def test_bootstrap_interval_is_the_binomials():
    # A resample's mean is Binomial(100, 1/2) / 100, whose 2.5% and 97.5% points are 0.40 and 0.60.
    shared = np.arange(100.0)
    first = shared + np.arange(100) % 2
    comparison = compare(first, shared)
    assert (comparison.low, comparison.high) == pytest.approx((0.40, 0.60), abs=0.011)
    assert compare(first, shared) == comparison


def test_differences_that_never_vary():
    assert compare([1, 5], [1, 5]) == Comparison(0, 0, 0, p_value=1)
    assert compare([2, 6], [1, 5]) == Comparison(1, 1, 1, p_value=0)


@pytest.mark.parametrize(("first", "second"), [([1, 2], [1]), ([1], [2])])
def test_scores_must_pair_up(first, second):
    with pytest.raises(UserError, match="same articles"):
        compare(first, second)
