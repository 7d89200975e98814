"""Keeps the paths of the machine that trained a model out of an export, which is made to be shared."""

import os
from dataclasses import replace

from kh_jax import storage
from kh_jax.config.bindings import override, to_bindings
from kh_jax.inference.saved_model import SavedModel

# An export never reads these again: it holds the weights, the tokenizer and a copy of the checker.
_LOCATIONS = ("Backbone.name", "WordVocabulary.glove", "Decoding.checker")


def without_local_paths(saved: SavedModel) -> SavedModel:
    """A folder, a file or a bucket's address is cut to its last name. A name on the Hub stays."""
    bindings = to_bindings(saved.config)
    names = {
        setting: storage.path(place).name
        for setting in _LOCATIONS
        if os.path.isabs(place := bindings.get(setting, ""))
        or place.startswith((".", "~"))
        or storage.is_remote(place)
    }
    # Each evaluation lists the settings of its search, with the checker's place. The config has them too.
    evaluations = [
        {name: x for name, x in scores.items() if name != "decoding"}
        for scores in saved.history["evaluations"]
    ]
    config = override(saved.config, names) if names else saved.config
    return replace(saved, config=config, history=saved.history | {"evaluations": evaluations})
