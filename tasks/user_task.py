"""Reads a user's own Task or Mixture.

Its examples are taken back to text and tokenised like a corpus's, so it may use any vocabulary.
"""

import importlib
import os
import runpy
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import seqio

from kh_jax.data.features import Featurizer
from kh_jax.errors import UserError, suggestion
from kh_jax.keyphrases.derive import from_headline
from kh_jax.reading.record import Record
from kh_jax.tasks.corpus_task import in_batches


def import_module(module: str) -> None:
    if module.endswith(".py"):
        runpy.run_path(module)
    else:
        sys.path.insert(0, os.getcwd())
        importlib.import_module(module)


def tasks_and_rates(name: str) -> list[tuple[seqio.Task, float]]:
    known = [*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()]
    if name not in known:
        raise UserError(f"No Task or Mixture named {name!r} is registered.{suggestion(name, known)}")
    found = seqio.get_mixture_or_task(name)
    if isinstance(found, seqio.Mixture):
        return [(task, float(found.get_rate(task))) for task in found.tasks]
    return [(found, 1.0)]


def files_read(task: seqio.Task, split: str) -> list[str]:
    return [os.path.abspath(shard) for shard in task.source.list_shards(split) if os.path.isfile(shard)]


def examples(
    task: seqio.Task, rows: Iterator[dict[str, Any]], featurizer: Featurizer, counts: Counter[str]
) -> Iterator[dict[str, list[int]]]:
    for batch in in_batches(rows):
        records = []
        for row in batch:
            article, headline = _text(task, row, "inputs"), _text(task, row, "targets")
            given = _text(task, row, "keyphrases") if "keyphrases" in row else ""
            phrases = [given] if given else from_headline(headline, article)
            records.append(Record("", article, headline, keyphrases=tuple(phrases)))
        yield from featurizer.examples(records, counts)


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
