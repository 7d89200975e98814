"""Runs a Task and writes the token cache."""

import os
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kh_jax.corpus.store import Corpus
from kh_jax.data import shards
from kh_jax.data.cache_request import CACHED_SPLITS, CacheRequest, file_stamp
from kh_jax.data.cache_store import Store
from kh_jax.data.cached_split import manifest_entry
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.loading import check_columns
from kh_jax.reading.record import Record
from kh_jax.tasks import user_task


def write_cache(request: CacheRequest, folder: Path) -> dict[str, Any]:
    """Writes the shards into `folder`, and returns the manifest."""
    featurizer, store = request.featurizer(), Store(folder)

    def write(records: Iterable[Record]) -> dict[str, Any]:
        parts = shards.in_batches(records, shards.RECORDS_PER_SHARD)
        summaries = [shards.write_shard(part, featurizer, store.put) for part in parts]
        return manifest_entry(summaries, folder.joinpath, store.put)

    splits: dict[str, list[dict[str, Any]]] = {}
    read: dict[str, Any] = {}
    tasks = user_task.open_tasks(request.task, request.task_module, request.corpus, featurizer, Counter())
    if request.task_module:
        read |= {file: file_stamp(file) for file in _local_modules(request.task_module)}
    for task, rate in tasks:
        for split in filter(task.splits.__contains__, CACHED_SPLITS):
            if task.name == CORPUS_TASK:
                corpus = Corpus.open(request.corpus or "")
                check_columns(request.extra, corpus)
                entry = write(corpus.records(split))
            else:
                reader = user_task.Reader(task, split, request.features.language, request.extra)
                entry = write(record for record, _ in reader)
                read |= {file: file_stamp(file) for file in reader.files()}
                entry |= {
                    "task": task.name,
                    "fingerprint": reader.digest.hexdigest(),
                    "unread": reader.unread,
                }
                entry["is_watched"] = reader.is_watched
            splits.setdefault(split, []).append(entry | {"rate": rate})
    return {"splits": splits, "read": read}


def fingerprints(request: CacheRequest, wanted: list[tuple[str, str]]) -> list[str]:
    """Reads these pairs of a Task and a split again, without tokenising them."""
    opened = user_task.open_tasks(
        request.task, request.task_module, request.corpus, request.featurizer(), Counter()
    )
    tasks, found = {task.name: task for task, _ in opened}, []
    for name, split in wanted:
        reader = user_task.Reader(tasks[name], split, request.features.language, request.extra)
        for _ in reader:
            pass
        found.append(reader.digest.hexdigest())
    return found


def _local_modules(task_module: str) -> list[str]:
    """The user's own files that the Task's module has imported, from beside it or from the working folder."""
    folders = {os.getcwd(), os.path.abspath(os.path.dirname(task_module))}
    files = [
        os.path.join(folder, *name.split(".")) + ending
        for name in list(sys.modules)
        if not name.startswith("kh_jax")
        for folder in folders
        for ending in (".py", "/__init__.py")
    ]
    return list(filter(os.path.isfile, files))
