"""Reads a user's own seqio Task or Mixture.

Its examples are decoded back to text and then tokenised like a corpus's, so the Task may use any vocabulary.
"""

import hashlib
import math
import os
import runpy
from collections.abc import Iterator
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from kh_jax.corpus.store import Corpus
from kh_jax.data.batch import ExtraFeatures
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.examples import TrainingFeaturizer
from kh_jax.errors import UserError, did_you_mean
from kh_jax.keyphrases.derive import from_headline
from kh_jax.models import custom_code
from kh_jax.reading.record import WEIGHT, Record
from kh_jax.reading.tfds import import_tfds
from kh_jax.tasks.corpus_task import add_corpus_task
from kh_jax.text.languages import ENGLISH

# A FunctionDataSource of unknown length is taken to be endless once it has yielded more than
# _MIN_ENDLESS_EXAMPLES and its examples have come more than _MAX_REPEATS times each on average, or once it
# has yielded more than _MAX_UNDECLARED_EXAMPLES.
_MIN_ENDLESS_EXAMPLES, _MAX_REPEATS, _MAX_UNDECLARED_EXAMPLES = 20_000, 50, 20_000_000


def open_tasks(
    name: str, module: str | None, corpus: str | None, featurizer: TrainingFeaturizer
) -> list[tuple[seqio.Task, float]]:
    """Returns the Task `name`, or the Tasks of the Mixture `name`, each with its rate.

    It first registers the `corpus`, if there is one, as a Task that tokenises with `featurizer`, and then
    runs the user's `module`.
    """
    import_tfds()
    if corpus:
        add_corpus_task(CORPUS_TASK, Corpus.open(corpus), featurizer)
    if module and module.endswith(".py"):
        if not os.path.isfile(module):
            raise UserError(f"The task module {module} does not exist.")
        custom_code.append_to_sys_path(os.path.dirname(module))
        runpy.run_path(module)
    elif module:
        custom_code.import_module(module)
    registered = [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]
    if name not in registered:
        raise UserError(f"No Task or Mixture named {name!r} is registered.{did_you_mean(name, registered)}")
    mixture_or_task = seqio.get_mixture_or_task(name)
    if not isinstance(mixture_or_task, seqio.Mixture):
        return [(mixture_or_task, 1.0)]
    rates = [(task, float(mixture_or_task.get_rate(task))) for task in mixture_or_task.tasks]
    for task, rate in rates:
        if not 0 <= rate < math.inf:
            raise UserError(f"The Mixture {name!r} gives the Task {task.name!r} the rate {rate}.")
    return rates


class Reader:
    """Iterates once over a Task's split, from seqio's own cache if the Task has one.

    It yields each example both as a `Record` and as seqio returned it. For training, pass the features that
    the objective needs as `extra`.

    Attributes:
        digest: a running hash of the features read so far.
        unread: with `extra`, the examples' features that training does not read. It is an error if the Task
            declares one of them in `output_features`.
    """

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
    def tracks_changes(self) -> bool:
        """Whether any change of the data would show in `files`. This is also true for a TFDS dataset, because
        a version of one never changes."""
        source = self.task.source
        if self.cached or isinstance(source, seqio.TfdsDataSource):
            return True
        reads_files = isinstance(source, seqio.FileDataSource)
        return reads_files and all(map(os.path.isfile, source.list_shards(self.split)))

    def files(self) -> list[str]:
        """Returns the local files whose change makes kh_jax's token cache stale. Some may not exist yet."""
        task = self.task
        cache_dirs = seqio.utils.get_global_cache_dirs() if task.supports_caching else []
        files = [
            os.path.join(cache_dir, seqio.utils.get_task_dir_from_name(task.name), "COMPLETED")
            for cache_dir in cache_dirs
        ]
        if not self.cached:
            files += filter(os.path.isfile, task.source.list_shards(self.split))
        return [os.path.abspath(file) for file in files if "://" not in file]

    def __iter__(self) -> Iterator[tuple[Record, dict[str, Any]]]:
        task = self.task
        dataset = task.get_dataset(None, self.split, use_cached=self.cached, shuffle=False, seed=0)
        size = dataset.cardinality()
        from_function = not self.cached and isinstance(task.source, seqio.FunctionDataSource)
        if size == tf.data.INFINITE_CARDINALITY or (size < 0 and _repeats_forever(dataset)):
            raise self._endless_error("never ends")
        may_be_endless = from_function and size < 0 and not task.source.num_input_examples(self.split)
        seen: set[int] = set()
        for count, row in enumerate(dataset.as_numpy_iterator(), 1):
            article = _text(task, row, "inputs")
            headline = _text(task, row, "targets") if "targets" in row else ""
            keyphrase = _text(task, row, "keyphrases") if "keyphrases" in row else ""
            if count == 1:
                extra_names = self._extra_feature_names(row)
            columns = {name: _column(task, row, name) for name in extra_names}
            self.digest.update(ascii((article, headline, keyphrase, *columns.values())).encode())
            if may_be_endless:
                if len(seen) * _MAX_REPEATS < _MAX_UNDECLARED_EXAMPLES:
                    seen.add(hash((article, headline)))
                if count > max(_MIN_ENDLESS_EXAMPLES, _MAX_REPEATS * len(seen)):
                    raise self._endless_error(f"seems endless: it has given {count:,} examples, and goes on")
            phrases = (keyphrase,) if keyphrase else tuple(from_headline(headline, article, self._language))
            yield Record(f"{task.name}:{count}", article, headline, keyphrases=phrases, columns=columns), row

    def _extra_feature_names(self, row: dict[str, Any]) -> list[str]:
        """Returns the names of the features to read besides the article, the headline and the keyphrase."""
        if self._extra is None:
            return []
        present = {name.removesuffix("_pretokenized") for name in row} - {"inputs", "targets", "keyphrases"}
        wanted = {*self._extra.tokens, *self._extra.floats}
        for name in sorted(wanted - present) if self.split == "train" else ():
            raise UserError(
                f"The objective reads the feature {name!r}, which the Task {self.task.name!r} does not give."
                + did_you_mean(name, present)
            )
        self.unread = sorted(present - wanted - {WEIGHT})
        for name in filter(self.task.output_features.__contains__, self.unread):
            raise UserError(
                f"The Task {self.task.name!r} declares the feature {name!r}, and nothing reads it. Bind a "
                f"Training.objective that requires it, or take it out of output_features. An example's "
                f"weight is named {WEIGHT!r}."
            )
        return sorted(present - set(self.unread))

    def _endless_error(self, problem: str) -> UserError:
        return UserError(
            f"The {self.split} split of the Task {self.task.name!r} {problem}. A Task is read once, and the "
            "trainer repeats it. Leave out `.repeat()`, or bound it with `.take(N)`. If it does end, give "
            "its source `num_input_examples`."
        )


def _repeats_forever(dataset: tf.data.Dataset) -> bool:
    """Returns whether the dataset is built on an infinite one, with no `take` or `zip` that could end it.
    `cardinality()` alone cannot tell, since it is unknown after a filter."""
    if "Take" in type(dataset).__name__ or "Zip" in type(dataset).__name__:
        return False
    return dataset.cardinality() == tf.data.INFINITE_CARDINALITY or any(
        map(_repeats_forever, dataset._inputs())
    )


def _column(task: seqio.Task, row: dict[str, Any], name: str) -> str:
    """Returns a further feature, which is one number or text, as the string that a corpus column would
    hold."""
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
    """Returns a feature's text: its pretokenized form if there is one, and otherwise its decoded ids."""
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
