"""Finds the token cache of a corpus or a Task, and has it written if there is none.

Opening a cache reads only its manifest. A shard is fetched and checked when training first needs it, and one
that is lost or damaged is tokenised again. A user's Task runs in a subprocess, so that the trainer never
loads TensorFlow or seqio.
"""

import contextlib
import functools
import hashlib
import logging
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from kh_jax import storage
from kh_jax.corpus.store import Corpus
from kh_jax.data import corpus_shards
from kh_jax.data.cache_request import CacheRequest, file_stamp
from kh_jax.data.cache_store import Store, in_parallel
from kh_jax.data.cached_split import CachedSplit, manifest_entry
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.shards import Summary
from kh_jax.data.trained_articles import article_hashes, union
from kh_jax.devices import hosts, task_process
from kh_jax.errors import TransientError

_MANIFEST = "manifest"

# "splits" holds an entry for each split of each Task, and "read" the stamp of each file that a user's Task
# read.
Manifest = dict[str, Any]
Splits = dict[str, list[CachedSplit]]

log = logging.getLogger(__name__)


def is_cached(request: CacheRequest) -> bool:
    cache = _Cache(request, None)
    return bool(_current_manifest(cache.store) or _current_manifest(Store(cache.folder)))


def open_cache(
    request: CacheRequest, shared: storage.PathLike | None = None, all_hosts: bool = False
) -> Splits:
    """Each split's examples, for each Task of a Mixture.

    Args:
        shared: a folder, which may be in an object store, through which machines with separate disks pass the
            cache on. A `$KH_JAX_CACHE` in an object store takes its place.
        all_hosts: whether every host of the job makes this call. They then share the tokenising of a corpus.
    """
    cache = _Cache(request, shared)
    on_first = hosts.on_first if all_hosts else lambda action: action()
    if not (manifest := on_first(cache.find)):
        log.info("Tokenising the data. Later runs with these features reuse the result.")
        if request.task != CORPUS_TASK:
            manifest = on_first(cache.write_task)
        elif corpus_shards.beam_options():
            manifest = on_first(cache.write_on_beam)
        else:
            summaries = corpus_shards.write_on_cores(request, cache.store, all_hosts)
            manifest = on_first(lambda: cache.finish_corpus(summaries))
    return {
        split: [CachedSplit(entry, cache.fetch) for entry in entries]
        for split, entries in sorted(cache.learn_writers(manifest)["splits"].items())
    }


def task_fingerprint(splits: Mapping[str, list[CachedSplit]]) -> str | None:
    """Of the texts and rates of a user's Tasks, if there are any."""
    parts = [(split, part.fingerprint, part.rate) for split in sorted(splits) for part in splits[split]]
    return hashlib.sha256(repr(parts).encode()).hexdigest() if any(part[1] for part in parts) else None


def _current_manifest(store: Store) -> Manifest | None:
    manifest = store.read_note(_MANIFEST)
    is_current = manifest and all(file_stamp(file) == stamp for file, stamp in manifest["read"].items())
    return manifest if is_current else None


def _files(manifest: Manifest) -> list[str]:
    entries = [entry for entries in manifest["splits"].values() for entry in entries]
    return [name for entry in entries for name in (*entry["files"], entry["digest"])]


class _Cache:
    def __init__(self, request: CacheRequest, shared: storage.PathLike | None) -> None:
        self._request, key = request, request.key()
        self.folder, shared = storage.cache_folder("tokens") / key, storage.remote_cache("tokens") or shared
        self.store = Store(self.folder, str(storage.path(shared) / key) if shared else None)
        self._checked: set[str] = set()
        self._writers: dict[str, Callable[[], Any]] = {}

    def find(self) -> Manifest | None:
        if manifest := _current_manifest(self.store):
            return manifest
        manifest = _current_manifest(Store(self.folder))
        return manifest and self._publish(manifest)

    def _publish(self, manifest: Manifest) -> Manifest:
        """Copies this machine's files to the shared folder. The manifest goes last, since readers take it to
        mean that the rest is there."""
        if shared := self.store.shared:
            missing = set(_files(self.learn_writers(manifest))) - storage.names_in(shared)
            in_parallel(lambda name: Store(None, shared).put(self.fetch(name).read_bytes()), missing)
        self.store.write_note(_MANIFEST, manifest)
        return manifest

    def finish_corpus(self, summaries: list[Summary]) -> Manifest:
        by_split: dict[str, list[Summary]] = {}
        for shard, summary in zip(corpus_shards.shards_of(self._request), summaries, strict=True):
            by_split.setdefault(shard.split, []).append(summary)
            self._writers[summary["articles"]] = self._shard_writer(shard)
        splits = {split: [manifest_entry(own, self.fetch, self.store.put)] for split, own in by_split.items()}
        self.store.write_note(_MANIFEST, manifest := {"splits": splits, "read": {}})
        return manifest

    def write_on_beam(self) -> Manifest:
        if self.store.shared and storage.is_remote(self.store.shared):
            return self.finish_corpus(corpus_shards.write_on_beam(self._request, self.store.shared))
        with self._beside_the_corpus() as work:
            summaries = corpus_shards.write_on_beam(self._request, work)
            names = [each[part] for each in summaries for part in ("file", "articles") if part in each]
            in_parallel(lambda name: self.store.put((storage.path(work) / name).read_bytes()), names)
        return self.finish_corpus(summaries)

    @contextlib.contextmanager
    def _beside_the_corpus(self) -> Iterator[str]:
        """A place that Beam's workers can reach, since they can reach the corpus."""
        work = storage.path(self._request.corpus or "").parent / f"tokens.{uuid.uuid4().hex}.partial"
        work.mkdir(parents=True)
        try:
            yield str(work)
        finally:
            work.rmtree(missing_ok=True)

    def write_task(self) -> Manifest:
        if corpus_shards.beam_options():
            log.warning("KH_JAX_BEAM applies to corpora alone. The Task %r runs here.", self._request.task)
        with filelock.FileLock(f"{self.folder}.lock"):
            manifest = _current_manifest(Store(self.folder)) or self._run_task()
        return self._publish(manifest)

    def _run_task(self) -> Manifest:
        request = self._request
        manifest = task_process.call(
            "write_cache.write_cache", request.task, request.corpus, request, self.folder
        )
        Store(self.folder).write_note(_MANIFEST, manifest)
        return manifest

    def fetch(self, name: str) -> Path:
        """A sound copy on this machine. A process checks each file once."""
        if name in self._checked and (self.folder / name).exists():
            return self.folder / name
        if not self.store.get(name):
            with filelock.FileLock(f"{self.folder}.lock"):
                if not self.store.get(name):
                    log.info("Tokenising again, since a file of the token cache is missing or damaged.")
                    self._writers[name]()
                if not self.store.get(name):
                    raise TransientError(
                        f"The token cache {self.folder} was damaged, and has been made anew."
                    )
        self._checked.add(name)
        return self.folder / name

    def learn_writers(self, manifest: Manifest) -> Manifest:
        """Notes how to make each file again: a corpus's shard by itself, and a Task's by running the Task."""
        if self._request.task != CORPUS_TASK:
            self._writers |= dict.fromkeys(_files(manifest), functools.cache(self._run_task_again))
            return manifest
        for split, (entry,) in manifest["splits"].items():
            self._writers[entry["digest"]] = functools.partial(self._write_digest, split)
            for name, records in zip(entry["files"], entry["records"], strict=True):
                self._writers[name] = self._shard_writer(corpus_shards.Shard(split, range(*records)))
        return manifest

    def _shard_writer(self, shard: corpus_shards.Shard) -> Callable[[], Any]:
        return functools.partial(corpus_shards.write_shard, self._request, self.store, shard, again=True)

    def _write_digest(self, split: str) -> None:
        records = Corpus.open(self._request.corpus or "").records(split)
        self.store.put(union([article_hashes(record.article for record in records)]).tobytes())

    def _run_task_again(self) -> None:
        for name in _files(manifest := self._run_task()):
            self.store.put((self.folder / name).read_bytes())
        self.store.write_note(_MANIFEST, manifest)
