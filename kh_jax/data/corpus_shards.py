"""Tokenises a corpus shard by shard: on all cores, on all hosts of a job, or on Apache Beam.

A finished shard leaves a note, so work that was stopped goes on with the shards that are missing.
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
from kh_jax.data.features import Featurizer
from kh_jax.data.progress import with_progress
from kh_jax.devices import hosts
from kh_jax.reading.record import Record


class Shard(NamedTuple):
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
    """The summaries of all shards. With `all_hosts`, each host of the job takes a run of neighbouring shards,
    so that it fetches only a part of the corpus."""
    import loky

    every = shards_of(request)
    machines, index = (hosts.gather(socket.gethostname()), jax.process_index()) if all_hosts else ([""], 0)
    own = every[len(every) * index // len(machines) : len(every) * (index + 1) // len(machines)]
    # The hosts of one machine divide its cores. Starting a worker takes as long as a small shard does.
    workers = min(loky.cpu_count() // machines.count(machines[index]), len(own) // 2)

    def write() -> list[shards.Summary]:
        done = runners.stream_on_cores(functools.partial(write_shard, request, store), own, workers)
        try:
            return list(with_progress(done, "shards", len(own)))
        finally:
            _opened.cache_clear()

    return [summary for part in hosts.together(write) for summary in part] if all_hosts else write()


def write_on_beam(request: CacheRequest, shared: str) -> list[shards.Summary]:
    """`shared` is a folder that the workers can reach."""
    write = functools.partial(write_shard, request, Store(None, shared))
    try:
        return runners.map_on_beam(write, shards_of(request), beam_options(), f"{shared}/job")
    finally:
        _opened.cache_clear()


def write_shard(request: CacheRequest, store: Store, shard: Shard, again: bool = False) -> shards.Summary:
    """Jobs that share a disk take turns at a shard, and the second finds it done."""
    with filelock.FileLock(store.local / f"{shard.name}.lock") if store.local else contextlib.nullcontext():
        if not again and (summary := store.read_note(shard.name)):
            return summary
        records, featurizer = _opened(request, shard.split)
        summary = shards.write_shard(records[shard.records.start : shard.records.stop], featurizer, store.put)
        summary["records"] = [shard.records.start, shard.records.stop]
        store.write_note(shard.name, summary)
        return summary


@functools.lru_cache(1)
def _opened(request: CacheRequest, split: str) -> tuple[Sequence[Record], Featurizer]:
    """Opening a file of the corpus hashes it, and one file holds many shards' records."""
    return Corpus.open(request.corpus or "").records(split), request.featurizer()
