"""The three ways to find an article's keyphrases: TF-IDF, the SLOT tagger and SEQ2SEQ."""

import functools
import itertools
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from kh_jax.data.features import Source
from kh_jax.errors import UserError
from kh_jax.inference.footprint import reading_bytes
from kh_jax.inference.runner import Runner
from kh_jax.inference.saved_model import SavedModel, read_model
from kh_jax.inference.searcher import Job, Searcher
from kh_jax.inference.shapes import FEW
from kh_jax.inference.writer import write
from kh_jax.keyphrases.spans import best_first, scored_spans
from kh_jax.keyphrases.tfidf import Idf, rank_phrases
from kh_jax.layers.dropout import Dropout
from kh_jax.reading.record import Record
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import find_phrase

# SEQ2SEQ writes at least this many phrases, so that some are left when near-copies are passed over.
_LEAST_PHRASES = 10
# The tagger's probabilities add up to 1 in each window. Window n has the prior (n + 1) ** -3, which leaves a
# sixth to all but the first: about the share of headlines' keyphrases that lie past token 96.
_WINDOW_DECAY = 3
_SENTENCE_END = re.compile(r"[.!?][\"”’]?\s+")
_LONGEST_WORD = 100


class Finder(Protocol):
    @property
    def name(self) -> str: ...

    def rank(self, records: Sequence[Record], k: int) -> list[list[str]]:
        """Each article's phrases, best first: `k` or more, if it has them."""


@dataclass(frozen=True)
class TfIdfFinder:
    idf: Idf
    lead_bias: float = 0.0
    language: str = ENGLISH
    name = "tfidf"

    @classmethod
    def of(cls, saved: SavedModel) -> "TfIdfFinder":
        return cls(saved.idf, saved.config.decoding.lead_bias, saved.config.features.language)

    def rank(self, records: Sequence[Record], k: int) -> list[list[str]]:
        return [
            rank_phrases(record.article, self.idf, lead_bias=self.lead_bias, language=self.language)
            for record in records
        ]


class _Window(NamedTuple):
    """The part of an article that the tagger reads at once. `number` counts that article's windows."""

    article: int
    number: int
    text: str
    source: Source


class SlotFinder:
    name = "slot"

    def __init__(self, saved: SavedModel, dtype: str) -> None:
        self.runner = Runner(saved, dtype)
        self._log_probs = self.runner.jit(lambda model, inputs: model.span_log_probs(inputs, Dropout()))

    def rank(self, records: Sequence[Record], k: int) -> list[list[str]]:
        windows = self._windows([record.article for record in records])
        scored: list[list[tuple[str, float]]] = [[] for _ in windows]
        size = functools.partial(reading_bytes, self.runner.abstract_model, self.runner.features)
        for numbers, inputs in self.runner.batches([w.source for w in windows], 4, size, len(records) < FEW):
            for number, log_probs in zip(numbers, self._log_probs(self.runner.split(inputs)), strict=False):
                window = windows[number]
                offsets = np.array(window.source.offsets)
                starts, ends = log_probs[:, : len(offsets)]
                prior = -_WINDOW_DECAY * math.log1p(window.number)
                if window.number:  # The last window has fewer tokens to share its probability.
                    prior += 2 * math.log(len(offsets) / self.runner.features.source_length)
                scored[number] = scored_spans(window.text, offsets, starts + prior, ends)
        of_article: list[list[tuple[str, float]]] = [[] for _ in records]
        for window, spans in zip(windows, scored, strict=True):
            of_article[window.article] += spans
        return list(map(best_first, of_article))

    def _windows(self, articles: Sequence[str]) -> list[_Window]:
        """Each begins with the sentence that the one before it could not finish."""
        windows, rest = [], dict(enumerate(articles))
        for number in itertools.count() if self.runner.saved.config.decoding.tag_whole_article else [0]:
            sources = self.runner.featurizer.sources([Record("", text) for text in rest.values()])
            for (article, text), source in zip(list(rest.items()), sources, strict=True):
                end = max(end for _, end in source.offsets) if source.cut else len(text)
                # The rest of a word that the window cuts stays in its text, so that no phrase ends inside it.
                windows.append(_Window(article, number, text[: end + _LONGEST_WORD], source))
                stops = [stop.end() for stop in _SENTENCE_END.finditer(text, end // 2, end)]
                rest[article] = text[stops[-1] if stops else text.rfind(" ", end // 2, end) + 1 or end :]
                if not (source.cut and end):
                    del rest[article]
            if not rest:
                break
        return windows


class Seq2SeqFinder:
    name = "seq2seq"

    def __init__(self, saved: SavedModel, dtype: str) -> None:
        self._searcher, self._decoding = Searcher(saved, dtype), saved.config.decoding
        self.runner = self._searcher.runner

    def rank(self, records: Sequence[Record], k: int) -> list[list[str]]:
        sources = self._searcher.runner.featurizer.sources(records)
        jobs = [Job(record.article, source, [None]) for record, source in zip(records, sources, strict=True)]
        written = write(self._searcher, jobs, max(k, _LEAST_PHRASES), self._decoding)
        return [
            [_as_in(job.article, phrase.text) for phrase in found]
            for job, found in zip(jobs, written, strict=True)
        ]


def _as_in(article: str, phrase: str) -> str:
    """The phrase with the article's own capitals, if the article has it."""
    span = find_phrase(article, phrase)
    spelled = " ".join(article[span[0] : span[1]].split()) if span else ""
    return spelled if spelled.lower() == phrase.lower() else phrase


def finds_keyphrases(saved: SavedModel) -> bool:
    return saved.config.features.target != "headline"


def model_finder(saved: SavedModel, dtype: str = "auto") -> SlotFinder | Seq2SeqFinder:
    if not finds_keyphrases(saved):
        raise UserError(
            "This run writes headlines. Keyphrases come from models/slot or models/keyphrase_seq2seq."
        )
    return SlotFinder(saved, dtype) if saved.config.features.target == "span" else Seq2SeqFinder(saved, dtype)


def default_finder(saved: SavedModel, dtype: str = "auto") -> Finder:
    """The model itself if it finds keyphrases; else the keyphrase model it carries; else its TF-IDF."""
    if finds_keyphrases(saved):
        return model_finder(saved, dtype)
    if saved.keyphrase_model:
        return model_finder(saved.keyphrase_model, dtype)
    return TfIdfFinder.of(saved)


def named_finder(
    name: str | None, saved: SavedModel, imports: Collection[str] = (), dtype: str = "auto"
) -> Finder:
    """`name` is "tfidf", the place of a keyphrase model, or None for the model's default."""
    if name is None:
        return default_finder(saved, dtype)
    if name == "tfidf":
        return TfIdfFinder.of(saved)
    return model_finder(read_model(name, imports=imports), dtype)
