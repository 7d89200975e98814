"""Prints what a program may rely on, as JSON. Run on a release, it makes that release's `surface.json`."""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil

from kh_jax.cli.main import COMMANDS
from kh_jax.config.bindings import MODELS, settings_of
from kh_jax.config.gin_files import shipped_configs
from kh_jax.config.sweeps import Sweep

# What the manual names, and the modules that it sends a reader to.
NAMED = {
    "": "load Headline UserError",
    "inference.headliner": "Headliner.headlines",
    "corpus.clicks": "Mining",
    "corpus.prepare": "prepare",
    "extractive.methods": "extract METHODS",
    "extractive.parallel": "extract_all",
    "extractive.shorten": "shorten",
    "text.sentences": "split_sentences",
    "text.detokenize": "restore refill_digits",
    "keyphrases.tfidf": "Idf rank_phrases",
    "keyphrases.derive": "from_headline",
    "keyphrases.choose": "choose_different",
    "keyphrases.spans": "find_span rank_spans",
    "metrics.rouge": "rouge Variant",
    "metrics.headlines": "headline_metrics",
    "metrics.keyphrases": "keyphrase_metrics",
    "metrics.retrieval": "retrieval_metrics",
    "metrics.significance": "compare",
    "metrics.faithfulness": "faithfulness_metrics unsupported_numbers unsupported_names",
}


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
        f"kh_jax.{module}".rstrip(".") + f":{each}" for module in NAMED for each in NAMED[module].split()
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
