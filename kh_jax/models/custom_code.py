"""References from a config to a user's own functions and classes, and the importing of their modules.

A config stores only the names of such code. A stored run or export may come from anyone, so a module that it
refers to is imported only if the user also names that module, with `--import`. It is imported only when it is
needed: generating headlines does not import a custom optimiser.
"""

import dataclasses
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from kh_jax.errors import UserError, did_you_mean


class ImportNotAllowed(UserError):
    """A stored config refers to a module that the user has not allowed with `--import`."""


@dataclass(frozen=True, repr=False)
class Reference:
    """Gin's `@name` or `@name()`. Calling a reference calls its `value()`.

    Attributes:
        module: the module to import.
        name: the fully qualified name, which starts with `module`.
        called: whether it was written `@name()`.
        bindings: the names and values of its bound parameters.
        allowed: whether the module may be imported.
    """

    module: str
    name: str
    called: bool = False
    bindings: tuple[tuple[str, Any], ...] = field(default=(), hash=False)
    allowed: bool = field(default=True, compare=False)

    def __repr__(self) -> str:
        return f"@{self.name}()" if self.called else f"@{self.name}"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.value()(*arguments, **keywords)

    def target(self) -> Any:
        """Imports and returns the function or class itself, without its bindings."""
        if not self.allowed:
            raise ImportNotAllowed(
                f"This model was stored with {self!r}, and importing {self.module} would run its code. If "
                f"you trust that module, add `--import {self.module}`, or in Python "
                f"`imports=[{self.module!r}]`."
            )
        target: Any = import_module(self.module)
        for part in self.name.removeprefix(self.module).split(".")[1:]:
            if part.startswith("__") or not hasattr(target, part):
                location = f" in {target.__file__}" if getattr(target, "__file__", None) else ""
                raise UserError(f"{self!r}: there is no {part!r}{location}.{did_you_mean(part, dir(target))}")
            target = getattr(target, part)
            # Without this check, allowing one module would allow every module that it imports.
            if isinstance(target, ModuleType) and not is_within(target.__name__, self.module):
                raise UserError(f"{self!r} leads out of {self.module}. Import {target.__name__} itself.")
        if not callable(target):
            raise UserError(f"{self!r} is not a function or a class.")
        return target

    def value(self) -> Any:
        """Returns the target with its bindings applied, or for `@name()` the result of calling that."""
        return _value(self, self.allowed)

    def check(self) -> None:
        """Raises a UserError unless the target exists and accepts every bound parameter."""
        target = self.target()
        for name, _ in self.bindings:
            parameters = inspect.signature(target).parameters
            if name not in parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
                raise UserError(f"{self.name} has no parameter {name!r}.{did_you_mean(name, parameters)}")

    def require(self, setting: str, *arguments: Any, **keywords: Any) -> None:
        """Raises a UserError that names `setting` unless the signature of `value()` accepts these arguments.

        The function is not called, so each positional argument is just a name to show in the message.
        """
        try:
            inspect.signature(self.value()).bind(*arguments, **keywords)
        except (TypeError, ValueError) as error:
            if isinstance(error, UserError):
                raise
            argument_names = ", ".join([*map(str, arguments), *keywords])
            raise UserError(
                f"{setting} is called with ({argument_names}), which {self!r} cannot take: {error}."
            ) from None


@functools.cache
def _value(reference: Reference, allowed: bool) -> Any:
    """`allowed` is an argument so that it is part of the cache key, since `Reference` equality ignores it."""
    keywords = {name: replace_references(value, Reference.value) for name, value in reference.bindings}
    bound = functools.partial(reference.target(), **keywords)
    if not reference.called:
        return bound
    try:
        inspect.signature(bound).bind()
    except TypeError as error:
        raise UserError(f"{reference!r}: {error}. Bind it, as in {reference.name}.NAME = VALUE.") from None
    return bound()


def replace_references(value: Any, replace: Callable[[Reference], Any]) -> Any:
    """Applies `replace` to each reference in a binding's value, which may nest lists and dictionaries. Lists
    become tuples."""
    if isinstance(value, Reference):
        return replace(value)
    if isinstance(value, list | tuple):
        return tuple(replace_references(item, replace) for item in value)
    if isinstance(value, dict):
        return {key: replace_references(item, replace) for key, item in value.items()}
    return value


def references_in(value: Any) -> Iterator[Reference]:
    """Yields every reference in a config or a binding's value, including those in references' bindings."""
    if isinstance(value, Reference):
        yield value
        value = value.bindings
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from references_in(item)


def modules_of(value: Any) -> list[str]:
    """Returns the modules that the references in `value` need."""
    return sorted({reference.module for reference in references_in(value)})


def is_within(name: str, module: str) -> bool:
    """Returns whether the dotted `name` is `module` or lies inside it."""
    return f"{name}.".startswith(f"{module}.")


def append_to_sys_path(folder: str | os.PathLike[str]) -> None:
    """Adds `folder` at the end of `sys.path`, so that its files cannot shadow an installed package."""
    if (path := os.path.abspath(folder)) not in sys.path:
        sys.path.append(path)
    importlib.invalidate_caches()


def import_module(name: str) -> ModuleType:
    """Imports an installed module, or one in the working directory."""
    append_to_sys_path(".")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not is_within(name, error.name or ""):
            raise UserError(f"The module {name} cannot be imported: {error}.") from None
        raise UserError(
            f"There is no module {name!r} in this folder or on Python's path. If it is a file elsewhere, add "
            "`--import PATH.py`. A launched job needs `--include PATH.py`."
        ) from None


def import_user_modules(names: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Imports the modules or Python files that the user named, and returns their module names."""
    modules = []
    for name in map(str, [names] if isinstance(names, str | os.PathLike) else names):
        file = Path(name) if name.endswith(".py") else None
        if file:
            if not file.is_file():
                raise UserError(f"There is no file {name} to import.")
            append_to_sys_path(file.parent)
            name = file.stem
        if not all(part.isidentifier() for part in name.split(".")):
            raise UserError(f"{name!r} cannot be the name of a Python module.")
        module_file = getattr(import_module(name), "__file__", None)
        if file and not (module_file and file.samefile(module_file)):
            raise UserError(
                f"{file} cannot be imported, since {name} is already {module_file}. Rename the file."
            )
        modules.append(name)
    return modules
