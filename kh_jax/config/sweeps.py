"""The settings of a sweep's gin file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kh_jax.config.search_space import Space, count_candidates, ranges_in, read_space
from kh_jax.errors import UserError, did_you_mean

_MAX_RUNS = 1000
_DEFAULT_TRIALS = 9


@dataclass(frozen=True)
class Sweep:
    """Trains several variants of a model, scores them, and compares them in one table. Each variant is
    trained at each point of `grid` with each seed. A recipe is a list of configs and bindings."""

    #: The title of the report. "" uses the name of the sweep's folder.
    title: str = ""
    #: The recipe of each variant, by the variant's name. There must be at least one.
    variants: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: A recipe that is applied before each variant's own.
    common: tuple[str, ...] = ()
    #: A list of values for each setting. Every combination gets its own row in the table.
    grid: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    #: A list of values, or a range such as `{"low": 1e-4, "high": 1e-2, "log": True}`, for each setting to
    #: tune. Each variant gets the values that score best on the validation split.
    tune: dict[str, Any] = field(default_factory=dict)
    #: Maps a variant's name to settings that add to or replace those of `tune` for that variant.
    tune_of: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: The number of trials for each variant when a range is tuned. None means 9.
    trials: int | None = None
    #: The score that tuning optimises and that significance tests compare, named as in `evaluate --json`,
    #: such as "rouge2@1" or "rougeL.recall". "" means the table's ROUGE-1 at `k`.
    metric: str = ""
    #: Whether the lowest or the highest `metric` is best. "auto" means the lowest if its name contains
    #: "unsupported" or ends in "loss" or "nll", and otherwise the highest.
    mode: Literal["auto", "min", "max"] = "auto"
    #: The seeds with which each variant is trained.
    seeds: tuple[int, ...] = (0,)
    #: Maps a variant's name to the seeds that it uses instead of `seeds`.
    seeds_of: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: The name of the variant or table row that significance tests compare the other rows with. "" means the
    #: first variant.
    baseline: str = ""
    #: Where the keyphrases for scoring come from: "tfidf", "gold", the path of a keyphrase model's run, or
    #: "model" for the run that the sweep trains from `keyphrase_model`.
    keyphrases: str = "tfidf"
    #: The recipe of the keyphrase model, if `keyphrases` is "model".
    keyphrase_model: tuple[str, ...] = ()
    #: A run or export whose weights every variant starts from. "" means none.
    init_from: str = ""
    #: The run or export that is the teacher of the variants whose objective needs one. "" means none.
    teacher: str = ""
    #: The split that the table is scored on. If you leave it unset in a sweep that tunes, it is "test", since
    #: tuning uses the validation split. In other sweeps, use "test" only once the settings are chosen.
    split: Literal["validation", "test"] = "validation"
    #: The number of articles that are scored, from the start of the split. None scores the whole split if you
    #: supplied it or set its size, and otherwise its first 2,000 articles.
    examples: int | None = None
    #: The number of headlines that are generated and scored for each article.
    k: int = 5
    #: Scores ROUGE recall on headlines cut to this many words, instead of best-of-K F1. None sets no limit.
    limit_words: int | None = None
    #: Scores ROUGE recall on headlines cut to this many bytes, instead of best-of-K F1. None sets no limit.
    limit_bytes: int | None = None
    #: Only articles with at least this many words are scored. 0 scores articles of any length.
    least_words: int = 0
    #: Whether ROUGE's tokens keep all letters. False scores English with the Perl ROUGE script's tokens,
    #: which keep only a to z and digits.
    unicode: bool = True

    def __post_init__(self) -> None:
        if not self.variants:
            raise UserError(
                'Sweep.variants is empty. Write, say, {"BASE": ["models/base", "sizes/bert_tiny"]}.'
            )
        for name in {*self.seeds_of, *self.tune_of} - {*self.variants}:
            raise UserError(f"The sweep has no variant {name!r}.{did_you_mean(name, self.variants)}")
        if not all((self.seeds, *self.seeds_of.values(), *self.grid.values())):
            raise UserError("Sweep.seeds, and each list in Sweep.seeds_of and Sweep.grid, needs a value.")
        spaces = {variant: self.space_of(variant) for variant in self.variants}
        for name in self.grid.keys() & set().union(*spaces.values()):
            raise UserError(f"{name} is in Sweep.grid and is also tuned. Keep it in one of them.")
        if self.trials is not None and not any(map(ranges_in, spaces.values())):
            raise UserError(
                "Sweep.trials is for a range in Sweep.tune. Lists are tried in every combination."
            )
        if self.trial_count < 2:
            raise UserError("Sweep.trials must be at least 2.")
        runs_per_point = sum(
            len(self.seeds_for(variant)) * count_candidates(space, self.trial_count)
            for variant, space in spaces.items()
        )
        if runs_per_point * math.prod(map(len, self.grid.values())) > _MAX_RUNS:
            raise UserError(
                f"This sweep has over {_MAX_RUNS} runs to train or to choose from. Thin out Sweep.grid or "
                "Sweep.tune, or split the sweep."
            )
        for name, values in self.grid.items():
            if any(value in values[:index] for index, value in enumerate(values)):
                raise UserError(f"Sweep.grid has the same value twice for {name}.")
        if (self.keyphrases == "model") and not self.keyphrase_model:
            raise UserError('Sweep.keyphrases = "model" needs a recipe in Sweep.keyphrase_model.')
        numbers = (self.k, self.limit_words, self.limit_bytes)
        if any(n is not None and n < 1 for n in numbers) or (self.examples is not None and self.examples < 2):
            raise UserError("Sweep.k and the limits must be at least 1, and Sweep.examples at least 2.")

    @property
    def trial_count(self) -> int:
        return _DEFAULT_TRIALS if self.trials is None else self.trials

    @property
    def prefers_low(self) -> bool:
        """Whether the lowest value of `metric` is best."""
        if self.mode == "auto":
            return "unsupported" in self.metric or self.metric.endswith(("loss", "nll"))
        return self.mode == "min"

    def space_of(self, variant: str) -> Space:
        """Returns the search space of a variant's tuned settings."""
        return read_space(self.tune | self.tune_of.get(variant, {}))

    def seeds_for(self, variant: str) -> list[int]:
        return list(dict.fromkeys(self.seeds_of.get(variant, self.seeds)))


def baselines_of(systems: Sequence[Mapping[str, Any]], baseline: str) -> dict[str, str]:
    """Returns the name of the baseline row that each other row of the table is tested against.

    Args:
        systems: the table's rows, each with its "name", its "variant" and its "point" of the grid.
        baseline: the name of a row or of a variant. "" means the first variant. With a variant, each row is
            tested against that variant's row at the same point of the grid, or against its first row if the
            sweep has no other variant.
    """
    names = [system["name"] for system in systems]
    variants = list(dict.fromkeys(system["variant"] for system in systems))
    baseline = baseline or variants[0]
    if baseline not in (*names, *variants):
        known = ", ".join(map(repr, dict.fromkeys([*variants, *names])))
        raise UserError(f"There is no variant or row {baseline!r} to be the baseline. Choose from {known}.")
    if baseline not in names and len(variants) > 1:
        baseline_by_point = {
            system["point"]: system["name"] for system in systems if system["variant"] == baseline
        }
        return {
            system["name"]: baseline_by_point[system["point"]]
            for system in systems
            if system["variant"] != baseline
        }
    baseline = baseline if baseline in names else names[0]
    return {name: baseline for name in names if name != baseline}
