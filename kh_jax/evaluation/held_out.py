"""Removes from an evaluation split the articles that any of the models involved was trained on."""

import logging

from kh_jax.data.dataset import Split
from kh_jax.data.trained_articles import read_hashes_with_keyphrase_model, union

log = logging.getLogger(__name__)


def without_training_articles(split: Split, *models: str | None) -> Split:
    """Returns the split without the training articles of `models`, which are locations of runs or exports.

    None, "tfidf" and "gold" are ignored, so that the value of `--keyphrases` can be passed as it is.
    """
    hashes_by_model = {
        model: read_hashes_with_keyphrase_model(model)
        for model in models
        if model and model not in ("tfidf", "gold")
    }
    for location in (location for location, hashes in hashes_by_model.items() if not len(hashes)):
        log.warning("%s has no record of its training articles, so none is left out for it.", location)
    unseen = split.without(union(hashes_by_model.values()))
    if unseen.left_out:
        log.info(
            "Left out %d of the %d %s articles, which were used in training.",
            len(unseen.left_out),
            len(split.records),
            split.name,
        )
    return unseen
