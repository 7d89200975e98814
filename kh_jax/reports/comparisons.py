"""Tests the rows of a table against their baselines, on all articles or on groups of them."""

import collections
import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kh_jax.errors import UserError, suggestion
from kh_jax.metrics.significance import Comparison, compare, compare_over_seeds, seed_noise
from kh_jax.reports.table_formats import Cell

Result = dict[str, Any]
HEADER = ["Difference", "95% interval", "p"]
_QUANTILES, _MOST_GROUPS = 4, 12


@dataclass(frozen=True)
class Question:
    """What a report compares.

    Args:
        baselines: the system that each other one is tested against.
        metric: the score that is tested, or "" for each table's usual one.
        by: a label of the articles, for a further table by its groups.
        of_checkpoints: whether the systems are given checkpoints. If they are recipes, as in a sweep, one
            seed of each says nothing of how seeds vary, so their difference gets no test.
    """

    baselines: Mapping[str, str]
    metric: str = ""
    by: str = ""
    of_checkpoints: bool = False


@dataclass(frozen=True)
class Sample:
    """A system's `values` of one score, [seed, article], with NaN where it has none. `runs` names each
    seed's run, and is empty for a system that has no training."""

    values: np.ndarray
    runs: tuple[str, ...] = ()

    def of(self, articles: np.ndarray) -> "Sample":
        return Sample(self.values[:, articles], self.runs)


def testable(result: Result) -> dict[str, list[float | None]]:
    return result.get("per_article", {}) | result.get("per_block", {})


def samples_of(systems: Mapping[str, Sequence[Result]], metric: str) -> dict[str, Sample]:
    """Of those systems that have the score. At least one must."""
    samples = {}
    for name, results in systems.items():
        if all(metric in testable(result) for result in results):
            runs = tuple(result.get("run", f"{name} {seed}") for seed, result in enumerate(results))
            samples[name] = Sample(np.array([testable(each)[metric] for each in results], float), runs)
    if not samples:
        known = dict.fromkeys(name for results in systems.values() for name in testable(results[0]))
        raise UserError(
            f"These results have no article's value of {metric!r}.{suggestion(metric, known)} They have: "
            f"{', '.join(known) or 'none'}."
        )
    return samples


def tested(
    samples: Mapping[str, Sample], baselines: Mapping[str, str], tables: int = 1, of_checkpoints: bool = False
) -> dict[str, Comparison]:
    """Each system against its baseline. The correction counts all these tests, times `tables`."""
    pairs = {name: baseline for name, baseline in baselines.items() if {name, baseline} <= samples.keys()}
    found = {}
    for name, baseline in pairs.items():
        first, second = samples[name], samples[baseline]
        defined = np.isfinite(np.concatenate([first.values, second.values])).all(axis=0)
        if defined.sum() > 1:
            peers = [
                s.values[:, defined] for s in samples.values() if np.isfinite(s.values[:, defined]).all()
            ]
            found[name] = _compare(
                first.of(defined), second.of(defined), peers, len(pairs) * tables, of_checkpoints
            )
    return found


def _compare(
    first: Sample, second: Sample, peers: list[np.ndarray], comparisons: int, of_checkpoints: bool
) -> Comparison:
    """`peers` are the values of all the table's systems."""
    sides: list[tuple[Any, float]]
    counts = [len(sample.runs) for sample in (first, second) if sample.runs]
    if first.runs == second.runs:  # They differ in decoding alone, so each seed's luck cancels.
        sides = [(seed_noise([first.values - second.values]), len(first.runs))]
    elif min(counts) > 1:
        sides = [(seed_noise([each.values]), len(each.runs)) for each in (first, second) if each.runs]
    else:
        sides = [(seed_noise(peers), 1 / sum(1 / count for count in counts))]
    means = first.values.mean(axis=0), second.values.mean(axis=0)
    if sides[0][0] is not None:
        return compare_over_seeds(means[0] - means[1], sides, comparisons)
    if of_checkpoints or first.runs == second.runs:
        return compare(*means, comparisons=comparisons)
    return Comparison(float(np.mean(means[0] - means[1])), np.nan, np.nan, np.nan)


def cells(found: Comparison | None, digits: int) -> list[Cell]:
    if not found:
        return [""] * len(HEADER)
    if np.isnan(found.p_value):
        return [(found.difference, None, digits), "", ""]
    p_value: Cell = "<0.001" if found.p_value < 0.001 else (found.p_value, None, 3)
    return [(found.difference, None, digits), f"[{found.low:.{digits}f}, {found.high:.{digits}f}]", p_value]


def method(
    samples: Mapping[str, Sample], baselines: Mapping[str, str], metric: str, tests: Sequence[Comparison]
) -> str:
    """The sentences that tell a table's reader what was tested, and how."""
    names = {baseline for name, baseline in baselines.items() if {name, baseline} <= samples.keys()}
    against = next(iter(names)) if len(names) == 1 else "the baseline at the same point of the grid"
    seeds = [len(sample.runs) for sample in samples.values() if sample.runs]
    note = f" The difference is from {against}, in {metric}."
    if any(untested := [np.isnan(test.p_value) for test in tests]):
        note += " Rows that were trained apart with one seed each get no test. Give Sweep.seeds three seeds."
    if all(untested):
        return note
    if max(seeds) == 1:
        note += (
            " With one seed each, the interval (a paired bootstrap) and p (a paired t-test) cover the "
            "articles "
            "only. They hold for these checkpoints, and say nothing of another seed."
        )
    else:
        note += " The t interval and p cover both the articles and the seeds."
        if min(seeds) == 1:
            note += " A row with one seed is taken to vary between seeds as much as the others do."
    return note + (
        f" Both are corrected for {len(tests)} comparisons (Bonferroni)." if len(tests) > 1 else ""
    )


def groups_of(results: Sequence[Result], by: str) -> dict[str, np.ndarray]:
    """Each group's articles, as a mask. Many different numbers are cut at their quartiles."""
    labels: dict[str, list[Any]] = next((r["scored"]["labels"] for r in results if "scored" in r), {})
    if by not in labels:
        raise UserError(
            f"These results cannot be split by {by!r}.{suggestion(by, labels)} They can by: "
            f"{', '.join(labels) or 'nothing, until they are scored again'}. `prepare` keeps further columns."
        )
    values = np.array([str(value).strip() for value in labels[by]])
    counts = collections.Counter(values.tolist())
    groups = {value or "(empty)": values == value for value in sorted(counts)}
    if by == "length" or len(counts) > _MOST_GROUPS:
        with contextlib.suppress(ValueError):
            return _by_quartile(np.array([float(value or "nan") for value in values]))
    if len(counts) <= _MOST_GROUPS:
        return groups
    common = [value for value, _ in counts.most_common(_MOST_GROUPS - 1)]
    return {value or "(empty)": values == value for value in common} | {"(others)": ~np.isin(values, common)}


def _by_quartile(numbers: np.ndarray) -> dict[str, np.ndarray]:
    edges = np.nanquantile(numbers, np.linspace(0, 1, _QUANTILES + 1)[1:], method="lower")
    masks = [(low < numbers) & (numbers <= high) for low, high in itertools.pairwise([-np.inf, *edges])]
    groups = {f"{numbers[mask].min():g} to {numbers[mask].max():g}": mask for mask in masks if mask.any()}
    return groups | ({"(empty)": np.isnan(numbers)} if np.isnan(numbers).any() else {})
