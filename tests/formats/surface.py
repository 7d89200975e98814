"""Prints what a program may rely on, as JSON. Run on a release, it makes that release's `surface.json`."""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil

from docs.write_reference import PUBLIC
from kh_jax.cli.main import COMMANDS
from kh_jax.config.bindings import MODELS, settings_of
from kh_jax.config.gin_files import shipped_configs
from kh_jax.config.sweeps import Sweep


def flags(parser, command):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from flags(inner, f"{command} {name}")
        else:
            for flag in action.option_strings or [action.dest]:
                yield from (f"{command} {flag} {choice}".strip() for choice in ("", *(action.choices or ())))


def surface():
    found = {"flags": [], "functions": {}, "configs": shipped_configs()}
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"kh_jax.cli.{command}").add_arguments(parser)
        found["flags"] += flags(parser, command)
    found["gin"] = sorted({name for model in MODELS for name in settings_of(model)})
    found["sweep"] = [field.name for field in dataclasses.fields(Sweep)]
    for name in (
        f"kh_jax.{module}".rstrip(".") + f":{each}" for module in PUBLIC for each in PUBLIC[module].split()
    ):
        target = pkgutil.resolve_name(name)
        has_signature = inspect.isfunction(target) or dataclasses.is_dataclass(target)
        parameters = inspect.signature(target).parameters.values() if has_signature else ()
        found["functions"][name] = [
            [each.name, each.kind.name, each.default is each.empty and each.kind is not each.VAR_KEYWORD]
            for each in parameters
        ]
    return found


if __name__ == "__main__":
    print(json.dumps(surface()))
