"""From example numbers to the padded arrays of a batch."""

from typing import NamedTuple

import numpy as np

from kh_jax.config.sections import Config
from kh_jax.data import denoising
from kh_jax.data.features import pad_rows, split_segments
from kh_jax.data.shards import Examples
from kh_jax.text.tokenizer import Tokenizer

HostBatch = dict[str, np.ndarray]


class Shape(NamedTuple):
    segments: int
    source: int
    keyphrase: int
    target: int


def target_length(config: Config) -> int:
    """The most tokens that a training target has."""
    features = config.features
    if config.denoising.method != "spans":
        return features.target_length
    segments = features.segments if features.hierarchical else 1
    masked = segments * sum(denoising.span_counts(features.source_length - 1, config.denoising)) + 1
    return max(features.target_length, masked + -masked % 4)


class Collator:
    """Denoising needs the `tokenizer`."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None = None) -> None:
        self._config = config
        self._mask = denoising.Masker(config, tokenizer) if tokenizer and config.denoising.enabled else None

    def __call__(
        self, examples: Examples, rows: np.ndarray, shape: Shape, draws: np.ndarray, noise_seeds: np.ndarray
    ) -> HostBatch:
        """Args:
        rows: [row], the examples' numbers. Rows of -1 come last, and are all padding.
        draws: [row, 2] in [0, 1), which pick each row's keyphrase.
        noise_seeds: [row], from which denoising draws each row's masks.
        """
        size, rows, config = len(rows), rows[rows >= 0], self._config
        inputs, targets = examples.rows("inputs", rows), examples.rows("targets", rows)
        if self._mask:
            masked = list(map(self._mask, inputs, examples.rows(denoising.MASKABLE, rows), noise_seeds))
            inputs, targets = [pair[0] for pair in masked], [pair[1] for pair in masked]
        source = (shape.segments, shape.source) if config.features.hierarchical else (shape.source,)
        batch = {
            "inputs": pad_rows(inputs, (size, *source)),
            "targets": pad_rows(targets, (size, shape.target)),
        }
        if config.model.reads_keyphrase:
            choices = map(split_segments, examples.rows("keyphrases", rows))
            picked = [self._keyphrase(phrases, draw) for phrases, draw in zip(choices, draws, strict=False)]
            batch["keyphrases"] = pad_rows(picked, (size, shape.keyphrase))
        for name in examples.extra_tokens:
            batch[name] = pad_rows(examples.rows(name, rows), (size, shape.target))
        return batch | {name: np.pad(x[rows], (0, size - len(rows))) for name, x in examples.floats.items()}

    def _keyphrase(self, phrases: list[np.ndarray], draw: np.ndarray) -> np.ndarray:
        """Draws of zero give the record's first keyphrase. `Featurizer` lays the alternatives out."""
        features, (which, kind) = self._config.features, draw
        if features.found_share + features.absent_share and not self._mask:
            gap = next(place for place, ids in enumerate(phrases) if not len(ids))
            phrases, (absent, *found) = phrases[:gap], phrases[gap + 1 :]
            if not phrases or kind > 1 - features.absent_share:
                return absent
            if found and kind > 1 - features.absent_share - features.found_share:
                return found[int(which * len(found))]
        is_random = self._config.training.keyphrase_choice == "random"
        return phrases[int(which * len(phrases)) if is_random else 0]
