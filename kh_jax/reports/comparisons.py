"""Significance tests of a table's systems against their baselines, on all articles or on groups of them."""

import collections
import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kh_jax.errors import UserError, did_you_mean
from kh_jax.metrics.significance import Comparison, compare, compare_over_seeds, seed_noise
from kh_jax.reports.table_formats import Cell

# One stored evaluation of a run, with its scores and their per-article values.
Result = dict[str, Any]
HEADER = ["Difference", "95% interval", "p"]
_QUANTILES, _MAX_GROUPS = 4, 12


@dataclass(frozen=True)
class ComparisonSpec:
    """What a report compares.

    Args:
        baselines: maps each system to the system that it is tested against.
        metric: the score to test, or "" for each table's default.
        by: an article label, such as "length", for an extra table by group. "" adds none.
        of_checkpoints: whether the comparison is about these particular checkpoints. Otherwise it is about
            training recipes, as in a sweep. One seed of each recipe says nothing about the variance between
            seeds, so their difference then gets no test.
    """

    baselines: Mapping[str, str]
    metric: str = ""
    by: str = ""
    of_checkpoints: bool = False


@dataclass(frozen=True)
class SystemScores:
    """One system's per-article values of one score.

    Attributes:
        values: [seed, article], with NaN where the score is undefined.
        runs: the name of each seed's run. It is empty for a baseline that needs no training.
    """

    values: np.ndarray
    runs: tuple[str, ...] = ()

    def select(self, articles: np.ndarray) -> "SystemScores":
        return SystemScores(self.values[:, articles], self.runs)


def testable_scores(result: Result) -> dict[str, list[float | None]]:
    """Returns the result's scores that have a value for each article, or for each block of articles.

    A block is a subset of the articles. Custom metrics are tested on blocks, because a corpus-level metric
    such as BLEU has no value for one article.
    """
    return result.get("per_article", {}) | result.get("per_block", {})


def system_scores(systems: Mapping[str, Sequence[Result]], metric: str) -> dict[str, SystemScores]:
    """Returns the values of `metric` for each system that has them. Raises if no system does."""
    scores_by_system = {}
    for name, results in systems.items():
        if all(metric in testable_scores(result) for result in results):
            runs = tuple(result.get("run", f"{name} {seed}") for seed, result in enumerate(results))
            scores_by_system[name] = SystemScores(
                np.array([testable_scores(result)[metric] for result in results], float), runs
            )
    if not scores_by_system:
        available = dict.fromkeys(
            name for results in systems.values() for name in testable_scores(results[0])
        )
        raise UserError(
            f"These results have no article's value of {metric!r}.{did_you_mean(metric, available)} They "
            "have: "
            f"{', '.join(available) or 'none'}."
        )
    return scores_by_system


def compare_to_baselines(
    scores_by_system: Mapping[str, SystemScores],
    baselines: Mapping[str, str],
    num_tables: int = 1,
    of_checkpoints: bool = False,
) -> dict[str, Comparison]:
    """Tests each system against its baseline, on the articles where both have a score.

    The Bonferroni correction is for the number of these tests times `num_tables`.
    """
    pairs = {
        name: baseline for name, baseline in baselines.items() if {name, baseline} <= scores_by_system.keys()
    }
    tests = {}
    for name, baseline in pairs.items():
        first, second = scores_by_system[name], scores_by_system[baseline]
        defined = np.isfinite(np.concatenate([first.values, second.values])).all(axis=0)
        if defined.sum() > 1:
            peers = [
                scores.values[:, defined]
                for scores in scores_by_system.values()
                if np.isfinite(scores.values[:, defined]).all()
            ]
            tests[name] = _compare(
                first.select(defined), second.select(defined), peers, len(pairs) * num_tables, of_checkpoints
            )
    return tests


def _compare(
    first: SystemScores, second: SystemScores, peers: list[np.ndarray], comparisons: int, of_checkpoints: bool
) -> Comparison:
    """Tests `first` against `second`, with the best available estimate of the variance between seeds.

    `peers` holds the values of all the table's systems. Their pooled variance is used if either side has only
    one seed. If no test is possible, the interval and the p-value are NaN.
    """
    # Each entry is an estimate of the variance between seeds, and the number of seeds to divide it by.
    noises: list[tuple[Any, float]]
    seed_counts = [len(scores.runs) for scores in (first, second) if scores.runs]
    if first.runs == second.runs:  # The same runs, decoded differently, so the seeds are paired.
        noises = [(seed_noise([first.values - second.values]), len(first.runs))]
    elif min(seed_counts) > 1:
        noises = [(seed_noise([side.values]), len(side.runs)) for side in (first, second) if side.runs]
    else:  # The variance of the difference is the pooled variance times the sum of 1 / count.
        noises = [(seed_noise(peers), 1 / sum(1 / count for count in seed_counts))]
    means = first.values.mean(axis=0), second.values.mean(axis=0)
    if noises[0][0] is not None:
        return compare_over_seeds(means[0] - means[1], noises, comparisons)
    if of_checkpoints or first.runs == second.runs:
        return compare(*means, comparisons=comparisons)
    return Comparison(float(np.mean(means[0] - means[1])), np.nan, np.nan, np.nan)


def cells(test: Comparison | None, digits: int) -> list[Cell]:
    """Returns a test's table cells, for the columns in HEADER.

    A number's cell is (value, standard deviation or None, decimal places).
    """
    if not test:
        return [""] * len(HEADER)
    if np.isnan(test.p_value):
        return [(test.difference, None, digits), "", ""]
    p_value: Cell = "<0.001" if test.p_value < 0.001 else (test.p_value, None, 3)
    return [(test.difference, None, digits), f"[{test.low:.{digits}f}, {test.high:.{digits}f}]", p_value]


def method_note(
    scores_by_system: Mapping[str, SystemScores],
    baselines: Mapping[str, str],
    metric: str,
    tests: Sequence[Comparison],
) -> str:
    """Returns the sentences under a table that say what was tested, and how."""
    names = {baseline for name, baseline in baselines.items() if {name, baseline} <= scores_by_system.keys()}
    against = next(iter(names)) if len(names) == 1 else "the baseline at the same point of the grid"
    seeds = [len(scores.runs) for scores in scores_by_system.values() if scores.runs]
    note = f" The difference is from {against}, in {metric}."
    if any(untested := [np.isnan(test.p_value) for test in tests]):
        note += " Rows that were trained apart with one seed each get no test. Give Sweep.seeds three seeds."
    if all(untested):
        return note
    if max(seeds) == 1:
        note += (
            " With one seed each, the interval (a paired bootstrap) and p (a paired t-test) cover the "
            "articles only. They hold for these checkpoints, and say nothing of another seed."
        )
    else:
        note += " The t interval and p cover both the articles and the seeds."
        if min(seeds) == 1:
            note += " A row with one seed is taken to vary between seeds as much as the others do."
    return note + (
        f" Both are corrected for {len(tests)} comparisons (Bonferroni)." if len(tests) > 1 else ""
    )


def groups_of(results: Sequence[Result], by: str) -> dict[str, np.ndarray]:
    """Groups the articles by the label `by`, and returns a boolean mask [article] for each group.

    Lengths, and numeric labels with many values, are split at their quartiles. Other labels with many values
    keep their most common ones, and the rest form one group.
    """
    labels: dict[str, list[Any]] = next(
        (result["scored"]["labels"] for result in results if "scored" in result), {}
    )
    if by not in labels:
        raise UserError(
            f"These results cannot be split by {by!r}.{did_you_mean(by, labels)} They can by: "
            f"{', '.join(labels) or 'nothing, until they are scored again'}. `prepare` keeps further columns."
        )
    values = np.array([str(value).strip() for value in labels[by]])
    counts = collections.Counter(values.tolist())
    if by == "length" or len(counts) > _MAX_GROUPS:
        with contextlib.suppress(ValueError):
            return _by_quartile(np.array([float(value or "nan") for value in values]))
    if len(counts) <= _MAX_GROUPS:
        return {value or "(empty)": values == value for value in sorted(counts)}
    common = [value for value, _ in counts.most_common(_MAX_GROUPS - 1)]
    return {value or "(empty)": values == value for value in common} | {"(others)": ~np.isin(values, common)}


def _by_quartile(numbers: np.ndarray) -> dict[str, np.ndarray]:
    edges = np.nanquantile(numbers, np.linspace(0, 1, _QUANTILES + 1)[1:], method="lower")
    masks = [(low < numbers) & (numbers <= high) for low, high in itertools.pairwise([-np.inf, *edges])]
    groups = {f"{numbers[mask].min():g} to {numbers[mask].max():g}": mask for mask in masks if mask.any()}
    return groups | ({"(empty)": np.isnan(numbers)} if np.isnan(numbers).any() else {})
