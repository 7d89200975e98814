"""What a Python caller passes, as plain values: it may come from NumPy, pandas or a generator."""

from collections.abc import Iterable, Mapping
from typing import Any

from kh_jax.errors import UserError


def plain(value: Any) -> Any:
    """NumPy's and pandas' scalars and arrays as Python's."""
    return value.tolist() if hasattr(value, "tolist") else value


def listed(values: Any, name: str) -> list[Any]:
    """A single string counts as one."""
    if isinstance(values, Mapping) or hasattr(values, "columns"):
        raise UserError(
            f"`{name}` cannot be a {type(values).__name__}. Pass the column or the values themselves."
        )
    if isinstance(values := plain(values), str):
        return [values]
    if isinstance(values, bytes | bytearray) or not isinstance(values, Iterable):
        raise UserError(f"`{name}` must be strings, or one string, not {type(values).__name__}.")
    return list(map(plain, values))


def per_article(values: Any, articles: int, name: str) -> list[tuple[Any, ...]]:
    """Each entry is a text, several, or a gap. With one article, the list of its texts will do."""
    if values is None:
        return [()] * articles
    entries = listed(values, name)
    if articles == 1 and all(isinstance(entry, str) for entry in entries):
        return [tuple(entries)]
    if len(entries) != articles:
        raise UserError(f"Give one entry of {name} per article: there are {len(entries)} for {articles}.")
    return [
        tuple(entry) if isinstance(entry, list | tuple) else () if _is_gap(entry) else (entry,)
        for entry in entries
    ]


def _is_gap(value: Any) -> bool:
    """pandas has NaN and NA for a missing text."""
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>"))


def type_fault(*texts: Any) -> str | None:
    wrong = [type(text).__name__ for text in texts if not isinstance(text, str)]
    return f"Articles, headlines and keyphrases must be strings, not {wrong[0]}." if wrong else None
