"""Hyperparameter search by successive halving: decides what to run next, given the results so far.

A system is one entry in the sweep's results table. A row is one training run, scored in one way.

A candidate is one choice of values for a system. In each stage, every remaining candidate runs a trial, which
is a row that trains for a fraction of the steps. The best go on to the next stage, whose fraction is larger.
The winner's full-length rows run last. The decision depends only on the sweep's manifest and result files, so
all jobs that share a sweep agree on it.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kh_jax.config.search_space import count_survivors
from kh_jax.evaluation.article_scores import flat_scores
from kh_jax.storage.migrations import Json


def score_of(result: Json, metric: str) -> float:
    """Returns the result's value of `metric`, or NaN if it has none. "" means the result's default metric,
    which is named under its key "compared"."""
    return flat_scores(result.get("scores", {})).get(metric or result.get("compared", ""), math.nan)


@dataclass(frozen=True)
class Search:
    """The state of one system's hyperparameter search.

    Attributes:
        trials: the manifest's entry for each trial that can run now or has run, with its "values".
        winner: the chosen candidate, once there is one.
        error: why no candidate can win, if that is so.
        runs_to_come: how much training cannot start yet, in units of one full run.
    """

    trials: list[Json]
    winner: Json | None = None
    error: str | None = None
    runs_to_come: float = 0

    @property
    def rows(self) -> list[Json]:
        return self.winner["rows"] if self.winner else []


def search(manifest: Json, system: Json, result_of: Callable[[str], Json]) -> Search:
    """Replays a system's search on the results so far, which `result_of` gives by row name.

    A trial that diverged, or lacks the metric, is eliminated. A trial that failed in any other way blocks its
    stage until it has been run again, since it might have won. A tie goes to the earlier candidate.
    """
    candidates, trials = system["candidates"], []
    fractions = [trial["fraction"] for trial in candidates[0]["trials"]]
    for stage in range(len(fractions)):
        due = [candidate["trials"][stage] | {"values": candidate["values"]} for candidate in candidates]
        trials += due
        results = [result_of(trial["name"]) for trial in due]
        if not all(map(is_decided, results)):
            runs_to_come, count = float(len(candidates[0]["rows"])), len(candidates)
            for before, after in zip(fractions[stage:], fractions[stage + 1 :], strict=False):
                count = count_survivors(count)
                runs_to_come += count * (after - before)
            return Search(trials, runs_to_come=runs_to_come)
        sign = 1 if manifest["prefers_low"] else -1
        losses = [sign * score_of(result, manifest["metric"]) for result in results]
        ranked = sorted((loss, index) for index, loss in enumerate(losses) if not math.isnan(loss))
        if not ranked:
            return Search(trials, error=_why_no_winner(results, manifest["metric"]))
        kept = [index for _, index in ranked[: count_survivors(len(candidates))]]
        candidates = [candidates[index] for index in (kept if stage == len(fractions) - 1 else sorted(kept))]
    return Search(trials, candidates[0])


def _why_no_winner(results: list[Json], metric: str) -> str:
    if names := [name for result in results for name in flat_scores(result.get("scores", {}))]:
        return (
            f"No trial has the score {metric!r}. Choose Sweep.metric from: {', '.join(dict.fromkeys(names))}."
        )
    return "Every trial diverged. Try lower learning rates in Sweep.tune."


def is_decided(trial: Json) -> bool:
    """Whether the trial has a final result: it was scored, or it diverged."""
    return "scores" in trial or bool(trial.get("diverged"))


def describe(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())
