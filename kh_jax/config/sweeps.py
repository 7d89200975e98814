"""The settings of a sweep's gin file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kh_jax.config.search_space import Space, count_candidates, ranges_in, read_space
from kh_jax.errors import UserError, suggestion

_MOST_ROWS = 1000
_USUAL_TRIALS = 9


@dataclass(frozen=True)
class Sweep:
    """A recipe is a list of configs and bindings. Each of the `variants` is trained with `common`, at each
    point of `grid` and each of `seeds`, or of its own in `seeds_of`. They are tested against `baseline`,
    which names a variant or one row of the table, and is by default the first variant. Every variant starts
    from the weights of `init_from`, if that names a run or export, and those whose objective needs a teacher
    get `teacher`.

    `tune` gives settings a list of values or a range, such as `{"low": 1e-4, "high": 1e-2, "log": True}`.
    Each variant gets those that score best on the validation split. `tune_of` adds or replaces such settings
    for single variants. With a range, each variant has `trials` trials, by default 9.

    `metric` is what tuning chooses by and the table tests. It is a score's name in `evaluate --json`, such as
    "rouge2@1" or "rougeL.recall"; by default, the table's ROUGE-1 at `k`. `mode` says whether its lowest or
    highest value is best. With "auto", lower is better for names with "unsupported", "loss" or "nll".

    `k` headlines are scored for the first `examples` of `split`, among articles of `least_words` or more.
    A sweep that tunes defaults to "test"; otherwise keep that for settings that are already chosen.
    `limit_words` or `limit_bytes` gives length-limited recall in place of best-of-K F1. `keyphrases` is
    "tfidf", "gold", a run, or "model" for the run of `keyphrase_model`. `unicode = False` scores English with
    the tokens of the Perl ROUGE script, which keep only a to z and digits."""

    title: str = ""
    variants: dict[str, tuple[str, ...]] = field(default_factory=dict)
    common: tuple[str, ...] = ()
    grid: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    tune: dict[str, Any] = field(default_factory=dict)
    tune_of: dict[str, dict[str, Any]] = field(default_factory=dict)
    trials: int | None = None
    metric: str = ""
    mode: Literal["auto", "min", "max"] = "auto"
    seeds: tuple[int, ...] = (0,)
    seeds_of: dict[str, tuple[int, ...]] = field(default_factory=dict)
    baseline: str = ""
    keyphrases: str = "tfidf"
    keyphrase_model: tuple[str, ...] = ()
    init_from: str = ""
    teacher: str = ""
    split: Literal["validation", "test"] = "validation"
    examples: int | None = None
    k: int = 5
    limit_words: int | None = None
    limit_bytes: int | None = None
    least_words: int = 0
    unicode: bool = True

    def __post_init__(self) -> None:
        if not self.variants:
            raise UserError(
                'Sweep.variants is empty. Write, say, {"BASE": ["models/base", "sizes/bert_tiny"]}.'
            )
        for name in {*self.seeds_of, *self.tune_of} - {*self.variants}:
            raise UserError(f"The sweep has no variant {name!r}.{suggestion(name, self.variants)}")
        if not all((self.seeds, *self.seeds_of.values(), *self.grid.values())):
            raise UserError("Sweep.seeds, and each list in Sweep.seeds_of and Sweep.grid, needs a value.")
        spaces = {variant: self.space_of(variant) for variant in self.variants}
        for name in self.grid.keys() & set().union(*spaces.values()):
            raise UserError(f"{name} is in Sweep.grid and is also tuned. Keep it in one of them.")
        if self.trials is not None and not any(map(ranges_in, spaces.values())):
            raise UserError(
                "Sweep.trials is for a range in Sweep.tune. Lists are tried in every combination."
            )
        if self.budget < 2:
            raise UserError("Sweep.trials must be at least 2.")
        rows = sum(
            len(self.seeds_for(v)) * count_candidates(space, self.budget) for v, space in spaces.items()
        )
        if rows * math.prod(map(len, self.grid.values())) > _MOST_ROWS:
            raise UserError(
                f"This sweep has over {_MOST_ROWS} runs to train or to choose from. Thin out Sweep.grid or "
                "Sweep.tune, or split the sweep."
            )
        for name, values in self.grid.items():
            if any(value in values[:place] for place, value in enumerate(values)):
                raise UserError(f"Sweep.grid has the same value twice for {name}.")
        if (self.keyphrases == "model") and not self.keyphrase_model:
            raise UserError('Sweep.keyphrases = "model" needs a recipe in Sweep.keyphrase_model.')
        numbers = (self.k, self.limit_words, self.limit_bytes)
        if any(n is not None and n < 1 for n in numbers) or (self.examples is not None and self.examples < 2):
            raise UserError("Sweep.k and the limits must be at least 1, and Sweep.examples at least 2.")

    @property
    def budget(self) -> int:
        return _USUAL_TRIALS if self.trials is None else self.trials

    @property
    def prefers_low(self) -> bool:
        if self.mode == "auto":
            return "unsupported" in self.metric or self.metric.endswith(("loss", "nll"))
        return self.mode == "min"

    def space_of(self, variant: str) -> Space:
        return read_space(self.tune | self.tune_of.get(variant, {}))

    def seeds_for(self, variant: str) -> list[int]:
        return list(dict.fromkeys(self.seeds_of.get(variant, self.seeds)))


def baselines_of(systems: Sequence[Mapping[str, Any]], baseline: str) -> dict[str, str]:
    """The row of the table that each other row is tested against.

    Args:
        systems: the table's rows, each with its "name", its "variant" and its "point" of the grid.
        baseline: a row's name, or a variant's, which stands for its row at the same point. "" is the first
            variant. If the sweep has only one, that stands for its first row.
    """
    names = [system["name"] for system in systems]
    variants = list(dict.fromkeys(system["variant"] for system in systems))
    baseline = baseline or variants[0]
    if baseline not in (*names, *variants):
        known = ", ".join(map(repr, dict.fromkeys([*variants, *names])))
        raise UserError(f"There is no variant or row {baseline!r} to be the baseline. Choose from {known}.")
    if baseline not in names and len(variants) > 1:
        at = {system["point"]: system["name"] for system in systems if system["variant"] == baseline}
        return {system["name"]: at[system["point"]] for system in systems if system["variant"] != baseline}
    baseline = baseline if baseline in names else names[0]
    return {name: baseline for name in names if name != baseline}
