"""Reads a trained model into host memory, from a training run or an export."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from kh_jax import storage
from kh_jax.backbones.tokenizers import tokenizer_from_definition
from kh_jax.config.bindings import from_json
from kh_jax.config.resolve import special_tokens, vocabulary_of, with_language
from kh_jax.config.sections import Config
from kh_jax.decoding.settings import Decoding
from kh_jax.errors import UserError
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.models.interface import Execution
from kh_jax.models.parameters import AbstractModel, Weights
from kh_jax.storage import checksums, migrations
from kh_jax.storage.file_names import (
    CHECKER,
    EXPORT_MANIFEST,
    IDF,
    KEYPHRASE_MODEL,
    RUN_MANIFEST,
    TOKENIZER,
    TRAINED_ARTICLES,
)
from kh_jax.text.tokenizer import Tokenizer

WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class SavedModel:
    """A trained model with all that inference needs.

    `history` holds what the model card reports: `data` (what the run was trained on and started from),
    `step`, `validation_loss`, `averaged` (the number of checkpoints averaged, or None) and `evaluations`.
    `keyphrase_model` is a bundled model that predicts an article's keyphrases, and `checker` is the folder of
    a bundled entailment model. `location` is the folder that this model was read from.
    """

    config: Config
    tokenizer: Tokenizer
    idf: Idf
    weights: Weights
    history: dict[str, Any]
    keyphrase_model: "SavedModel | None"
    checker: str | None = None
    location: str | None = None

    def with_language(self, language: str | None) -> "SavedModel":
        if language is None:
            return self
        bundled = self.keyphrase_model and self.keyphrase_model.with_language(language)
        return replace(self, config=with_language(self.config, language), keyphrase_model=bundled)

    def checker_location(self, decoding: Decoding) -> str:
        """Returns where to load the entailment model that `decoding.checker` names: from this model's bundled
        copy if there is one, or else from `decoding.checker` itself."""
        return (
            self.checker
            if self.checker and decoding.checker == self.config.decoding.checker
            else decoding.checker
        )


def read_model(
    location: storage.PathLike,
    average: int | None = None,
    imports: Collection[str] = (),
    step: int | None = None,
) -> SavedModel:
    """Reads a run or an export.

    From a run it reads the best checkpoint, or the mean of the last `average` checkpoints, or the one at
    `step`. `imports` are the modules with custom code that the user has named.
    """
    folder = storage.path(location)
    if not folder.exists():
        raise UserError(f"There is no run or export at {folder}.")
    is_export = folder.is_dir() and (folder / EXPORT_MANIFEST).exists()
    if not is_export and not (folder.is_dir() and (folder / RUN_MANIFEST).exists()):
        raise UserError(
            f"{folder} is neither a run nor an export: it has no {RUN_MANIFEST} or {EXPORT_MANIFEST}."
        )
    if average is not None and step is not None:
        raise UserError("--average takes the last checkpoints, and --step one of them. Give only one.")
    if is_export and (average, step) != (None, None):
        flag = "--step" if average is None else "--average"
        raise UserError(f"{folder} is an export, which holds one set of weights. {flag} needs a run.")
    config, tokenizer, weights, history = (
        _read_export(folder, imports) if is_export else _read_run(folder, average, step, imports)
    )
    for name, weight in weights.items():
        if not np.isfinite(weight).all():
            raise UserError(
                f"The weights in {folder} are not finite: {name} holds NaN or infinity. "
                "Use another checkpoint."
            )
    bundled = folder / KEYPHRASE_MODEL
    idf = Idf.from_bytes((folder / IDF).read_bytes())
    return SavedModel(
        config,
        tokenizer,
        idf,
        weights,
        history,
        read_model(bundled, imports=imports) if bundled.exists() else None,
        str(folder / CHECKER) if (folder / CHECKER / "config.json").exists() else None,
        str(folder),
    )


def read_settings(location: storage.PathLike, imports: Collection[str] = ()) -> tuple[Config, Tokenizer]:
    """Returns the config and the tokenizer of a run or an export, without reading its weights."""
    from kh_jax.training.run_folder import read_run

    folder = storage.path(location)
    names = storage.names_in(folder)
    if EXPORT_MANIFEST in names:
        config = from_json(migrations.read_manifest(folder / EXPORT_MANIFEST, "export")["config"], imports)
        return config, tokenizer_from_definition(
            (folder / TOKENIZER).read_text("utf-8"), special_tokens(config)
        )
    if RUN_MANIFEST not in names:
        raise UserError(f"There is no run or export at {folder}.")
    run = read_run(folder, imports)
    return run.config, run.tokenizer


def _shapes(config: Config, tokenizer: Tokenizer) -> Weights:
    return AbstractModel(config.model, vocabulary_of(config, tokenizer), Execution()).shapes


def _read_export(folder: Any, imports: Collection[str]) -> tuple[Config, Tokenizer, Weights, dict[str, Any]]:
    """Reads an export. It holds only JSON and arrays, so reading it runs none of its author's code."""
    manifest = migrations.read_manifest(folder / EXPORT_MANIFEST, "export")
    checksums.verify(folder, skip=[TRAINED_ARTICLES])  # That file is verified when it is read.
    try:
        config, history = from_json(manifest["config"], imports), manifest["history"]
        file = folder / WEIGHTS
        weights = (
            safetensors.numpy.load(file.read_bytes())
            if storage.is_remote(file)
            else safetensors.numpy.load_file(file)
        )
    except (KeyError, safetensors.SafetensorError) as error:
        raise UserError(f"The export {folder} is damaged ({error}). Export it again.") from None
    tokenizer = tokenizer_from_definition((folder / TOKENIZER).read_text("utf-8"), special_tokens(config))
    if {name: x.shape for name, x in weights.items()} != {
        name: x.shape for name, x in _shapes(config, tokenizer).items()
    }:
        raise UserError(f"The weights in {folder} do not fit the config in its {EXPORT_MANIFEST}.")
    return config, tokenizer, weights, history


def _read_run(
    folder: Any, average: int | None, step: int | None, imports: Collection[str]
) -> tuple[Config, Tokenizer, Weights, dict[str, Any]]:
    # Imported here, so that serving an export loads neither gin nor Orbax.
    from kh_jax.training.run_folder import read_evaluations, read_run
    from kh_jax.training.stored_weights import read_weights

    run = read_run(folder, imports)
    weights, progress = read_weights(folder, run.config, _shapes(run.config, run.tokenizer), average, step)
    # Evaluations that differ only in --limit-words or --limit-bytes count as one, because the model card does
    # not show the scores of truncated headlines.
    evaluations: dict[tuple[Any, ...], Any] = {
        (scores["corpus"], scores["split"], scores["keyphrases"]): {
            name: value
            for name, value in scores.items()
            if name != "details"  # The details quote the user's articles.
        }
        for scores in read_evaluations(folder)
        if (scores["step"], scores["averaged"]) == (progress.step, average)
        # Only evaluations on held-out data are kept. "trained_on" counts the training articles that an
        # evaluation left out, and is None if the training articles were unknown. In that case the evaluation
        # must be on the run's own corpus, and the run must not have started from another model.
        and (
            scores["trained_on"] is not None
            or (scores["corpus"], None) == (run.data["corpus"], run.data["init_from"])
        )
    }
    history = {
        "data": run.data,
        "step": progress.step,
        "validation_loss": progress.best_loss,
        "averaged": average,
        "evaluations": list(evaluations.values()),
    }
    return run.config, run.tokenizer, weights, history
