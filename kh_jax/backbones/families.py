"""The registry of backbone families, and the filling in of a `Backbone` from its model's `config.json`."""

import dataclasses
import pkgutil

from kh_jax.backbones import hub
from kh_jax.backbones.tensor2tensor_folder import is_tensor2tensor_folder, read_hparams
from kh_jax.errors import UserError
from kh_jax.models.transformer.backbone import Backbone, Family

_REGISTERED = (
    "bart.Bart",
    "bert.Bert",
    "roberta.Roberta",
    "t5.T5",
    "t5.MT5",
    "tensor2tensor.Tensor2Tensor",
)
_CLASSES = [pkgutil.resolve_name(f"{__package__}.{name}") for name in _REGISTERED]
FAMILIES: dict[str, Family] = {family.name: family() for family in _CLASSES}


def resolve(backbone: Backbone, previous: Backbone | None = None) -> Backbone:
    """Returns the backbone with its unset settings filled in from its model's config.

    Settings that are already set take precedence. An already resolved backbone is returned without reading
    any file. `previous` is the resolved backbone of a run that is being resumed. It supplies the settings if
    the model's files are not available offline.
    """
    if backbone.family and backbone.vocabulary_size and backbone.norm_epsilon:
        return backbone
    defaults = Backbone()
    overrides = {name: value for name, value in vars(backbone).items() if value != getattr(defaults, name)}
    is_tensor2tensor = is_tensor2tensor_folder(backbone.name)
    if (
        previous
        and previous.name == backbone.name
        and not (is_tensor2tensor or hub.is_available_offline(backbone.name))
    ):
        return dataclasses.replace(previous, **overrides)
    if not backbone.name:
        raise UserError("No size was chosen. Add one after the model, such as sizes/bert_tiny.")
    config = read_hparams(backbone.name) if is_tensor2tensor else hub.read_json(backbone.name, "config.json")
    if config is None:
        raise UserError(
            f"{backbone.name} has no config.json, so it is not a Hugging Face model, and no hparams.json, so "
            "it is not a Tensor2Tensor training folder."
        )
    by_type = {model_type: family for family in FAMILIES.values() for model_type in family.model_types}
    # The earliest BERT configs have no model_type.
    model_type = config.get("model_type", "bert" if "intermediate_size" in config else "")
    family = backbone.family or (FAMILIES["tensor2tensor"] if is_tensor2tensor else by_type.get(model_type))
    if family is None:
        raise UserError(
            f"{backbone.name} is a model of type {model_type!r}. A backbone is one of {', '.join(by_type)}."
        )
    try:
        settings = family.settings(config, backbone)
    except KeyError as error:
        raise UserError(f"The config.json of {backbone.name} lacks {error}.") from None
    if backbone.dropout is not None:
        settings |= {name: backbone.dropout for name in settings if name.endswith("dropout")}
    # A custom activation function has no name to carry the "gated-" prefix, so `gated` keeps that choice.
    if not isinstance(backbone.activation, str):
        settings["gated"] = settings["activation"].startswith("gated-")
    return dataclasses.replace(backbone, **{"family": family, **settings, **overrides})
