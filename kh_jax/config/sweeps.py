"""A sweep's gin file, and the runs that it stands for."""

import hashlib
import itertools
import re
import typing
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kh_jax import storage
from kh_jax.config.bindings import checked
from kh_jax.config.gin_files import load_config, read_statements
from kh_jax.config.sections import Config
from kh_jax.errors import UserError, suggestion

_MOST_ROWS = 1000


@dataclass(frozen=True)
class Sweep:
    """A recipe is a list of configs and bindings. Each variant is trained with `common`, at each point of
    `grid` and each seed. `keyphrases` is "tfidf", "gold", a run, or "model" for the run of
    `keyphrase_model`."""

    title: str = ""
    variants: dict[str, tuple[str, ...]] = field(default_factory=dict)
    common: tuple[str, ...] = ()
    grid: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    seeds: tuple[int, ...] = (0,)
    seeds_of: dict[str, tuple[int, ...]] = field(default_factory=dict)
    baseline: str = ""
    keyphrases: str = "tfidf"
    keyphrase_model: tuple[str, ...] = ()
    split: Literal["validation", "test"] = "validation"
    examples: int | None = None
    k: int = 5
    limit_words: int | None = None
    limit_bytes: int | None = None

    def __post_init__(self) -> None:
        if not self.variants:
            raise UserError(
                'Sweep.variants is empty. Write, say, {"BASE": ["models/base", "sizes/bert_tiny"]}.'
            )
        for name in {self.baseline, *self.seeds_of} - {"", *self.variants}:
            raise UserError(f"The sweep has no variant {name!r}.{suggestion(name, self.variants)}")
        if not all((self.seeds, *self.seeds_of.values(), *self.grid.values())):
            raise UserError("Sweep.seeds, and each list in Sweep.seeds_of and Sweep.grid, needs a value.")
        if (self.keyphrases == "model") and not self.keyphrase_model:
            raise UserError('Sweep.keyphrases = "model" needs a recipe in Sweep.keyphrase_model.')
        numbers = (self.k, self.limit_words, self.limit_bytes)
        if any(n is not None and n < 1 for n in numbers) or (self.examples is not None and self.examples < 2):
            raise UserError("Sweep.k and the limits must be at least 1, and Sweep.examples at least 2.")


@dataclass(frozen=True)
class Row:
    """One line of results. `system` is the variant at a point of the grid. `run` names its training, which
    rows share if they differ only in decoding. `name` adds what shapes its scores. Both end in a digest,
    so that a changed sweep overwrites nothing."""

    variant: str
    system: str
    config: Config
    run: str
    name: str


@dataclass(frozen=True)
class Plan:
    sweep: Sweep
    rows: tuple[Row, ...]
    keyphrase_model: Row | None


def load_sweep(file: str, bindings: Sequence[str] = (), fingerprint: str = "") -> Plan:
    """`bindings` of Sweep change the sweep, and others every run. `fingerprint` is the corpus's."""
    hints, values, own, others = typing.get_type_hints(Sweep), {}, list[str](), list[str]()
    for text in bindings:
        (own if text.lstrip().startswith("Sweep.") else others).append(text)
    for binding in read_statements([file], own):
        section, _, name = binding.name.partition(".")
        if section != "Sweep" or name not in hints:
            hint = suggestion(name, hints) if section == "Sweep" else " Put a run's settings in Sweep.common."
            raise UserError(f"{binding.where}: a sweep has no setting {binding.name!r}.{hint}")
        values[name] = checked(binding.name, binding.value, hints[name])
    sweep, runs = Sweep(**values), dict[str, str]()

    def row(variant: str, system: str, recipes: list[Sequence[str]], last: list[str], scoring: Any) -> Row:
        configs = [_beside(file, item) for recipe in recipes for item in recipe if not _is_binding(item)]
        # A variant names its model, which must come first, and has the last word in bindings.
        given = [item for recipe in reversed(recipes) for item in recipe if _is_binding(item)] + others + last
        try:
            config = load_config(configs, given)
        except UserError as error:
            raise UserError(f"{system}: {error}") from None
        bound = {each.name: each.value for each in read_statements(configs, given)}
        trained = _digest(
            fingerprint, sorted(p for p in bound.items() if not p[0].startswith(("Mesh.", "Decoding.")))
        )
        decoded = sorted(pair for pair in bound.items() if pair[0].startswith("Decoding."))
        slug = re.sub(r"[^a-z0-9.]+", "-", system.lower()).strip("-.")[:60] + f"-seed{config.training.seed}"
        run = runs.setdefault(trained, f"{slug}-{trained}")
        return Row(variant, system, config, run, f"{slug}-{_digest(system, trained, decoded, scoring)}")

    finder = (
        row("", "keyphrase model", [sweep.keyphrase_model], [], None) if sweep.keyphrases == "model" else None
    )
    source = finder.run if finder else sweep.keyphrases
    scoring = source, sweep.split, sweep.examples, sweep.k, sweep.limit_words, sweep.limit_bytes
    rows = []
    for (variant, recipe), point in itertools.product(
        sweep.variants.items(), itertools.product(*sweep.grid.values())
    ):
        at = [f"{name}={value!r}" for name, value in zip(sweep.grid, point, strict=True)]
        for seed in dict.fromkeys(sweep.seeds_of.get(variant, sweep.seeds)):
            rows.append(
                row(
                    variant,
                    ", ".join([variant, *at]),
                    [recipe, sweep.common],
                    [*at, f"Training.seed={seed}"],
                    scoring,
                )
            )
        if len(rows) > _MOST_ROWS:
            raise UserError(
                f"This sweep has over {_MOST_ROWS} runs. Thin out Sweep.grid, or split the sweep."
            )
    return Plan(sweep, tuple(rows), finder)


def _is_binding(item: str) -> bool:
    return bool(re.match(r"\s*[\w.]+\s*=", item))


def _beside(sweep_file: str, config: str) -> str:
    near = storage.path(sweep_file).parent / config
    return (
        str(near) if config.endswith(".gin") and not storage.is_remote(config) and near.exists() else config
    )


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]
