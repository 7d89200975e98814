"""A user's own functions and classes, which a config names and does not hold.

A stored run or export may come from anyone, so the code that it names is imported only if the user names that
module too, and only when it is needed: to write headlines, a model needs no optimiser.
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

from kh_jax.errors import UserError, suggestion


class NotNamed(UserError):
    """A stored config needs a module that the user has not named."""


@dataclass(frozen=True, repr=False)
class Reference:
    """Gin's `@name`, or `@name()` if it is `called`, with the `bindings` of its parameters. `name` is in
    full, and starts with `module`. Calling the reference calls what it stands for."""

    module: str
    name: str
    called: bool = False
    bindings: tuple[tuple[str, Any], ...] = field(default=(), hash=False)
    allowed: bool = field(default=True, compare=False)

    def __repr__(self) -> str:
        return f"@{self.name}{'()' * self.called}"

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.value()(*arguments, **keywords)

    def target(self) -> Any:
        """The function or class itself, without its bindings."""
        if not self.allowed:
            raise NotNamed(
                f"This model was stored with {self!r}, and importing {self.module} would run its code. If "
                f"you trust that module, add `--import {self.module}`, or in Python "
                f"`imports=[{self.module!r}]`."
            )
        found: Any = import_module(self.module)
        for part in self.name.removeprefix(self.module).split(".")[1:]:
            if part.startswith("__") or not hasattr(found, part):
                where = f" in {found.__file__}" if getattr(found, "__file__", None) else ""
                raise UserError(f"{self!r}: there is no {part!r}{where}.{suggestion(part, dir(found))}")
            found = getattr(found, part)
            # Else naming one module would open every module that it imports.
            if isinstance(found, ModuleType) and not is_within(found.__name__, self.module):
                raise UserError(f"{self!r} leads out of {self.module}. Import {found.__name__} itself.")
        if not callable(found):
            raise UserError(f"{self!r} is not a function or a class.")
        return found

    def value(self) -> Any:
        return _value(self, self.allowed)

    def takes(self, parameter: str) -> bool:
        parameters = self._parameters()
        return parameter in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.target()).parameters)

    def check(self) -> None:
        self.target()
        for name, _ in self.bindings:
            if not self.takes(name):
                raise UserError(
                    f"{self.name} has no parameter {name!r}.{suggestion(name, self._parameters())}"
                )

    def require(self, setting: str, *arguments: Any, **keywords: Any) -> None:
        """Checks that the call which `setting` will get fits, so that a misfit is not a traceback."""
        try:
            inspect.signature(self.value()).bind(*arguments, **keywords)
        except (TypeError, ValueError) as error:
            if isinstance(error, UserError):
                raise
            given = ", ".join([*map(str, arguments), *keywords])
            raise UserError(
                f"{setting} is called with ({given}), which {self!r} cannot take: {error}."
            ) from None


@functools.cache
def _value(reference: Reference, allowed: bool) -> Any:
    """`allowed` is in the key, since equality leaves it out."""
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
    """Of a binding's value, which may be a list or a dictionary."""
    if isinstance(value, Reference):
        return replace(value)
    if isinstance(value, list | tuple):
        return tuple(replace_references(item, replace) for item in value)
    if isinstance(value, dict):
        return {key: replace_references(item, replace) for key, item in value.items()}
    return value


def references_in(value: Any) -> Iterator[Reference]:
    """All of them, at any depth: in a config, a binding's value, or another reference's bindings."""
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
    return sorted({reference.module for reference in references_in(value)})


def is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def search_also(folder: str | os.PathLike[str]) -> None:
    """Last, so that a file there hides no installed package."""
    if (place := os.path.abspath(folder)) not in sys.path:
        sys.path.append(place)
    importlib.invalidate_caches()


def import_module(name: str) -> ModuleType:
    """An installed module, or one in the working folder."""
    search_also(".")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not is_within(name, error.name or ""):
            raise UserError(f"The module {name} cannot be imported: {error}.") from None
        raise UserError(
            f"There is no module {name!r} in this folder or on Python's path. If it is a file elsewhere, add "
            "`--import PATH.py`. A launched job needs `--include PATH.py`."
        ) from None


def import_named(names: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Imports the modules or Python files that the user named, and returns their names as modules."""
    modules = []
    for name in map(str, [names] if isinstance(names, str | os.PathLike) else names):
        file = Path(name) if name.endswith(".py") else None
        if file:
            if not file.is_file():
                raise UserError(f"There is no file {name} to import.")
            search_also(file.parent)
            name = file.stem
        if not all(part.isidentifier() for part in name.split(".")):
            raise UserError(f"{name!r} cannot be the name of a Python module.")
        found = getattr(import_module(name), "__file__", None)
        if file and not (found and file.samefile(found)):
            raise UserError(f"{file} cannot be imported, since {name} is already {found}. Rename the file.")
        modules.append(name)
    return modules
