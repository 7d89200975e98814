"""The shards of a token cache: a few thousand tokenised examples in one safetensors file.

lengths        [example, 4]: segments, then the longest source segment, the longest keyphrase and the target
articles       [example]: the hash of each example's article
ids/NAME       one token feature of all examples, end to end
starts/NAME    [example + 1]: where each example's ids start
floats/NAME    [example]: one float feature
"""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from kh_jax.data.denoising import LENGTHS, MASKABLE
from kh_jax.data.features import SEPARATOR, Example, Featurizer
from kh_jax.data.trained_articles import HASH, article_hashes
from kh_jax.reading.record import WEIGHT, Record

RECORDS_PER_SHARD = 8192
FEATURES = ("inputs", "keyphrases", "targets")
# The tokenizer is several times as fast on batches.
_BATCH = 256
_DTYPES = {"I32": np.int32, "I64": np.int64, "U64": np.uint64, "F32": np.float32}

# What is known of a shard without reading it.
Summary = dict[str, Any]


def in_batches(items: Iterable[Any], size: int = _BATCH) -> Iterator[list[Any]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def write_shard(records: Iterable[Record], featurizer: Featurizer, put: Callable[[bytes], str]) -> Summary:
    """`put` stores a file and returns its name. Beside the shard goes a file with the hashes of all articles,
    also of those that gave no example, so that a run's digest is the same whatever its features."""
    counts: Counter[str] = Counter()
    examples, used, seen = [], [], []
    for batch in in_batches(records):
        hashes = article_hashes(record.article for record in batch)
        hash_of = dict(zip(map(id, batch), hashes, strict=True))
        seen.append(hashes.tobytes())
        for record, example in featurizer.with_examples(batch, counts):
            examples.append(compact(example))
            used.append(hash_of[id(record)])
    summary = write_examples(examples, np.array(used, HASH), put)
    return summary | {"articles": put(b"".join(seen)), "counts": dict(+counts)}


def compact(example: Example) -> Example:
    """The example with arrays for its lists of ids, and with its row of `lengths`."""
    target, shortened = example.get(LENGTHS, (0, 0))
    floats = {name: x for name, x in example.items() if isinstance(x, float)}
    tokens = {name: x for name, x in example.items() if name != LENGTHS and name not in floats}
    longest = {name: _longest_segment(ids) for name, ids in tokens.items() if name != MASKABLE}
    source, keyphrase = longest.pop("inputs"), longest.pop("keyphrases")
    # Further token features are padded like the targets.
    lengths = (
        tokens["inputs"].count(SEPARATOR) + 1,
        source - shortened,
        keyphrase,
        max(target, *longest.values()),
    )
    return floats | {name: np.array(ids, np.int32) for name, ids in tokens.items()} | {LENGTHS: lengths}


def _longest_segment(ids: Sequence[int]) -> int:
    if SEPARATOR not in ids:
        return len(ids)
    ends = [-1, *(place for place, id_ in enumerate(ids) if id_ == SEPARATOR), len(ids)]
    return max(end - start - 1 for start, end in itertools.pairwise(ends))


def write_examples(examples: Sequence[Example], articles: np.ndarray, put: Callable[[bytes], str]) -> Summary:
    """`examples` are `compact`, and all have the features of the first."""
    if not examples:
        return {"examples": 0}
    arrays = {"lengths": np.array([each[LENGTHS] for each in examples], np.int32), "articles": articles}
    for name in examples[0].keys() - {LENGTHS}:
        column = [each[name] for each in examples]
        if isinstance(column[0], float):
            arrays[f"floats/{name}"] = np.array(column, np.float32)
        else:
            arrays[f"ids/{name}"] = np.concatenate(column)
            arrays[f"starts/{name}"] = np.cumsum([0, *map(len, column)], dtype=np.int64)
    weights = arrays.get(f"floats/{WEIGHT}")
    return {
        "file": put(safetensors.numpy.save(arrays)),
        "examples": len(examples),
        "largest": arrays["lengths"].max(0).tolist(),
        "weights": [] if weights is None else [float(weights.min()), float(weights.max())],
    }


class Examples:
    """The examples of one or more shards, numbered through. Their ids stay on disk, in memory maps. `floats`
    holds the float features, and `extra_tokens` names the token features besides `FEATURES`."""

    def __init__(self, files: Sequence[Path]) -> None:
        shards = [_memory_mapped(file) for file in files]

        def names(kind: str) -> list[str]:
            return sorted(key.removeprefix(kind) for key in shards[0] if key.startswith(kind))

        def joined(key: str, part: slice = slice(None)) -> np.ndarray:
            return np.concatenate([shard[key][part] for shard in shards])

        self.lengths, self.articles = joined("lengths"), joined("articles")
        self.floats = {name: joined(f"floats/{name}") for name in names("floats/")}
        self.extra_tokens = [name for name in names("ids/") if name not in (*FEATURES, MASKABLE)]
        self._ids = {name: [shard[f"ids/{name}"] for shard in shards] for name in names("ids/")}
        numbers = np.repeat(np.arange(len(shards)), [len(shard["lengths"]) for shard in shards])
        # [example, 3]: its shard, and where its ids start and end there.
        self._places = {
            name: np.stack([numbers, *(joined(f"starts/{name}", p) for p in (slice(-1), slice(1, None)))], 1)
            for name in self._ids
        }

    def __len__(self) -> int:
        return len(self.lengths)

    def rows(self, name: str, examples: np.ndarray) -> list[np.ndarray]:
        ids = self._ids[name]
        return [ids[shard][start:end] for shard, start, end in self._places[name][examples].tolist()]


def _memory_mapped(file: Path) -> dict[str, np.ndarray]:
    """safetensors' own reader would copy the arrays into memory."""
    data = np.asarray(np.memmap(file, np.uint8, "r"))
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    return {
        name: data[start:][slice(*about["data_offsets"])]
        .view(_DTYPES[about["dtype"]])
        .reshape(about["shape"])
        for name, about in json.loads(data[8:start].tobytes()).items()
    }
