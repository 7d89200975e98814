"""Converts between a `Config` and its flat bindings, {"Section.setting": value}.

Gin files and exports both store the flat form. In it, the bound parameters of a `@reference` are listed
beside the settings, as in {"optax.lion.b1": 0.95}.
"""

import contextlib
import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from kh_jax.backbones.families import FAMILIES
from kh_jax.config.sections import Config, WordVocabulary
from kh_jax.errors import UserError, did_you_mean
from kh_jax.models.custom_code import Reference, is_within, replace_references
from kh_jax.models.interface import ModelConfig
from kh_jax.models.recurrent.abs import Abs
from kh_jax.models.recurrent.coarse_to_fine import CoarseToFine
from kh_jax.models.recurrent.distraction import Distraction
from kh_jax.models.recurrent.pt_gen import PointerGenerator
from kh_jax.models.recurrent.ras_elman import RasElman
from kh_jax.models.recurrent.seass import Seass
from kh_jax.models.transformer.backbone import Family
from kh_jax.models.transformer.generator import Transformer
from kh_jax.models.transformer.tagger import Slot

MODEL_SETTING = "Config.model"
MODELS: dict[str, type] = {
    model.__name__: model
    for model in (Transformer, Slot, Abs, CoarseToFine, Distraction, PointerGenerator, RasElman, Seass)
}

_TYPE_DESCRIPTIONS: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "a quoted string",
    type(None): "None",
    **dict.fromkeys((Reference, Callable), "a @reference into a module that the config imports"),
}

Bindings = Mapping[str, Any]


@functools.cache
def _field_types(section: type) -> dict[str, Any]:
    hints = typing.get_type_hints(section)
    return {field.name: hints[field.name] for field in dataclasses.fields(section)}


def _is_section(hint: Any) -> bool:
    return dataclasses.is_dataclass(hint) and hint is not Reference


@functools.cache
def _setting_types(section: type, prefix: str = "") -> dict[str, Any]:
    """Returns the type of each setting of a section and of its nested sections, by the setting's gin name."""
    hints: dict[str, Any] = {}
    for name, hint in _field_types(section).items():
        hints |= _setting_types(hint) if _is_section(hint) else {f"{prefix or section.__name__}.{name}": hint}
    return hints


def _model_class(model: Any) -> tuple[type, str]:
    """Returns the model's config class, and the prefix of its settings' gin names."""
    if isinstance(model, Reference):
        target = model.target()
        is_frozen = getattr(getattr(target, "__dataclass_params__", None), "frozen", False)
        if not (isinstance(target, type) and issubclass(target, ModelConfig) and is_frozen):
            raise UserError(f"{model!r} must be a frozen dataclass that extends kh_jax.extend.ModelConfig.")
        return target, model.name
    if not isinstance(model, str) or model not in MODELS:
        raise UserError(f"There is no model {model!r}.{did_you_mean(str(model), MODELS)}")
    return MODELS[model], model


def settings_of(model: str | Reference) -> dict[str, Any]:
    """Returns the type of each setting that has an effect with this model, by the setting's gin name."""
    model_class, prefix = _model_class(model)
    words = {} if "backbone" in _field_types(model_class) else _setting_types(WordVocabulary)
    common = {name: hint for name, hint in _setting_types(Config).items() if not name.startswith("Config.")}
    return {MODEL_SETTING: str, **_setting_types(model_class, prefix), **words, **common}


def check_name(name: str, where: str, custom_model: Reference | None = None) -> None:
    """Raises a UserError that starts with `where` unless `name` is a setting of some model."""
    models: list[Any] = [*MODELS, *filter(None, [custom_model])]
    known = {setting for model in models for setting in settings_of(model)}
    if name not in known:
        same_field = sorted(other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2])
        hint = (
            f" Did you mean {' or '.join(map(repr, same_field))}?"
            if same_field
            else did_you_mean(name, sorted(known))
        )
        if name[:1].islower() and "." in name:
            hint = f" To bind a function's parameter, begin with `import {name.partition('.')[0]}`.{hint}"
        raise UserError(f"{where}: there is no setting {name!r}.{hint}")


def from_bindings(bindings: Bindings) -> Config:
    """Builds a `Config`. A binding that has the wrong type, or that nothing uses, is an error."""
    model = bindings.get(MODEL_SETTING)
    if model is None:
        raise UserError("No model was chosen. Begin with one, such as models/add_fuse_key.")
    (model_class, prefix), settings = _model_class(model), settings_of(model)
    parameters = {name: value for name, value in bindings.items() if name not in settings}
    unused = set(parameters)

    def with_parameters(reference: Reference, enclosing: tuple[str, ...] = ()) -> Reference:
        if reference.name in enclosing:
            raise UserError(f"{reference!r} is bound to one of its own parameters.")
        bound_names = sorted(name for name in parameters if name.rpartition(".")[0] == reference.name)
        unused.difference_update(bound_names)
        nested = functools.partial(with_parameters, enclosing=(*enclosing, reference.name))
        bound = (
            (name.rpartition(".")[2], replace_references(parameters[name], nested)) for name in bound_names
        )
        return dataclasses.replace(reference, bindings=tuple(bound))

    values = {
        name: replace_references(bindings[name], with_parameters) for name in settings if name in bindings
    }
    for name in sorted(unused):
        if (owner := name.rpartition(".")[0]) != prefix and "." in owner:
            raise UserError(f"{name} is bound, but no setting refers to @{owner}.")
        raise UserError(f"{name} is bound, but a {prefix} does not use it.{did_you_mean(name, settings)}")

    def build(section: Any, prefix: str = "", **fields: Any) -> Any:
        for field in dataclasses.fields(section):
            setting, hint = f"{prefix or section.__name__}.{field.name}", _field_types(section)[field.name]
            if _is_section(hint):
                fields[field.name] = build(hint)
            elif setting in values and field.name not in fields:
                fields[field.name] = convert_setting(setting, values[setting], hint)
            elif field.default is field.default_factory is dataclasses.MISSING and field.name not in fields:
                raise UserError(f"{setting} has no default, so it must be bound.")
        return section(**fields)

    return build(
        Config,
        model=build(model_class, prefix),
        words=build(WordVocabulary) if "WordVocabulary.size" in settings else None,
        custom_model=dataclasses.replace(model, called=True) if isinstance(model, Reference) else None,
    )


def to_bindings(config: Config) -> dict[str, Any]:
    """Returns every setting, including defaults, so that changing a default cannot alter a stored run."""
    bindings: dict[str, Any] = {MODEL_SETTING: config.custom_model or type(config.model).__name__}

    def flatten_reference(reference: Reference) -> Reference:
        for name, value in reference.bindings:
            bindings[f"{reference.name}.{name}"] = replace_references(value, flatten_reference)
        return dataclasses.replace(reference, bindings=())

    def flatten(section: Any) -> None:
        prefix = (
            config.custom_model.name
            if config.custom_model and section is config.model
            else type(section).__name__
        )
        for name in _field_types(type(section)):  # type: ignore[arg-type]
            value = getattr(section, name)
            value = value.name if isinstance(value, Family) else value
            if _is_section(type(value)):
                flatten(value)
            elif section is not config:
                bindings[f"{prefix}.{name}"] = replace_references(value, flatten_reference)

    flatten(config)
    return bindings


def to_json(config: Config) -> dict[str, Any]:
    """Returns the config's bindings as JSON values. A dictionary becomes a list of pairs, since its keys may
    be numbers."""

    def encode(value: Any) -> Any:
        if isinstance(value, Reference):
            return {"reference": value.name, "module": value.module, "called": value.called}
        if isinstance(value, dict):
            return {"pairs": encode(tuple(value.items()))}
        return list(map(encode, value)) if isinstance(value, tuple) else value

    return {name: encode(value) for name, value in to_bindings(config).items()}


def from_json(stored: Bindings, imports: Collection[str] = ()) -> Config:
    """The inverse of `to_json`. A stored `@reference` may import its module only if `imports` covers it."""

    def decode(value: Any) -> Any:
        if isinstance(value, dict) and "pairs" in value:
            return dict(decode(value["pairs"]))
        if isinstance(value, dict):
            allowed = any(is_within(value["module"], module) for module in imports)
            return Reference(value["module"], value["reference"], value["called"], allowed=allowed)
        return tuple(map(decode, value)) if isinstance(value, list) else value

    return from_bindings({name: decode(value) for name, value in stored.items()})


def override(config: Config, bindings: Bindings) -> Config:
    return from_bindings({**to_bindings(config), **bindings})


def convert_setting(setting: str, value: Any, hint: Any) -> Any:
    """Returns `value` as the type `hint`, or raises a UserError that says what `setting` must be."""
    try:
        return _convert(value, hint)
    except TypeError:
        raise UserError(f"{setting} must be {_describe(hint)}, not {value!r}.") from None


def _convert(value: Any, hint: Any) -> Any:
    """Returns `value` as the type `hint`, or raises a TypeError."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint == Family | None and value in (None, "", *FAMILIES):
        return FAMILIES.get(value)
    if origin in (types.UnionType, typing.Union):
        for option in arguments:
            with contextlib.suppress(TypeError):
                return _convert(value, option)
    if origin is tuple and isinstance(value, list | tuple):
        hints = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        if len(hints) == len(value):
            return tuple(map(_convert, value, hints))
    if origin is dict and isinstance(value, dict):
        return {_convert(key, arguments[0]): _convert(item, arguments[1]) for key, item in value.items()}
    if hint is float and type(value) is int:
        return float(value)
    if Callable in (hint, origin) and isinstance(value, Reference):
        return value
    if hint is Any or type(value) is hint or (origin is Literal and value in arguments):
        return value
    raise TypeError


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint == Family | None:
        return "one of " + ", ".join(map(repr, FAMILIES))
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(_describe, arguments))
    if origin is tuple:
        return f"a list, each item {_describe(arguments[0])}"
    if origin is dict:
        return f"a dictionary that gives each name {_describe(arguments[1])}"
    if origin is Literal:
        return "one of " + ", ".join(map(repr, arguments))
    return _TYPE_DESCRIPTIONS.get(origin or hint, "a value")
