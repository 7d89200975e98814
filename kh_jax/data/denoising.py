"""Makes training pairs from unlabelled articles, by masking a part and asking for it.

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

# Keys of a cached example. The first holds the start and end of each range. The second holds the length of
# the longest target that masking can give, and how many tokens it takes out of the source at least.
MASKABLE, LENGTHS = "denoising/maskable", "denoising/lengths"
# A shorter "sentence" is a dateline or a caption.
_LEAST_SENTENCE_TOKENS = 5


def span_counts(tokens: int, settings: Denoising) -> tuple[int, int]:
    """How many of so many tokens are masked, and in how many spans."""
    masked = min(max(1, round(tokens * settings.noise_density)), tokens - 1)
    return masked, min(max(1, round(masked / settings.mean_span_length)), tokens - masked)


def unmasked_example(
    ranges: Sequence[tuple[int, int]], settings: Denoising, features: Features
) -> dict[str, Any] | None:
    """`ranges` are the source's segments for "spans", and its first sentences for "lead_sentence". None, if
    the article is too short to mask."""
    if settings.method == "spans":
        ranges = [(start, end) for start, end in ranges if end - start > 1]
        counts = [span_counts(end - start, settings) for start, end in ranges]
        shortened = 0 if features.hierarchical else sum(masked - spans for masked, spans in counts)
        lengths = sum(map(sum, counts)) + 1, shortened
    else:
        # The last range is never masked: the source's end may have cut it, and some text must remain.
        ranges = ranges[:-1][: settings.lead_sentences]
        ranges = [(start, end) for start, end in ranges if end - start >= _LEAST_SENTENCE_TOKENS]
        longest = max((end - start for start, end in ranges), default=0)
        lengths = min(longest + 1, features.target_length), 0
    return {MASKABLE: [place for pair in ranges for place in pair], LENGTHS: lengths} if ranges else None


def sentinels(tokenizer: Tokenizer) -> list[int]:
    """The ids that stand for masked text: T5's numbered ones, or the mask token, or else the unknown
    token."""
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
    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._settings, self._features = config.denoising, config.features
        self._tokenizer, self._sentinels = tokenizer, np.array(sentinels(tokenizer), np.int32)

    def __call__(self, ids: np.ndarray, maskable: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and the targets of one example."""
        random, ranges, end = np.random.default_rng(seed), maskable.reshape(-1, 2), [self._tokenizer.end]
        if self._settings.method == "spans":
            spans = [span for start, stop in ranges for span in self._spans(start, stop, random)]
        else:
            spans = [ranges[random.integers(len(ranges))]]
        pieces, marks = np.split(ids, np.ravel(spans)), np.resize(self._sentinels, (len(spans), 1))
        kept, masked = pieces[::2], pieces[1::2]
        inputs = np.concatenate([*(x for pair in zip(kept, marks, strict=False) for x in pair), kept[-1]])
        if self._settings.method == "spans":
            targets = np.concatenate([*(x for pair in zip(marks, masked, strict=True) for x in pair), end])
        else:
            targets = np.concatenate([*masked, end])[: self._features.target_length]
        return self._renumbered(inputs, targets) if self._features.extended_vocabulary else (inputs, targets)

    def _spans(self, start: int, stop: int, random: np.random.Generator) -> np.ndarray:
        """[span, 2]: starts and ends, with at least one token between two spans."""
        masked, count = span_counts(int(stop - start), self._settings)
        kept_before = np.sort(random.choice(stop - start - masked + 1, count, replace=False))
        cuts = np.sort(random.choice(masked - 1, count - 1, replace=False)) + 1
        masked_before = np.concatenate([[0], cuts, [masked]])
        return start + kept_before[:, None] + np.stack([masked_before[:-1], masked_before[1:]], 1)

    def _renumbered(self, inputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An id past the vocabulary can only be copied, so one that the inputs no longer hold is unknown."""
        size, unknown = self._tokenizer.size, self._tokenizer.unknown
        copyable = np.unique(inputs[inputs >= size])

        def renumber(ids: np.ndarray) -> np.ndarray:
            extended = np.where(np.isin(ids, copyable), size + np.searchsorted(copyable, ids), unknown)
            return np.where(ids < size, ids, extended)

        return renumber(inputs), renumber(targets)
