"""Reads a pretrained model's weights under this project's names."""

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


def stored_name(backbone: Backbone, path: str) -> str | None:
    """The name under which Hugging Face stores one of our weights, or None for a new weight."""
    return _renamed(backbone.resolved_family.weight_names(backbone), path)


def as_stored(
    names: Mapping[str, str], weights: Mapping[str, np.ndarray], prefix: str = ""
) -> dict[str, np.ndarray]:
    """Those of our weights that `names` covers, named and laid out as Hugging Face stores them."""
    return {
        prefix + theirs: weight.T if path.endswith("/kernel") else weight
        for path, weight in weights.items()
        if (theirs := _renamed(names, path))
    }


def _renamed(names: Mapping[str, str], path: str) -> str | None:
    module = re.sub(r"/(kernel|scale|bias)$", "", path)
    for ours, theirs in names.items():
        if match := re.fullmatch(ours, module):
            return match.expand(theirs) + (".bias" if path.endswith("/bias") else ".weight")
    return None


def read_weights(
    backbone: Backbone, shapes: Mapping[str, Any], tensors: dict[str, Any] | None = None
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields, one at a time, those of a model's weights that the backbone provides. `tensors` take the place
    of those in its files."""
    if not any(stored_name(backbone, path) for path in shapes):
        return
    stored = backbone.resolved_family.tidy(tensors or _tensors(backbone.name))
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
        if not np.isfinite(weight).all():
            raise UserError(f"The weights of {backbone.name} are not finite: {theirs} holds NaN or infinity.")
        yield path, weight


def _tensors(name: str) -> dict[str, Any]:
    """What the family's `tidy` takes. For Hugging Face's files, these are functions that read each tensor."""
    if tensor2tensor_folder.is_training_folder(name):
        return tensor2tensor_folder.read_checkpoint(name).weights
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
