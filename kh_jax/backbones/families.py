"""The families of backbones, and how a `Backbone` is filled from its model's `config.json`."""

import dataclasses
import pkgutil

from kh_jax.backbones import hub
from kh_jax.backbones.tensor2tensor_folder import is_training_folder, read_hparams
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


def resolve(backbone: Backbone, before: Backbone | None = None) -> Backbone:
    """Settings that are already given win. A backbone that has been resolved before needs no files, and
    nor does a run that resumes, which had it `before`."""
    if backbone.family and backbone.vocabulary_size and backbone.norm_epsilon:
        return backbone
    empty = Backbone()
    given = {name: value for name, value in vars(backbone).items() if value != getattr(empty, name)}
    is_trained = is_training_folder(backbone.name)
    if before and before.name == backbone.name and not (is_trained or hub.is_at_hand(backbone.name)):
        return dataclasses.replace(before, **given)
    if not backbone.name:
        raise UserError("No size was chosen. Add one after the model, such as sizes/bert_tiny.")
    config = read_hparams(backbone.name) if is_trained else hub.read_json(backbone.name, "config.json")
    if config is None:
        raise UserError(
            f"{backbone.name} has no config.json, so it is not a Hugging Face model, and no hparams.json, so "
            "it is not a Tensor2Tensor training folder."
        )
    by_type = {kind: family for family in FAMILIES.values() for kind in family.model_types}
    # The first BERT files name no type.
    kind = config.get("model_type", "bert" if "intermediate_size" in config else "")
    family = backbone.family or (FAMILIES["tensor2tensor"] if is_trained else by_type.get(kind))
    if family is None:
        raise UserError(
            f"{backbone.name} is a model of type {kind!r}. A backbone is one of {', '.join(by_type)}."
        )
    try:
        found = family.settings(config, backbone)
    except KeyError as error:
        raise UserError(f"The config.json of {backbone.name} lacks {error}.") from None
    if backbone.dropout is not None:
        found |= {name: backbone.dropout for name in found if name.endswith("dropout")}
    if not isinstance(backbone.activation, str):
        found["gated"] = found["activation"].startswith("gated-")
    return dataclasses.replace(backbone, **{"family": family, **found, **given})
