"""Writes the pages of docs/reference from the code's own help, docstrings and comments: `make docs`."""

import argparse
import dataclasses
import importlib
import inspect
import itertools
import pkgutil
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from kh_jax import extend
from kh_jax.cli.main import COMMANDS
from kh_jax.config import hparams
from kh_jax.config.bindings import MODELS
from kh_jax.config.gin_files import SHIPPED_CONFIGS_FOLDER, shipped_configs
from kh_jax.config.sections import Config, WordVocabulary
from kh_jax.config.sweeps import Sweep
from kh_jax.models.custom_code import Reference

FOLDER = Path(__file__).parent / "reference"
# By module. With the names in kh_jax.extend, this is all of the public Python interface.
PUBLIC = {
    "": "load Headline UserError",
    "inference.headliner": "Headliner.headlines Headliner.check",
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
# Several commands have these groups of flags, which are listed once.
_SHARED = ("decoding", "reading files")


def _table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [list(head), ["---" for _ in head], *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _prose(target: Any) -> str:
    """A docstring. Its indented or aligned paragraphs stay as they are."""
    parts = inspect.cleandoc(target.__doc__ or "").split("\n\n")
    return "\n\n".join(f"```text\n{part}\n```" if "  " in part else part for part in parts)


def _flags(actions: Iterable[argparse.Action]) -> str:
    def row(action: argparse.Action) -> tuple[str, str]:
        value = action.metavar or "|".join(action.choices or ()) or action.dest.upper() * (action.nargs != 0)
        name = f"{', '.join(action.option_strings)} {value}".strip()
        return f"`{name}`", (action.help or "") % vars(action)

    return _table(("Argument", "Meaning"), (row(action) for action in actions if action.dest != "help"))


def _command(name: str, summary: str, parser: Any, shared: dict[str, Any]) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action._choices_actions:
                yield from _command(f"{name} {each.dest}", str(each.help), action.choices[each.dest], shared)
            return
    groups = {group.title: group for group in parser._action_groups if group.title in _SHARED}
    shared |= groups | shared
    links = " and ".join(f"[{title}](#{title.replace(' ', '-')})" for title in groups)
    yield f"## {name}\n\n{summary}." + f" It also takes the flags for {links}." * bool(links)
    yield _flags(
        action
        for action in parser._actions
        if not any(action in group._group_actions for group in groups.values())
    )


def commands() -> Iterator[str]:
    shared: dict[str, Any] = {}
    for name, summary in COMMANDS.items():
        parser = argparse.ArgumentParser()
        importlib.import_module(f"kh_jax.cli.{name}").add_arguments(parser)
        yield from _command(name, summary, parser, shared)
    for title, group in shared.items():
        yield from (f"## {title.capitalize()}", group.description, _flags(group._group_actions))


def _sections(section: type) -> Iterator[type]:
    yield section
    for field in dataclasses.fields(section):
        hint = typing.get_type_hints(section)[field.name]
        if field.name != "model" and dataclasses.is_dataclass(hint) and hint is not Reference:
            yield from _sections(typing.cast(type, hint))


def _description(section: type, name: str) -> str:
    """The `#:` comment above a field, in the class that declares it. Every setting must have one."""
    for owner in section.__mro__[:-1]:
        if found := re.search(rf"((?:^    #: .*\n)+)    {name}:", inspect.getsource(owner), re.MULTILINE):
            return " ".join(found[1].replace("#: ", "").split())
    raise ValueError(f"{section.__name__}.{name} has no `#:` comment above it.")


def settings() -> Iterator[str]:
    yield "A shipped config may bind other values than these defaults. A run's `config.gin` lists its own."
    roots = (Config, *MODELS.values(), WordVocabulary, Sweep)
    for section in list(dict.fromkeys(itertools.chain(*map(_sections, roots))))[1:]:
        rows, hints = [], typing.get_type_hints(section)
        for field in dataclasses.fields(section):
            made = field.default_factory
            default, hint = field.default if made is dataclasses.MISSING else made(), hints[field.name]
            choices = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else ()
            others = ", ".join(f"`{choice!r}`" for choice in choices if choice != default)
            if not dataclasses.is_dataclass(default):
                meaning = _description(section, field.name) + (f" Other values: {others}." if others else "")
                rows.append((f"`{field.name}`", f"`{default!r}`", meaning))
        yield from (f"## {section.__name__}", _prose(section))
        yield _table(("Setting", "Default", "Meaning"), rows) if rows else ""
    yield "## hparams"
    yield _table(("Name", "Sets"), ((f"`{name}`", f"`{to}`") for name, to in hparams.SETTINGS.items()))


def configs() -> Iterator[str]:
    def comment(name: str) -> str:
        lines = Path(SHIPPED_CONFIGS_FOLDER, f"{name}.gin").read_text("utf-8").splitlines()
        return " ".join(line[2:] for line in itertools.takewhile(lambda line: line[:1] == "#", lines))

    for folder, names in itertools.groupby(sorted(shipped_configs()), lambda name: name.partition("/")[0]):
        yield f"## {folder.capitalize()}"
        yield _table(("Config", "Is"), ((f"[`{n}`](../../gin_configs/{n}.gin)", comment(n)) for n in names))


def _signature(target: Any) -> inspect.Signature:
    """Without types, and with only those defaults that read as literals."""

    def shown(each: inspect.Parameter) -> inspect.Parameter:
        is_plain = each.default is each.empty or isinstance(each.default, str | int | float | tuple | None)
        return each.replace(annotation=each.empty, default=each.default if is_plain else ...)

    parameters = inspect.signature(target).parameters.values()
    return inspect.Signature([shown(each) for each in parameters if not re.match("self$|_", each.name)])


def python() -> Iterator[str]:
    yield "These names keep working from release to release. All else is internal."
    for module, names in (PUBLIC | {"extend": " ".join(extend.__all__)}).items():
        yield f"## {(module := f'kh_jax.{module}'.rstrip('.'))}"
        for name in names.split():
            target = pkgutil.resolve_name(f"{module}:{name}")
            takes = inspect.isfunction(target) or dataclasses.is_dataclass(target)
            yield f"### `{name}{_signature(target) if takes else ''}`".replace("=Ellipsis", "=...")
            yield _prose(target) if callable(target) else f"`{target!r}`"


def pages() -> dict[Path, str]:
    def page(parts: Any) -> str:
        head = f"<!-- `make docs` writes this page from the code. -->\n# {parts.__name__.capitalize()}"
        return "\n\n".join([head, *filter(None, parts())]) + "\n"

    return {FOLDER / f"{parts.__name__}.md": page(parts) for parts in (commands, settings, configs, python)}


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text, "utf-8")
