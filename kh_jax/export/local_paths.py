"""Removes the training machine's paths from a model before export, since exports are shared."""

import os
from dataclasses import replace

from kh_jax import storage
from kh_jax.config.bindings import override, to_bindings
from kh_jax.inference.saved_model import SavedModel

# These settings can hold a path. An export never reads them, because it includes the weights, the tokenizer
# and a copy of the checker, the entailment model that checks headlines.
_PATH_SETTINGS = ("Backbone.name", "WordVocabulary.glove", "Decoding.checker")


def without_local_paths(saved: SavedModel) -> SavedModel:
    """Shortens each local path or bucket URL in the config to its last component. Hub names are kept."""
    bindings = to_bindings(saved.config)
    names = {
        setting: storage.path(location).name
        for setting in _PATH_SETTINGS
        if os.path.isabs(location := bindings.get(setting, ""))
        or location.startswith((".", "~"))
        or storage.is_remote(location)
    }
    # The decoding settings are removed from each stored evaluation, because they hold the checker's path.
    evaluations = [
        {name: x for name, x in scores.items() if name != "decoding"}
        for scores in saved.history["evaluations"]
    ]
    config = override(saved.config, names) if names else saved.config
    return replace(saved, config=config, history=saved.history | {"evaluations": evaluations})
