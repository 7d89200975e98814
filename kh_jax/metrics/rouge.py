"""ROUGE-1, ROUGE-2 and ROUGE-L as the official script, ROUGE-1.5.5.pl, computes them for one sentence.

The script splits a word at every letter outside a to z. Here words keep their letters, unless
`Variant.unicode` is false. On ASCII text the two agree.
"""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex

from kh_jax.errors import UserError
from kh_jax.text.languages import ENGLISH, stem, stemmer_name
from kh_jax.text.words import casefold, spaced_words

log = logging.getLogger(__name__)

METRICS = ("rouge1", "rouge2", "rougeL")
MEASURES = ("recall", "precision", "f1")

_OFFICIAL_TOKEN = re.compile(rb"[a-z0-9]+")
# These writing systems put no spaces between words, so each of their characters is a token.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_UNICODE_TOKEN = regex.compile(
    rf"[{_UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*|(?:[[\p{{L}}\p{{N}}]--{_UNSPACED}]\p{{M}}*)+", regex.V1
)
# Symbols are removed before `casefold`, whose NFKC normalisation would turn "Acme™" into "acmetm".
_SYMBOL = regex.compile(r"\p{So}")
_LOST_LETTER = regex.compile(r"[\p{L}--\p{ASCII}]", regex.V1)


@dataclass(frozen=True)
class Variant:
    """The options of a ROUGE score. `str(variant)` describes them in words.

    Args:
        stem: whether to stem words, as the Perl script's `-m` does.
        limit_words: cut each text after this many words, as `-l` does. None keeps all.
        limit_bytes: cut each text after this many bytes, as `-b` does. Give at most one of the two limits.
        unicode: whether words keep all their letters. False gives the script's tokens, which keep only a to z
            and digits.
        language: the texts' language. The Perl script is for English, so any other language always has
            Unicode tokens, with its own case folding and Snowball's stemmer.
    """

    stem: bool = False
    limit_words: int | None = None
    limit_bytes: int | None = None
    unicode: bool = True
    language: str = ENGLISH

    def __post_init__(self) -> None:
        object.__setattr__(self, "unicode", self.unicode or self.language != ENGLISH)
        limits = [limit for limit in (self.limit_words, self.limit_bytes) if limit is not None]
        if len(limits) > 1:
            raise UserError("ROUGE cuts at a number of words or of bytes, not both. Give one limit.")
        if limits and limits[0] < 1:
            raise UserError(f"A ROUGE length limit must be at least 1, not {limits[0]}.")

    def __str__(self) -> str:
        cut = f"cut at {self.limit_words} words" if self.limit_words else f"cut at {self.limit_bytes} bytes"
        tokens = "Unicode tokens" if self.unicode else "the Perl script's tokens"
        stemming = "Porter stemming without WordNet exceptions"
        if self.language != ENGLISH:
            stemming = (
                f"Snowball stemming ({name})" if (name := stemmer_name(self.language)) else "no stemming"
            )
        return ", ".join(
            [
                f"ROUGE 1.5.5 with {tokens}",
                stemming if self.stem else "no stemming",
                cut if self.limit_words or self.limit_bytes else "full length",
                "stop words kept",
                "references pooled",
            ]
        )

    def tokens(self, text: str) -> list[str]:
        # The length limit applies before tokenising. So a lone comma counts as a word, and a byte limit can
        # split a word.
        data = text.encode(errors="replace").strip()[: self.limit_bytes]
        if self.unicode:
            kept = "".join(spaced_words(data.decode(errors="ignore"))[: self.limit_words])
            tokens = _UNICODE_TOKEN.findall(casefold(_SYMBOL.sub(" ", kept), self.language))
        else:
            data = b" ".join(data.split()[: self.limit_words])
            tokens = [token.decode() for token in _OFFICIAL_TOKEN.findall(data.lower())]
        return [stem(token, self.language) for token in tokens] if self.stem else tokens


@dataclass(frozen=True)
class Scores:
    """`values` is [prediction, metric, measure], from 0 to 1, in the order of `METRICS` and `MEASURES`."""

    values: np.ndarray
    variant: Variant

    def each(self, metric: str, measure: str) -> np.ndarray:
        """Returns one measure of one metric for each prediction, [prediction], from 0 to 100."""
        return 100 * self.values[:, METRICS.index(metric), MEASURES.index(measure)]

    def means(self) -> dict[str, dict[str, float]]:
        """Returns the means over predictions as `{metric: {measure: value}}`, from 0 to 100."""
        return {
            metric: {measure: float(self.each(metric, measure).mean()) for measure in MEASURES}
            for metric in METRICS
        }


def rouge(predictions: Sequence[str], references: Sequence[Sequence[str]], variant: Variant) -> Scores:
    """Computes ROUGE-1, ROUGE-2 and ROUGE-L of each prediction against its references.

    Args:
        predictions: the texts to score.
        references: a list of reference texts for each prediction.
        variant: the tokenisation, stemming and length limit.

    Returns:
        A `Scores`. `means()` gives the mean "recall", "precision" and "f1" of "rouge1", "rouge2" and
        "rougeL", and `each(metric, measure)` gives an array [prediction]. Both run from 0 to 100.
    """
    if len(predictions) != len(references):
        raise UserError(f"There are {len(predictions)} predictions for {len(references)} sets of references.")
    if not predictions:
        raise UserError("There is nothing to score: give at least one prediction.")
    if any(isinstance(group, str) for group in references):
        raise UserError("Give each prediction a list of references, not a string.")
    if not variant.unicode:
        _warn_of_lost_letters(predictions, references)
    values = [
        _score(variant.tokens(prediction), [variant.tokens(text) for text in group if text.strip()])
        for prediction, group in zip(predictions, references, strict=True)
    ]
    return Scores(np.array(values), variant)


def ngrams(tokens: Sequence[str], n: int) -> Counter[tuple[str, ...]]:
    return Counter(zip(*(tokens[start:] for start in range(n)), strict=False))


def _score(prediction: list[str], references: list[list[str]]) -> list[tuple[float, float, float]]:
    """Returns (recall, precision, F1) for each of METRICS, from counts summed over the references."""
    scores = []
    for n in (1, 2):
        predicted = ngrams(prediction, n)
        reference_ngrams = [ngrams(reference, n) for reference in references]
        hits = sum((predicted & grams).total() for grams in reference_ngrams)
        scores.append(
            _recall_precision_f1(
                hits,
                sum(grams.total() for grams in reference_ngrams),
                predicted.total() * len(reference_ngrams),
            )
        )
    hits = sum(_longest_common_subsequence(prediction, reference) for reference in references)
    return [*scores, _recall_precision_f1(hits, sum(map(len, references)), len(prediction) * len(references))]


def _recall_precision_f1(hits: int, reference_total: int, predicted_total: int) -> tuple[float, float, float]:
    return (
        (hits / reference_total, hits / predicted_total, 2 * hits / (reference_total + predicted_total))
        if hits
        else (0.0, 0.0, 0.0)
    )


def _longest_common_subsequence(first: list[str], second: list[str]) -> int:
    row = [0] * (len(second) + 1)
    for token in first:
        above, row = row, [0]
        for column, other in enumerate(second):
            row.append(above[column] + 1 if token == other else max(above[column + 1], row[column]))
    return row[-1]


def _warn_of_lost_letters(predictions: Sequence[str], references: Sequence[Sequence[str]]) -> None:
    affected = sum(
        bool(_LOST_LETTER.search("".join([prediction, *group])))
        for prediction, group in zip(predictions, references, strict=True)
    )
    if affected:
        log.warning(
            "%d of %d predictions or their references hold letters outside a to z, at which the Perl "
            "script's tokens cut a word. Use these scores only to compare with figures from that script.",
            affected,
            len(predictions),
        )
