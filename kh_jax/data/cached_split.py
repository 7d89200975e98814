"""Reads one split of one Task from a token cache. Shards are fetched only when they are needed.

The cache's manifest is a JSON file with an entry for each such split.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.shards import Examples, Summary
from kh_jax.data.trained_articles import HASH, union
from kh_jax.devices.threads import map_in_threads

# Takes the name of a file in the cache, and returns the path of a verified local copy.
Fetch = Callable[[str], Path]


def manifest_entry(summaries: Sequence[Summary], fetch: Fetch, put: Callable[[bytes], str]) -> dict[str, Any]:
    """Merges the summaries of a split's shards into its entry in the manifest.

    `put` stores bytes as a file in the cache, and returns the file's name. It is called for the sorted hashes
    of the split's articles, which the entry names as its "digest".
    """
    nonempty = [summary for summary in summaries if summary["examples"]]
    weights = [weight for summary in nonempty for weight in summary["weights"]]
    hashes = map_in_threads(lambda summary: np.fromfile(fetch(summary["articles"]), HASH), summaries)
    return {
        "files": [summary["file"] for summary in nonempty],
        "records": [summary.get("records") for summary in nonempty],
        "sizes": [summary["examples"] for summary in nonempty],
        "largest": np.max([[0] * 4, *(summary["largest"] for summary in nonempty)], 0).tolist(),
        "weights": weights and [min(weights), max(weights)],
        "counts": dict(sum((Counter(summary["counts"]) for summary in summaries), Counter[str]())),
        "digest": put(union(hashes).tobytes()),
    }


class CachedSplit:
    """One split of one Task, as its entry in the manifest describes it.

    Attributes:
        name: the Task's name.
        fingerprint: a hash of the texts of a user's Task, or "" if the split comes from a prepared corpus.
        rate: the Task's rate in its Mixture.
        sizes: [shard], the number of examples in each shard.
        max_lengths: [4], the highest segment count, and the longest source segment, keyphrase and target.
        weights: the minimum and maximum example weight, or an empty list if there are no weights.
        counts: how many rows were read, truncated or dropped, by reason.
        unread: the features of a user's Task that training does not read.
        tracks_changes: whether the sizes and modification times of files, which the manifest records, are
            enough to detect a change in the data. If not, `fingerprint` is recomputed to detect one.
    """

    def __init__(self, entry: Mapping[str, Any], fetch: Fetch) -> None:
        self._entry, self._fetch = entry, fetch
        self.name: str = entry.get("task", CORPUS_TASK)
        self.fingerprint: str = entry.get("fingerprint", "")
        self.rate: float = entry.get("rate", 1.0)
        self.sizes, self.max_lengths = np.array(entry["sizes"], int), np.array(entry["largest"])
        self.weights: list[float] = entry["weights"]
        self.counts: dict[str, int] = entry["counts"]
        self.unread: list[str] = entry.get("unread", [])
        self.tracks_changes: bool = entry.get("is_watched", True)

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def fetch(self, shard: int) -> Path:
        return self._fetch(self._entry["files"][shard])

    def load(self, shards: Iterable[int]) -> Examples:
        return Examples(map_in_threads(self.fetch, shards))

    def load_first(self, count: int | None) -> Examples:
        """Loads enough shards to hold the first `count` examples, or all shards if `count` is None."""
        needed = np.searchsorted(self.sizes.cumsum(), count or len(self)) + 1
        return self.load(range(len(self.sizes))[:needed])

    def article_hashes(self) -> np.ndarray:
        """Returns the sorted hashes of the split's articles."""
        return np.fromfile(self._fetch(self._entry["digest"]), HASH)
