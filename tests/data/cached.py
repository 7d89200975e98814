"""Builds a cached split directly from examples, with no corpus."""

import numpy as np

from kh_jax.data import shards
from kh_jax.data.cache_store import Store
from kh_jax.data.cached_split import CachedSplit, manifest_entry


def cached_split(folder, examples, rate=1.0, per_shard=10**6, fetch=None):
    put, summaries = Store(folder).put, []
    for part in shards.in_batches(map(shards.to_arrays, examples), per_shard):
        summary = shards.write_examples(part, np.zeros(len(part), np.uint64), put)
        summaries.append(summary | {"articles": put(b""), "counts": {}})
    return CachedSplit(
        manifest_entry(summaries, folder.joinpath, put) | {"rate": rate}, fetch or folder.joinpath
    )
