"""Exports a model in kh_jax's own format: a small folder for inference, with a model card."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from kh_jax import storage
from kh_jax.backbones import hub
from kh_jax.config.bindings import to_json
from kh_jax.data.trained_articles import read_training_hashes
from kh_jax.export.local_paths import without_local_paths
from kh_jax.export.model_card import model_card
from kh_jax.inference.saved_model import WEIGHTS, SavedModel
from kh_jax.storage import checksums, migrations
from kh_jax.storage.file_names import (
    CHECKER,
    EXPORT_MANIFEST,
    IDF,
    KEYPHRASE_MODEL,
    TOKENIZER,
    TRAINED_ARTICLES,
)
from kh_jax.version import __version__


def write_export(saved: SavedModel, out: storage.PathLike) -> None:
    with storage.new_folder(out, EXPORT_MANIFEST) as folder:
        _write_files(saved, folder)


def _write_files(saved: SavedModel, folder: Path) -> None:
    """Writes the model's files, and the hashes of the articles that it was trained on.

    The checker, which is the entailment model that scores headlines against their articles, and the keyphrase
    model each go into a subfolder, if the model uses them.
    """
    checker, saved = saved.checker_location(saved.config.decoding), without_local_paths(saved)
    weights = {name: np.ascontiguousarray(weight) for name, weight in saved.weights.items()}
    (folder / WEIGHTS).write_bytes(safetensors.numpy.save(weights))
    (folder / TOKENIZER).write_text(saved.tokenizer.definition, "utf-8")
    (folder / IDF).write_bytes(saved.idf.to_bytes())
    (folder / TRAINED_ARTICLES).write_bytes(
        read_training_hashes(saved.location).tobytes() if saved.location else b""
    )
    (folder / "README.md").write_text(model_card(saved), "utf-8")
    manifest = {"format_version": migrations.FORMAT_VERSIONS["export"], "kh_jax": __version__}
    storage.write_json(
        folder / EXPORT_MANIFEST, manifest | {"config": to_json(saved.config), "history": saved.history}
    )
    # The model card has no checksum, so that the user can edit it.
    checksums.write(folder, (WEIGHTS, TOKENIZER, IDF, TRAINED_ARTICLES, EXPORT_MANIFEST))
    if saved.config.decoding.check:
        hub.copy_model(checker, folder / CHECKER)
    if saved.keyphrase_model:
        (folder / KEYPHRASE_MODEL).mkdir()
        _write_files(saved.keyphrase_model, folder / KEYPHRASE_MODEL)
