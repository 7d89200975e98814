"""Applies a caller's overrides to a model's decoding settings."""

from collections.abc import Mapping
from typing import Any

from kh_jax.config.bindings import override
from kh_jax.config.sections import Config
from kh_jax.decoding.settings import Decoding
from kh_jax.errors import UserError, did_you_mean

# A character limit lowers the model's `min_words` until each word has this many characters, with its space.
_CHARACTERS_PER_WORD = 12


def override_decoding(config: Config, changes: Mapping[str, Any]) -> Decoding:
    """Returns the model's decoding settings with `changes` applied.

    Defaults that would contradict a change are adjusted too. For example, a word limit raises `max_tokens`.
    """
    defaults = config.decoding
    for name in changes.keys() - vars(defaults).keys():
        raise UserError(f"There is no decoding setting {name!r}.{did_you_mean(name, vars(defaults))}")
    implied = {"min_words": defaults.min_words}
    if changes.get("top_p") is not None:
        implied["beam"] = 1
    for name, per_word in (("max_words", 1), ("max_characters", _CHARACTERS_PER_WORD)):
        if isinstance(limit := changes.get(name), int):
            implied["min_words"] = min(implied["min_words"], max(limit // per_word, 1))
    if isinstance(num_words := changes.get("max_words") or changes.get("min_words"), int):
        implied["max_tokens"] = max(defaults.max_tokens, min(2 * num_words + 2, 128))
    bindings = {f"Decoding.{name}": value for name, value in (implied | dict(changes)).items()}
    return override(config, bindings).decoding
