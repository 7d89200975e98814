"""Evaluation on a user's Task or Mixture: reads its records, and calls its `metric_fns`.

`data.dataset.Dataset` calls these functions in a subprocess.
"""

import contextlib
import hashlib
import itertools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import seqio

from kh_jax.config.sections import Features
from kh_jax.corpus.store import Corpus
from kh_jax.data.dataset import CORPUS_TASK, UNDEFINED_METRIC_ERRORS, Dataset, Predictions, Split
from kh_jax.data.examples import TrainingFeaturizer
from kh_jax.errors import UserError
from kh_jax.reading.record import SPLITS, Record
from kh_jax.tasks import user_task
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.text.word_vocabulary import build_word_tokenizer


def _tasks(data: Dataset) -> list[tuple[seqio.Task, float]]:
    # A Mixture may include the corpus's Task, so `open_tasks` needs a featurizer to register it with. This
    # module reads the corpus's records directly, so any tokenizer will do.
    featurizer = TrainingFeaturizer(Features(), Tokenizer(build_word_tokenizer(["a"], 4, False).to_str()))
    return user_task.open_tasks(data.task, data.task_module, data.corpus, featurizer)


def _examples(data: Dataset, task: seqio.Task, split: str, limit: int | None) -> Iterator[tuple[Record, Any]]:
    """Yields each example both as a `Record` and as seqio returned it. The latter is None for the corpus."""
    if task.name == CORPUS_TASK:
        return ((record, None) for record in Corpus.open(data.corpus or "").records(split)[:limit])
    return itertools.islice(user_task.Reader(task, split), limit)


def _digest(records: Any) -> str:
    digest = hashlib.sha256()
    for record in records:
        digest.update(ascii((record.article, record.headline)).encode())
    return digest.hexdigest()


def fingerprint(data: Dataset) -> str:
    """Returns a hash of the names, rates and texts of the user's Tasks, over all splits."""
    parts = [
        (task.name, rate, split, _digest(record for record, _ in _examples(data, task, split, None)))
        for task, rate in _tasks(data)
        for split in SPLITS
        if split in task.splits and task.name != CORPUS_TASK
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def read_split(data: Dataset, names: Sequence[str], limit: int | None) -> Split:
    """Returns the first split in `names` that any Task has, with at most `limit` records from each Task."""
    tasks = [task for task, _ in _tasks(data)]
    available = sorted({split for task in tasks for split in task.splits})
    name = next((split for split in names if split in available), None)
    tasks = [task for task in tasks if name in task.splits]
    records = [record for task in tasks for record, _ in _examples(data, task, name or "", limit)]
    if name is None or not records:
        raise UserError(
            f"The Task {data.task!r} has no {' or '.join(names)} examples. "
            f"Its splits: {', '.join(available)}."
        )
    user_tasks = [task for task in tasks if task.name != CORPUS_TASK]
    return Split(
        data,
        name,
        limit,
        records,
        _digest(records),
        has_metrics=any(task.metric_fns for task in user_tasks),
        needs_likelihoods=any(task.score_metric_fns for task in user_tasks),
    )


def task_metrics(
    data: Dataset,
    split: str,
    limit: int | None,
    left_out: Sequence[int],
    predictions: Predictions,
    parts: Sequence[slice],
) -> list[dict[str, float]]:
    """Returns the scores of the Tasks' metrics for each slice in `parts`.

    Each slice is applied to each Task's examples. The first covers all of them, and the others select the
    subsets that significance tests use as samples. If a metric is undefined on such a subset, that result
    lacks the Task's scores. In a Mixture, each score's name starts with its Task's name. `left_out` are the
    indices of the examples that have no prediction.
    """
    tasks, task_rows = [task for task, _ in _tasks(data)], slice(0, 0)
    indices, dropped = itertools.count(), set(left_out)
    scores: list[dict[str, float]] = [{} for _ in parts]
    for task in (task for task in tasks if split in task.splits):
        examples = [pair for pair in _examples(data, task, split, limit) if next(indices) not in dropped]
        task_rows = slice(task_rows.stop, task_rows.stop + len(examples))
        prefix = f"{task.name}/" if len(tasks) > 1 else ""
        for part_index, part in enumerate(parts):
            if task.name == CORPUS_TASK or not examples[part]:
                continue
            with contextlib.suppress(*(UNDEFINED_METRIC_ERRORS if part_index > 0 else ())):
                values = _metric_values(
                    task, examples[part], Predictions._make(column[task_rows][part] for column in predictions)
                )
                scores[part_index] |= {prefix + name: value for name, value in values}
    return scores


def _metric_values(
    task: seqio.Task, examples: Sequence[tuple[Record, Any]], outputs: Predictions
) -> Iterator[tuple[str, float]]:
    """Calls the Task's metrics as seqio's Evaluator does, and yields the names and values of the scalars.

    `outputs.likelihoods` are the targets' log probabilities, which seqio's `score_metric_fns` take.
    `outputs.scores` are the predictions' beam search scores.
    """
    targets = [task.postprocess_fn(record.headline, example=row, is_target=True) for record, row in examples]
    predictions = [
        task.postprocess_fn(text, example=row, is_target=False)
        for text, (_, row) in zip(outputs.texts, examples, strict=True)
    ]
    results = [
        *(metric(targets, predictions) for metric in task.predict_metric_fns),
        *(metric(targets, np.array(outputs.likelihoods)) for metric in task.score_metric_fns),
        *(
            metric(targets, predictions, {"scores": outputs.scores})
            for metric in task.predict_with_aux_metric_fns
        ),
    ]
    for name, value in (pair for result in results for pair in result.items()):
        value = value.value if isinstance(value, seqio.metrics.Scalar) else value
        if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
            yield name, float(value)
