"""Converts a Python caller's arguments, which may come from NumPy, pandas or a generator, to lists."""

from collections.abc import Iterable, Mapping
from typing import Any

from kh_jax.errors import UserError


def to_python(value: Any) -> Any:
    """Converts a NumPy or pandas scalar or array to a Python scalar or list."""
    return value.tolist() if hasattr(value, "tolist") else value


def to_list(values: Any, name: str) -> list[Any]:
    """Returns the argument called `name` as a list. A single string becomes a list of one."""
    if isinstance(values, Mapping) or hasattr(values, "columns"):
        raise UserError(
            f"`{name}` cannot be a {type(values).__name__}. Pass the column or the values themselves."
        )
    if isinstance(values := to_python(values), str):
        return [values]
    if isinstance(values, bytes | bytearray) or not isinstance(values, Iterable):
        raise UserError(f"`{name}` must be strings, or one string, not {type(values).__name__}.")
    return list(map(to_python, values))


def per_article(values: Any, num_articles: int, name: str) -> list[tuple[Any, ...]]:
    """Returns one tuple of texts for each article.

    `values` has an entry for each article, which is a text, a list of texts, or missing. If there is only one
    article, `values` may also be the flat list of its texts.
    """
    if values is None:
        return [()] * num_articles
    entries = to_list(values, name)
    if num_articles == 1 and all(isinstance(entry, str) for entry in entries):
        return [tuple(entries)]
    if len(entries) != num_articles:
        raise UserError(f"Give one entry of {name} per article: there are {len(entries)} for {num_articles}.")
    return [
        tuple(entry) if isinstance(entry, list | tuple) else () if _is_missing(entry) else (entry,)
        for entry in entries
    ]


def _is_missing(value: Any) -> bool:
    """Returns whether the value is None, or one of pandas' missing values, NaN and NA."""
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>"))


def type_error_message(*texts: Any) -> str | None:
    """Returns an error message if any of `texts` is not a string, and otherwise None."""
    wrong = [type(text).__name__ for text in texts if not isinstance(text, str)]
    return f"Articles, headlines and keyphrases must be strings, not {wrong[0]}." if wrong else None
