"""Distributes the tokenising of a corpus, shard by shard: over cores, over a job's hosts, or on Apache Beam.

Each finished shard's summary is stored in a small JSON file, so an interrupted job resumes with the missing
shards.
"""

import contextlib
import functools
import os
import shlex
import socket
from collections.abc import Sequence
from typing import NamedTuple

import filelock
import jax

from kh_jax.corpus import runners
from kh_jax.corpus.store import Corpus
from kh_jax.data import shards
from kh_jax.data.cache_request import CACHED_SPLITS, CacheRequest
from kh_jax.data.cache_store import Store
from kh_jax.data.examples import TrainingFeaturizer
from kh_jax.data.progress import with_progress
from kh_jax.devices import hosts
from kh_jax.reading.record import Record
from kh_jax.workers import map_on_cores


class Shard(NamedTuple):
    """The range of a split's records that one shard is made from."""

    split: str
    records: range

    @property
    def name(self) -> str:
        return f"{self.split}-{self.records.start}-{self.records.stop}"


def shards_of(request: CacheRequest) -> list[Shard]:
    sizes, step = Corpus.open(request.corpus or "").splits, shards.RECORDS_PER_SHARD
    return [
        Shard(split, range(sizes[split])[first : first + step])
        for split in CACHED_SPLITS
        for first in range(0, sizes.get(split, 0), step)
    ]


def beam_options() -> list[str]:
    return shlex.split(os.environ.get("KH_JAX_BEAM", ""))


def write_on_cores(request: CacheRequest, store: Store, all_hosts: bool) -> list[shards.Summary]:
    """Writes the shards in worker processes, and returns the summaries of all of them.

    With `all_hosts`, each host of the job takes a contiguous range of shards, so that it downloads only a
    part of the corpus.
    """
    import loky

    all_shards = shards_of(request)
    hostnames, index = (hosts.gather(socket.gethostname()), jax.process_index()) if all_hosts else ([""], 0)
    local_shards = all_shards[
        len(all_shards) * index // len(hostnames) : len(all_shards) * (index + 1) // len(hostnames)
    ]
    # Hosts on the same machine share its cores. Each worker gets at least two shards, since starting it takes
    # as long as tokenising a small shard.
    workers = min(loky.cpu_count() // hostnames.count(hostnames[index]), len(local_shards) // 2)

    def write() -> list[shards.Summary]:
        summaries = map_on_cores(functools.partial(write_shard, request, store), local_shards, workers)
        try:
            return list(with_progress(summaries, "shards", len(local_shards)))
        finally:
            _open_split.cache_clear()

    return [summary for part in hosts.on_all(write) for summary in part] if all_hosts else write()


def write_on_beam(request: CacheRequest, shared: str) -> list[shards.Summary]:
    """Writes the shards into `shared`, which Beam's workers can reach, and returns their summaries."""
    write = functools.partial(write_shard, request, Store(None, shared))
    try:
        return runners.map_on_beam(write, shards_of(request), beam_options(), f"{shared}/job")
    finally:
        _open_split.cache_clear()


def write_shard(request: CacheRequest, store: Store, shard: Shard, overwrite: bool = False) -> shards.Summary:
    """Writes one shard unless it is already finished, and returns its summary.

    The shard is locked, so of two jobs that share a disk, the second waits and then reuses the first's
    result.
    """
    with filelock.FileLock(store.local / f"{shard.name}.lock") if store.local else contextlib.nullcontext():
        if not overwrite and (summary := store.read_json(shard.name)):
            return summary
        records, featurizer = _open_split(request, shard.split)
        summary = shards.write_shard(records[shard.records.start : shard.records.stop], featurizer, store.put)
        summary["records"] = [shard.records.start, shard.records.stop]
        store.write_json(shard.name, summary)
        return summary


@functools.lru_cache(1)
def _open_split(request: CacheRequest, split: str) -> tuple[Sequence[Record], TrainingFeaturizer]:
    """Cached because opening a corpus file verifies its hash, and one file holds many shards' records."""
    return Corpus.open(request.corpus or "").records(split), request.featurizer()
