"""Writes and reads the shards of a token cache.

A shard is one safetensors file with a few thousand tokenised examples, in these arrays:

lengths        [example, 4]: the segment count, and the longest source segment, keyphrase and target
articles       [example]: the hash of each example's article
ids/NAME       one token feature of all examples, concatenated
starts/NAME    [example + 1]: where each example's ids start
floats/NAME    [example]: one float feature

A source is one segment of text or, for a hierarchical model, several, such as its sentences.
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
from kh_jax.data.examples import Example, TrainingFeaturizer
from kh_jax.data.features import split_segments
from kh_jax.data.trained_articles import HASH, article_hashes
from kh_jax.reading.record import WEIGHT, Record

RECORDS_PER_SHARD = 8192
FEATURES = ("inputs", "keyphrases", "targets")
# The tokenizer is several times as fast on batches.
_TOKENIZER_BATCH_SIZE = 256
_DTYPES = {"I32": np.int32, "I64": np.int64, "U64": np.uint64, "F32": np.float32}

# A shard's metadata, stored as JSON: its file name, example count, maximum lengths and so on. "articles" is
# the name of a second file, which `write_shard` describes. "counts" tallies the records that were read, and
# those that had each kind of problem, such as being truncated or dropped.
Summary = dict[str, Any]


def in_batches(items: Iterable[Any], size: int = _TOKENIZER_BATCH_SIZE) -> Iterator[list[Any]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch


def write_shard(
    records: Iterable[Record], featurizer: TrainingFeaturizer, put: Callable[[bytes], str]
) -> Summary:
    """Tokenises `records` into one shard, and returns its summary. Corpora and Tasks both use this.

    `put` stores a file and returns its name. A second file holds the hashes of all the records' articles,
    including those that gave no example, so that the articles which a run records as its training data do not
    depend on its `Features` settings.
    """
    counts: Counter[str] = Counter()
    examples, example_hashes, all_hashes = [], [], []
    for batch in in_batches(records):
        hashes = article_hashes(record.article for record in batch)
        hash_of = dict(zip(map(id, batch), hashes, strict=True))
        all_hashes.append(hashes.tobytes())
        for record, example in featurizer.records_with_examples(batch, counts):
            examples.append(to_arrays(example))
            example_hashes.append(hash_of[id(record)])
    summary = write_examples(examples, np.array(example_hashes, HASH), put)
    return summary | {"articles": put(b"".join(all_hashes)), "counts": dict(+counts)}


def to_arrays(example: Example) -> Example:
    """Returns the example with its lists of ids as int32 arrays, and its row of `lengths` under LENGTHS.

    A denoising example arrives with a different pair under that key: its longest possible target, and the
    number of tokens that masking is sure to remove from its source. The row takes both into account.
    """
    target, shortened = example.get(LENGTHS, (0, 0))
    floats = {name: x for name, x in example.items() if isinstance(x, float)}
    tokens = {name: np.array(x, np.int32) for name, x in example.items() if name not in (LENGTHS, *floats)}
    # MASKABLE holds the token ranges that denoising may mask, and not ids.
    segments = {name: split_segments(ids) for name, ids in tokens.items() if name != MASKABLE}
    longest = {name: max(map(len, parts)) for name, parts in segments.items()}
    source, keyphrase = longest.pop("inputs"), longest.pop("keyphrases")
    # Token features that an objective asks for are padded like the targets.
    lengths = len(segments["inputs"]), source - shortened, keyphrase, max(target, *longest.values())
    return floats | tokens | {LENGTHS: lengths}


def write_examples(examples: Sequence[Example], articles: np.ndarray, put: Callable[[bytes], str]) -> Summary:
    """Stores examples that `to_arrays` returned as one shard, and returns its summary. All must have the same
    features. `articles` holds the hash of each one's article."""
    if not examples:
        return {"examples": 0}
    arrays = {"lengths": np.array([example[LENGTHS] for example in examples], np.int32), "articles": articles}
    for name in examples[0].keys() - {LENGTHS}:
        column = [example[name] for example in examples]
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
    """The examples of one or more shards, indexed consecutively. Their ids are memory-mapped.

    Attributes:
        lengths: [example, 4], as in a shard.
        articles: [example], the hash of each example's article.
        floats: the float features [example], by name.
        extra_tokens: the names of the token features besides `FEATURES`.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        shards = [_memory_mapped(file) for file in files]

        def names(prefix: str) -> list[str]:
            return sorted(key.removeprefix(prefix) for key in shards[0] if key.startswith(prefix))

        def joined(key: str, part: slice = slice(None)) -> np.ndarray:
            return np.concatenate([shard[key][part] for shard in shards])

        self.lengths, self.articles = joined("lengths"), joined("articles")
        self.floats = {name: joined(f"floats/{name}") for name in names("floats/")}
        self.extra_tokens = [name for name in names("ids/") if name not in (*FEATURES, MASKABLE)]
        self._ids = {name: [shard[f"ids/{name}"] for shard in shards] for name in names("ids/")}
        shard_indices = np.repeat(np.arange(len(shards)), [len(shard["lengths"]) for shard in shards])
        # For each token feature, [example, 3]: the example's shard, and its ids' start and end in it.
        self._locations = {
            name: np.stack(
                [shard_indices, *(joined(f"starts/{name}", part) for part in (slice(-1), slice(1, None)))], 1
            )
            for name in self._ids
        }

    def __len__(self) -> int:
        return len(self.lengths)

    def rows(self, name: str, examples: np.ndarray) -> list[np.ndarray]:
        """Returns the ids of the token feature `name` for each index in `examples`."""
        ids = self._ids[name]
        return [ids[shard][start:end] for shard, start, end in self._locations[name][examples].tolist()]


def _memory_mapped(file: Path) -> dict[str, np.ndarray]:
    """Memory-maps a safetensors file. The library's own reader would copy the arrays into memory."""
    data = np.asarray(np.memmap(file, np.uint8, "r"))
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    return {
        name: data[start:][slice(*header["data_offsets"])]
        .view(_DTYPES[header["dtype"]])
        .reshape(header["shape"])
        for name, header in json.loads(data[8:start].tobytes()).items()
    }
