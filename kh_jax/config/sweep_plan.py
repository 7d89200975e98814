"""Reads a sweep's gin file, and lists the runs that it stands for."""

import dataclasses
import functools
import hashlib
import itertools
import logging
import re
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kh_jax import storage
from kh_jax.backbones.tensor2tensor_folder import is_training_folder
from kh_jax.config.bindings import MODEL, checked, to_bindings
from kh_jax.config.gin_files import import_modules, load_config, read_statements
from kh_jax.config.search_space import candidates_of, ranges_in, stage_fractions
from kh_jax.config.sections import Config
from kh_jax.config.sweeps import Sweep, baselines_of
from kh_jax.devices.mesh import Mesh
from kh_jax.errors import UserError, suggestion
from kh_jax.models.custom_code import modules_of, references_in
from kh_jax.storage.file_names import CHECKPOINTS, EXPORT_MANIFEST, RUN_CONFIG, RUN_MANIFEST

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
_TRIAL_SEED = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    """One run, scored in one way.

    Args:
        variant: its name in `Sweep.variants`, or "" for the keyphrase model.
        system: the variant, with its point of the grid and the values that it tries.
        run: names its training, which rows share if they differ only in decoding.
        name: adds what shapes its scores. Both names end in a digest, so that a changed sweep overwrites
            nothing.
        split: the split that it is scored on.
        fraction: the share of the run's steps after which it is scored.
    """

    variant: str
    system: str
    config: Config
    run: str
    name: str
    split: str = "validation"
    fraction: float = 1.0


@dataclass(frozen=True)
class Candidate:
    """One choice of the tuned settings' `values`. `trials` score one run on the validation split, one
    for each stage. `rows` has one for each seed, and they run only if the candidate wins."""

    values: dict[str, Any]
    trials: tuple[Row, ...]
    rows: tuple[Row, ...]


@dataclass(frozen=True)
class System:
    """One row of the table: a variant at a point of the grid. Without tuning it has one candidate, which has
    no trials."""

    name: str
    variant: str
    point: str
    candidates: tuple[Candidate, ...]


@dataclass(frozen=True)
class Plan:
    """`imports` are the modules that the user has named, and `files` the gin files that were read."""

    sweep: Sweep
    systems: tuple[System, ...]
    keyphrase_model: Row | None
    imports: tuple[str, ...]
    files: tuple[str, ...] = ()

    @property
    def rows(self) -> list[Row]:
        return _rows_of(self.systems)

    @functools.cached_property
    def trials(self) -> set[str]:
        """The names of the rows that are trials."""
        return {row.name for system in self.systems for each in system.candidates for row in each.trials}


def _rows_of(systems: Sequence[System]) -> list[Row]:
    """All that may run, whichever candidates win."""
    candidates = (candidate for system in systems for candidate in system.candidates)
    return list({row.name: row for each in candidates for row in (*each.trials, *each.rows)}.values())


def load_sweep(
    file: str, bindings: Sequence[str] = (), fingerprint: str = "", digest_names: Mapping[str, str] = {}
) -> Plan:
    """`bindings` of Sweep change the sweep, and others every run. `fingerprint` is the data's, and
    `digest_names` are those of the sweep's folder."""
    hints, values, of_sweep, of_runs = typing.get_type_hints(Sweep), {}, list[str](), list[str]()
    for text in bindings:
        (of_sweep if text.lstrip().startswith("Sweep.") else of_runs).append(text)
    read = read_statements([file], [*of_sweep, *filter(_is_import, of_runs)])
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
    if values.get("tune") or values.get(
        "tune_of"
    ):  # The validation split would flatter what was chosen on it.
        values.setdefault("split", "test")
    sweep = Sweep(**values)
    tuned = {name for variant in sweep.variants for name in sweep.space_of(variant)}
    for item in itertools.chain(of_runs, sweep.common, *sweep.variants.values(), sweep.grid, tuned):
        if item.partition("=")[0].strip() == "Training.seed":
            raise UserError("A sweep binds Training.seed itself. List the seeds in Sweep.seeds.")
    for name in tuned & {text.partition("=")[0].strip() for text in of_runs}:
        raise UserError(f"--gin binds {name}, which the sweep tunes. Change Sweep.tune instead.")

    planner = _Planner(sweep, file, imports, of_runs, fingerprint, digest_names)
    points = itertools.product(*sweep.grid.values())
    grid = [_bindings(dict(zip(sweep.grid, point, strict=True))) for point in points]
    systems = tuple(planner.system(variant, point) for variant in sweep.variants for point in grid)
    baselines_of(list(map(vars, systems)), sweep.baseline)
    rows, finder = _rows_of(systems), planner.keyphrase_model
    _warn_of_twins(rows)
    files = tuple(sorted({*read.files, *planner.files}))
    return Plan(sweep, systems, finder, tuple(modules_of([finder, rows])), files)


def _bindings(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in values.items()]


@dataclass(frozen=True)
class _Recipe:
    """A loaded config. `trained` is the digest of what shapes its weights, and `decoded` the bindings that
    shape only its scores."""

    variant: str
    system: str
    config: Config
    trained: str
    decoded: list[tuple[str, Any]]


class _Planner:
    """`imports` come before each run's recipe, and `overrides` after it."""

    def __init__(
        self,
        sweep: Sweep,
        file: str,
        imports: Sequence[str],
        overrides: Sequence[str],
        fingerprint: str,
        digest_names: Mapping[str, str],
    ) -> None:
        self._sweep, self._file, self._imports, self._overrides = sweep, file, imports, overrides
        self._fingerprint, self._digest_names = fingerprint, digest_names
        self._runs: dict[str, str] = {}
        self._meshes: dict[str, Mesh] = {}
        self.files: set[str] = set()
        self.keyphrase_model: Row | None = None
        if sweep.keyphrases == "model":
            self.keyphrase_model = self._row(self._load("", "keyphrase model", sweep.keyphrase_model, []), "")

    def system(self, variant: str, point: list[str]) -> System:
        sweep, space = self._sweep, self._sweep.space_of(variant)
        choices = candidates_of(space, sweep.budget)
        fractions = [1.0]
        if any(not name.startswith(_SCORING) for name in ranges_in(space)):
            fractions = stage_fractions(len(choices))
        # A winning run is partly a lucky one, so it is not among the seeds that the table averages. If only
        # decoding is tuned, all candidates share a run, and its luck chooses nothing.
        seeds = sweep.seeds_for(variant)
        trial_seed = next(seed for seed in itertools.count(_TRIAL_SEED) if seed not in seeds)
        if all(name.startswith(_SCORING) for name in space):
            trial_seed = seeds[0]
        candidates = []
        for values in choices:
            bindings = [*point, *_bindings(values)]
            name, items = ", ".join([variant, *bindings]), [*sweep.common, *sweep.variants[variant]]
            recipes = [
                self._load(variant, name, items, [*bindings, f"Training.seed={seed}"]) for seed in seeds
            ]
            trials = []
            if len(choices) > 1:
                trial = self._load(variant, name, items, [*bindings, f"Training.seed={trial_seed}"])
                if len(fractions) > 1:
                    # It is scored where its run has paused, so no other row may train that run further.
                    trained = _digest(
                        trial.trained, name, trial.decoded, self._scoring("validation"), fractions
                    )
                    trial = dataclasses.replace(trial, trained=trained)
                trials = [self._row(trial, "validation", fraction) for fraction in fractions]
            rows = tuple(self._row(recipe, sweep.split) for recipe in recipes)
            candidates.append(Candidate(values, tuple(trials), rows))
        return System(", ".join([variant, *point]), variant, ", ".join(point), tuple(candidates))

    def _load(self, variant: str, system: str, items: Sequence[str], last: list[str]) -> _Recipe:
        sweep = self._sweep
        given = [*self._imports, *filter(_is_binding, items), *self._overrides, *last]
        try:
            configs = [_beside(self._file, item) for item in items if not _is_binding(item)]
            statements = read_statements(configs, given)
            imported = [each.statement.format() for each in statements.imports]
            self.files.update(statements.files)
            configs.sort(key=functools.partial(_turn, imports=imported))
            config = load_config(configs, given)
        except UserError as error:
            raise UserError(f"{system}: {error}") from None
        bindings = read_statements(configs, given).bindings
        bound = {self._digest_names.get(each.name, each.name): each.value for each in bindings}
        scoring = (*_SCORING, *(f"{metric.name}." for metric in references_in(config.evaluation)))
        decoded = sorted(pair for pair in bound.items() if pair[0].startswith(scoring))
        ignored = _NOT_TRAINING if config.training.decode_examples else _NOT_TRAINING + scoring
        trained = _digest(self._fingerprint, sorted(p for p in bound.items() if not p[0].startswith(ignored)))
        if variant and sweep.init_from:
            trained = _digest(trained, _identity(sweep.init_from))
        if variant and sweep.teacher and config.training.objective:
            trained = _digest(trained, "teacher", _identity(sweep.teacher))
        # A whole sweep may move to another mesh and go on. Rows that differ in theirs are an ablation of it.
        first = vars(self._meshes.setdefault(trained, config.mesh))
        if ablated := [pair for pair in vars(config.mesh).items() if pair not in first.items()]:
            trained = _digest(trained, ablated)
        return _Recipe(variant, system, config, trained, decoded)

    def _row(self, recipe: _Recipe, split: str, fraction: float = 1.0) -> Row:
        slug = re.sub(r"[^a-z0-9.]+", "-", recipe.system.lower()).strip("-.")[:60]
        slug += f"-seed{recipe.config.training.seed}"
        run = self._runs.setdefault(recipe.trained, f"{slug}-{recipe.trained}")
        scoring = self._scoring(split) if recipe.variant else None
        name = f"{slug}-{_digest(recipe.system, recipe.trained, recipe.decoded, scoring)}"
        if fraction < 1:
            name += f"-at{100 * fraction:.0f}"
        return Row(recipe.variant, recipe.system, recipe.config, run, name, split, fraction)

    def _scoring(self, split: str) -> tuple:
        """Those settings of the sweep that shape a row's scores."""
        sweep = self._sweep
        source = self.keyphrase_model.run if self.keyphrase_model else self._keyphrases_identity
        scoring: tuple = source, split, sweep.examples, sweep.k, sweep.limit_words, sweep.limit_bytes
        if sweep.least_words:
            scoring += (sweep.least_words,)
        return scoring if sweep.unicode else (*scoring, "ASCII tokens")

    @functools.cached_property
    def _keyphrases_identity(self) -> str:
        return _identity(self._sweep.keyphrases)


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
    if is_training_folder(keyphrases):
        files = sorted(folder.glob("*.index"))  # They hold each tensor's checksum.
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
