"""A sweep's gin file, and the runs that it stands for."""

import functools
import hashlib
import itertools
import logging
import math
import re
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kh_jax import storage
from kh_jax.config.bindings import MODEL, checked, to_bindings
from kh_jax.config.gin_files import import_modules, load_config, read_statements
from kh_jax.config.sections import Config
from kh_jax.devices.mesh import Mesh
from kh_jax.errors import UserError, suggestion
from kh_jax.own_code import modules_of, references_in
from kh_jax.stored import CHECKPOINTS, EXPORT_MANIFEST, RUN_CONFIG, RUN_MANIFEST

_MOST_ROWS = 1000
# These change neither the weights nor which checkpoint is the best.
_NOT_TRAINING = (
    "Mesh.",
    "Training.log_every",
    "Training.save_every",
    "Training.save_minutes",
    "Training.keep_checkpoints",
    "Training.wandb_project",
)
# Nor do these, unless validation decodes.
_SCORING = ("Decoding.", "Evaluation.")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    """A recipe is a list of configs and bindings. Each of the `variants` is trained with `common`, at each
    point of `grid` and each of `seeds`, or of its own in `seeds_of`. They are tested against `baseline`,
    by default the first. Every variant starts from the weights of `init_from`, if that names a run or
    export, and those whose objective needs a teacher get `teacher`.

    `k` headlines are scored for the first `examples` of `split`, among articles of `least_words` or more.
    Keep "test" for settings that are already chosen. `limit_words` or `limit_bytes` gives length-limited
    recall in place of best-of-K F1. `keyphrases` is "tfidf", "gold", a run, or "model" for the run of
    `keyphrase_model`. `unicode = False` scores English with the tokens of the Perl ROUGE script, which keep
    only a to z and digits."""

    title: str = ""
    variants: dict[str, tuple[str, ...]] = field(default_factory=dict)
    common: tuple[str, ...] = ()
    grid: dict[str, tuple[Any, ...]] = field(default_factory=dict)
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
        for name in {self.baseline, *self.seeds_of} - {"", *self.variants}:
            raise UserError(f"The sweep has no variant {name!r}.{suggestion(name, self.variants)}")
        if not all((self.seeds, *self.seeds_of.values(), *self.grid.values())):
            raise UserError("Sweep.seeds, and each list in Sweep.seeds_of and Sweep.grid, needs a value.")
        seeds = sum(len(set(self.seeds_of.get(variant, self.seeds))) for variant in self.variants)
        if seeds * math.prod(map(len, self.grid.values())) > _MOST_ROWS:
            raise UserError(
                f"This sweep has over {_MOST_ROWS} runs. Thin out Sweep.grid, or split the sweep."
            )
        for name, values in self.grid.items():
            if any(value in values[:place] for place, value in enumerate(values)):
                raise UserError(f"Sweep.grid has the same value twice for {name}.")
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
    """`imports` are the modules that the user has named, and `files` the gin files that were read."""

    sweep: Sweep
    rows: tuple[Row, ...]
    keyphrase_model: Row | None
    imports: tuple[str, ...]
    files: tuple[str, ...] = ()


def load_sweep(
    file: str, bindings: Sequence[str] = (), fingerprint: str = "", digest_names: Mapping[str, str] = {}
) -> Plan:
    """`bindings` of Sweep change the sweep, and others every run. `fingerprint` is the data's, and
    `digest_names` are those of the sweep's folder."""
    hints, values, own, others = typing.get_type_hints(Sweep), {}, list[str](), list[str]()
    for text in bindings:
        (own if text.lstrip().startswith("Sweep.") else others).append(text)
    read = read_statements([file], [*own, *filter(_is_import, others)])
    import_modules(read.imports)
    # The sweep's imports hold for every run. The grid's references come back in full.
    imports = [f"import {each.statement.module}" for each in read.imports]
    imports += [each.statement.format() for each in read.imports]
    for binding in read.bindings:
        section, _, name = binding.name.partition(".")
        if section != "Sweep" or name not in hints:
            hint = suggestion(name, hints) if section == "Sweep" else " Put a run's settings in Sweep.common."
            raise UserError(f"{binding.where}: a sweep has no setting {binding.name!r}.{hint}")
        values[name] = checked(binding.name, binding.value, hints[name])
    sweep, runs, meshes = Sweep(**values), dict[str, str](), dict[str, Mesh]()
    files = set(read.files)
    for item in itertools.chain(others, sweep.common, *sweep.variants.values(), sweep.grid):
        if item.partition("=")[0].strip() == "Training.seed":
            raise UserError("A sweep binds Training.seed itself. List the seeds in Sweep.seeds.")

    def row(variant: str, system: str, recipes: list[Sequence[str]], last: list[str], scoring: Any) -> Row:
        items = [item for recipe in recipes for item in recipe]
        given = [*imports, *filter(_is_binding, items), *others, *last]
        try:
            configs = [_beside(file, item) for item in items if not _is_binding(item)]
            statements = read_statements(configs, given)
            imported = [each.statement.format() for each in statements.imports]
            files.update(statements.files)
            configs.sort(key=functools.partial(_turn, imports=imported))
            config = load_config(configs, given)
        except UserError as error:
            raise UserError(f"{system}: {error}") from None
        bound = {digest_names.get(b.name, b.name): b.value for b in read_statements(configs, given).bindings}
        scores = (*_SCORING, *(f"{metric.name}." for metric in references_in(config.evaluation)))
        decoded = sorted(pair for pair in bound.items() if pair[0].startswith(scores))
        ignored = _NOT_TRAINING + scores * (not config.training.decode_examples)
        trained = _digest(fingerprint, sorted(p for p in bound.items() if not p[0].startswith(ignored)))
        if variant and sweep.init_from:
            trained = _digest(trained, _identity(sweep.init_from))
        if variant and sweep.teacher and config.training.objective:
            trained = _digest(trained, "teacher", _identity(sweep.teacher))
        # A whole sweep may move to another mesh and go on. Rows that differ in theirs are an ablation of it.
        first = vars(meshes.setdefault(trained, config.mesh))
        if ablated := [pair for pair in vars(config.mesh).items() if pair not in first.items()]:
            trained = _digest(trained, ablated)
        slug = re.sub(r"[^a-z0-9.]+", "-", system.lower()).strip("-.")[:60] + f"-seed{config.training.seed}"
        run = runs.setdefault(trained, f"{slug}-{trained}")
        return Row(variant, system, config, run, f"{slug}-{_digest(system, trained, decoded, scoring)}")

    finder = (
        row("", "keyphrase model", [sweep.keyphrase_model], [], None) if sweep.keyphrases == "model" else None
    )
    source = finder.run if finder else _identity(sweep.keyphrases)
    scoring: tuple = source, sweep.split, sweep.examples, sweep.k, sweep.limit_words, sweep.limit_bytes
    scoring += (sweep.least_words,) * bool(sweep.least_words)
    if not sweep.unicode:
        scoring += ("ASCII tokens",)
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
                    [sweep.common, recipe],
                    [*at, f"Training.seed={seed}"],
                    scoring,
                )
            )
    _warn_of_twins(rows)
    return Plan(sweep, tuple(rows), finder, tuple(modules_of([finder, rows])), tuple(sorted(files)))


def _turn(config: str, imports: Sequence[str]) -> int:
    """A model comes before a size, and a size before a schedule, whichever recipe names it."""
    if any(binding.name == MODEL for binding in read_statements([config], imports).bindings):
        return 0
    return 1 if config.startswith("sizes/") else 2


def _identity(keyphrases: str) -> str:
    """What tells a run or export from another that takes its place, or from itself trained on."""
    if keyphrases in ("tfidf", "gold") or not (folder := storage.path(keyphrases)).is_dir():
        return keyphrases
    files = [folder / name for name in (RUN_MANIFEST, EXPORT_MANIFEST, RUN_CONFIG)]
    saved = (folder / CHECKPOINTS).iterdir() if (folder / CHECKPOINTS).exists() else ()
    return _digest([file.read_bytes() for file in files if file.exists()], sorted(s.name for s in saved))


def _warn_of_twins(rows: Sequence[Row]) -> None:
    firsts: dict[str, str] = {}
    twins = {row.system: firsts.setdefault(repr(to_bindings(row.config)), row.system) for row in rows}
    for system, first in twins.items():
        if system != first:
            log.warning(
                "%s has the same settings as %s. Check whether a binding overrides them.", system, first
            )


def _is_binding(item: str) -> bool:
    return _is_import(item) or bool(re.match(r"\s*[\w.]+\s*=", item))


def _is_import(item: str) -> bool:
    return bool(re.match(r"\s*(import|from)\s", item))


def _beside(sweep_file: str, config: str) -> str:
    near = storage.path(sweep_file).parent / config
    return (
        str(near) if config.endswith(".gin") and not storage.is_remote(config) and near.exists() else config
    )


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]
