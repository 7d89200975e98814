"""Reads the folder that `t2t-trainer` writes: its hyperparameters, flags, vocabulary and latest
checkpoint."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kh_jax.devices import task_process
from kh_jax.errors import UserError

HPARAMS = "hparams.json"
# What makes the model one that kh_jax has. A set of hyperparameters with another value is refused.
_ARCHITECTURE = {
    "shared_embedding_and_softmax_weights": True,
    "multiply_embedding_mode": "sqrt_depth",
    "pos": "timing",
    "norm_type": "layer",
    "ffn_layer": "dense_relu_dense",
    "self_attention_type": "dot_product",
    "attention_key_channels": 0,
    "attention_value_channels": 0,
    "attention_variables_3d": False,
    "causal_decoder_self_attention": True,
    "unidirectional_encoder": False,
    "proximity_bias": False,
    "prepend_mode": "none",
    "hard_attention_k": 0,
    "num_area_layers": 0,
    "weight_dtype": "float32",
}
# The steps before and after a sub-layer: "n" is the norm, "d" dropout and "a" the residual.
NORM_FIRST, NORM_AFTER = ("n", "da"), ("none", "dan")
_TARGET_SPACE = "transformer/body/target_space_embedding/kernel"
_MOMENTS = ("Adam", "Adam_1")

Tensors = dict[str, np.ndarray]


def is_training_folder(name: str) -> bool:
    """A Hugging Face model may have a file of the same name, beside its `config.json`."""
    folder = Path(name).expanduser()
    return bool(name) and os.path.isfile(folder / HPARAMS) and not (folder / "config.json").exists()


def read_flags(name: str) -> dict[str, str]:
    """Those that `t2t-trainer` was started with, as text."""
    file = Path(name).expanduser() / "flags_t2t.txt"
    return dict(re.findall(r"^--(\w+)=(.*)$", file.read_text("utf-8"), re.MULTILINE)) if file.exists() else {}


def sequences(hparams: dict[str, Any]) -> tuple[str, str]:
    return hparams.get("layer_preprocess_sequence") or "none", hparams.get("layer_postprocess_sequence", "")


def refuse_other_values(name: str, hparams: dict[str, Any], supported: dict[str, Any]) -> None:
    if faults := [
        f"{key}={hparams[key]!r} (only {value!r} is)"
        for key, value in supported.items()
        if hparams.get(key, value) != value
    ]:
        raise UserError(
            f"{_described(name)} has hyperparameters that are not supported: {', '.join(faults)}."
        )


def _described(name: str) -> str:
    hparams_set = read_flags(name).get("hparams_set")
    return f"{name}, of the set {hparams_set}," if hparams_set else name


def read_hparams(name: str) -> dict[str, Any]:
    """Those of a model that kh_jax can build."""
    file = Path(name).expanduser() / HPARAMS
    try:
        hparams = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged: {error}.") from None
    if (model := read_flags(name).get("model", "transformer")) != "transformer":
        raise UserError(f"{name} holds the Tensor2Tensor model {model!r}. Only 'transformer' is supported.")
    for key in sorted({"hidden_size", "filter_size", "num_heads", "num_hidden_layers"} - hparams.keys()):
        raise UserError(f"{file} lacks {key}, so it is not that of a Tensor2Tensor 'transformer'.")
    before, after = NORM_AFTER if sequences(hparams) == NORM_AFTER else NORM_FIRST
    hparams["layer_preprocess_sequence"] = sequences(hparams)[0]
    norms = {"layer_preprocess_sequence": before, "layer_postprocess_sequence": after}
    refuse_other_values(name, hparams, _ARCHITECTURE | norms)
    return hparams


def read_subwords(name: str) -> list[str]:
    """From the one `vocab.*` file in the folder, or else in the data folder that it was trained from."""
    folder, flags = Path(name).expanduser(), read_flags(name)
    files = sorted(folder.glob("vocab.*"))
    if not files and flags.get("data_dir"):
        files = sorted(Path(flags["data_dir"]).expanduser().glob(f"vocab.{flags.get('problem')}.*.subwords"))
    if len(files) != 1:
        raise UserError(
            f"{name} needs one subword vocabulary, and has {len(files)}. Copy the problem's file, named like "
            "vocab.PROBLEM.32768.subwords, into it from Tensor2Tensor's data folder."
        )
    # A subword may hold any character but a line feed.
    lines = [line.rstrip() for line in files[0].read_bytes().decode(errors="replace").rstrip().split("\n")]
    subwords = [line[1:-1] if line[:1] in "'\"" and line.endswith(line[:1]) else line for line in lines]
    if subwords[:2] != ["<pad>_", "<EOS>_"]:
        raise UserError(f"{files[0]} is no subword vocabulary, which begins with '<pad>_' and '<EOS>_'.")
    return subwords


def _latest(name: str) -> str:
    """Found by its files, since the `checkpoint` file has the paths of the machine that trained it."""
    steps = {
        int(found[1]): str(file.with_suffix(""))
        for file in Path(name).expanduser().glob("*.index")
        if (found := re.fullmatch(r"model\.ckpt-(\d+)", file.stem))
    }
    if not steps:
        raise UserError(f"{name} has no checkpoint: there is no file named like model.ckpt-1000.index.")
    return steps[max(steps)]


class Checkpoint(NamedTuple):
    """`weights` and each of Adam's two `moments` have Tensor2Tensor's names. The word table's shards are
    joined as "words", and "target_space" is the one row of that table which training used."""

    step: int
    weights: Tensors
    moments: tuple[Tensors, Tensors] | None


def read_checkpoint(name: str, with_moments: bool = False) -> Checkpoint:
    slots = "training/.*" if with_moments else f"training/{_TARGET_SPACE}/.*"
    stored = task_process.call(
        "checkpoints.read", name, None, _latest(name), f"global_step|transformer/.*|{slots}"
    )
    # Only the row of the problem's target space has ever had a gradient. Text problems use the first.
    squares = stored.get(f"training/{_TARGET_SPACE}/{_MOMENTS[1]}", np.zeros((1, 1)))
    row = int(squares.sum(axis=1).argmax())

    def named(prefix: str = "", suffix: str = "") -> Tensors:
        found: Tensors = {}
        shards: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        for key, tensor in stored.items():
            if not (match := re.fullmatch(f"{prefix}(transformer/.*){suffix}", key)):
                continue
            if shard := re.fullmatch(r"(transformer/symbol_modality.*)/weights_(\d+)", match[1]):
                shards[shard[1]][int(shard[2])] = tensor
            elif match[1] == _TARGET_SPACE:
                found["target_space"] = tensor[row]
            else:
                found[match[1].removeprefix("transformer/body/")] = tensor
        if len(shards) > 1:
            raise UserError(f"{name} has a word table for each side. Only one shared table is supported.")
        for table in shards.values():
            found["words"] = np.concatenate([table[number] for number in sorted(table)])
        return found

    first, second = (named("training/", f"/{slot}") for slot in _MOMENTS)
    return Checkpoint(
        int(stored.get("global_step", 0)), named(), (first, second) if "words" in first else None
    )
