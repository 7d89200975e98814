"""Reads a sweep's gin file, and plans the runs that it trains and scores.

A `Plan` has one `System` for each entry in the results table. A system has one `Candidate` for each choice of
the tuned settings, and a candidate has one `Row` for each run that it scores. The table averages a system's
rows over their seeds. A recipe is a list of gin files and bindings, and a variant is a named recipe. A point
of the grid is one combination of the values in `Sweep.grid`. A sweep may also train one keyphrase model,
which predicts the keyphrases that all systems are scored with.

Runs and results are named by a hash of the settings that affect them, so a changed sweep reuses what still
applies and overwrites nothing.
"""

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
from kh_jax.backbones.tensor2tensor_folder import is_tensor2tensor_folder
from kh_jax.config.bindings import MODEL_SETTING, convert_setting, to_bindings
from kh_jax.config.gin_files import import_modules, load_config, read_statements
from kh_jax.config.search_space import candidates_of, ranges_in, stage_fractions
from kh_jax.config.sections import Config
from kh_jax.config.sweeps import Sweep, baselines_of
from kh_jax.devices.mesh import Mesh
from kh_jax.errors import UserError, did_you_mean
from kh_jax.models.custom_code import modules_of, references_in
from kh_jax.storage.file_names import CHECKPOINTS, EXPORT_MANIFEST, RUN_CONFIG, RUN_MANIFEST

# Prefixes of the settings that affect neither the weights nor which checkpoint is the best.
_OPERATIONAL_SETTINGS = (
    "Mesh.",
    "Training.log_every",
    "Training.save_every",
    "Training.save_minutes",
    "Training.keep_checkpoints",
    "Training.wandb_project",
)
# Prefixes of the settings that affect only the scores. With `Training.decode_examples`, validation uses them
# too, so they count as training settings as well.
_SCORING_SETTINGS = ("Decoding.", "Evaluation.")
_TRIAL_SEED = 1000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    """One run, scored in one way.

    Attributes:
        variant: the name in `Sweep.variants`, or "" for the keyphrase model.
        system: the variant's name, followed by its point of the grid and its tuned values.
        run: the name of the training run. Rows that differ only in decoding share a run.
        name: the name of the result. It ends in a hash that also covers the settings for scoring.
        split: the split that it is scored on.
        fraction: the fraction of the run's steps after which it is scored.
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
    """One choice of values for the tuned settings.

    Attributes:
        values: the value of each tuned setting.
        trials: one row for each stage of successive halving. All score the same run on the validation split.
        rows: one row for each seed. They are run only if this candidate wins.
    """

    values: dict[str, Any]
    trials: tuple[Row, ...]
    rows: tuple[Row, ...]


@dataclass(frozen=True)
class System:
    """One entry in the results table: a variant at a point of the grid. Without tuning, it has one candidate
    with no trials."""

    name: str
    variant: str
    point: str
    candidates: tuple[Candidate, ...]


@dataclass(frozen=True)
class Plan:
    """Everything that a sweep may run. `imports` are the user's modules that its configs refer to, and
    `files` are the gin files that were read."""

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
    """Returns every row that may be run, whichever candidates win."""
    candidates = (candidate for system in systems for candidate in system.candidates)
    return list({row.name: row for each in candidates for row in (*each.trials, *each.rows)}.values())


def load_sweep(
    file: str, bindings: Sequence[str] = (), fingerprint: str = "", digest_names: Mapping[str, str] = {}
) -> Plan:
    """Reads a sweep's gin file, and returns its plan.

    Args:
        bindings: those that start with "Sweep." override the sweep's settings. The others apply to every run.
        fingerprint: the data's fingerprint, which is hashed into the runs' names.
        digest_names: maps each setting that was renamed after the sweep began to its old name. The old name
            is hashed, so that the sweep's existing runs keep their names.
    """
    hints, values = typing.get_type_hints(Sweep), {}
    sweep_bindings = [text for text in bindings if text.lstrip().startswith("Sweep.")]
    run_bindings = [text for text in bindings if text not in sweep_bindings]
    parsed = read_statements([file], [*sweep_bindings, *filter(_is_import, run_bindings)])
    import_modules(parsed.imports)
    # The sweep's imports apply to every run. Each module is also imported under its full name, because
    # references in the grid are written out fully qualified.
    imports = [f"import {each.statement.module}" for each in parsed.imports]
    imports += [each.statement.format() for each in parsed.imports]
    for binding in parsed.bindings:
        section, _, name = binding.name.partition(".")
        if section != "Sweep" or name not in hints:
            hint = (
                did_you_mean(name, hints) if section == "Sweep" else " Put a run's settings in Sweep.common."
            )
            raise UserError(f"{binding.where}: a sweep has no setting {binding.name!r}.{hint}")
        values[name] = convert_setting(binding.name, binding.value, hints[name])
    if values.get("tune") or values.get("tune_of"):
        # Scores on the validation split would be biased, since the tuned values are chosen on it.
        values.setdefault("split", "test")
    sweep = Sweep(**values)
    tuned = {name for variant in sweep.variants for name in sweep.space_of(variant)}
    for item in itertools.chain(run_bindings, sweep.common, *sweep.variants.values(), sweep.grid, tuned):
        if item.partition("=")[0].strip() == "Training.seed":
            raise UserError("A sweep binds Training.seed itself. List the seeds in Sweep.seeds.")
    for name in tuned & {text.partition("=")[0].strip() for text in run_bindings}:
        raise UserError(f"--gin binds {name}, which the sweep tunes. Change Sweep.tune instead.")

    planner = _Planner(sweep, file, imports, run_bindings, fingerprint, digest_names)
    points = itertools.product(*sweep.grid.values())
    grid = [_as_bindings(dict(zip(sweep.grid, point, strict=True))) for point in points]
    systems = tuple(planner.system(variant, point) for variant in sweep.variants for point in grid)
    baselines_of(list(map(vars, systems)), sweep.baseline)  # Raises now if the baseline does not exist.
    rows, keyphrase_model = _rows_of(systems), planner.keyphrase_model
    _warn_of_duplicates(rows)
    files = tuple(sorted({*parsed.files, *planner.files}))
    return Plan(sweep, systems, keyphrase_model, tuple(modules_of([keyphrase_model, rows])), files)


def _as_bindings(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in values.items()]


@dataclass(frozen=True)
class _LoadedRecipe:
    """A loaded config. `training_hash` covers everything that affects its weights, and `scoring_bindings` are
    its bindings for decoding and evaluation."""

    variant: str
    system: str
    config: Config
    training_hash: str
    scoring_bindings: list[tuple[str, Any]]


class _Planner:
    """Plans a sweep's systems. Each run's bindings are `imports`, then its recipe's, then `overrides`."""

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
        """Returns the system for a variant at one point of the grid, which is given as bindings."""
        sweep, space = self._sweep, self._sweep.space_of(variant)
        choices = candidates_of(space, sweep.trial_count)
        fractions = [1.0]
        if any(not name.startswith(_SCORING_SETTINGS) for name in ranges_in(space)):
            fractions = stage_fractions(len(choices))
        # A trial wins partly by luck, so trials use a seed that is not among those that the table averages.
        # If only decoding is tuned, all candidates share one run, so there is no such bias.
        seeds = sweep.seeds_for(variant)
        trial_seed = next(seed for seed in itertools.count(_TRIAL_SEED) if seed not in seeds)
        if all(name.startswith(_SCORING_SETTINGS) for name in space):
            trial_seed = seeds[0]
        candidates = []
        for values in choices:
            bindings = [*point, *_as_bindings(values)]
            name, items = ", ".join([variant, *bindings]), [*sweep.common, *sweep.variants[variant]]
            recipes = [
                self._load(variant, name, items, [*bindings, f"Training.seed={seed}"]) for seed in seeds
            ]
            trials = []
            if len(choices) > 1:
                trial = self._load(variant, name, items, [*bindings, f"Training.seed={trial_seed}"])
                if len(fractions) > 1:
                    # A trial is scored at the step where its run paused, so it needs a run of its own that no
                    # other row trains further.
                    training_hash = _digest(
                        trial.training_hash,
                        name,
                        trial.scoring_bindings,
                        self._scoring_key("validation"),
                        fractions,
                    )
                    trial = dataclasses.replace(trial, training_hash=training_hash)
                trials = [self._row(trial, "validation", fraction) for fraction in fractions]
            rows = tuple(self._row(recipe, sweep.split) for recipe in recipes)
            candidates.append(Candidate(values, tuple(trials), rows))
        return System(", ".join([variant, *point]), variant, ", ".join(point), tuple(candidates))

    def _load(
        self, variant: str, system: str, items: Sequence[str], final_bindings: list[str]
    ) -> _LoadedRecipe:
        """Loads a recipe's `items`, which are configs and bindings, and hashes what affects its training."""
        sweep = self._sweep
        gin_bindings = [*self._imports, *filter(_is_binding, items), *self._overrides, *final_bindings]
        try:
            configs = [_relative_to_sweep(self._file, item) for item in items if not _is_binding(item)]
            statements = read_statements(configs, gin_bindings)
            imported = [each.statement.format() for each in statements.imports]
            self.files.update(statements.files)
            configs.sort(key=functools.partial(_load_order, imports=imported))
            config = load_config(configs, gin_bindings)
        except UserError as error:
            raise UserError(f"{system}: {error}") from None
        bindings = read_statements(configs, gin_bindings).bindings
        bound = {self._digest_names.get(each.name, each.name): each.value for each in bindings}
        scoring_prefixes = (
            *_SCORING_SETTINGS,
            *(f"{metric.name}." for metric in references_in(config.evaluation)),
        )
        scoring_bindings = sorted(pair for pair in bound.items() if pair[0].startswith(scoring_prefixes))
        ignored = (
            _OPERATIONAL_SETTINGS
            if config.training.decode_examples
            else _OPERATIONAL_SETTINGS + scoring_prefixes
        )
        training_hash = _digest(
            self._fingerprint, sorted(pair for pair in bound.items() if not pair[0].startswith(ignored))
        )
        # The keyphrase model, whose variant is "", uses neither `init_from` nor the teacher.
        if variant and sweep.init_from:
            training_hash = _digest(training_hash, _identity(sweep.init_from))
        if variant and sweep.teacher and config.training.objective:
            training_hash = _digest(training_hash, "teacher", _identity(sweep.teacher))
        # The mesh is not hashed, so that a whole sweep can resume on another one. But recipes that differ
        # only in their mesh need separate runs, so each later one hashes how its mesh differs from the first.
        first_mesh = vars(self._meshes.setdefault(training_hash, config.mesh))
        if ablated := [pair for pair in vars(config.mesh).items() if pair not in first_mesh.items()]:
            training_hash = _digest(training_hash, ablated)
        return _LoadedRecipe(variant, system, config, training_hash, scoring_bindings)

    def _row(self, recipe: _LoadedRecipe, split: str, fraction: float = 1.0) -> Row:
        slug = re.sub(r"[^a-z0-9.]+", "-", recipe.system.lower()).strip("-.")[:60]
        slug += f"-seed{recipe.config.training.seed}"
        run = self._runs.setdefault(recipe.training_hash, f"{slug}-{recipe.training_hash}")
        scoring = self._scoring_key(split) if recipe.variant else None
        name = f"{slug}-{_digest(recipe.system, recipe.training_hash, recipe.scoring_bindings, scoring)}"
        if fraction < 1:
            name += f"-at{100 * fraction:.0f}"
        return Row(recipe.variant, recipe.system, recipe.config, run, name, split, fraction)

    def _scoring_key(self, split: str) -> tuple:
        """Returns the sweep's settings that affect a row's scores, to be hashed into its name."""
        sweep = self._sweep
        source = self.keyphrase_model.run if self.keyphrase_model else self._keyphrases_identity
        scoring: tuple = source, split, sweep.examples, sweep.k, sweep.limit_words, sweep.limit_bytes
        if sweep.least_words:
            scoring += (sweep.least_words,)
        return scoring if sweep.unicode else (*scoring, "ASCII tokens")

    @functools.cached_property
    def _keyphrases_identity(self) -> str:
        return _identity(self._sweep.keyphrases)


def _load_order(config: str, imports: Sequence[str]) -> int:
    """The sort key that loads the model's gin file first, then a file in sizes/, then the rest."""
    if any(binding.name == MODEL_SETTING for binding in read_statements([config], imports).bindings):
        return 0
    return 1 if config.startswith("sizes/") else 2


def _identity(location: str) -> str:
    """Returns a hash of the run or export at `location`, which changes if it is replaced or trained further.

    A `location` that is not a folder, such as the keyphrase source "tfidf" or "gold", is returned unchanged.
    """
    if location in ("tfidf", "gold") or not (folder := storage.path(location)).is_dir():
        return location
    files = [folder / name for name in (RUN_MANIFEST, EXPORT_MANIFEST, RUN_CONFIG)]
    if is_tensor2tensor_folder(location):
        files = sorted(folder.glob("*.index"))  # Tensor2Tensor's index files hold each tensor's checksum.
    saved = (folder / CHECKPOINTS).iterdir() if (folder / CHECKPOINTS).exists() else ()
    return _digest(
        [file.read_bytes() for file in files if file.exists()],
        sorted(checkpoint.name for checkpoint in saved),
    )


def _warn_of_duplicates(rows: Sequence[Row]) -> None:
    first_by_config: dict[str, str] = {}
    first_with_same_config = {
        row.system: first_by_config.setdefault(repr(to_bindings(row.config)), row.system) for row in rows
    }
    for system, first in first_with_same_config.items():
        if system != first:
            log.warning(
                "%s has the same settings as %s. Check whether a binding overrides them.", system, first
            )


def _is_binding(item: str) -> bool:
    return _is_import(item) or bool(re.match(r"\s*[\w.]+\s*=", item))


def _is_import(item: str) -> bool:
    return bool(re.match(r"\s*(import|from)\s", item))


def _relative_to_sweep(sweep_file: str, config: str) -> str:
    """Returns the path of `config` in the sweep file's folder if it is a gin file there, else `config`."""
    near = storage.path(sweep_file).parent / config
    return (
        str(near) if config.endswith(".gin") and not storage.is_remote(config) and near.exists() else config
    )


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]
