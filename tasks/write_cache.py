"""Runs a Task and writes the token cache. The trainer starts this as a subprocess."""

import pickle
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import tensorflow as tf

from kh_jax.corpus.store import Corpus
from kh_jax.data.cache_files import (
    CACHED_SPLITS,
    CORPUS_TASK,
    CacheRequest,
    file_stamp,
    write_examples,
    write_manifest,
)
from kh_jax.data.features import Featurizer
from kh_jax.errors import UserError
from kh_jax.reading.tfds import import_tfds
from kh_jax.tasks import user_task
from kh_jax.tasks.corpus_task import add_corpus_task


def write_cache(request: CacheRequest, folder: Path) -> None:
    import_tfds()
    featurizer = Featurizer(request.features, request.tokenizer)
    counts: Counter[str] = Counter()
    if request.corpus:
        add_corpus_task(CORPUS_TASK, Corpus.open(request.corpus), featurizer, counts)
    if request.task_module:
        user_task.import_module(request.task_module)

    splits: dict[str, list[dict[str, Any]]] = {}
    read: dict[str, Any] = {}
    for number, (task, rate) in enumerate(user_task.tasks_and_rates(request.task)):
        for split in CACHED_SPLITS:
            if split not in task.splits:
                continue
            counts.clear()
            rows = task.get_dataset(None, split, shuffle=False, seed=0).as_numpy_iterator()
            if task.name != CORPUS_TASK:
                rows = user_task.examples(task, rows, featurizer, counts)
                read |= {file: file_stamp(file) for file in user_task.files_read(task, split)}
            part = f"{number}-{split}"
            write_examples(rows, folder / part)
            splits.setdefault(split, []).append({"folder": part, "rate": rate, "counts": dict(+counts)})
    write_manifest(folder, splits, read)


def main() -> int:
    for kind in ("GPU", "TPU"):
        tf.config.set_visible_devices([], kind)
    try:
        write_cache(pickle.load(sys.stdin.buffer), Path(sys.argv[1]))
    except UserError as error:
        print(" ".join(str(error).splitlines()))
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
