"""One split of one Task in a token cache. Its manifest entry is read at once, and each shard when needed."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kh_jax.data.cache_store import in_parallel
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.shards import Examples, Summary
from kh_jax.data.trained_articles import HASH, union

# Gives a sound local copy of the cache's file of that name.
Fetch = Callable[[str], Path]


def manifest_entry(summaries: Sequence[Summary], fetch: Fetch, put: Callable[[bytes], str]) -> dict[str, Any]:
    """Adds up the summaries of a split's shards, and stores the digest of its articles."""
    filled = [summary for summary in summaries if summary["examples"]]
    weights = [weight for summary in filled for weight in summary["weights"]]
    hashes = in_parallel(lambda summary: np.fromfile(fetch(summary["articles"]), HASH), summaries)
    return {
        "files": [summary["file"] for summary in filled],
        "records": [summary.get("records") for summary in filled],
        "sizes": [summary["examples"] for summary in filled],
        "largest": np.max([[0] * 4, *(summary["largest"] for summary in filled)], 0).tolist(),
        "weights": weights and [min(weights), max(weights)],
        "counts": dict(sum((Counter(summary["counts"]) for summary in summaries), Counter[str]())),
        "digest": put(union(hashes).tobytes()),
    }


class CachedSplit:
    """Attributes:
    sizes: [shard], the examples in each.
    largest: the maxima of the examples' `lengths`.
    weights: the least and the greatest example weight, or nothing if there are no weights.
    counts: what was cut or left out.
    unread: the features of a user's Task that nothing reads.
    is_watched: whether a change of the data would show in the files whose stamps the cache holds.
    """

    def __init__(self, entry: Mapping[str, Any], fetch: Fetch) -> None:
        self._entry, self._fetch = entry, fetch
        self.name: str = entry.get("task", CORPUS_TASK)
        self.fingerprint: str = entry.get("fingerprint", "")
        self.rate: float = entry.get("rate", 1.0)
        self.sizes, self.largest = np.array(entry["sizes"], int), np.array(entry["largest"])
        self.weights: list[float] = entry["weights"]
        self.counts: dict[str, int] = entry["counts"]
        self.unread: list[str] = entry.get("unread", [])
        self.is_watched: bool = entry.get("is_watched", True)

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def fetch(self, shard: int) -> Path:
        return self._fetch(self._entry["files"][shard])

    def load(self, shards: Iterable[int]) -> Examples:
        return Examples(in_parallel(self.fetch, shards))

    def load_first(self, count: int | None) -> Examples:
        """At least the first `count` examples, or all."""
        needed = np.searchsorted(self.sizes.cumsum(), count or len(self)) + 1
        return self.load(range(len(self.sizes))[:needed])

    def digest(self) -> np.ndarray:
        """The sorted hashes of its articles."""
        return np.fromfile(self._fetch(self._entry["digest"]), HASH)
