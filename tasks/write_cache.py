"""Runs a Task and writes the token cache."""

import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from kh_jax.corpus.store import Corpus
from kh_jax.data.cache_files import CACHED_SPLITS, CacheRequest, file_stamp, write_manifest, write_records
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.loading import check_columns
from kh_jax.tasks import user_task


def write_cache(request: CacheRequest, folder: Path) -> None:
    featurizer = request.featurizer()
    splits: dict[str, list[dict[str, Any]]] = {}
    read: dict[str, Any] = {}
    tasks = user_task.open_tasks(request.task, request.task_module, request.corpus, featurizer, Counter())
    if request.task_module:
        read |= {file: file_stamp(file) for file in _local_modules(request.task_module)}
    for number, (task, rate) in enumerate(tasks):
        for split in CACHED_SPLITS:
            if split not in task.splits:
                continue
            part: dict[str, Any] = {"folder": f"{number}-{split}", "rate": rate}
            if task.name == CORPUS_TASK:
                corpus = Corpus.open(request.corpus or "")
                check_columns(request.extra, corpus)
                counts = write_records(corpus.records(split), featurizer, folder / part["folder"])
            else:
                reader = user_task.Reader(task, split, request.features.language, request.extra)
                counts = write_records((record for record, _ in reader), featurizer, folder / part["folder"])
                read |= {file: file_stamp(file) for file in reader.files()}
                part |= {"task": task.name, "fingerprint": reader.digest.hexdigest(), "unread": reader.unread}
                part["is_watched"] = reader.is_watched
            splits.setdefault(split, []).append(part | {"counts": counts})
    write_manifest(folder, splits, read)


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
