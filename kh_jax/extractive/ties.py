"""Breaks ties in favour of the earlier sentence, and treats scores that differ only by rounding as tied.

The last bits of a score depend on the order of summation, and so on the processor and the BLAS library.
"""

import numpy as np

_TOLERANCE = 1e-12


def best_first(scores: np.ndarray) -> list[int]:
    """Returns the sentence indices in descending order of `scores` [sentence]."""
    order = (-scores).argsort(kind="stable")
    ranked = scores[order]
    starts_group = np.zeros(len(scores), dtype=bool)
    starts_group[1:] = ranked[:-1] - ranked[1:] > _TOLERANCE * abs(ranked[0])
    # The running count numbers the groups of tied scores. Each group is then sorted by sentence index.
    return order[np.lexsort((order, starts_group.cumsum()))].tolist()


def first_best(scores: np.ndarray) -> int:
    """Returns the index of the first sentence that has the highest of `scores` [sentence]."""
    top = scores.max()
    return int((scores >= top - _TOLERANCE * abs(top)).argmax())
