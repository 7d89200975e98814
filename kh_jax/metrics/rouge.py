"""ROUGE-1, ROUGE-2 and ROUGE-L as the official script, ROUGE-1.5.5.pl, computes them for one sentence.

The script cuts a word at every letter outside a to z. Here words keep their letters, unless the script's
tokens are asked for. On ASCII text the two agree.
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
# These scripts put no spaces between words, so each of their characters is a token.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_UNICODE_TOKEN = regex.compile(
    rf"[{_UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*|(?:[[\p{{L}}\p{{N}}]--{_UNSPACED}]\p{{M}}*)+", regex.V1
)
# Normalising would turn "™" into letters of the word before it.
_SYMBOL = regex.compile(r"\p{So}")
_LOST_LETTER = regex.compile(r"[\p{L}--\p{ASCII}]", regex.V1)


@dataclass(frozen=True)
class Variant:
    """`stem`, `limit_words` and `limit_bytes` are the Perl script's `-m`, `-l` and `-b`. Words keep their
    letters; `unicode=False` gives the script's tokens, which keep only a to z and digits. The script is for
    English, so another `language` always has Unicode tokens, with its own case folding and Snowball's
    stemmer. `str(variant)` says all this in words."""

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
        # The cut comes first, so a comma that stands alone uses up a word, and a byte cut can split one.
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
        """[prediction], from 0 to 100."""
        return 100 * self.values[:, METRICS.index(metric), MEASURES.index(measure)]

    def means(self) -> dict[str, dict[str, float]]:
        """`{"rouge1": {"recall", "precision", "f1"}, ...}`, from 0 to 100."""
        return {
            metric: {measure: float(self.each(metric, measure).mean()) for measure in MEASURES}
            for metric in METRICS
        }


def rouge(predictions: Sequence[str], references: Sequence[Sequence[str]], variant: Variant) -> Scores:
    """Scores each prediction against its own references."""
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
    """Hits and totals are summed over the references before they are divided."""
    scores = []
    for n in (1, 2):
        predicted = ngrams(prediction, n)
        wanted = [ngrams(reference, n) for reference in references]
        hits = sum((predicted & grams).total() for grams in wanted)
        scores.append(_rates(hits, sum(grams.total() for grams in wanted), predicted.total() * len(wanted)))
    hits = sum(_longest_common_subsequence(prediction, reference) for reference in references)
    return [*scores, _rates(hits, sum(map(len, references)), len(prediction) * len(references))]


def _rates(hits: int, wanted: int, predicted: int) -> tuple[float, float, float]:
    return (hits / wanted, hits / predicted, 2 * hits / (wanted + predicted)) if hits else (0.0, 0.0, 0.0)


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
