"""Reads and writes gin files.

Gin parses them, but its global registry stays out of it: the result is one frozen `Config`, so that a process
can hold many, and a binding that nothing uses can be refused.
"""

import dataclasses
import io
import itertools
import tokenize
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gin import config_parser

import kh_jax.gin_configs
from kh_jax import storage
from kh_jax.backbones.tensor2tensor_folder import is_training_folder
from kh_jax.config.bindings import MODEL, MODELS, check_name, from_bindings, to_bindings
from kh_jax.config.hparams import folder_as_gin
from kh_jax.config.sections import Config, Evaluation
from kh_jax.errors import UserError, suggestion
from kh_jax.models.custom_code import (
    Reference,
    import_module,
    is_within,
    modules_of,
    references_in,
    search_also,
)
from kh_jax.reading.formats import text_lines
from kh_jax.storage import migrations

SHIPPED = Path(kh_jax.gin_configs.__file__).parent


@dataclass(frozen=True)
class _Macro:
    name: str


@dataclass(frozen=True)
class _Written:
    """A reference as it is written, before the imports say what it means."""

    name: str
    called: bool


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> _Written:
        return _Written(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> _Macro:
        return _Macro(macro_name)


class _Binding(NamedTuple):
    name: str
    value: Any
    source: str
    where: str


class Import(NamedTuple):
    """`file` is the gin file that holds the statement, if one does."""

    statement: config_parser.ImportStatement
    file: str | None
    where: str


class Statements(NamedTuple):
    """Names are in full. Nothing has been imported. `files` are those read."""

    bindings: list[_Binding]
    imports: list[Import]
    files: list[str]


def shipped_configs() -> list[str]:
    return sorted(str(file.relative_to(SHIPPED).with_suffix("")) for file in SHIPPED.rglob("*.gin"))


def read_statements(
    configs: Sequence[str], bindings: Sequence[str], allowed: Collection[str] | None = None
) -> Statements:
    """An import holds for all the files and bindings. `allowed` is as in `read_stored_config`."""
    read = [each for name in configs for each in _read(name, ())]
    read += [each for text in bindings for each in _parse(text, f"--gin {text!r}", ())]
    imports = [each for each in read if isinstance(each, Import)]
    meanings: dict[str, str] = {}
    for statement, _, where in imports:
        short = statement.bound_name()
        meant = statement.module if statement.alias or statement.is_from else short
        if meanings.setdefault(short, meant) != meant:
            raise UserError(
                f"{where}: {short} already stands for {meanings[short]}. Import it `as` another name."
            )

    def in_full(name: str) -> str:
        first, dot, rest = name.partition(".")
        return meanings.get(first, first) + dot + rest if dot else name

    def meaning(value: Any, where: str) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(meaning(item, where) for item in value)
        if isinstance(value, dict):
            return {key: meaning(item, where) for key, item in value.items()}
        if not isinstance(value, _Written):
            return value
        if "/" in value.name:
            raise UserError(
                f"{where}: scopes do not work. For other bindings, wrap it in a function of its own."
            )
        if "." not in value.name:  # One of the package's own models.
            return value.name
        name = in_full(value.name)
        holders = [each.statement.module for each in imports if is_within(name, each.statement.module)]
        if not holders:
            raise UserError(f"{where}: @{value.name} needs `import {name.rpartition('.')[0]}`.")
        module = max(holders, key=len)
        named = allowed is None or any(is_within(module, each) for each in allowed)
        return Reference(module, name, value.called, allowed=named)

    found = [
        each._replace(name=in_full(each.name), value=meaning(each.value, each.where))
        for each in read
        if isinstance(each, _Binding)
    ]
    return Statements(found, imports, [each for each in read if isinstance(each, str)])


def import_modules(imports: Iterable[Import]) -> None:
    """A module may also lie beside the gin file that imports it."""
    for statement, file, where in imports:
        if file and not storage.is_remote(file):
            search_also(Path(file).parent)
        try:
            import_module(statement.module)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None


def load_config(configs: Sequence[str], bindings: Sequence[str] = ()) -> Config:
    """`configs` are names under gin_configs/, or files. Later ones override earlier, and `bindings` all. The
    user named them, so what they import is imported."""
    statements = read_statements(configs, bindings)
    import_modules(statements.imports)
    config = _to_config(statements)
    for reference in references_in(config):
        reference.check()
    return config


def load_evaluation(bindings: Sequence[str]) -> Evaluation:
    """For a model that is already trained."""
    model = f"{MODEL} = @{next(iter(MODELS))}()"
    config = load_config([], [model, *bindings])
    if dataclasses.replace(config, evaluation=Evaluation()) != load_config([], [model]):
        raise UserError("Here --gin binds only Evaluation.metrics, and their parameters. Decoding has flags.")
    return config.evaluation


def read_stored_config(file: str, imports: Collection[str] = ()) -> Config:
    """Only references into the modules of `imports` can be followed."""
    return _to_config(read_statements([file], [], imports))


def _to_config(read: Statements) -> Config:
    macros = {binding.name: binding.value for binding in read.bindings if "." not in binding.name}
    statements = [binding for binding in read.bindings if binding.name not in macros]
    used: set[str] = set()
    values = [(binding, _expand(binding.value, macros, used, ())) for binding in statements]
    model = {binding.name: value for binding, value in values}.get(MODEL)
    own_model = model if isinstance(model, Reference) else None
    for binding in statements:
        if binding.name.startswith("Sweep."):
            raise UserError(f"{binding.where}: this belongs to a sweep. Run it with `kh-jax sweep`.")
        if not any(is_within(binding.name, each.statement.module) for each in read.imports):
            check_name(binding.name, binding.where, own_model)
    for name in sorted(macros.keys() - used):
        check_name(name, "Nothing uses this macro, and")

    rates = [binding.source for binding in statements if binding.name == "Schedule.learning_rate"]
    for earlier, later in itertools.pairwise(rates):
        if earlier.startswith("schedules/") and later.startswith("sizes/"):
            raise UserError(f"{later} would replace the learning rate of {earlier}. Name the size first.")

    # One file may give sizes for several models. Only the chosen model's then apply.
    serving = {binding.source for binding in statements if binding.name.startswith(f"{model}.")}
    return from_bindings(
        {
            binding.name: value
            for binding, value in values
            if not (binding.source in serving and binding.name.split(".")[0] in MODELS.keys() - {str(model)})
        }
    )


def to_gin(config: Config) -> str:
    bindings = to_bindings(config)
    model = bindings.pop(MODEL)
    imports = [f"import {module}" for module in modules_of(config)]
    lines = [*imports, *[""] * bool(imports), f"{MODEL} = {model if config.own_model else f'@{model}()'}"]
    for name in sorted(bindings, key=lambda name: name.rpartition(".")[0]):
        if not lines[-1].startswith(name.rpartition(".")[0] + "."):
            lines.append("")
        lines.append(f"{name} = {bindings[name]!r}")
    return "\n".join(lines) + "\n"


def _read(name: str, including: tuple[str, ...]) -> Iterator[_Binding | Import | str]:
    beside = [storage.path(including[-1]).parent / name] if including and not storage.is_remote(name) else []
    for file in (*beside, storage.path(name), SHIPPED / name, SHIPPED / f"{name}.gin"):
        if file.exists() and not file.is_dir():
            if str(file) in including:
                raise UserError(f"{file} includes itself.")
            text = migrations.gin_text(file, "".join(f"{line}\n" for line in text_lines(str(file))))
            yield str(file)
            yield from _parse(text, name, (*including, str(file)))
            return
    if not storage.is_remote(name) and is_training_folder(name):
        yield from _parse(folder_as_gin(name), name, ())
        return
    raise UserError(f"There is no config or file {name!r}.{suggestion(name, shipped_configs())}")


def _parse(text: str, source: str, including: tuple[str, ...]) -> Iterator[_Binding | Import | str]:
    try:
        statements = list(config_parser.ConfigParser(text, _Delegate()))
    except (SyntaxError, tokenize.TokenError, ValueError) as error:
        line = f" at line {error.lineno}" if including and isinstance(error, SyntaxError) else ""
        raise UserError(
            f"{source} is not valid gin{line}: {str(error.args[0]).splitlines()[0]} A binding reads "
            "Section.setting = value, with quotes around a string."
        ) from None
    _refuse_repeated_keys(text, source)
    for statement in statements:
        where = f"{source}, line {statement.location.line_num}" if including else source
        if isinstance(statement, config_parser.IncludeStatement):
            yield from _read(statement.filename, including)
        elif isinstance(statement, config_parser.ImportStatement):
            if not is_within(statement.module, "__gin__"):  # Registration is always dynamic here.
                yield Import(statement, including[-1] if including else None, where)
        elif isinstance(statement, config_parser.BindingStatement):
            name = ".".join(filter(None, (statement.selector, statement.arg_name)))
            yield _Binding(f"{statement.scope}/{name}".lstrip("/"), statement.value, source, where)


def _refuse_repeated_keys(text: str, source: str) -> None:
    """Gin would keep the last of them, and so lose a variant whose line was copied and not renamed."""
    keys: list[set[str]] = []
    for token, following in itertools.pairwise(tokenize.generate_tokens(io.StringIO(text).readline)):
        if token.string == "{":
            keys.append(set())
        elif token.string == "}":
            keys.pop()
        elif keys and token.type == tokenize.STRING and following.string == ":":
            if token.string[1:-1] in keys[-1]:
                raise UserError(f"{source}, line {token.start[0]}: {token.string} is listed twice.")
            keys[-1].add(token.string[1:-1])


def _expand(value: Any, macros: dict[str, Any], used: set[str], within: tuple[str, ...]) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_expand(item, macros, used, within) for item in value)
    if isinstance(value, dict):
        return {key: _expand(item, macros, used, within) for key, item in value.items()}
    if not isinstance(value, _Macro):
        return value
    if value.name not in macros or value.name in within:
        raise UserError(f"The macro %{value.name} has no value.{suggestion(value.name, macros)}")
    used.add(value.name)
    return _expand(macros[value.name], macros, used, (*within, value.name))
