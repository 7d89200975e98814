"""Opens the token cache of a corpus or a Task, and writes it first if it does not exist.

There is one writer. `shards.write_shard` writes every shard, and `write_manifest` then writes the manifest
that lists them. A corpus and a Task differ only in how their records get there: `corpus_shards` reads ranges
of a corpus in parallel, and `tasks.write_cache` streams a Task in a subprocess, so that the trainer never
loads TensorFlow or seqio.

Opening a cache reads only its manifest. A shard is fetched and verified when training first needs it, and one
that is missing or damaged is tokenised again.

Besides the shards, a cache has files of article hashes, with which evaluation leaves out the articles that a
model trained on. Each shard's summary (its metadata) names one such file under "articles", and each split's
entry in the manifest names one under "digest". The manifest is a JSON file that includes its own checksum.
"""

import functools
import hashlib
import logging
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from kh_jax import storage
from kh_jax.corpus.store import Corpus
from kh_jax.data import corpus_shards
from kh_jax.data.cache_request import CacheRequest, file_stamp
from kh_jax.data.cache_store import Store
from kh_jax.data.cached_split import CachedSplit, Fetch, manifest_entry
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.shards import Summary
from kh_jax.data.trained_articles import article_hashes, union
from kh_jax.devices import hosts, task_process
from kh_jax.devices.threads import map_in_threads
from kh_jax.errors import TransientError

_MANIFEST = "manifest"

# "splits" maps each split to a list with one entry for each Task. "read" maps each local file that a user's
# Task read to its `file_stamp`.
Manifest = dict[str, Any]
Splits = dict[str, list[CachedSplit]]

log = logging.getLogger(__name__)


class WrittenSplit(NamedTuple):
    """The finished shards of one split of one Task. `metadata` is added to its entry in the manifest."""

    split: str
    summaries: Sequence[Summary]
    metadata: Mapping[str, Any]


def write_manifest(
    written_splits: Iterable[WrittenSplit], file_stamps: Mapping[str, Any], store: Store, fetch: Fetch
) -> Manifest:
    """Completes a cache whose shards are all in `store`, and returns its manifest."""
    manifest: Manifest = {"splits": {}, "read": file_stamps}
    for split, summaries, metadata in written_splits:
        entry = {**manifest_entry(summaries, fetch, store.put), **metadata}
        manifest["splits"].setdefault(split, []).append(entry)
    store.write_json(_MANIFEST, manifest)
    return manifest


def is_cached(request: CacheRequest) -> bool:
    cache = _Cache(request, None)
    return bool(_current_manifest(cache.store) or _current_manifest(Store(cache.folder)))


def open_cache(
    request: CacheRequest, shared: storage.PathLike | None = None, all_hosts: bool = False
) -> Splits:
    """Returns each split's cached examples, as a list with one item for each Task of a Mixture.

    Args:
        shared: a folder, possibly in an object store, through which machines with separate disks share the
            cache. If `$KH_JAX_CACHE` is in an object store, that is used instead.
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
        for split, entries in sorted(cache.register_rebuilders(manifest)["splits"].items())
    }


def task_fingerprint(splits: Mapping[str, list[CachedSplit]]) -> str | None:
    """Returns a hash of the texts and rates of the user's Tasks, or None if there is only a corpus."""
    parts = [(split, part.fingerprint, part.rate) for split in sorted(splits) for part in splits[split]]
    return hashlib.sha256(repr(parts).encode()).hexdigest() if any(part[1] for part in parts) else None


def _current_manifest(store: Store) -> Manifest | None:
    """Returns the store's manifest, or None if there is none or a file that the Task read has changed."""
    manifest = store.read_json(_MANIFEST)
    is_current = manifest and all(file_stamp(file) == stamp for file, stamp in manifest["read"].items())
    return manifest if is_current else None


def _data_files(manifest: Manifest) -> list[str]:
    entries = [entry for entries in manifest["splits"].values() for entry in entries]
    return [name for entry in entries for name in (*entry["files"], entry["digest"])]


class _Cache:
    """One token cache: finds it, has it written, and rebuilds files that are missing or damaged."""

    def __init__(self, request: CacheRequest, shared: storage.PathLike | None) -> None:
        self._request, key = request, request.key()
        self.folder, shared = storage.cache_folder("tokens") / key, storage.remote_cache("tokens") or shared
        self.store = Store(self.folder, str(storage.path(shared) / key) if shared else None)
        self._verified: set[str] = set()
        self._rebuilders: dict[str, Callable[[], Any]] = {}

    def find(self) -> Manifest | None:
        """Returns the current manifest, or None. A cache that is only local is copied to the shared
        folder."""
        if manifest := _current_manifest(self.store):
            return manifest
        manifest = _current_manifest(Store(self.folder))
        return self._publish(manifest) if manifest else None

    def _publish(self, manifest: Manifest) -> Manifest:
        """Copies the local files to the shared folder, if there is one. The manifest is written last, since
        readers take it to mean that all other files exist."""
        if shared := self.store.shared:
            missing = set(_data_files(self.register_rebuilders(manifest))) - storage.names_in(shared)
            map_in_threads(lambda name: Store(None, shared).put(self.fetch(name).read_bytes()), missing)
        self.store.write_json(_MANIFEST, manifest)
        return manifest

    def finish_corpus(self, summaries: list[Summary]) -> Manifest:
        """Writes a corpus's manifest from the summaries of all its shards."""
        by_split: dict[str, list[Summary]] = {}
        for shard, summary in zip(corpus_shards.shards_of(self._request), summaries, strict=True):
            by_split.setdefault(shard.split, []).append(summary)
            self._rebuilders[summary["articles"]] = self._shard_rebuilder(shard)
        written_splits = [WrittenSplit(split, by_split[split], {}) for split in by_split]
        return write_manifest(written_splits, {}, self.store, self.fetch)

    def write_on_beam(self) -> Manifest:
        if self.store.shared and storage.is_remote(self.store.shared):
            return self.finish_corpus(corpus_shards.write_on_beam(self._request, self.store.shared))
        # Beam's workers can reach the corpus, so they can also reach a temporary folder beside it.
        scratch = storage.path(self._request.corpus or "").parent / f"tokens.{uuid.uuid4().hex}.partial"
        scratch.mkdir(parents=True)
        try:
            summaries = corpus_shards.write_on_beam(self._request, str(scratch))
            names = [summary[key] for summary in summaries for key in ("file", "articles") if key in summary]
            map_in_threads(lambda name: self.store.put((scratch / name).read_bytes()), names)
        finally:
            scratch.rmtree(missing_ok=True)
        return self.finish_corpus(summaries)

    def write_task(self) -> Manifest:
        if corpus_shards.beam_options():
            log.warning("KH_JAX_BEAM applies to corpora alone. The Task %r runs here.", self._request.task)
        with filelock.FileLock(f"{self.folder}.lock"):
            manifest = _current_manifest(Store(self.folder)) or self._run_task()
        return self._publish(manifest)

    def _run_task(self) -> Manifest:
        request = self._request
        return task_process.call(
            "write_cache.write_cache", request.task, request.corpus, request, self.folder
        )

    def fetch(self, name: str) -> Path:
        """Returns a verified local copy of a file, rebuilding it if needed. A process verifies each file
        once."""
        if name in self._verified and (self.folder / name).exists():
            return self.folder / name
        if not self.store.get(name):
            with filelock.FileLock(f"{self.folder}.lock"):
                if not self.store.get(name):
                    log.info("Tokenising again, since a file of the token cache is missing or damaged.")
                    self._rebuilders[name]()
                if not self.store.get(name):
                    raise TransientError(
                        f"The token cache {self.folder} was damaged, and has been made anew."
                    )
        self._verified.add(name)
        return self.folder / name

    def register_rebuilders(self, manifest: Manifest) -> Manifest:
        """Records how to rebuild each file of the manifest, and returns the manifest. A corpus's shard is
        rebuilt by itself, and a Task's by running the whole Task again."""
        if self._request.task != CORPUS_TASK:
            self._rebuilders |= dict.fromkeys(_data_files(manifest), functools.cache(self._run_task_again))
            return manifest
        for split, (entry,) in manifest["splits"].items():
            self._rebuilders[entry["digest"]] = functools.partial(self._write_digest, split)
            for name, records in zip(entry["files"], entry["records"], strict=True):
                self._rebuilders[name] = self._shard_rebuilder(corpus_shards.Shard(split, range(*records)))
        return manifest

    def _shard_rebuilder(self, shard: corpus_shards.Shard) -> Callable[[], Any]:
        return functools.partial(corpus_shards.write_shard, self._request, self.store, shard, overwrite=True)

    def _write_digest(self, split: str) -> None:
        records = Corpus.open(self._request.corpus or "").records(split)
        self.store.put(union([article_hashes(record.article for record in records)]).tobytes())

    def _run_task_again(self) -> None:
        for name in _data_files(manifest := self._run_task()):
            self.store.put((self.folder / name).read_bytes())
        self.store.write_json(_MANIFEST, manifest)
