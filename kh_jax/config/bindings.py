"""Between a `Config` and its flat form, {"Section.setting": value}, which gin files and exports both hold."""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from kh_jax.config.sections import Config, WordVocabulary
from kh_jax.errors import UserError, suggestion
from kh_jax.models.recurrent.configs import CONFIGS
from kh_jax.models.transformer.generator import Transformer
from kh_jax.models.transformer.tagger import Slot

MODEL = "Config.model"
MODELS: dict[str, type] = {model.__name__: model for model in (Transformer, Slot, *CONFIGS)}

Bindings = Mapping[str, Any]


@functools.cache
def _fields(section: type) -> dict[str, Any]:
    hints = typing.get_type_hints(section)
    return {field.name: hints[field.name] for field in dataclasses.fields(section)}


def _settings(section: type) -> dict[str, Any]:
    """The types of a section's settings, and of those of the sections inside it."""
    found: dict[str, Any] = {}
    for name, hint in _fields(section).items():
        found |= _settings(hint) if dataclasses.is_dataclass(hint) else {f"{section.__name__}.{name}": hint}  # type: ignore[arg-type]
    return found


def settings_of(model: str) -> dict[str, Any]:
    """The type of each setting that has an effect with this model."""
    chosen = MODELS[model]
    words = {} if "backbone" in _fields(chosen) else _settings(WordVocabulary)
    common = {name: hint for name, hint in _settings(Config).items() if not name.startswith("Config.")}
    return {MODEL: str, **_settings(chosen), **words, **common}


def check_name(name: str, where: str) -> None:
    known = {setting for model in MODELS for setting in settings_of(model)}
    if name not in known:
        same = sorted(other for other in known if other.split(".")[1] == name.rpartition(".")[2])
        hint = f" Did you mean {' or '.join(map(repr, same))}?" if same else suggestion(name, sorted(known))
        raise UserError(f"{where}: there is no setting {name!r}.{hint}")


def from_bindings(bindings: Bindings) -> Config:
    model = bindings.get(MODEL)
    if model is None:
        raise UserError("No model was chosen. Begin with one, such as models/add_fuse_key.")
    if model not in MODELS:
        raise UserError(f"There is no model {model!r}.{suggestion(str(model), MODELS)}")
    used = settings_of(model)
    for name in bindings:
        if name not in used:
            raise UserError(f"{name} is bound, but a {model} does not use it.{suggestion(name, used)}")

    def build(section: Any) -> Any:
        values = {}
        for name, hint in _fields(section).items():
            setting = f"{section.__name__}.{name}"
            if dataclasses.is_dataclass(hint):
                values[name] = build(hint)
            elif setting in bindings and section is not Config:
                values[name] = checked(setting, bindings[setting], hint)
        if section is Config:
            values |= {"model": build(MODELS[model])}
            values |= {"words": build(WordVocabulary) if "WordVocabulary.size" in used else None}
        return section(**values)

    return build(Config)


def to_bindings(config: Config) -> dict[str, Any]:
    """Every setting, defaults included, so that a later change of a default cannot alter a stored run."""

    def flatten(section: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name in _fields(type(section)):  # type: ignore[arg-type]
            value = getattr(section, name)
            if dataclasses.is_dataclass(value):
                found |= flatten(value)
            elif section is not config:
                found[f"{type(section).__name__}.{name}"] = value
        return found

    return {MODEL: type(config.model).__name__, **flatten(config)}


def override(config: Config, bindings: Bindings) -> Config:
    return from_bindings({**to_bindings(config), **bindings})


def checked(setting: str, value: Any, hint: Any) -> Any:
    try:
        return _convert(value, hint)
    except TypeError:
        raise UserError(f"{setting} must be {_describe(hint)}, not {value!r}.") from None


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return None if value is None and type(None) in arguments else _convert(value, arguments[0])
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_convert(item, arguments[0]) for item in value)
    if origin is dict and isinstance(value, dict):
        return {_convert(key, arguments[0]): _convert(item, arguments[1]) for key, item in value.items()}
    if hint is float and type(value) is int:
        return float(value)
    if hint is Any or type(value) is hint or (origin is Literal and value in arguments):
        return value
    raise TypeError


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return f"{_describe(arguments[0])} or None"
    if origin is tuple:
        return f"a list, each item {_describe(arguments[0])}"
    if origin is dict:
        return f"a dictionary that gives each name {_describe(arguments[1])}"
    if origin is Literal:
        return "one of " + ", ".join(map(repr, arguments))
    return {int: "a whole number", float: "a number", bool: "True or False", str: "a quoted string"}.get(
        hint, "a value"
    )
