"""The data that `--data` and `--task` name (a corpus, a seqio Task or Mixture, or both), and its splits for
evaluation."""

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
# Significance tests also compute a user's metric on small subsets of a split. A metric such as a correlation
# may be undefined on a subset, and then raises one of these.
UNDEFINED_METRIC_ERRORS = (ArithmeticError, LookupError, ValueError)


class Predictions(NamedTuple):
    """For each record: the best headline, its search score, and the reference headline's log probability."""

    texts: Sequence[str]
    scores: Sequence[float]
    likelihoods: Sequence[float]


@dataclass(frozen=True)
class Dataset:
    """A corpus, a seqio Task or Mixture, or both. `task_module` registers the user's Task."""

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
        """Returns a hash of the data. For a Task, this reads all of its examples."""
        corpus_hash = Corpus.open(self.corpus).fingerprint if self.corpus else ""
        return corpus_hash + self.call_scoring("fingerprint") if self.is_task else corpus_hash

    def split(self, names: Sequence[str], limit: int | None = None) -> "Split":
        """Returns the first split in `names` that exists, with at most `limit` articles from each Task."""
        if self.is_task:
            return self.call_scoring("read_split", names, limit)
        corpus = Corpus.open(self.corpus or "")
        name = next((split for split in names if split in corpus.splits), names[0])
        limit = limit or corpus.evaluation_limit(name)
        # A corpus for denoising may have articles with no headline to score against.
        if not (
            records := one_per_article((record for record in corpus.records(name) if record.headline), limit)
        ):
            raise UserError(f"No {name} article of {self.name} has a headline to score against.")
        return Split(self, name, limit, records, corpus.fingerprint)

    def call_scoring(self, function: str, *arguments: Any) -> Any:
        """Calls a function of `kh_jax.tasks.scoring` on this dataset, in a subprocess."""
        return task_process.call(f"scoring.{function}", self.task, self.corpus, self, *arguments)


def one_per_article(records: Iterable[Record], limit: int | None) -> list[Record]:
    """Merges the records that share an article, and returns those of the first `limit` articles.

    An article with several headlines is thus scored once, against all of them. The records' keyphrases are
    interleaved: every record's best keyphrase comes first, then every record's second best, and so on.
    """
    groups: dict[str, list[Record]] = {}
    for record in records:
        if record.article in groups or limit is None or len(groups) < limit:
            groups.setdefault(record.article, []).append(record)

    def merge(first: Record, *others: Record) -> Record:
        headlines = dict.fromkeys(text for other in others for text in (other.headline, *other.references))
        by_rank = itertools.zip_longest(first.keyphrases, *(other.keyphrases for other in others))
        return dataclasses.replace(
            first,
            references=(*first.references, *(text for text in headlines if text and text != first.headline)),
            keyphrases=tuple(dict.fromkeys(filter(None, itertools.chain(*by_rank)))),
        )

    return [merge(*group) for group in groups.values()]


@dataclass(frozen=True)
class Split:
    """The records of one split, for evaluation.

    Attributes:
        has_metrics: whether a user's Task has `metric_fns`.
        needs_likelihoods: whether one of those is a score metric, which takes the targets' log probabilities.
        left_out: the original indices of the records that `without` removed.
    """

    data: Dataset
    name: str
    limit: int | None
    records: Sequence[Record]
    fingerprint: str
    has_metrics: bool = False
    needs_likelihoods: bool = False
    left_out: tuple[int, ...] = ()

    def without(self, digest: np.ndarray) -> "Split":
        """Returns the split without the articles that a model was trained on. `digest` is the array of their
        hashes. The training split is returned unchanged."""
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

    def task_metrics(self, predictions: Predictions, parts: Sequence[slice]) -> list[dict[str, float]]:
        """Returns the scores of the Task's `metric_fns` on each slice of the records in `parts`. The first
        slice must cover all records."""
        if not self.has_metrics:
            return [{} for _ in parts]
        return self.data.call_scoring(
            "task_metrics", self.name, self.limit, self.left_out, predictions, parts
        )
