"""Reads a BERT's or T5's weights under this project's names."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which some files hold)
import numpy as np
import safetensors

from kh_jax.backbones import hub
from kh_jax.errors import UserError
from kh_jax.models.transformer.backbone import Backbone

# From our paths to theirs, less the last part. A weight that matches no pattern is new.
_BERT = {
    r"embeddings/words": "embeddings.word_embeddings",
    r"embeddings/positions": "embeddings.position_embeddings",
    r"embeddings/types": "embeddings.token_type_embeddings",
    r"embeddings/norm": "embeddings.LayerNorm",
    r"encoder/blocks/(\d+)/attention/(query|key|value)": r"encoder.layer.\1.attention.self.\2",
    r"encoder/blocks/(\d+)/attention/output": r"encoder.layer.\1.attention.output.dense",
    r"encoder/blocks/(\d+)/attention_norm": r"encoder.layer.\1.attention.output.LayerNorm",
    r"encoder/blocks/(\d+)/feed_forward/expand": r"encoder.layer.\1.intermediate.dense",
    r"encoder/blocks/(\d+)/feed_forward/output": r"encoder.layer.\1.output.dense",
    r"encoder/blocks/(\d+)/feed_forward_norm": r"encoder.layer.\1.output.LayerNorm",
}


def _t5_names(gated: bool) -> dict[str, str]:
    names = {
        r"embeddings/words": "shared",
        r"output_words": "lm_head",
        r"(..coder)/norm": r"\1.final_layer_norm",
        r"(..coder)/relative/embedding": r"\1.block.0.layer.0.SelfAttention.relative_attention_bias",
        r"(..coder)/blocks/(\d+)/attention/(.)[a-z]+": r"\1.block.\2.layer.0.SelfAttention.\3",
        r"(..coder)/blocks/(\d+)/attention_norm": r"\1.block.\2.layer.0.layer_norm",
        r"decoder/blocks/(\d+)/cross/reads/main/(.)[a-z]+": r"decoder.block.\1.layer.1.EncDecAttention.\2",
        r"decoder/blocks/(\d+)/cross/norms/main": r"decoder.block.\1.layer.1.layer_norm",
    }
    for stack, last in (("encoder", 1), ("decoder", 2)):
        ours, theirs = rf"{stack}/blocks/(\d+)/feed_forward", rf"{stack}.block.\1.layer.{last}"
        names[f"{ours}_norm"] = f"{theirs}.layer_norm"
        names[f"{ours}/expand"] = f"{theirs}.DenseReluDense.{'wi_0' if gated else 'wi'}"
        names[f"{ours}/gate"] = f"{theirs}.DenseReluDense.wi_1"
        names[f"{ours}/output"] = f"{theirs}.DenseReluDense.wo"
    return names


def stored_name(backbone: Backbone, path: str) -> str | None:
    """The name under which Hugging Face stores one of our weights, or None for a new weight."""
    names = _t5_names(backbone.activation.startswith("gated-")) if backbone.is_t5 else _BERT
    module = re.sub(r"/(kernel|scale|bias)$", "", path)
    for ours, theirs in names.items():
        if match := re.fullmatch(ours, module):
            return match.expand(theirs) + (".bias" if path.endswith("/bias") else ".weight")
    return None


def read_weights(backbone: Backbone, shapes: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields, one at a time, those of a model's weights that the backbone provides."""
    stored = {}
    for name, read in _tensors(backbone.name).items():
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name.removeprefix("bert.")))
        stored[re.sub(r"^..coder\.embed_tokens", "shared", name)] = read
    for path, expected in shapes.items():
        if (theirs := stored_name(backbone, path)) is None:
            continue
        if theirs not in stored:
            raise UserError(f"{backbone.name} has no weight {theirs}. Check the Backbone's layer counts.")
        weight = stored[theirs]().astype(np.float32)
        weight = weight.T if path.endswith("/kernel") else weight
        if weight.shape != expected.shape:
            raise UserError(
                f"{theirs} of {backbone.name} has shape {weight.shape}, and the model needs "
                f"{expected.shape}. Remove the Backbone bindings that change its size, or bind "
                "Backbone.pretrained = False."
            )
        yield path, weight


def _tensors(name: str) -> dict[str, Callable[[], np.ndarray]]:
    files = [hub.find_file(name, "model.safetensors")]
    if files == [None] and (index := hub.read_json(name, "model.safetensors.index.json")):
        files = [hub.find_file(name, file) for file in sorted(set(index["weight_map"].values()))]
    if None in files:
        return _pytorch_tensors(name)
    try:
        opened = [safetensors.safe_open(file, "np") for file in files]
    except safetensors.SafetensorError as error:
        raise UserError(f"The weights of {name} are damaged ({error}). Download them again.") from None
    return {key: functools.partial(file.get_tensor, key) for file in opened for key in file.keys()}  # noqa: SIM118


def _pytorch_tensors(name: str) -> dict[str, Callable[[], np.ndarray]]:
    file = hub.find_file(name, "pytorch_model.bin")
    if file is None:
        raise UserError(f"{name} has neither model.safetensors nor pytorch_model.bin.")
    try:
        import torch
    except ImportError:
        raise UserError(
            f"{name} has its weights in PyTorch's format only. Install torch to read them."
        ) from None
    return {key: x.float().numpy for key, x in torch.load(file, "cpu", weights_only=True).items()}
