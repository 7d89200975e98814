"""Streams a user's Task or Mixture into the token cache's writer.

`data.token_cache` calls this in a subprocess. The shards and the manifest are written by the same code that
caches a corpus.
"""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kh_jax.corpus.store import Corpus
from kh_jax.data import shards
from kh_jax.data.cache_request import CACHED_SPLITS, CacheRequest, file_stamp
from kh_jax.data.cache_store import Store
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.loading import check_columns
from kh_jax.data.token_cache import Manifest, WrittenSplit, write_manifest
from kh_jax.reading.record import Record
from kh_jax.tasks import user_task


def write_cache(request: CacheRequest, folder: Path) -> Manifest:
    """Writes the whole cache into the local `folder`, and returns its manifest."""
    featurizer, store = request.featurizer(), Store(folder)

    def write_shards(records: Iterable[Record]) -> list[shards.Summary]:
        parts = shards.in_batches(records, shards.RECORDS_PER_SHARD)
        return [shards.write_shard(part, featurizer, store.put) for part in parts]

    written_splits = []
    tasks = user_task.open_tasks(request.task, request.task_module, request.corpus, featurizer)
    modules = _local_modules(request.task_module) if request.task_module else []
    # A stamp is a file's size and modification time, from which a later job sees that the cache is stale.
    file_stamps = {file: file_stamp(file) for file in modules}
    for task, rate in tasks:
        for split in filter(task.splits.__contains__, CACHED_SPLITS):
            metadata: dict[str, Any] = {"rate": rate}
            if task.name == CORPUS_TASK:
                corpus = Corpus.open(request.corpus or "")
                check_columns(request.extra, corpus)
                summaries = write_shards(corpus.records(split))
            else:
                reader = user_task.Reader(task, split, request.features.language, request.extra)
                summaries = write_shards(record for record, _ in reader)
                file_stamps |= {file: file_stamp(file) for file in reader.files()}
                metadata |= {
                    "task": task.name,
                    "fingerprint": reader.digest.hexdigest(),
                    "unread": reader.unread,  # The Task's features that training does not read.
                    "is_watched": reader.tracks_changes,  # Whether `file_stamps` would show changed data.
                }
            written_splits.append(WrittenSplit(split, summaries, metadata))
    return write_manifest(written_splits, file_stamps, store, folder.joinpath)


def fingerprints(request: CacheRequest, task_splits: list[tuple[str, str]]) -> list[str]:
    """Returns the current fingerprint of each (Task name, split), by reading it without tokenising it."""
    opened = user_task.open_tasks(request.task, request.task_module, request.corpus, request.featurizer())
    tasks, digests = {task.name: task for task, _ in opened}, []
    for name, split in task_splits:
        reader = user_task.Reader(tasks[name], split, request.features.language, request.extra)
        for _ in reader:
            pass
        digests.append(reader.digest.hexdigest())
    return digests


def _local_modules(task_module: str) -> list[str]:
    """Returns the files of the imported modules that are beside the Task's module or in the working
    directory."""
    folders = {os.getcwd(), os.path.abspath(os.path.dirname(task_module))}
    files = [
        os.path.join(folder, *name.split(".")) + ending
        for name in list(sys.modules)
        if not name.startswith("kh_jax")
        for folder in folders
        for ending in (".py", "/__init__.py")
    ]
    return list(filter(os.path.isfile, files))
