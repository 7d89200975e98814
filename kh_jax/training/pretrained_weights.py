"""Loads the pretrained weights of a new run: those of its backbone, or GloVe's word vectors."""

import logging
from collections.abc import Iterator

import numpy as np

from kh_jax.backbones.weights import read_weights
from kh_jax.config.sections import Config
from kh_jax.models.parameters import Weights
from kh_jax.text.glove import check_glove, load_glove
from kh_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def pretrained_weights(
    config: Config, shapes: Weights, tokenizer: Tokenizer
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and the value of each weight that the config loads from a file. `shapes` maps the names
    of the model's weights to their `ShapeDtypeStruct`s."""
    if config.backbone and config.backbone.pretrained:
        yield from read_weights(config.backbone, shapes)
    if config.words and config.words.glove:
        tables: dict[int, np.ndarray] = {}
        for name, width in _embedding_widths(shapes, tokenizer.size).items():
            if width not in tables:
                tables[width], coverage = load_glove(
                    config.words.glove, tokenizer.ids_by_token(), width, config.training.seed
                )
                log.info("GloVe covers %.1f%% of the vocabulary.", 100 * coverage)
            yield name, tables[width]


def check_pretrained_weights(config: Config, shapes: Weights, vocabulary_size: int) -> None:
    """Raises if the files are missing or do not fit the model. It needs no tokenizer, and keeps no
    weights."""
    if config.backbone and config.backbone.pretrained:
        for _ in read_weights(config.backbone, shapes):
            pass
    if config.words and config.words.glove:
        for width in set(_embedding_widths(shapes, vocabulary_size).values()):
            check_glove(config.words.glove, width)


def _embedding_widths(shapes: Weights, vocabulary_size: int) -> dict[str, int]:
    """Returns the width of each embedding table that has a row for every word, by the table's name."""
    return {
        name: table.shape[1]
        for name, table in shapes.items()
        if name.split("/")[-1] == "embedding" and table.shape[0] == vocabulary_size
    }
