"""Builds the padded arrays of a batch from the indices of its examples."""

from typing import NamedTuple

import numpy as np

from kh_jax.config.sections import Config
from kh_jax.data import denoising
from kh_jax.data.features import pad_rows, split_segments
from kh_jax.data.shards import Examples
from kh_jax.text.tokenizer import Tokenizer

HostBatch = dict[str, np.ndarray]


class Shape(NamedTuple):
    """The lengths to which a batch is padded. A hierarchical model reads several segments (sentences or
    extracts), and `source` is then the length of each."""

    segments: int
    source: int
    keyphrase: int
    target: int


def target_length(config: Config) -> int:
    """Returns the maximum length of a training target, which span corruption may increase."""
    features = config.features
    if config.denoising.method != "spans":
        return features.target_length
    segments = features.segments if features.hierarchical else 1
    masked = segments * sum(denoising.span_counts(features.source_length - 1, config.denoising)) + 1
    return max(features.target_length, masked + -masked % 4)


class Collator:
    """Pads examples, picks each one's keyphrase and applies denoising masks. Only denoising needs the
    `tokenizer`."""

    def __init__(self, config: Config, tokenizer: Tokenizer | None = None) -> None:
        self._config = config
        self._masker = denoising.Masker(config, tokenizer) if tokenizer and config.denoising.enabled else None

    def __call__(
        self,
        examples: Examples,
        rows: np.ndarray,
        shape: Shape,
        keyphrase_draws: np.ndarray,
        noise_seeds: np.ndarray,
    ) -> HostBatch:
        """Returns the batch's arrays by feature name.

        Args:
            rows: [batch], indices into `examples`. An index of -1 gives a row of padding, and comes last.
            keyphrase_draws: [batch, 2], uniform in [0, 1). They pick each row's keyphrase.
            noise_seeds: [batch], the seeds of each row's denoising masks.
        """
        size, rows, config = len(rows), rows[rows >= 0], self._config
        inputs, targets = examples.rows("inputs", rows), examples.rows("targets", rows)
        if self._masker:
            masked = list(map(self._masker, inputs, examples.rows(denoising.MASKABLE, rows), noise_seeds))
            inputs, targets = [pair[0] for pair in masked], [pair[1] for pair in masked]
        source = (shape.segments, shape.source) if config.features.hierarchical else (shape.source,)
        batch = {
            "inputs": pad_rows(inputs, (size, *source)),
            "targets": pad_rows(targets, (size, shape.target)),
        }
        if config.model.reads_keyphrase:
            choices = map(split_segments, examples.rows("keyphrases", rows))
            picked = [
                self._pick_keyphrase(phrases, draw)
                for phrases, draw in zip(choices, keyphrase_draws, strict=False)
            ]
            batch["keyphrases"] = pad_rows(picked, (size, shape.keyphrase))
        for name in examples.extra_tokens:
            batch[name] = pad_rows(examples.rows(name, rows), (size, shape.target))
        return batch | {name: np.pad(x[rows], (0, size - len(rows))) for name, x in examples.floats.items()}

    def _pick_keyphrase(self, phrases: list[np.ndarray], draw: np.ndarray) -> np.ndarray:
        """Returns the ids of the keyphrase that one example is trained with.

        `phrases` holds the record's keyphrases, followed by any `Featurizer._alternative_keyphrases`.
        `draw[1]` chooses between a record's keyphrase, a TF-IDF one and the empty one, and `draw[0]` chooses
        among those of that kind. `Features.found_share` is the probability of a TF-IDF keyphrase, and
        `Features.absent_share` that of the empty one. Draws of zero give the record's first keyphrase.
        """
        features, (index_draw, kind_draw) = self._config.features, draw
        if (features.found_share or features.absent_share) and not self._masker:
            # An entry with no ids ends the record's keyphrases. The empty keyphrase is one end token.
            divider = next(index for index, ids in enumerate(phrases) if not len(ids))
            phrases, (empty_phrase, *tfidf_phrases) = phrases[:divider], phrases[divider + 1 :]
            if not phrases or kind_draw > 1 - features.absent_share:
                return empty_phrase
            if tfidf_phrases and kind_draw > 1 - features.absent_share - features.found_share:
                return tfidf_phrases[int(index_draw * len(tfidf_phrases))]
        is_random = self._config.training.keyphrase_choice == "random"
        return phrases[int(index_draw * len(phrases)) if is_random else 0]
