"""Reads a user's own Task or Mixture.

Its examples are taken back to text and tokenised like a corpus's, so it may use any vocabulary.
"""

import hashlib
import math
import os
import runpy
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from kh_jax.corpus.store import Corpus
from kh_jax.data.batch import ExtraFeatures
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.features import Featurizer
from kh_jax.errors import UserError, suggestion
from kh_jax.keyphrases.derive import from_headline
from kh_jax.models import custom_code
from kh_jax.reading.record import WEIGHT, Record
from kh_jax.reading.tfds import import_tfds
from kh_jax.tasks.corpus_task import add_corpus_task
from kh_jax.text.languages import ENGLISH

# A function's dataset of unknown length counts as endless once it has given this many examples, each so many
# times on average; or this many in all.
_LEAST_ENDLESS, _MOST_REPEATS, _MOST_UNDECLARED = 20_000, 50, 20_000_000


def open_tasks(
    name: str, module: str | None, corpus: str | None, featurizer: Featurizer, counts: Counter[str]
) -> list[tuple[seqio.Task, float]]:
    """The Task of that name, or a Mixture's, with their rates. The last two arguments are the corpus's."""
    import_tfds()
    if corpus:
        add_corpus_task(CORPUS_TASK, Corpus.open(corpus), featurizer, counts)
    if module and module.endswith(".py"):
        if not os.path.isfile(module):
            raise UserError(f"The task module {module} does not exist.")
        custom_code.search_also(os.path.dirname(module))
        runpy.run_path(module)
    elif module:
        custom_code.import_module(module)
    known = [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]
    if name not in known:
        raise UserError(f"No Task or Mixture named {name!r} is registered.{suggestion(name, known)}")
    found = seqio.get_mixture_or_task(name)
    if not isinstance(found, seqio.Mixture):
        return [(found, 1.0)]
    rates = [(task, float(found.get_rate(task))) for task in found.tasks]
    for task, rate in rates:
        if not 0 <= rate < math.inf:
            raise UserError(f"The Mixture {name!r} gives the Task {task.name!r} the rate {rate}.")
    return rates


class Reader:
    """One pass over a split, from seqio's own cache if the Task has one. It yields each example as a record,
    and as seqio gave it. `digest` follows the features that are read.

    For training, `extra` are the features that the objective asks for. `unread` then lists those that the
    examples have besides, and it is an error if the Task declares one of them."""

    def __init__(
        self, task: seqio.Task, split: str, language: str = ENGLISH, extra: ExtraFeatures | None = None
    ) -> None:
        self._language, self._extra = language, extra
        self.unread: list[str] = []
        self.task, self.split, self.digest = task, split, hashlib.sha256()
        self.cached = bool(task.supports_caching and task.cache_dir)
        if task.requires_caching and not self.cached:
            raise UserError(
                f"The Task {task.name!r} requires seqio's cache, and none was found. Write it with "
                "`seqio_cache_tasks`, and call seqio.add_global_cache_dirs([FOLDER]) in the Task's module."
            )

    @property
    def is_watched(self) -> bool:
        """Whether `files` are all that the data comes from. A version of a TFDS dataset never changes."""
        source = self.task.source
        if self.cached or isinstance(source, seqio.TfdsDataSource):
            return True
        is_of_files = isinstance(source, seqio.FileDataSource)
        return is_of_files and all(map(os.path.isfile, source.list_shards(self.split)))

    def files(self) -> list[str]:
        """The local files whose change calls for a new pass. Some may not exist yet."""
        task, places = self.task, seqio.utils.get_global_cache_dirs() * self.task.supports_caching
        files = [
            os.path.join(place, seqio.utils.get_task_dir_from_name(task.name), "COMPLETED")
            for place in places
        ]
        if not self.cached:
            files += filter(os.path.isfile, task.source.list_shards(self.split))
        return [os.path.abspath(file) for file in files if "://" not in file]

    def __iter__(self) -> Iterator[tuple[Record, dict[str, Any]]]:
        task = self.task
        dataset = task.get_dataset(None, self.split, use_cached=self.cached, shuffle=False, seed=0)
        size, of_function = (
            dataset.cardinality(),
            not self.cached and isinstance(task.source, seqio.FunctionDataSource),
        )
        if size == tf.data.INFINITE_CARDINALITY or (size < 0 and _repeats_for_ever(dataset)):
            raise self._endless("never ends")
        watched = of_function and size < 0 and not task.source.num_input_examples(self.split)
        seen: set[int] = set()
        for number, row in enumerate(dataset.as_numpy_iterator(), 1):
            article = _text(task, row, "inputs")
            headline = _text(task, row, "targets") if "targets" in row else ""
            given = _text(task, row, "keyphrases") if "keyphrases" in row else ""
            if number == 1:
                further = self._further_features(row)
            columns = {name: _column(task, row, name) for name in further}
            self.digest.update(ascii((article, headline, given, *columns.values())).encode())
            if watched:
                if len(seen) * _MOST_REPEATS < _MOST_UNDECLARED:
                    seen.add(hash((article, headline)))
                if number > max(_LEAST_ENDLESS, _MOST_REPEATS * len(seen)):
                    raise self._endless(f"seems endless: it has given {number:,} examples, and goes on")
            phrases = (given,) if given else tuple(from_headline(headline, article, self._language))
            yield Record(f"{task.name}:{number}", article, headline, keyphrases=phrases, columns=columns), row

    def _further_features(self, row: dict[str, Any]) -> list[str]:
        """The names of the features to read besides the article, the headline and the keyphrase."""
        if self._extra is None:
            return []
        present = {name.removesuffix("_pretokenized") for name in row} - {"inputs", "targets", "keyphrases"}
        wanted = {*self._extra.tokens, *self._extra.floats}
        for name in sorted(wanted - present) if self.split == "train" else ():
            raise UserError(
                f"The objective reads the feature {name!r}, which the Task {self.task.name!r} does not give."
                + suggestion(name, present)
            )
        self.unread = sorted(present - wanted - {WEIGHT})
        for name in filter(self.task.output_features.__contains__, self.unread):
            raise UserError(
                f"The Task {self.task.name!r} declares the feature {name!r}, and nothing reads it. Bind a "
                f"Training.objective that requires it, or take it out of output_features. An example's "
                f"weight is named {WEIGHT!r}."
            )
        return sorted(present - set(self.unread))

    def _endless(self, fault: str) -> UserError:
        return UserError(
            f"The {self.split} split of the Task {self.task.name!r} {fault}. A Task is read once, and the "
            "trainer repeats it. Leave out `.repeat()`, or bound it with `.take(N)`. If it does end, give "
            "its source `num_input_examples`."
        )


def _repeats_for_ever(dataset: tf.data.Dataset) -> bool:
    """Behind a filter, TensorFlow no longer knows the length. Only a `take` can end what never ended."""
    if "Take" in type(dataset).__name__ or "Zip" in type(dataset).__name__:
        return False
    return dataset.cardinality() == tf.data.INFINITE_CARDINALITY or any(
        map(_repeats_for_ever, dataset._inputs())
    )


def _column(task: seqio.Task, row: dict[str, Any], name: str) -> str:
    """A further feature is one number, or text."""
    value: Any = row.get(name)
    declared = task.output_features.get(name)
    is_number = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiub"
    if declared and not isinstance(declared.vocabulary, seqio.PassThroughVocabulary):
        is_number = is_number and (value.dtype.kind == "f" or not value.ndim)
    if not is_number:
        return _text(task, row, name)
    if np.size(value) != 1:
        raise UserError(f"The Task {task.name!r} must give {name!r} as one number or as text.")
    return repr(float(np.ravel(value)[0]))


def _text(task: seqio.Task, row: dict[str, Any], name: str) -> str:
    value = row.get(f"{name}_pretokenized", row.get(name))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and name in task.output_features:
        value = task.output_features[name].vocabulary.decode(value.tolist())
    if not isinstance(value, str):
        raise UserError(
            f"The Task {task.name!r} must give {name!r} as one string, or as ids in a vocabulary that "
            "decodes them to text. The article is 'inputs' and the headline 'targets'."
        )
    return value
