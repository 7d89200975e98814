"""Between a `Config` and its flat form, {"Section.setting": value}, which gin files and exports both hold.

There, the parameters of a reference stand beside the settings, as {"optax.lion.b1": 0.95}.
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
from kh_jax.errors import UserError, suggestion
from kh_jax.models.custom_code import Reference, is_within, replace_references
from kh_jax.models.interface import ModelConfig
from kh_jax.models.recurrent.configs import CONFIGS
from kh_jax.models.transformer.backbone import Family
from kh_jax.models.transformer.generator import Transformer
from kh_jax.models.transformer.tagger import Slot

MODEL = "Config.model"
MODELS: dict[str, type] = {model.__name__: model for model in (Transformer, Slot, *CONFIGS)}

_KINDS: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    str: "a quoted string",
    type(None): "None",
    **dict.fromkeys((Reference, Callable), "a @reference into a module that the config imports"),
}

Bindings = Mapping[str, Any]


@functools.cache
def _fields(section: type) -> dict[str, Any]:
    hints = typing.get_type_hints(section)
    return {field.name: hints[field.name] for field in dataclasses.fields(section)}


def _is_section(hint: Any) -> bool:
    return dataclasses.is_dataclass(hint) and hint is not Reference


@functools.cache
def _settings(section: type, prefix: str = "") -> dict[str, Any]:
    """The types of a section's settings, and of those of the sections inside it."""
    found: dict[str, Any] = {}
    for name, hint in _fields(section).items():
        found |= _settings(hint) if _is_section(hint) else {f"{prefix or section.__name__}.{name}": hint}
    return found


def _model_class(model: Any) -> tuple[type, str]:
    """The class, and the name that its settings begin with."""
    if isinstance(model, Reference):
        found = model.target()
        if not (isinstance(found, type) and issubclass(found, ModelConfig) and _is_frozen(found)):
            raise UserError(f"{model!r} must be a frozen dataclass that extends kh_jax.extend.ModelConfig.")
        return found, model.name
    if not isinstance(model, str) or model not in MODELS:
        raise UserError(f"There is no model {model!r}.{suggestion(str(model), MODELS)}")
    return MODELS[model], model


def _is_frozen(section: Any) -> bool:
    return dataclasses.is_dataclass(section) and section.__dataclass_params__.frozen  # type: ignore[union-attr]


def settings_of(model: str | Reference) -> dict[str, Any]:
    """The type of each setting that has an effect with this model."""
    chosen, prefix = _model_class(model)
    words = {} if "backbone" in _fields(chosen) else _settings(WordVocabulary)
    common = {name: hint for name, hint in _settings(Config).items() if not name.startswith("Config.")}
    return {MODEL: str, **_settings(chosen, prefix), **words, **common}


def check_name(name: str, where: str, own_model: Reference | None = None) -> None:
    models: list[Any] = [*MODELS, *filter(None, [own_model])]
    known = {setting for model in models for setting in settings_of(model)}
    if name not in known:
        same = sorted(other for other in known if other.rpartition(".")[2] == name.rpartition(".")[2])
        hint = f" Did you mean {' or '.join(map(repr, same))}?" if same else suggestion(name, sorted(known))
        if name[:1].islower() and "." in name:
            hint = f" To bind a function's parameter, begin with `import {name.partition('.')[0]}`.{hint}"
        raise UserError(f"{where}: there is no setting {name!r}.{hint}")


def from_bindings(bindings: Bindings) -> Config:
    model = bindings.get(MODEL)
    if model is None:
        raise UserError("No model was chosen. Begin with one, such as models/add_fuse_key.")
    (chosen, prefix), used = _model_class(model), settings_of(model)
    parameters = {name: value for name, value in bindings.items() if name not in used}
    unused = set(parameters)

    def with_parameters(reference: Reference, within: tuple[str, ...] = ()) -> Reference:
        if reference.name in within:
            raise UserError(f"{reference!r} is bound to one of its own parameters.")
        own = sorted(name for name in parameters if name.rpartition(".")[0] == reference.name)
        unused.difference_update(own)
        nested = functools.partial(with_parameters, within=(*within, reference.name))
        bound = ((name.rpartition(".")[2], replace_references(parameters[name], nested)) for name in own)
        return dataclasses.replace(reference, bindings=tuple(bound))

    values = {name: replace_references(bindings[name], with_parameters) for name in used if name in bindings}
    for name in sorted(unused):
        if (owner := name.rpartition(".")[0]) != prefix and "." in owner:
            raise UserError(f"{name} is bound, but no setting refers to @{owner}.")
        raise UserError(f"{name} is bound, but a {prefix} does not use it.{suggestion(name, used)}")

    def build(section: Any, prefix: str = "", **given: Any) -> Any:
        for field in dataclasses.fields(section):
            setting, hint = f"{prefix or section.__name__}.{field.name}", _fields(section)[field.name]
            if _is_section(hint):
                given[field.name] = build(hint)
            elif setting in values and field.name not in given:
                given[field.name] = checked(setting, values[setting], hint)
            elif field.default is field.default_factory is dataclasses.MISSING and field.name not in given:
                raise UserError(f"{setting} has no default, so it must be bound.")
        return section(**given)

    return build(
        Config,
        model=build(chosen, prefix),
        words=build(WordVocabulary) if "WordVocabulary.size" in used else None,
        own_model=dataclasses.replace(model, called=True) if isinstance(model, Reference) else None,
    )


def to_bindings(config: Config) -> dict[str, Any]:
    """Every setting, defaults included, so that a later change of a default cannot alter a stored run."""
    found: dict[str, Any] = {MODEL: config.own_model or type(config.model).__name__}

    def bare(reference: Reference) -> Reference:
        for name, value in reference.bindings:
            found[f"{reference.name}.{name}"] = replace_references(value, bare)
        return dataclasses.replace(reference, bindings=())

    def flatten(section: Any) -> None:
        own = config.own_model if section is config.model else None
        for name in _fields(type(section)):  # type: ignore[arg-type]
            value = getattr(section, name)
            value = value.name if isinstance(value, Family) else value
            if _is_section(type(value)):
                flatten(value)
            elif section is not config:
                found[f"{own.name if own else type(section).__name__}.{name}"] = replace_references(
                    value, bare
                )

    flatten(config)
    return found


def to_json(config: Config) -> dict[str, Any]:
    """A dictionary goes as pairs, since its keys may be numbers."""

    def plain(value: Any) -> Any:
        if isinstance(value, Reference):
            return {"reference": value.name, "module": value.module, "called": value.called}
        if isinstance(value, dict):
            return {"pairs": plain(tuple(value.items()))}
        return list(map(plain, value)) if isinstance(value, tuple) else value

    return {name: plain(value) for name, value in to_bindings(config).items()}


def from_json(stored: Bindings, imports: Collection[str] = ()) -> Config:
    """Only references into the modules of `imports` can be followed."""

    def rich(value: Any) -> Any:
        if isinstance(value, dict) and "pairs" in value:
            return dict(rich(value["pairs"]))
        if isinstance(value, dict):
            allowed = any(is_within(value["module"], module) for module in imports)
            return Reference(value["module"], value["reference"], value["called"], allowed=allowed)
        return tuple(map(rich, value)) if isinstance(value, list) else value

    return from_bindings({name: rich(value) for name, value in stored.items()})


def override(config: Config, bindings: Bindings) -> Config:
    return from_bindings({**to_bindings(config), **bindings})


def checked(setting: str, value: Any, hint: Any) -> Any:
    try:
        return _convert(value, hint)
    except TypeError:
        raise UserError(f"{setting} must be {_describe(hint)}, not {value!r}.") from None


def _convert(value: Any, hint: Any) -> Any:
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
    return _KINDS.get(origin or hint, "a value")
