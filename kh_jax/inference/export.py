"""Writes a model as a small folder for inference, with a model card."""

import re
from pathlib import Path

import numpy as np
import safetensors.numpy

from kh_jax import storage
from kh_jax.backbones import hub
from kh_jax.config.bindings import to_json
from kh_jax.escaping import for_markdown
from kh_jax.inference.saved_model import EXPORT_FORMAT_VERSION, WEIGHTS, SavedModel
from kh_jax.own_code import modules_of
from kh_jax.stored import CHECKER, EXPORT_MANIFEST, IDF, KEYPHRASE_MODEL, TOKENIZER
from kh_jax.version import __version__


def write_export(saved: SavedModel, out: storage.PathLike) -> None:
    with storage.new_folder(out, EXPORT_MANIFEST) as folder:
        _write_files(saved, folder)


def _write_files(saved: SavedModel, folder: Path) -> None:
    weights = {name: np.ascontiguousarray(weight) for name, weight in saved.weights.items()}
    (folder / WEIGHTS).write_bytes(safetensors.numpy.save(weights))
    (folder / TOKENIZER).write_text(saved.tokenizer.definition, "utf-8")
    (folder / IDF).write_bytes(saved.idf.to_bytes())
    (folder / "README.md").write_text(model_card(saved), "utf-8")
    manifest = {"format_version": EXPORT_FORMAT_VERSION, "kh_jax": __version__}
    storage.write_json(
        folder / EXPORT_MANIFEST, manifest | {"config": to_json(saved.config), "history": saved.history}
    )
    if saved.config.decoding.check:
        hub.copy_model(saved.checker_place(saved.config.decoding), folder / CHECKER)
    if saved.keyphrase_model:
        (folder / KEYPHRASE_MODEL).mkdir()
        _write_files(saved.keyphrase_model, folder / KEYPHRASE_MODEL)


def model_card(saved: SavedModel) -> str:
    config, history = saved.config, saved.history
    data, backbone = history["data"], config.backbone
    headlines = config.features.target == "headline"
    loss = history["validation_loss"]
    training = config.training
    batch = f"{training.batch_tokens} tokens" if training.batch_tokens else f"{training.batch_size} examples"
    pretrained = " at ".join(filter(None, (backbone.name if backbone else "", data.get("revision"))))
    facts = {
        "Model": type(config.model).__name__,
        "Started from": data.get("init_from")
        or (pretrained if backbone and backbone.pretrained else "random weights"),
        "Weights": f"{sum(weight.size for weight in saved.weights.values()):,}",
        "Corpus": data["corpus"] or f"the Task {data['task']}",
        "Training examples": f"{data['examples']:,}",
        "Training keyphrases": data["keyphrase_source"] or "the Task's",
        "Steps": f"{history['step']:,} of {batch}",
        "Validation loss": "not measured" if loss is None else f"{loss:.3f}",
        "Reads": f"up to {config.features.source_length} tokens",
    }
    if history.get("averaged"):
        facts["Averaged"] = f"the last {history['averaged']} checkpoints"
    if headlines:
        facts["Finds keyphrases with"] = (
            f"the model in {KEYPHRASE_MODEL}/" if saved.keyphrase_model else "TF-IDF"
        )
    if config.decoding.check:
        facts["Checks headlines with"] = f"{config.decoding.checker}, in {CHECKER}/"
    usage = (
        "kh-jax generate THIS_FOLDER articles.csv"
        if headlines
        else "kh-jax keyphrases articles.csv --run THIS_FOLDER"
    )
    usage += "".join(f" --import {module}" for module in modules_of((config.model, config.own_model)))
    lines = [
        f"# A {'headline' if headlines else 'keyphrase'} model trained with kh_jax",
        "",
        f"    {usage}",
        "",
    ]
    lines += [
        "| | |",
        "|---|---|",
        *(f"| {name} | {for_markdown(str(value))} |" for name, value in facts.items()),
    ]
    lines += ["", "## Scores", ""]
    for scores in history["evaluations"]:
        shown = [name for name in scores if re.fullmatch(r"(rouge.|em|recall)@\d+|unsupported", name)]
        lines += [
            f"{scores['articles']} {scores['split']} articles of {for_markdown(scores['corpus'])}; "
            f"keyphrases: {scores['keyphrases']}."
        ]
        lines += [scores["warning"]] if "warning" in scores else []
        lines += ["", f"| {' | '.join(shown)} |", "|---" * len(shown) + "|"]
        lines += [f"| {' | '.join(f'{scores[name]:.1f}' for name in shown)} |", ""]
    if not history["evaluations"]:
        lines += ["None. Run `kh-jax evaluate` on the run before exporting it, and they appear here.", ""]
    elif headlines:
        lines += [
            "`rouge1@K` is the stemmed F1 of the best of K headlines. `unsupported` is the percentage of "
            "headlines with a number or a name that the article lacks.",
            "",
        ]
    lines += [
        "## Limits",
        "",
        "The model knows the kind of news that it was trained on. It can misstate who did what, even with "
        "every name and number from the article, so read what it writes before publishing. The licences of "
        "the data and of the model it started from apply to it.",
    ]
    return "\n".join(lines) + "\n"
