"""Reads and writes the files that describe a run, and checks which settings a resumed run may change.

The files are the manifest, config, tokenizer, IDF table, hashes of training articles and stored evaluations.
"""

import contextlib
import importlib.metadata
import json
import logging
import platform
import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kh_jax import storage
from kh_jax.backbones import hub
from kh_jax.backbones.tokenizers import tokenizer_from_definition
from kh_jax.config.bindings import override, to_bindings
from kh_jax.config.gin_files import read_stored_config, to_gin
from kh_jax.config.resolve import special_tokens
from kh_jax.config.sections import Config
from kh_jax.errors import TransientError, UserError
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.models.custom_code import ImportNotAllowed, modules_of
from kh_jax.storage import checksums, locks, migrations
from kh_jax.storage.file_names import (
    CHECKER,
    EVALUATIONS,
    IDF,
    RUN_CONFIG,
    RUN_MANIFEST,
    TOKENIZER,
    TRAINED_ARTICLES,
)
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.version import __version__

_CHANGEABLE_ON_RESUME = (
    "Mesh.",
    "Training.log_every",
    "Training.save_every",
    "Training.save_minutes",
    "Training.validate_every",
    "Training.keep_checkpoints",
    "Training.wandb_project",
)
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "numpy")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """The description of a run. `data` records the corpus, Task and models that the run trains from.
    `teacher_config` is its teacher's config, as JSON."""

    config: Config
    tokenizer: Tokenizer
    data: dict[str, Any]
    teacher_config: dict[str, Any] | None = None


def is_run(location: storage.PathLike) -> bool:
    return RUN_MANIFEST in storage.names_in(location)


def check_is_free(location: storage.PathLike) -> None:
    """Raises unless a new run may use this folder. It must be missing or empty, or hold only what an
    interrupted start left behind. A lock file in the folder is the sign of such a start."""
    folder = storage.path(location)
    names = storage.names_in(folder)
    if folder.is_file() or (
        locks.LOCK not in names and any(not name.startswith(locks.LOCK) for name in names)
    ):
        raise UserError(f"{folder} already exists and is not a run. Choose another --out, or remove it.")


def read_run(location: storage.PathLike, imports: Collection[str] = ()) -> Run:
    """Reads a run's description. `imports` are the user's modules that its config is allowed to import."""
    folder = storage.path(location)
    manifest = migrations.read_manifest(folder / RUN_MANIFEST, "run")
    checksums.verify(folder, skip=[TRAINED_ARTICLES])  # That one is checked when it is read.
    config = read_stored_config(str(folder / RUN_CONFIG), imports)
    tokenizer = tokenizer_from_definition((folder / TOKENIZER).read_text(), special_tokens(config))
    return Run(config, tokenizer, manifest["data"], manifest["teacher_config"])


def read_to_resume(location: storage.PathLike, config: Config) -> Run:
    """Reads a run's description, allowing its config to import only the modules that `config` uses."""
    try:
        return read_run(location, modules_of(config))
    except ImportNotAllowed:
        raise UserError(
            f"{storage.path(location)} cannot resume with other settings: Config.model was from a module "
            f"that this config does not use. Train with its own {RUN_CONFIG}, or choose another --out."
        ) from None


def read_evaluations(location: storage.PathLike) -> list[dict[str, Any]]:
    """Returns the scores that `kh-jax evaluate` stored in the run. Damaged files are skipped with a
    warning."""
    folder, evaluations = storage.path(location) / EVALUATIONS, []
    for file in sorted(folder.glob("*.json")) if folder.exists() else []:
        try:
            scores = json.loads(file.read_bytes())
        except ValueError:
            scores = None
        if isinstance(scores, dict) and scores.keys() >= {"corpus", "split", "step", "keyphrases"}:
            evaluations.append(migrations.evaluation(scores))
        else:
            log.warning("%s is damaged, and is left out. Run `kh-jax evaluate` again.", file)
    return evaluations


def write_evaluation(
    location: storage.PathLike, fingerprint: str, scores: dict[str, Any], suffix: str = ""
) -> None:
    """Stores scores in the run, for reports and the model card. Write errors are ignored, so that a read-only
    run can still be evaluated."""
    folder = storage.path(location) / EVALUATIONS
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
        storage.write_json(
            folder / f"{fingerprint[:12]}-{scores['split']}-{scores['keyphrases']}{suffix}.json", scores
        )


def create_run(location: storage.PathLike, run: Run, idf: Idf, trained_articles: np.ndarray) -> None:
    """Writes the files that describe a new run. `trained_articles` holds the hashes of its training
    articles."""
    folder, backbone = storage.path(location), run.config.backbone
    data = run.data | {"revision": backbone and hub.revision(backbone.name)}
    storage.write_text(folder / RUN_CONFIG, to_gin(run.config))
    storage.write_text(folder / TOKENIZER, run.tokenizer.definition)
    storage.write_bytes(folder / IDF, idf.to_bytes())
    storage.write_bytes(folder / TRAINED_ARTICLES, trained_articles.tobytes())
    _write_manifest(folder, {"data": data, "teacher_config": run.teacher_config, "versions": _versions()})
    if run.config.decoding.check:
        _copy_checker(folder, run.config.decoding.checker)


def update_run(location: storage.PathLike, run: Run, trained_articles: np.ndarray) -> None:
    """Records the config that a run resumes with, and upgrades the run to the current format version."""
    folder = storage.path(location)
    manifest = migrations.read_manifest(folder / RUN_MANIFEST, "run")
    storage.write_text(folder / RUN_CONFIG, to_gin(run.config))
    if manifest["format_version"] != migrations.FORMAT_VERSIONS["run"]:
        storage.write_bytes(folder / TRAINED_ARTICLES, trained_articles.tobytes())
        _write_manifest(folder, manifest)


def _write_manifest(folder: Any, manifest: dict[str, Any]) -> None:
    """Writes the manifest and the checksums. The manifest has no checksum while it is being replaced, so that
    the run can still be opened if the process is killed in between."""
    checksums.write(folder, (TOKENIZER, IDF, TRAINED_ARTICLES))
    storage.write_json(
        folder / RUN_MANIFEST, manifest | {"format_version": migrations.FORMAT_VERSIONS["run"]}
    )
    checksums.write(folder, [RUN_MANIFEST], checksums.read(folder))


def _copy_checker(location: storage.PathLike, name: str) -> None:
    """Copies the checker, the entailment model that checks headlines, into the run, so that generating needs
    nothing but the run. Training does not need the checker, so a failure is only a warning."""
    if not (storage.path(location) / CHECKER / "config.json").exists():
        try:
            hub.copy_model(name, storage.path(location) / CHECKER)
        except (UserError, TransientError) as error:
            log.warning("The run has no copy of its checker, so `generate` will fetch it. %s", error)


def with_changeable_settings(stored: Config, config: Config) -> Config:
    """Returns a run's `stored` config, with the values of `config` for the settings that a resume may
    change."""
    return override(
        stored, {name: x for name, x in to_bindings(config).items() if name.startswith(_CHANGEABLE_ON_RESUME)}
    )


def check_resume(location: storage.PathLike, stored: Run, config: Config, data: dict[str, Any]) -> None:
    """Raises if `config` or `data` differ from the stored run in a way that a resume does not allow."""
    before, now = to_bindings(stored.config), to_bindings(config)
    changed = {
        name: f"{name} was {before.get(name)!r} and is now {now.get(name)!r}"
        for name in before | now
        if before.get(name) != now.get(name) and not name.startswith(_CHANGEABLE_ON_RESUME)
    }
    steps_change = changed.pop("Training.steps", None)
    if "Config.model" in changed:
        changed = {"Config.model": changed["Config.model"]}
    if stored.data["fingerprint"] != data["fingerprint"]:
        changed["corpus"] = f"the corpus has other records than {stored.data['corpus']} had"
    if stored.data["task"] != data["task"]:
        changed["task"] = f"the Task was {stored.data['task']!r} and is now {data['task']!r}"
    if data["teacher"] and data["teacher"] != stored.data["teacher"]:
        changed["teacher"] = (
            f"its teacher was {stored.data['teacher']}, and --teacher is now {data['teacher']}"
        )
    if data["init_from"] and data["init_from"] != stored.data["init_from"]:
        origin = stored.data["init_from"] or "no other run"
        changed["init_from"] = f"it started from {origin}, and --init-from is now {data['init_from']}"
    if changed:
        raise UserError(
            f"{storage.path(location)} cannot resume with other settings: {'; '.join(changed.values())}. "
            f"Train with its own {RUN_CONFIG}, or choose another --out."
        )
    if steps_change:
        log.warning("%s, which changes the learning rate of the steps that remain.", steps_change)


def check_task_data(location: storage.PathLike, stored: Run, data: dict[str, Any]) -> None:
    """Raises if a resumed run's Task now has other examples or rates. This is separate from `check_resume`
    because it is known only once the Task has been read."""
    key = "task_fingerprint" if stored.data["task_fingerprint"] else "examples"
    if data["task_fingerprint"] and stored.data[key] != data[key]:
        raise UserError(
            f"{storage.path(location)} cannot resume: the Task {data['task']!r} has other examples or rates "
            f"than when the run began ({stored.data['examples']:,} training examples then, and "
            f"{data['examples']:,} now). Restore the data, or start a new run from this one with --init-from."
        )


def _versions() -> dict[str, str]:
    versions = {"kh_jax": __version__, "python": platform.python_version()}
    checkout = Path(__file__).parents[2]
    if (checkout / ".git").exists():
        with contextlib.suppress(OSError):
            describe = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12"]
            versions["commit"] = subprocess.run(describe, capture_output=True, text=True).stdout.strip()
    return versions | {name: importlib.metadata.version(name) for name in _LIBRARIES}
