"""Makes training pairs from unlabelled articles: a part of the input is masked, and becomes the target.

    spans           The <0> voted to <1> harbour.      ->  <0> board <1> dredge the </s>
    lead_sentence   <0> Fishermen cheered the plan.    ->  The board voted to dredge the harbour. </s>

The token cache holds the whole article, and the ranges of tokens that may be masked. The masks themselves are
drawn when a batch is made, so every epoch has new ones.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from kh_jax.config.sections import Config, Denoising, Features
from kh_jax.text.tokenizer import Tokenizer

# Keys of a cached example. MASKABLE holds the start and end of each range that may be masked. LENGTHS holds
# the maximum target length after masking, and the minimum number of tokens by which masking shortens the
# source.
MASKABLE, LENGTHS = "denoising/maskable", "denoising/lengths"
# A "sentence" with fewer tokens than this is a dateline or a caption, and is never masked.
_MIN_SENTENCE_TOKENS = 5


def span_counts(tokens: int, settings: Denoising) -> tuple[int, int]:
    """Returns the number of masked tokens and the number of spans, for a range of `tokens` tokens."""
    masked = min(max(1, round(tokens * settings.noise_density)), tokens - 1)
    return masked, min(max(1, round(masked / settings.mean_span_length)), tokens - masked)


def masking_features(
    ranges: Sequence[tuple[int, int]], settings: Denoising, features: Features
) -> dict[str, Any] | None:
    """Returns an example's MASKABLE and LENGTHS features, or None if the article is too short to mask.

    `ranges` are the token ranges of the source's segments for "spans", and of its first sentences for
    "lead_sentence". A source is one segment, except that a hierarchical model has one for each sentence or
    extractive summary.
    """
    if settings.method == "spans":
        ranges = [(start, end) for start, end in ranges if end - start > 1]
        counts = [span_counts(end - start, settings) for start, end in ranges]
        shortened = 0 if features.hierarchical else sum(masked - spans for masked, spans in counts)
        lengths = sum(map(sum, counts)) + 1, shortened
    else:
        # The last range is never masked, since it may be truncated and some text must remain.
        ranges = ranges[:-1][: settings.lead_sentences]
        ranges = [(start, end) for start, end in ranges if end - start >= _MIN_SENTENCE_TOKENS]
        longest = max((end - start for start, end in ranges), default=0)
        lengths = min(longest + 1, features.target_length), 0
    return (
        {MASKABLE: [position for pair in ranges for position in pair], LENGTHS: lengths} if ranges else None
    )


def sentinels(tokenizer: Tokenizer) -> list[int]:
    """Returns the ids that replace masked text: T5's `<extra_id_N>` tokens in order if the vocabulary has
    them, else its mask token, else its unknown token."""
    ids = tokenizer.ids_by_token()
    numbered = {
        int(match[1]): id_
        for token, id_ in ids.items()
        if (match := re.fullmatch(r"▁?<extra_id_(\d+)>", token))
    }
    return [numbered[n] for n in sorted(numbered)] or [
        ids.get("[MASK]", ids.get("<mask>", tokenizer.unknown))
    ]


class Masker:
    """Draws the denoising masks of a cached example."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._settings, self._features = config.denoising, config.features
        self._tokenizer, self._sentinels = tokenizer, np.array(sentinels(tokenizer), np.int32)

    def __call__(self, ids: np.ndarray, maskable: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the example's masked inputs and its targets. `maskable` is its MASKABLE feature."""
        rng, ranges, end = np.random.default_rng(seed), maskable.reshape(-1, 2), [self._tokenizer.end]
        if self._settings.method == "spans":
            spans = [span for start, stop in ranges for span in self._draw_spans(start, stop, rng)]
        else:
            spans = [ranges[rng.integers(len(ranges))]]
        pieces, sentinel_ids = np.split(ids, np.ravel(spans)), np.resize(self._sentinels, (len(spans), 1))
        kept, masked = pieces[::2], pieces[1::2]
        inputs = np.concatenate(
            [*(x for pair in zip(kept, sentinel_ids, strict=False) for x in pair), kept[-1]]
        )
        if self._settings.method == "spans":
            targets = np.concatenate(
                [*(x for pair in zip(sentinel_ids, masked, strict=True) for x in pair), end]
            )
        else:
            targets = np.concatenate([*masked, end])[: self._features.target_length]
        return (
            self._renumber_extended_ids(inputs, targets)
            if self._features.extended_vocabulary
            else (inputs, targets)
        )

    def _draw_spans(self, start: int, stop: int, rng: np.random.Generator) -> np.ndarray:
        """Returns the starts and ends [span, 2] of random spans, with at least one token between spans."""
        masked, count = span_counts(int(stop - start), self._settings)
        kept_before = np.sort(rng.choice(stop - start - masked + 1, count, replace=False))
        cuts = np.sort(rng.choice(masked - 1, count - 1, replace=False)) + 1
        masked_before = np.concatenate([[0], cuts, [masked]])
        return start + kept_before[:, None] + np.stack([masked_before[:-1], masked_before[1:]], 1)

    def _renumber_extended_ids(
        self, inputs: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Renumbers the extended vocabulary's ids for the words that remain in the masked inputs.

        These ids stand for out-of-vocabulary words, which the model can generate only by copying. So such a
        word becomes the unknown token if all its occurrences in the inputs were masked.
        """
        size, unknown = self._tokenizer.size, self._tokenizer.unknown
        copyable = np.unique(inputs[inputs >= size])

        def renumber(ids: np.ndarray) -> np.ndarray:
            extended = np.where(np.isin(ids, copyable), size + np.searchsorted(copyable, ids), unknown)
            return np.where(ids < size, ids, extended)

        return renumber(inputs), renumber(targets)
