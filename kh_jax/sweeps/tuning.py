"""Which rows of a sweep are due, given the results so far.

A system's trials come first, stage by stage, and then the winner's rows. This is a function of the sweep's
manifest and result files alone, so every job that shares the sweep reaches the same choice.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kh_jax.config.search_space import survivors
from kh_jax.evaluation.article_scores import flat_scores

Json = dict[str, Any]


def score_of(result: Json, metric: str) -> float:
    """`metric` is "" for the one that the result's table compares. It is NaN if the result lacks it."""
    return flat_scores(result.get("scores", {})).get(metric or result.get("compared", ""), math.nan)


@dataclass(frozen=True)
class Search:
    """How far one system's tuning has come.

    Args:
        trials: the manifest's entries for all trials that are due or done, each with its "values".
        winner: the chosen candidate, once there is one.
        error: why there will be none.
        runs_to_come: the training that is not due yet, counted in whole runs.
    """

    trials: list[Json]
    winner: Json | None = None
    error: str | None = None
    runs_to_come: float = 0

    @property
    def rows(self) -> list[Json]:
        return self.winner["rows"] if self.winner else []


def search(manifest: Json, system: Json, result_of: Callable[[str], Json]) -> Search:
    """A trial that diverged, or has no value of the metric, has lost. One that failed in any other way holds
    up the choice until it has been run again, since it might have won. A tie goes to the earlier
    candidate."""
    alive, trials = system["candidates"], []
    fractions = [trial["fraction"] for trial in alive[0]["trials"]]
    for stage in range(len(fractions)):
        due = [candidate["trials"][stage] | {"values": candidate["values"]} for candidate in alive]
        trials += due
        results = [result_of(trial["name"]) for trial in due]
        if not all(map(is_decided, results)):
            later, count = float(len(alive[0]["rows"])), len(alive)
            for before, after in zip(fractions[stage:], fractions[stage + 1 :], strict=False):
                later += (count := survivors(count)) * (after - before)
            return Search(trials, runs_to_come=later)
        sign = 1 if manifest["prefers_low"] else -1
        losses = [sign * score_of(r, manifest["metric"]) for r in results]
        ranked = sorted((loss, place) for place, loss in enumerate(losses) if not math.isnan(loss))
        if not ranked:
            return Search(trials, error=_why_no_winner(results, manifest["metric"]))
        kept = [place for _, place in ranked[: survivors(len(alive))]]
        alive = [alive[place] for place in (kept if stage == len(fractions) - 1 else sorted(kept))]
    return Search(trials, alive[0])


def _why_no_winner(results: list[Json], metric: str) -> str:
    if names := [name for result in results for name in flat_scores(result.get("scores", {}))]:
        return (
            f"No trial has the score {metric!r}. Choose Sweep.metric from: {', '.join(dict.fromkeys(names))}."
        )
    return "Every trial diverged. Try lower learning rates in Sweep.tune."


def is_decided(trial: Json) -> bool:
    return "scores" in trial or bool(trial.get("diverged"))


def describe(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())
