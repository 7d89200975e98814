"""What `--data` and `--task` name: a corpus, a seqio Task or Mixture, or both."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kh_jax import storage
from kh_jax.corpus.store import Corpus
from kh_jax.data.trained_articles import article_hashes, is_trained
from kh_jax.devices import task_process
from kh_jax.errors import UserError
from kh_jax.reading.record import Record

CORPUS_TASK = "kh_jax_corpus"
# A user's metric that works on a whole split may raise these on a few examples, as a correlation does.
UNDEFINED_ON_A_BLOCK = (ArithmeticError, LookupError, ValueError)


class Predictions(NamedTuple):
    """For each record: the first headline, its score in the search, and the reference's log probability."""

    texts: Sequence[str]
    scores: Sequence[float]
    likelihoods: Sequence[float]


@dataclass(frozen=True)
class Dataset:
    corpus: str | None
    task: str = CORPUS_TASK
    task_module: str | None = None

    @property
    def is_task(self) -> bool:
        return self.task != CORPUS_TASK

    @property
    def name(self) -> str:
        return self.task if self.is_task else storage.path(self.corpus or "").name

    def fingerprint(self) -> str:
        """A Task's takes one pass over its examples."""
        of_corpus = Corpus.open(self.corpus).fingerprint if self.corpus else ""
        return of_corpus + self.in_tasks("fingerprint") if self.is_task else of_corpus

    def split(self, wanted: Sequence[str], limit: int | None = None) -> "Split":
        """The first of the `wanted` splits that there is. `limit` counts the articles of each Task."""
        if self.is_task:
            return self.in_tasks("read_split", wanted, limit)
        corpus = Corpus.open(self.corpus or "")
        name = next((split for split in wanted if split in corpus.splits), wanted[0])
        limit = limit or corpus.evaluation_limit(name)
        # A corpus for denoising may have articles with no headline to score against.
        if not (records := one_per_article((each for each in corpus.records(name) if each.headline), limit)):
            raise UserError(f"No {name} article of {self.name} has a headline to score against.")
        return Split(self, name, limit, records, corpus.fingerprint)

    def in_tasks(self, function: str, *arguments: Any) -> Any:
        return task_process.call(f"scoring.{function}", self.task, self.corpus, self, *arguments)


def one_per_article(records: Iterable[Record], limit: int | None) -> list[Record]:
    """The first `limit` articles. An article with several headlines is scored once, against all of them, and
    the best keyphrase of each comes before the others."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        if record.article in groups or limit is None or len(groups) < limit:
            groups.setdefault(record.article, []).append(record)

    def joined(first: Record, *others: Record) -> Record:
        headlines = dict.fromkeys(text for each in others for text in (each.headline, *each.references))
        by_rank = itertools.zip_longest(first.keyphrases, *(each.keyphrases for each in others))
        return dataclasses.replace(
            first,
            references=(*first.references, *(text for text in headlines if text and text != first.headline)),
            keyphrases=tuple(dict.fromkeys(filter(None, itertools.chain(*by_rank)))),
        )

    return [joined(*group) for group in groups.values()]


@dataclass(frozen=True)
class Split:
    """`has_metrics` says that a user's Task brings `metric_fns`. `left_out` are the places, among the first
    `limit`, of the records that `without` took away."""

    data: Dataset
    name: str
    limit: int | None
    records: Sequence[Record]
    fingerprint: str
    has_metrics: bool = False
    needs_likelihoods: bool = False
    left_out: tuple[int, ...] = ()

    def without(self, digest: np.ndarray) -> "Split":
        """A held-out split less the articles that a model was trained on. The training split stays whole."""
        if self.name == "train":
            return self
        trained = is_trained(article_hashes(record.article for record in self.records), digest)
        if trained.all():
            raise UserError(
                f"The model was trained on all {len(trained):,} of these {self.name} articles of "
                f"{self.data.name}, so they cannot score it. Use articles that it has not seen."
            )
        records = list(itertools.compress(self.records, ~trained))
        return dataclasses.replace(self, records=records, left_out=tuple(np.flatnonzero(trained).tolist()))

    def task_metrics(self, found: Predictions, parts: Sequence[slice]) -> list[dict[str, float]]:
        """The Task's own scores for each of these `parts` of its records. The first is all of them."""
        if not self.has_metrics:
            return [{} for _ in parts]
        return self.data.in_tasks("task_metrics", self.name, self.limit, self.left_out, found, parts)
