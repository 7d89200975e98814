"""Reads and writes gin files.

Only gin's parser is used, and not its global registry. The result is one frozen `Config`, so a process can
hold many configs, and a binding that nothing uses can be reported as an error.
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
from kh_jax.backbones.tensor2tensor_folder import is_tensor2tensor_folder
from kh_jax.config.bindings import MODEL_SETTING, MODELS, check_name, from_bindings, to_bindings
from kh_jax.config.hparams import folder_as_gin
from kh_jax.config.sections import Config, Evaluation
from kh_jax.errors import UserError, did_you_mean
from kh_jax.models.custom_code import (
    Reference,
    append_to_sys_path,
    import_module,
    is_within,
    modules_of,
    references_in,
)
from kh_jax.reading.formats import read_text_lines
from kh_jax.storage import migrations

SHIPPED_CONFIGS_FOLDER = Path(kh_jax.gin_configs.__file__).parent


@dataclass(frozen=True)
class _Macro:
    name: str


@dataclass(frozen=True)
class _UnresolvedReference:
    """A `@reference` as it appears in the file, before its name is resolved against the imports."""

    name: str
    called: bool


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> _UnresolvedReference:
        return _UnresolvedReference(scoped_configurable_name, evaluate)

    def macro(self, macro_name: str) -> _Macro:
        return _Macro(macro_name)


class _Binding(NamedTuple):
    """One binding. `source` names its config or flag, and `where` adds the line, for error messages."""

    name: str
    value: Any
    source: str
    where: str


class Import(NamedTuple):
    """An import statement. `file` is its gin file, or None if it came from a flag."""

    statement: config_parser.ImportStatement
    file: str | None
    where: str


class Statements(NamedTuple):
    """Parsed gin, before any module is imported. Names are fully qualified, and `files` lists the gin files
    that were read."""

    bindings: list[_Binding]
    imports: list[Import]
    files: list[str]


def shipped_configs() -> list[str]:
    return sorted(
        str(file.relative_to(SHIPPED_CONFIGS_FOLDER).with_suffix(""))
        for file in SHIPPED_CONFIGS_FOLDER.rglob("*.gin")
    )


def read_statements(
    configs: Sequence[str], bindings: Sequence[str], allowed: Collection[str] | None = None
) -> Statements:
    """Parses configs and bindings, without importing anything.

    An import statement applies to all the files and bindings. References may import only the modules in
    `allowed`, or any module if that is None.
    """
    parsed = [each for name in configs for each in _read_file(name, ())]
    parsed += [each for text in bindings for each in _parse(text, f"--gin {text!r}", ())]
    imports = [each for each in parsed if isinstance(each, Import)]
    aliases: dict[str, str] = {}
    for statement, _, where in imports:
        alias = statement.bound_name()
        full_name = statement.module if statement.alias or statement.is_from else alias
        if aliases.setdefault(alias, full_name) != full_name:
            raise UserError(
                f"{where}: {alias} already stands for {aliases[alias]}. Import it `as` another name."
            )

    def qualify(name: str) -> str:
        first, dot, rest = name.partition(".")
        return aliases.get(first, first) + dot + rest if dot else name

    def resolve_references(value: Any, where: str) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(resolve_references(item, where) for item in value)
        if isinstance(value, dict):
            return {key: resolve_references(item, where) for key, item in value.items()}
        if not isinstance(value, _UnresolvedReference):
            return value
        # To use one function with two sets of bindings, the user must write a wrapper instead of a scope.
        if "/" in value.name:
            raise UserError(
                f"{where}: scopes do not work. For other bindings, wrap it in a function of its own."
            )
        if "." not in value.name:  # A built-in model, such as @Transformer().
            return value.name
        name = qualify(value.name)
        modules = [each.statement.module for each in imports if is_within(name, each.statement.module)]
        if not modules:
            raise UserError(f"{where}: @{value.name} needs `import {name.rpartition('.')[0]}`.")
        module = max(modules, key=len)
        is_allowed = allowed is None or any(is_within(module, each) for each in allowed)
        return Reference(module, name, value.called, allowed=is_allowed)

    resolved = [
        each._replace(name=qualify(each.name), value=resolve_references(each.value, each.where))
        for each in parsed
        if isinstance(each, _Binding)
    ]
    return Statements(resolved, imports, [each for each in parsed if isinstance(each, str)])


def import_modules(imports: Iterable[Import]) -> None:
    """Imports each module. The folder of the gin file that imports it is searched too."""
    for statement, file, where in imports:
        if file and not storage.is_remote(file):
            append_to_sys_path(Path(file).parent)
        try:
            import_module(statement.module)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None


def load_config(configs: Sequence[str], bindings: Sequence[str] = ()) -> Config:
    """Returns the config that these gin files and bindings describe.

    Each of `configs` is a name under gin_configs/ or a file. Later configs override earlier ones, and
    `bindings` override all of them. The user chose these configs, so their imports are trusted and run.
    """
    statements = read_statements(configs, bindings)
    import_modules(statements.imports)
    config = _to_config(statements)
    for reference in references_in(config):
        reference.check()
    return config


def load_evaluation(bindings: Sequence[str]) -> Evaluation:
    """Returns the `Evaluation` section for scoring a trained model. Any other binding is an error."""
    model = f"{MODEL_SETTING} = @{next(iter(MODELS))}()"
    config = load_config([], [model, *bindings])
    if dataclasses.replace(config, evaluation=Evaluation()) != load_config([], [model]):
        raise UserError(
            "Here --gin binds only Evaluation.metrics, and their parameters. Set decoding with flags."
        )
    return config.evaluation


def read_stored_config(file: str, imports: Collection[str] = ()) -> Config:
    """Reads a run's stored config. Its references may import only the modules in `imports`."""
    return _to_config(read_statements([file], [], imports))


def _to_config(parsed: Statements) -> Config:
    macros = {binding.name: binding.value for binding in parsed.bindings if "." not in binding.name}
    statements = [binding for binding in parsed.bindings if binding.name not in macros]
    used_macros: set[str] = set()
    values = [(binding, _expand_macros(binding.value, macros, used_macros, ())) for binding in statements]
    model = {binding.name: value for binding, value in values}.get(MODEL_SETTING)
    custom_model = model if isinstance(model, Reference) else None
    for binding in statements:
        if binding.name.startswith("Sweep."):
            raise UserError(f"{binding.where}: this belongs to a sweep. Run it with `kh-jax sweep`.")
        if not any(is_within(binding.name, each.statement.module) for each in parsed.imports):
            check_name(binding.name, binding.where, custom_model)
    for name in sorted(macros.keys() - used_macros):
        check_name(name, "Nothing uses this macro, and")

    rate_sources = [binding.source for binding in statements if binding.name == "Schedule.learning_rate"]
    for earlier, later in itertools.pairwise(rate_sources):
        if earlier.startswith("schedules/") and later.startswith("sizes/"):
            raise UserError(f"{later} would replace the learning rate of {earlier}. Name the size first.")

    # A file may set sizes for several models. If the chosen model is among them, the file's bindings for the
    # other models are ignored.
    sources_for_model = {binding.source for binding in statements if binding.name.startswith(f"{model}.")}
    return from_bindings(
        {
            binding.name: value
            for binding, value in values
            if not (
                binding.source in sources_for_model
                and binding.name.split(".")[0] in MODELS.keys() - {str(model)}
            )
        }
    )


def to_gin(config: Config) -> str:
    bindings = to_bindings(config)
    model = bindings.pop(MODEL_SETTING)
    imports = [f"import {module}" for module in modules_of(config)]
    model_line = f"{MODEL_SETTING} = {model}" if config.custom_model else f"{MODEL_SETTING} = @{model}()"
    lines = [*imports, "", model_line] if imports else [model_line]
    for name in sorted(bindings, key=lambda name: name.rpartition(".")[0]):
        if not lines[-1].startswith(name.rpartition(".")[0] + "."):
            lines.append("")
        lines.append(f"{name} = {bindings[name]!r}")
    return "\n".join(lines) + "\n"


def _read_file(name: str, including: tuple[str, ...]) -> Iterator[_Binding | Import | str]:
    """Yields the paths, bindings and imports of a config and of the files that it includes. `including` is
    the chain of files that led to it."""
    beside = [storage.path(including[-1]).parent / name] if including and not storage.is_remote(name) else []
    for file in (
        *beside,
        storage.path(name),
        SHIPPED_CONFIGS_FOLDER / name,
        SHIPPED_CONFIGS_FOLDER / f"{name}.gin",
    ):
        if file.exists() and not file.is_dir():
            if str(file) in including:
                raise UserError(f"{file} includes itself.")
            text = migrations.gin_text(file, "".join(f"{line}\n" for line in read_text_lines(str(file))))
            yield str(file)
            yield from _parse(text, name, (*including, str(file)))
            return
    if not storage.is_remote(name) and is_tensor2tensor_folder(name):
        yield from _parse(folder_as_gin(name), name, ())
        return
    raise UserError(f"There is no config or file {name!r}.{did_you_mean(name, shipped_configs())}")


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
            yield from _read_file(statement.filename, including)
        elif isinstance(statement, config_parser.ImportStatement):
            if not is_within(statement.module, "__gin__"):  # Registration is always dynamic here.
                yield Import(statement, including[-1] if including else None, where)
        elif isinstance(statement, config_parser.BindingStatement):
            name = ".".join(filter(None, (statement.selector, statement.arg_name)))
            yield _Binding(f"{statement.scope}/{name}".lstrip("/"), statement.value, source, where)


def _refuse_repeated_keys(text: str, source: str) -> None:
    """Raises an error if a dictionary has a key twice. Gin would keep only the last value, and so silently
    drop a sweep variant whose line was copied but not renamed."""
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


def _expand_macros(value: Any, macros: dict[str, Any], used: set[str], enclosing: tuple[str, ...]) -> Any:
    """Returns `value` with each %macro replaced by its value, and adds those macros' names to `used`."""
    if isinstance(value, list | tuple):
        return tuple(_expand_macros(item, macros, used, enclosing) for item in value)
    if isinstance(value, dict):
        return {key: _expand_macros(item, macros, used, enclosing) for key, item in value.items()}
    if not isinstance(value, _Macro):
        return value
    if value.name not in macros or value.name in enclosing:
        raise UserError(f"The macro %{value.name} has no value.{did_you_mean(value.name, macros)}")
    used.add(value.name)
    return _expand_macros(macros[value.name], macros, used, (*enclosing, value.name))
