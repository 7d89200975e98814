"""Finds a Task's token ids on disk, or has them written.

A cache is written on first use. A corpus is tokenised directly. A user's Task runs in a subprocess, so that
the trainer never loads TensorFlow or seqio.
"""

import contextlib
import json
import logging
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

import filelock

from kh_jax import checksums, storage
from kh_jax.corpus.store import Corpus
from kh_jax.data import task_process
from kh_jax.data.cache_files import (
    CACHED_SPLITS,
    MANIFEST,
    CacheRequest,
    Examples,
    is_whole,
    write_manifest,
    write_records,
)
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.errors import UserError

log = logging.getLogger(__name__)


def is_cached(request: CacheRequest) -> bool:
    return is_whole(storage.cache_folder("tokens") / request.key())


def open_cache(request: CacheRequest, shared: storage.PathLike | None = None) -> dict[str, list[Examples]]:
    """Each split's examples, for each Task of a Mixture.

    Processes that share a disk build the cache once, while the others wait. `shared` is a folder, which may
    be in an object store, through which machines with separate disks pass it on. A `$KH_JAX_CACHE` in an
    object store takes its place.
    """
    key = request.key()
    folder = storage.cache_folder("tokens") / key
    shared = storage.remote_cache("tokens") or shared
    copy = storage.path(shared) / key if shared else None
    with filelock.FileLock(f"{folder}.lock"):
        whole, is_shared = is_whole(folder), copy is not None and MANIFEST in storage.names_in(copy)
        if not whole and is_shared:
            shutil.rmtree(folder, ignore_errors=True)
            with (
                contextlib.suppress(UserError, FileNotFoundError),
                storage.new_folder(folder, MANIFEST) as scratch,
            ):
                _copy(copy, scratch)
            whole = is_shared = is_whole(folder)
        if not whole:
            shutil.rmtree(folder, ignore_errors=True)
            if request.corpus:
                Corpus.open(request.corpus).check_shards(CACHED_SPLITS)
            log.info("Tokenising the data. Later runs with these features reuse the result.")
            with storage.new_folder(folder, MANIFEST) as scratch:
                _write(request, scratch)
        if copy is not None and not is_shared:
            _copy(folder, copy)
        return {
            split: [Examples(folder / part["folder"], part) for part in parts]
            for split, parts in json.loads((folder / MANIFEST).read_bytes())["splits"].items()
        }


def _copy(source: Any, target: Any) -> None:
    """The manifest goes last and in one move, since readers take it to mean that the rest is there."""
    manifest = (source / MANIFEST).read_bytes()
    for name in (*checksums.read(source).keys() - {MANIFEST}, checksums.FILE):
        storage.copy_file(source / name, target / name)
    storage.write_bytes(target / MANIFEST, manifest)


def _write(request: CacheRequest, folder: Path) -> None:
    beam = os.environ.get("KH_JAX_BEAM")
    if beam and request.task == CORPUS_TASK:
        from kh_jax.data.apache_beam_cache import write_on_beam

        return write_on_beam(request, folder, shlex.split(beam))
    if request.task == CORPUS_TASK:
        corpus, featurizer, splits = Corpus.open(request.corpus or ""), request.featurizer(), {}
        for split in filter(corpus.splits.__contains__, CACHED_SPLITS):
            counts = write_records(corpus.records(split), featurizer, folder / f"0-{split}")
            splits[split] = [{"folder": f"0-{split}", "rate": 1.0, "counts": counts}]
        return write_manifest(folder, splits, {})
    if beam:
        log.warning("KH_JAX_BEAM applies to corpora alone. The Task %r runs on this machine.", request.task)
    return task_process.call("write_cache.write_cache", request.task, request.corpus, request, folder)
