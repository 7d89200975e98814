"""An export's README: how to use the model, what it was trained on, and how it scored."""

import re

from kh_jax.inference.saved_model import SavedModel
from kh_jax.models.custom_code import modules_of
from kh_jax.storage.file_names import CHECKER, KEYPHRASE_MODEL
from kh_jax.text.escaping import for_markdown


def model_card(saved: SavedModel, external_usage: list[str] | None = None) -> str:
    """Returns the card as Markdown.

    `external_usage` holds the lines that explain how to run an export that is not in kh_jax's own format.
    """
    config, history = saved.config, saved.history
    data, backbone = history["data"], config.backbone
    writes_headlines = config.features.target == "headline"
    loss = history["validation_loss"]
    training = config.training
    batch = f"{training.batch_tokens} tokens" if training.batch_tokens else f"{training.batch_size} examples"
    # The revision is the commit hash of the backbone on the Hugging Face Hub.
    pretrained = " at ".join(filter(None, (backbone.name if backbone else "", data["revision"])))
    facts = {
        "Model": type(config.model).__name__,
        "Started from": data["init_from"]
        or (pretrained if backbone and backbone.pretrained else "random weights"),
        "Weights": f"{sum(weight.size for weight in saved.weights.values()):,}",
        "Corpus": data["corpus"] or f"the Task {data['task']}",
        "Training examples": f"{data['examples']:,}",
        "Training keyphrases": data["keyphrase_source"] or "the Task's",
        "Steps": f"{history['step']:,} of {batch}",
        "Validation loss": "not measured" if loss is None else f"{loss:.3f}",
        "Reads": f"up to {config.features.source_length} tokens",
    }
    if training.objective:
        facts["Objective"] = training.objective.name
    if config.denoising.enabled:
        facts["Pretraining task"] = f"denoising ({config.denoising.method}), with no headlines"
    if data["teacher"]:
        facts["Teacher"] = data["teacher"]
    if config.lora.rank:
        facts["LoRA"] = f"rank {config.lora.rank}, merged into the weights"
    if history["averaged"]:
        facts["Averaged"] = f"the last {history['averaged']} checkpoints"
    if writes_headlines and not external_usage:
        facts["Finds keyphrases with"] = (
            f"the model in {KEYPHRASE_MODEL}/" if saved.keyphrase_model else "TF-IDF"
        )
    if config.decoding.check and not external_usage:
        facts["Checks headlines with"] = f"{config.decoding.checker}, in {CHECKER}/"
    usage = (
        "kh-jax generate THIS_FOLDER articles.csv"
        if writes_headlines
        else "kh-jax keyphrases articles.csv --run THIS_FOLDER"
    )
    usage += "".join(f" --import {module}" for module in modules_of((config.model, config.custom_model)))
    lines = [
        f"# A {'headline' if writes_headlines else 'keyphrase'} model trained with kh_jax",
        "",
        *(external_usage or [f"    {usage}"]),
        "",
        "| | |",
        "|---|---|",
        *(f"| {name} | {for_markdown(str(value))} |" for name, value in facts.items()),
        "",
        "## Scores",
        "",
    ]
    for scores in history["evaluations"]:
        shown = [name for name in scores if re.fullmatch(r"(rouge.|em|recall)@\d+|unsupported", name)]
        lines += [
            f"{scores['articles']} {scores['split']} articles of {for_markdown(scores['corpus'])}; "
            f"keyphrases: {scores['keyphrases']}.",
            *([scores["warning"]] if "warning" in scores else []),
            "",
            f"| {' | '.join(shown)} |",
            "|---" * len(shown) + "|",
            f"| {' | '.join(f'{scores[name]:.1f}' for name in shown)} |",
            "",
        ]
    if not history["evaluations"]:
        lines += ["None. Run `kh-jax evaluate` on the run before exporting it, and they appear here.", ""]
    elif writes_headlines:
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
