"""The three keyphrase finders: TF-IDF, a span tagger and a keyphrase generator.

Liu et al. (2020) call the tagger SLOT and the generator SEQ2SEQ.
"""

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
from kh_jax.inference.memory_estimate import encoder_bytes
from kh_jax.inference.runner import Runner
from kh_jax.inference.saved_model import SavedModel, read_model
from kh_jax.inference.searcher import Job, Searcher
from kh_jax.inference.shapes import MIN_BATCHED_ARTICLES
from kh_jax.inference.writer import write
from kh_jax.keyphrases.spans import best_first, scored_spans
from kh_jax.keyphrases.tfidf import Idf, rank_phrases
from kh_jax.layers.dropout import Dropout
from kh_jax.reading.record import Record
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import find_phrase

# SEQ2SEQ generates at least this many phrases, so that some remain once near-copies are dropped.
_MIN_GENERATED_PHRASES = 10
# The tagger reads a long article in windows, and its probabilities sum to 1 within each. So window n is
# weighted by the prior (n + 1) ** -3, which gives a sixth of the total to the windows after the first. About
# that share of headlines' keyphrases lie past the first 96 tokens, the window of the config runs/keyphrases.
_WINDOW_DECAY = 3
_SENTENCE_END = re.compile(r"[.!?][\"”’]?\s+")
_MAX_WORD_CHARACTERS = 100


class Finder(Protocol):
    @property
    def name(self) -> str: ...

    def rank(self, records: Sequence[Record], k: int) -> list[list[str]]:
        """Returns each article's phrases, best first. There are at least `k` if the article has that many."""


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
    """The part of an article that the tagger reads at once. `index_in_article` is 0 for the first part."""

    article_index: int
    index_in_article: int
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
        bytes_per_window = functools.partial(encoder_bytes, self.runner.abstract_model, self.runner.features)
        for indices, inputs in self.runner.batches(
            [w.source for w in windows], 4, bytes_per_window, len(records) < MIN_BATCHED_ARTICLES
        ):
            for index, log_probs in zip(
                indices, self._log_probs(self.runner.shard_batch(inputs)), strict=False
            ):
                window = windows[index]
                offsets = np.array(window.source.offsets)
                starts, ends = log_probs[:, : len(offsets)]
                prior = -_WINDOW_DECAY * math.log1p(window.index_in_article)
                if window.index_in_article:
                    # A short last window spreads its probability over fewer spans, so correct for that.
                    prior += 2 * math.log(len(offsets) / self.runner.features.source_length)
                scored[index] = scored_spans(window.text, offsets, starts + prior, ends)
        spans_by_article: list[list[tuple[str, float]]] = [[] for _ in records]
        for window, spans in zip(windows, scored, strict=True):
            spans_by_article[window.article_index] += spans
        return list(map(best_first, spans_by_article))

    def _windows(self, articles: Sequence[str]) -> list[_Window]:
        """Splits the articles into windows, or takes only the first of each without `tag_whole_article`.

        Each window begins with the sentence that the previous window cut off.
        """
        windows, remaining = [], dict(enumerate(articles))
        for index in itertools.count() if self.runner.saved.config.decoding.tag_whole_article else [0]:
            sources = self.runner.featurizer.sources([Record("", text) for text in remaining.values()])
            for (article_index, text), source in zip(list(remaining.items()), sources, strict=True):
                end = max(end for _, end in source.offsets) if source.cut else len(text)
                # The text keeps the rest of a word that the window cuts, so that no phrase ends in mid-word.
                windows.append(_Window(article_index, index, text[: end + _MAX_WORD_CHARACTERS], source))
                sentence_ends = [match.end() for match in _SENTENCE_END.finditer(text, end // 2, end)]
                next_start = sentence_ends[-1] if sentence_ends else text.rfind(" ", end // 2, end) + 1
                remaining[article_index] = text[next_start or end :]
                if not (source.cut and end):
                    del remaining[article_index]
            if not remaining:
                break
        return windows


class Seq2SeqFinder:
    name = "seq2seq"

    def __init__(self, saved: SavedModel, dtype: str) -> None:
        self._searcher, self._decoding = Searcher(saved, dtype), saved.config.decoding
        self.runner = self._searcher.runner

    def rank(self, records: Sequence[Record], k: int) -> list[list[str]]:
        sources = self.runner.featurizer.sources(records)
        jobs = [Job(record.article, source, [None]) for record, source in zip(records, sources, strict=True)]
        # This model decodes like a headline model, so each of its "headlines" is a keyphrase.
        selections = write(self._searcher, None, jobs, max(k, _MIN_GENERATED_PHRASES), self._decoding)
        return [
            [_with_article_case(job.article, phrase.text) for phrase in selection.headlines]
            for job, selection in zip(jobs, selections, strict=True)
        ]


def _with_article_case(article: str, phrase: str) -> str:
    """Returns the phrase with the capitalisation that it has in the article, if it occurs there."""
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
    """Returns the model itself if it finds keyphrases, else its bundled keyphrase model, else TF-IDF."""
    model = saved if finds_keyphrases(saved) else saved.keyphrase_model
    return model_finder(model, dtype) if model else TfIdfFinder.of(saved)


def named_finder(
    name: str | None, saved: SavedModel, imports: Collection[str] = (), dtype: str = "auto"
) -> Finder:
    """Returns the finder for `name`: "tfidf", a keyphrase model's location, or None for the default."""
    if name is None:
        return default_finder(saved, dtype)
    if name == "tfidf":
        return TfIdfFinder.of(saved)
    return model_finder(read_model(name, imports=imports), dtype)
