"""Reads a `t2t-trainer` output folder: its hyperparameters, flags, vocabulary and latest checkpoint.

Throughout, `name` is the folder's path, as it is given in `Backbone.name` or `--init-from`. A "problem" is
Tensor2Tensor's counterpart of a seqio Task.
"""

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
# The hyperparameter values of the architecture that kh_jax implements. Any other value is rejected.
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
# Tensor2Tensor's (preprocess, postprocess) sequences around a sub-layer: "n" is the norm, "d" is dropout, and
# "a" adds the residual.
NORM_FIRST, NORM_AFTER = ("n", "da"), ("none", "dan")
_TARGET_SPACE = "transformer/body/target_space_embedding/kernel"
_MOMENTS = ("Adam", "Adam_1")

Tensors = dict[str, np.ndarray]


def is_tensor2tensor_folder(name: str) -> bool:
    """Whether `name` is a Tensor2Tensor training folder.

    A Hugging Face model may have an `hparams.json` too, so a folder with a `config.json` does not count.
    """
    folder = Path(name).expanduser()
    return bool(name) and os.path.isfile(folder / HPARAMS) and not (folder / "config.json").exists()


def read_flags(name: str) -> dict[str, str]:
    """Returns the flags that `t2t-trainer` was started with, as strings."""
    file = Path(name).expanduser() / "flags_t2t.txt"
    return dict(re.findall(r"^--(\w+)=(.*)$", file.read_text("utf-8"), re.MULTILINE)) if file.exists() else {}


def require_supported_values(name: str, hparams: dict[str, Any], supported: dict[str, Any]) -> None:
    """Raises a `UserError` if any hyperparameter differs from its value in `supported`."""
    if unsupported := [
        f"{key}={hparams[key]!r} (only {value!r} is)"
        for key, value in supported.items()
        if hparams.get(key, value) != value
    ]:
        raise UserError(
            f"{_describe_folder(name)} has hyperparameters that are not supported: {', '.join(unsupported)}."
        )


def _describe_folder(name: str) -> str:
    hparams_set = read_flags(name).get("hparams_set")
    return f"{name}, of the set {hparams_set}," if hparams_set else name


def read_hparams(name: str) -> dict[str, Any]:
    """Returns the folder's hyperparameters, after checking that kh_jax can build that model."""
    file = Path(name).expanduser() / HPARAMS
    try:
        hparams = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is damaged: {error}.") from None
    if (model := read_flags(name).get("model", "transformer")) != "transformer":
        raise UserError(f"{name} holds the Tensor2Tensor model {model!r}. Only 'transformer' is supported.")
    for key in sorted({"hidden_size", "filter_size", "num_heads", "num_hidden_layers"} - hparams.keys()):
        raise UserError(f"{file} lacks {key}, so it is not that of a Tensor2Tensor 'transformer'.")
    hparams["layer_preprocess_sequence"] = hparams.get("layer_preprocess_sequence") or "none"
    sequences = hparams["layer_preprocess_sequence"], hparams.get("layer_postprocess_sequence", "")
    before, after = NORM_AFTER if sequences == NORM_AFTER else NORM_FIRST
    norms = {"layer_preprocess_sequence": before, "layer_postprocess_sequence": after}
    require_supported_values(name, hparams, _ARCHITECTURE | norms)
    return hparams


def read_subwords(name: str) -> list[str]:
    """Returns the subwords of the folder's only `vocab.*` file, or else of the one in the run's
    data folder.
    """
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


def _latest_checkpoint(name: str) -> str:
    """Returns the path prefix of the latest checkpoint.

    It is found by listing files, because the `checkpoint` file holds paths on the machine that trained it.
    """
    steps = {
        int(match[1]): str(file.with_suffix(""))
        for file in Path(name).expanduser().glob("*.index")
        if (match := re.fullmatch(r"model\.ckpt-(\d+)", file.stem))
    }
    if not steps:
        raise UserError(f"{name} has no checkpoint: there is no file named like model.ckpt-1000.index.")
    return steps[max(steps)]


class Checkpoint(NamedTuple):
    """A Tensor2Tensor checkpoint. `weights` and each of Adam's two `moments` use Tensor2Tensor's names.

    There are two exceptions: the shards of the embedding table are concatenated as "words", and
    "target_space" is the one row that training used of the target space embedding, which Tensor2Tensor adds
    to the encoder's input to identify the kind of output, such as its language.
    """

    step: int
    weights: Tensors
    moments: tuple[Tensors, Tensors] | None


def read_checkpoint(name: str, with_moments: bool = False) -> Checkpoint:
    slots = "training/.*" if with_moments else f"training/{_TARGET_SPACE}/.*"
    # Reading needs TensorFlow, so `kh_jax.tasks.checkpoints.read` runs in a subprocess. It gets the
    # last two arguments. `name` labels its errors, and None says that it reads no corpus.
    stored = task_process.call(
        "checkpoints.read", name, None, _latest_checkpoint(name), f"global_step|transformer/.*|{slots}"
    )
    # Only the row of the problem's target space has had a gradient, so Adam's second moment identifies it.
    # Without that moment the first row is taken, which is the one that text problems use.
    second_moment = stored.get(f"training/{_TARGET_SPACE}/{_MOMENTS[1]}", np.zeros((1, 1)))
    row = int(second_moment.sum(axis=1).argmax())

    def select(prefix: str = "", suffix: str = "") -> Tensors:
        tensors: Tensors = {}
        shards: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        for key, tensor in stored.items():
            if not (match := re.fullmatch(f"{prefix}(transformer/.*){suffix}", key)):
                continue
            if shard := re.fullmatch(r"(transformer/symbol_modality.*)/weights_(\d+)", match[1]):
                shards[shard[1]][int(shard[2])] = tensor
            elif match[1] == _TARGET_SPACE:
                tensors["target_space"] = tensor[row]
            else:
                tensors[match[1].removeprefix("transformer/body/")] = tensor
        if len(shards) > 1:
            raise UserError(f"{name} has a word table for each side. Only one shared table is supported.")
        for table in shards.values():
            tensors["words"] = np.concatenate([table[index] for index in sorted(table)])
        return tensors

    first_moments, second_moments = (select("training/", f"/{slot}") for slot in _MOMENTS)
    return Checkpoint(
        int(stored.get("global_step", 0)),
        select(),
        (first_moments, second_moments) if "words" in first_moments else None,
    )
