"""Runs a Task and writes the token cache."""

from collections import Counter
from pathlib import Path
from typing import Any

from kh_jax.data.cache_files import CACHED_SPLITS, CacheRequest, file_stamp, write_examples, write_manifest
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.tasks import user_task
from kh_jax.tasks.corpus_task import in_batches


def write_cache(request: CacheRequest, folder: Path) -> None:
    featurizer = request.featurizer()
    counts: Counter[str] = Counter()
    splits: dict[str, list[dict[str, Any]]] = {}
    read: dict[str, Any] = {}
    tasks = user_task.open_tasks(request.task, request.task_module, request.corpus, featurizer, counts)
    for number, (task, rate) in enumerate(tasks):
        for split in CACHED_SPLITS:
            if split not in task.splits:
                continue
            counts.clear()
            part: dict[str, Any] = {"folder": f"{number}-{split}", "rate": rate}
            if task.name == CORPUS_TASK:
                write_examples(
                    task.get_dataset(None, split, shuffle=False, seed=0).as_numpy_iterator(),
                    folder / part["folder"],
                )
            else:
                reader = user_task.Reader(task, split, request.features.language)
                batches = in_batches(record for record, _ in reader)
                write_examples(
                    (row for batch in batches for row in featurizer.examples(batch, counts)),
                    folder / part["folder"],
                )
                read |= {file: file_stamp(file) for file in reader.files()}
                part |= {"task": task.name, "fingerprint": reader.digest.hexdigest()}
            splits.setdefault(split, []).append(part | {"counts": dict(+counts)})
    write_manifest(folder, splits, read)
