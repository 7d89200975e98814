"""The values that `Sweep.tune` tries, and the stages in which it tries them.

A candidate is one value for each tuned setting, and a trial is a run that trains with a candidate.

If the space has only lists, every combination is tried. With a range, the trials are the first points of a
Sobol sequence, as in Vizier's quasi-random search, and successive halving stops the poor ones early. No
trial's values depend on another's score, so jobs that share a sweep need no database, and a restarted sweep
has the same trials.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kh_jax.errors import UserError

# Each stage of successive halving keeps a third of the trials, and trains them for three times as many steps.
_REDUCTION_FACTOR = 3
_MAX_STAGES = 3
_RANGE_EXAMPLE = '{"low": 1e-4, "high": 1e-2, "log": True}'


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`. They are integers if both bounds are, and log-uniform if `log`."""

    low: float
    high: float
    log: bool = False

    def at(self, fraction: float) -> float:
        """Returns the value at this fraction of the range, rounded so that it is short to print."""
        if self.log:
            value = self.low * (self.high / self.low) ** fraction
        else:
            value = self.low + fraction * (self.high - self.low)
        if isinstance(self.low, int) and isinstance(self.high, int):
            return round(value)
        # Three significant digits, or more if a narrow range needs them to resolve a hundredth of it.
        digits = 3 + max(0, math.floor(math.log10(max(abs(value) / (self.high - self.low), 1))))
        return min(max(float(f"{value:.{digits}g}"), float(self.low)), float(self.high))


Space = dict[str, Range | tuple[Any, ...]]


def read_space(tune: Mapping[str, Any]) -> Space:
    return {name: _dimension(name, spec) for name, spec in tune.items()}


def _dimension(name: str, spec: Any) -> Range | tuple[Any, ...]:
    """Validates one setting's entry in `Sweep.tune`, and returns its range or its values."""
    if isinstance(spec, list | tuple) and spec:
        if any(value in spec[:index] for index, value in enumerate(spec)):
            raise UserError(f"Sweep.tune has the same value twice for {name}.")
        return tuple(spec)
    if not (isinstance(spec, dict) and {"low", "high"} <= spec.keys() <= {"low", "high", "log"}):
        raise UserError(f"Sweep.tune needs a list of values for {name}, or a range such as {_RANGE_EXAMPLE}.")
    bounds = Range(**spec)
    if not {type(bounds.low), type(bounds.high)} <= {int, float} or not bounds.low < bounds.high:
        raise UserError(f'The range of {name} needs two numbers, with "low" below "high".')
    if not isinstance(bounds.log, bool):
        raise UserError(f'In the range of {name}, "log" must be True or False.')
    if bounds.log and bounds.low <= 0:
        raise UserError(f'The range of {name} is logarithmic, so "low" must be above 0.')
    return bounds


def ranges_in(space: Space) -> list[str]:
    return [name for name, dimension in space.items() if isinstance(dimension, Range)]


def count_candidates(space: Space, trials: int) -> int:
    return (
        trials
        if ranges_in(space)
        else math.prod(len(values) for values in space.values() if isinstance(values, tuple))
    )


def candidates_of(space: Space, trials: int) -> list[dict[str, Any]]:
    """Returns each candidate's values by setting. An empty space has one candidate, with no values."""
    lists = [dimension for dimension in space.values() if isinstance(dimension, tuple)]
    if len(lists) == len(space):
        return [dict(zip(space, values, strict=True)) for values in itertools.product(*lists)]
    from scipy.stats import qmc

    # The sequence's first point is skipped, since it is a corner of the space. Its second is the centre.
    points = qmc.Sobol(len(space), scramble=False).random_base2(trials.bit_length())[1 : trials + 1]
    candidates = [
        {
            name: dimension.at(x) if isinstance(dimension, Range) else dimension[int(x * len(dimension))]
            for (name, dimension), x in zip(space.items(), point.tolist(), strict=True)
        }
        for point in points
    ]
    return [values for index, values in enumerate(candidates) if values not in candidates[:index]]


def count_survivors(trials: int) -> int:
    """Returns how many of one stage's trials go on to the next stage."""
    return math.ceil(trials / _REDUCTION_FACTOR)


def stage_fractions(trials: int) -> list[float]:
    """Returns the fraction of a run's steps after which each stage is scored. The number of stages is chosen
    so that the last one has at least two trials."""
    stages = 1
    while stages < _MAX_STAGES and (trials := count_survivors(trials)) > 1:
        stages += 1
    return [float(_REDUCTION_FACTOR) ** -stages_left for stages_left in reversed(range(stages))]
