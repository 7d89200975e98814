"""ROUGE-1, ROUGE-2 and ROUGE-L as the official script, ROUGE-1.5.5.pl, computes them for one sentence."""

import dataclasses
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex

from kh_jax.errors import UserError
from kh_jax.text.languages import ENGLISH, stem, stemmer_name

log = logging.getLogger(__name__)

METRICS = ("rouge1", "rouge2", "rougeL")
MEASURES = ("recall", "precision", "f1")

_OFFICIAL_TOKEN = re.compile(rb"[a-z0-9]+")
# These scripts put no spaces between words, so each of their characters is a token.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_UNICODE_TOKEN = regex.compile(
    rf"[{_UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]+", regex.V1
)
_NON_LATIN_LETTER = regex.compile(r"[\p{L}--\p{Latin}--\p{Common}]", regex.V1)


@dataclass(frozen=True)
class Variant:
    """The script's `-m`, `-l` and `-b`. `unicode` keeps the letters of every script, where the official
    script keeps only a to z and digits. Another `language` has Snowball's stemmer, and always Unicode
    tokens. `str(variant)` says all this in words."""

    stem: bool = False
    limit_words: int | None = None
    limit_bytes: int | None = None
    unicode: bool = False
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
        stemming = "Porter stemming without WordNet exceptions"
        if self.language != ENGLISH:
            stemming = (
                f"Snowball stemming ({name})" if (name := stemmer_name(self.language)) else "no stemming"
            )
        return ", ".join(
            [
                "ROUGE with Unicode tokens (not the official script's)" if self.unicode else "ROUGE 1.5.5",
                stemming if self.stem else "no stemming",
                cut if self.limit_words or self.limit_bytes else "full length",
                "stop words kept",
                "references pooled",
            ]
        )

    def suited_to(self, references: Sequence[Sequence[str]]) -> "Variant":
        """Turns Unicode tokens on if over a fifth of the references' letters are not Latin. Predictions have
        no say, so that all systems are scored alike."""
        text = "".join(reference for group in references for reference in group)
        if text.isascii() or 5 * len(_NON_LATIN_LETTER.findall(text)) <= sum(map(str.isalpha, text)):
            return self
        return dataclasses.replace(self, unicode=True)

    def tokens(self, text: str) -> list[str]:
        # The cut comes first, so a comma that stands alone uses up a word, and a byte cut can split one.
        data = text.encode(errors="replace").strip()[: self.limit_bytes]
        if self.limit_words:
            data = b" ".join(data.split()[: self.limit_words])
        if self.unicode:
            kept = unicodedata.normalize("NFKC", data.decode(errors="ignore"))
            tokens = _UNICODE_TOKEN.findall(kept.casefold())
        else:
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
    """Scores each prediction against its own references. The result names the variant that was used, which
    has Unicode tokens if the references need them."""
    if len(predictions) != len(references):
        raise UserError(f"There are {len(predictions)} predictions for {len(references)} sets of references.")
    if not predictions:
        raise UserError("There is nothing to score: give at least one prediction.")
    if any(isinstance(group, str) for group in references):
        raise UserError("Give each prediction a list of references, not a string.")
    variant = variant.suited_to(references)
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
        bool(_NON_LATIN_LETTER.search("".join([prediction, *group])))
        for prediction, group in zip(predictions, references, strict=True)
    )
    if affected:
        log.warning(
            "%d of %d predictions or their references hold non-Latin letters, which official ROUGE ignores. "
            "`kh-jax score --unicode` counts them.",
            affected,
            len(predictions),
        )
