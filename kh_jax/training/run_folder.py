"""A run's folder: what describes the run, and what a resume may change."""

import contextlib
import hashlib
import importlib.metadata
import json
import logging
import platform
import subprocess
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kh_jax import checksums, storage
from kh_jax.backbones import hub
from kh_jax.config.bindings import override, to_bindings
from kh_jax.config.gin_files import read_statements, read_stored_config, to_gin
from kh_jax.config.resolve import special_tokens
from kh_jax.config.sections import Config
from kh_jax.errors import PassingFault, UserError
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.own_code import NotNamed, modules_of
from kh_jax.stored import CHECKER, EVALUATIONS, IDF, RUN_CONFIG, RUN_MANIFEST, TOKENIZER
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.version import __version__

FORMAT_VERSION = 1
LOCK = ".lock"
_FREE_ON_RESUME = (
    "Mesh.",
    "Training.log_every",
    "Training.save_every",
    "Training.save_minutes",
    "Training.validate_every",
    "Training.keep_checkpoints",
    "Training.wandb_project",
)
_OF_RECIPES = ("Features.", "Decoding.")
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "numpy")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """`data` says what the run trains on."""

    config: Config
    tokenizer: Tokenizer
    data: dict[str, Any]


def is_run(location: storage.PathLike) -> bool:
    return RUN_MANIFEST in storage.names_in(location)


def check_is_free(location: storage.PathLike) -> None:
    """A new run takes an empty folder, or one that holds only what a killed start left behind."""
    folder = storage.path(location)
    names = storage.names_in(folder)
    if folder.is_file() or (LOCK not in names and any(not name.startswith(LOCK) for name in names)):
        raise UserError(f"{folder} already exists and is not a run. Choose another --out, or remove it.")


def read_run(location: storage.PathLike, imports: Collection[str] = ()) -> Run:
    """`imports` are the modules that the user has named."""
    folder = storage.path(location)
    manifest = storage.read_manifest(folder / RUN_MANIFEST, "run", FORMAT_VERSION)
    checksums.verify(folder)
    config = read_stored_config(str(folder / RUN_CONFIG), imports)
    return Run(config, Tokenizer((folder / TOKENIZER).read_text(), special_tokens(config)), manifest["data"])


def read_to_resume(location: storage.PathLike, config: Config) -> Run:
    try:
        return read_run(location, modules_of(config))
    except NotNamed:
        raise UserError(
            f"{storage.path(location)} cannot resume with other settings: Config.model was from a module "
            f"that this config does not use. Train with its own {RUN_CONFIG}, or choose another --out."
        ) from None


def read_evaluations(location: storage.PathLike) -> list[dict[str, Any]]:
    """The scores that `evaluate` stored."""
    folder, found = storage.path(location) / EVALUATIONS, []
    for file in sorted(folder.glob("*.json")) if folder.exists() else []:
        try:
            scores = json.loads(file.read_bytes())
        except ValueError:
            scores = None
        if isinstance(scores, dict) and scores.keys() >= {"corpus", "split", "step", "keyphrases"}:
            found.append(scores)
        else:
            log.warning("%s is damaged, and is left out. Run `kh-jax evaluate` again.", file)
    return found


def write_evaluation(
    location: storage.PathLike, fingerprint: str, scores: dict[str, Any], ending: str = ""
) -> None:
    """For reports and the model card. A run that cannot be written to is evaluated all the same."""
    folder = storage.path(location) / EVALUATIONS
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
        storage.write_json(
            folder / f"{fingerprint[:12]}-{scores['split']}-{scores['keyphrases']}{ending}.json", scores
        )


def write_run(location: storage.PathLike, run: Run, idf: Idf) -> None:
    folder = storage.path(location)
    write_config(folder, run.config)
    storage.write_text(folder / TOKENIZER, run.tokenizer.definition)
    storage.write_bytes(folder / IDF, idf.to_bytes())
    manifest = {"format_version": FORMAT_VERSION, "data": run.data, "versions": _versions()}
    text = json.dumps(manifest, indent=2, ensure_ascii=False) + "\n"
    # The manifest comes last, since it is what makes the folder a run.
    checksums.write(folder, (TOKENIZER, IDF), {RUN_MANIFEST: hashlib.sha256(text.encode()).hexdigest()})
    storage.write_text(folder / RUN_MANIFEST, text)


def write_config(location: storage.PathLike, config: Config, stored: Config | None = None) -> None:
    """A run that resumes does not come to list the settings that it is older than."""
    left_out = _unlisted(location, stored) if stored else set()
    lines = to_gin(config).splitlines(keepends=True)
    storage.write_text(
        storage.path(location) / RUN_CONFIG,
        "".join(line for line in lines if line.partition(" =")[0] not in left_out),
    )


def _unlisted(location: storage.PathLike, stored: Config) -> set[str]:
    listed = {
        each.name for each in read_statements([str(storage.path(location) / RUN_CONFIG)], [], ()).bindings
    }
    return {name for name in to_bindings(stored) if name.startswith(_OF_RECIPES)} - listed


def copy_checker(location: storage.PathLike, name: str) -> None:
    """So that the run alone is enough to generate. Training itself does not need it."""
    if not (storage.path(location) / CHECKER / "config.json").exists():
        try:
            hub.copy_model(name, storage.path(location) / CHECKER)
        except (UserError, PassingFault) as error:
            log.warning("The run has no copy of its checker, so `generate` will fetch it. %s", error)


def without_newer_settings(location: storage.PathLike, stored: Run, config: Config) -> Config:
    """A recipe may now bind settings that the run's release did not have. The run goes on as it began."""
    before, now = to_bindings(stored.config), to_bindings(config)
    newer = {
        name: before[name] for name in sorted(_unlisted(location, stored.config)) if now[name] != before[name]
    }
    # runs/headlines had a copy head until it came to bind this.
    if (
        "Decoding.stop_early" in newer
        and before.get("Transformer.copy")
        and not now.get("Transformer.copy", True)
    ):
        newer["Transformer.copy"] = True
    if newer:
        log.warning("This run is older than %s, and goes on without.", ", ".join(newer))
    return override(config, newer) if newer else config


def check_resume(location: storage.PathLike, stored: Run, config: Config, data: dict[str, Any]) -> None:
    before, now = to_bindings(stored.config), to_bindings(config)
    changed = {
        name: f"{name} was {before.get(name)!r} and is now {now.get(name)!r}"
        for name in before | now
        if before.get(name) != now.get(name) and not name.startswith(_FREE_ON_RESUME)
    }
    longer = changed.pop("Training.steps", None)
    if "Config.model" in changed:
        changed = {"Config.model": changed["Config.model"]}
    if stored.data["fingerprint"] != data["fingerprint"]:
        changed["corpus"] = f"the corpus has other records than {stored.data['corpus']} had"
    if stored.data["task"] != data["task"]:
        changed["task"] = f"the Task was {stored.data['task']!r} and is now {data['task']!r}"
    if data.get("init_from") and data["init_from"] != stored.data.get("init_from"):
        began = stored.data.get("init_from") or "no other run"
        changed["init_from"] = f"it started from {began}, and --init-from is now {data['init_from']}"
    if changed:
        raise UserError(
            f"{storage.path(location)} cannot resume with other settings: {'; '.join(changed.values())}. "
            f"Train with its own {RUN_CONFIG}, or choose another --out."
        )
    if longer:
        log.warning("%s, which changes the learning rate of the steps that remain.", longer)


def check_task_data(location: storage.PathLike, stored: Run, data: dict[str, Any]) -> None:
    """A Task's data is known only once it has been read. The first runs stored only its size."""
    key = "task_fingerprint" if "task_fingerprint" in stored.data else "examples"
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
        try:
            describe = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12"]
            versions["commit"] = subprocess.run(describe, capture_output=True, text=True).stdout.strip()
        except OSError:
            pass
    return versions | {name: importlib.metadata.version(name) for name in _LIBRARIES}
