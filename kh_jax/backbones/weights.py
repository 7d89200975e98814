"""Loads a pretrained model's weights, and converts between its weight names and this project's."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which some files hold)
import numpy as np
import safetensors

from kh_jax.backbones import hub, tensor2tensor_folder
from kh_jax.errors import UserError
from kh_jax.models.transformer.backbone import Backbone


def pretrained_name(backbone: Backbone, path: str) -> str | None:
    """Returns the name of one of our weights in the pretrained checkpoint, or None for a new weight."""
    return _translate_path(backbone.resolved_family.weight_names(backbone), path)


def to_hf_tensors(
    names: Mapping[str, str], weights: Mapping[str, np.ndarray], prefix: str = ""
) -> dict[str, np.ndarray]:
    """Returns the weights that `names` covers, with Hugging Face's names and transposed kernels.

    `names` maps regular expressions for our module paths to templates for Hugging Face's module names.
    """
    return {
        prefix + theirs: weight.T if path.endswith("/kernel") else weight
        for path, weight in weights.items()
        if (theirs := _translate_path(names, path))
    }


def _translate_path(names: Mapping[str, str], path: str) -> str | None:
    module = re.sub(r"/(kernel|scale|bias)$", "", path)
    for ours, theirs in names.items():
        if match := re.fullmatch(ours, module):
            return match.expand(theirs) + (".bias" if path.endswith("/bias") else ".weight")
    return None


def read_weights(
    backbone: Backbone, shapes: Mapping[str, Any], tensors: dict[str, Any] | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields (path, float32 array) for each weight in `shapes` that the backbone provides, one at a time.

    If `tensors` is given, it is used instead of the backbone's files.
    """
    if not any(pretrained_name(backbone, path) for path in shapes):
        return
    stored = backbone.resolved_family.normalize_names(tensors or _open_tensors(backbone.name))
    for path, expected in shapes.items():
        if (name := pretrained_name(backbone, path)) is None:
            continue
        if name not in stored:
            raise UserError(f"{backbone.name} has no weight {name}. Check the Backbone's layer counts.")
        weight = stored[name]().astype(np.float32)
        weight = weight.T if path.endswith("/kernel") else weight
        if weight.shape != expected.shape:
            raise UserError(
                f"{name} of {backbone.name} has shape {weight.shape}, and the model needs "
                f"{expected.shape}. Remove the Backbone bindings that change its size, or bind "
                "Backbone.pretrained = False."
            )
        if not np.isfinite(weight).all():
            raise UserError(f"The weights of {backbone.name} are not finite: {name} holds NaN or infinity.")
        yield path, weight


def _open_tensors(name: str) -> dict[str, Any]:
    """Returns a checkpoint's tensors by name, as input for the family's `normalize_names`.

    For Hugging Face files, each value is a function that reads the tensor. For Tensor2Tensor it is an array.
    """
    if tensor2tensor_folder.is_tensor2tensor_folder(name):
        return tensor2tensor_folder.read_checkpoint(name).weights
    files = [hub.find_file(name, "model.safetensors")]
    if files == [None] and (index := hub.read_json(name, "model.safetensors.index.json")):
        files = [hub.find_file(name, file) for file in sorted(set(index["weight_map"].values()))]
    if None in files:
        return _open_pytorch_tensors(name)
    try:
        opened = [safetensors.safe_open(file, "np") for file in files]
    except safetensors.SafetensorError as error:
        raise UserError(f"The weights of {name} are damaged ({error}). Download them again.") from None
    return {key: functools.partial(file.get_tensor, key) for file in opened for key in file.keys()}  # noqa: SIM118


def _open_pytorch_tensors(name: str) -> dict[str, Callable[[], np.ndarray]]:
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
