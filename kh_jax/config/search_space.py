"""The values that `Sweep.tune` tries, and the stages in which it tries them.

Lists alone are tried in every combination. With a range, the trials are the first points of a Sobol sequence,
as in Vizier's quasi-random search, and successive halving stops the poor ones early. No trial's values depend
on another's score, so jobs that share a sweep need no database, and a sweep finds the same trials after a
kill.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kh_jax.errors import UserError

# Each stage keeps a third of the trials, and trains them three times as far.
_HALVING = 3
_MOST_STAGES = 3
_RANGE_EXAMPLE = '{"low": 1e-4, "high": 1e-2, "log": True}'


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`: integers if both are, and spread evenly in the logarithm if `log`."""

    low: float
    high: float
    log: bool = False

    def at(self, fraction: float) -> float:
        if self.log:
            value = self.low * (self.high / self.low) ** fraction
        else:
            value = self.low + fraction * (self.high - self.low)
        if isinstance(self.low, int) and isinstance(self.high, int):
            return round(value)
        # A hundredth of a narrow range may need more than three digits.
        digits = 3 + max(0, math.floor(math.log10(max(abs(value) / (self.high - self.low), 1))))
        return min(max(float(f"{value:.{digits}g}"), float(self.low)), float(self.high))


Space = dict[str, Range | tuple[Any, ...]]


def read_space(tune: Mapping[str, Any]) -> Space:
    return {name: _dimension(name, given) for name, given in tune.items()}


def _dimension(name: str, given: Any) -> Range | tuple[Any, ...]:
    if isinstance(given, list | tuple) and given:
        if any(value in given[:place] for place, value in enumerate(given)):
            raise UserError(f"Sweep.tune has the same value twice for {name}.")
        return tuple(given)
    if not (isinstance(given, dict) and {"low", "high"} <= given.keys() <= {"low", "high", "log"}):
        raise UserError(f"Sweep.tune needs a list of values for {name}, or a range such as {_RANGE_EXAMPLE}.")
    found = Range(**given)
    if not {type(found.low), type(found.high)} <= {int, float} or not found.low < found.high:
        raise UserError(f'The range of {name} needs two numbers, with "low" below "high".')
    if not isinstance(found.log, bool):
        raise UserError(f'In the range of {name}, "log" must be True or False.')
    if found.log and found.low <= 0:
        raise UserError(f'The range of {name} is logarithmic, so "low" must be above 0.')
    return found


def ranges_in(space: Space) -> list[str]:
    return [name for name, dimension in space.items() if isinstance(dimension, Range)]


def count_candidates(space: Space, trials: int) -> int:
    return (
        trials
        if ranges_in(space)
        else math.prod(len(each) for each in space.values() if isinstance(each, tuple))
    )


def candidates_of(space: Space, trials: int) -> list[dict[str, Any]]:
    """Each candidate's value for each setting. An empty space has one candidate, with no values."""
    lists = [dimension for dimension in space.values() if isinstance(dimension, tuple)]
    if len(lists) == len(space):
        return [dict(zip(space, values, strict=True)) for values in itertools.product(*lists)]
    from scipy.stats import qmc

    # The sequence's first point is a corner of the space, and its second is the middle.
    points = qmc.Sobol(len(space), scramble=False).random_base2(trials.bit_length())[1 : trials + 1]
    found = [
        {
            name: dimension.at(x) if isinstance(dimension, Range) else dimension[int(x * len(dimension))]
            for (name, dimension), x in zip(space.items(), point.tolist(), strict=True)
        }
        for point in points
    ]
    return [values for place, values in enumerate(found) if values not in found[:place]]


def survivors(trials: int) -> int:
    """How many of one stage's trials go on to the next."""
    return math.ceil(trials / _HALVING)


def stage_fractions(trials: int) -> list[float]:
    """The share of a run's steps after which each stage is scored. The last has at least two trials."""
    stages = 1
    while stages < _MOST_STAGES and (trials := survivors(trials)) > 1:
        stages += 1
    return [float(_HALVING) ** -later for later in reversed(range(stages))]
