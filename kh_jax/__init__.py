"""News headline generators in JAX. The public Python interface is `load`, `Headline` and `UserError`.

`kh_jax.extend` has the building blocks for custom models and objectives.
"""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from kh_jax.errors import UserError
from kh_jax.version import __version__ as __version__

if TYPE_CHECKING:
    from kh_jax.inference.candidates import Headline
    from kh_jax.inference.headliner import Headliner

__all__ = ["Headline", "UserError", "load"]


def load(
    path: "str | os.PathLike[str]",
    imports: "Iterable[str | os.PathLike[str]]" = (),
    *,
    warm: bool = False,
    dtype: str = "auto",
    language: str | None = None,
) -> "Headliner":
    """Loads a trained model, as in `kh_jax.load(path).headlines(articles, k=3)`.

    Args:
        path: the folder of a training run or an export.
        imports: the modules or Python files that define a model's custom code, if it has any.
        warm: compile now, so that the first calls with few articles do not have to.
        dtype: "float32", "bfloat16", or "auto" for the one that is faster on this device.
        language: a code such as "fr", which replaces the language that the model has recorded. An article
            that is clearly not in the model's language gets an error.

    Returns:
        A `Headliner`, which has the methods `headlines` and `check`.
    """
    from kh_jax.inference.headliner import Headliner
    from kh_jax.inference.saved_model import read_model
    from kh_jax.models.custom_code import import_user_modules
    from kh_jax.text.languages import language_code

    if not isinstance(path, str | os.PathLike):
        raise UserError(f"`path` must be a string or a path, not {type(path).__name__}.")
    if not isinstance(language, str | None):
        raise UserError(f"`language` is a code such as 'fr', not {type(language).__name__}.")
    code = None if language is None else language_code(language)
    saved = read_model(path, imports=import_user_modules(imports)).with_language(code)
    return Headliner(saved, dtype=dtype, warm=warm)


def __getattr__(name: str) -> Any:
    # `Headline` is imported lazily, because its module imports JAX, which takes seconds.
    if name == "Headline":
        from kh_jax.inference.candidates import Headline

        return Headline
    raise AttributeError(f"module 'kh_jax' has no attribute {name!r}")
