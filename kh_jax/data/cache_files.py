"""What a token cache is made of: the key that names it, and flat arrays that are read through memory maps."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kh_jax import checksums, storage
from kh_jax.config.sections import Denoising, Features
from kh_jax.corpus.store import Corpus
from kh_jax.data.batch import ExtraFeatures
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.denoising import LENGTHS, MASKABLE
from kh_jax.data.features import Example, Featurizer, split_segments
from kh_jax.data.trained_articles import HASH, article_hashes
from kh_jax.errors import UserError
from kh_jax.reading.record import Record
from kh_jax.text.tokenizer import Tokenizer

FORMAT_VERSION = 2
MANIFEST = "cache.json"
# Lists the features of one split. Their files go by number, since a name may be a user's.
NAMES = "features.json"
FEATURES = ("inputs", "keyphrases", "targets")
CACHED_SPLITS = ("train", "validation")
# The tokenizer is several times as fast on batches.
_BATCH = 256
# The packages whose code shapes a cache.
_SHAPING = (
    "kh_jax.tasks",
    "kh_jax.data",
    "kh_jax.text",
    "kh_jax.extractive",
    "kh_jax.keyphrases",
    "kh_jax.metrics",
)


@dataclass(frozen=True)
class CacheRequest:
    """`task_module` is a module's name or a Python file. `revision` tells apart the caches of a Task whose
    data changes with no file to show it."""

    features: Features
    tokenizer: Tokenizer
    corpus: str | None
    task: str = CORPUS_TASK
    task_module: str | None = None
    extra: ExtraFeatures = field(default_factory=ExtraFeatures)
    denoising: Denoising = field(default_factory=Denoising)
    revision: str | None = None

    def featurizer(self) -> Featurizer:
        wanted = self.corpus and self.features.found_share
        idf = Corpus.open(self.corpus or "").idf() if wanted else None
        return Featurizer(self.features, self.tokenizer, idf, self.extra, self.denoising)

    def key(self) -> str:
        corpus = Corpus.open(self.corpus).fingerprint if self.corpus else None
        digest = hashlib.sha256(
            repr(
                (
                    FORMAT_VERSION,
                    self.features,
                    self.extra,
                    self.denoising,
                    self.tokenizer.definition,
                    self.tokenizer.tokens,
                    corpus,
                    self.task,
                    self.revision,
                )
            ).encode()
        )
        for module in (*_SHAPING, *filter(None, [self.task_module])):
            for file in _source_files(module):
                digest.update(file.read_bytes())
        return digest.hexdigest()[:32]


class Examples:
    """One split of one Task. `lengths` is [example, 4]: segments, then the longest source segment, the
    longest keyphrase and the target. `counts` says what was cut or left out. `unread` names the features of a
    user's Task that nothing reads. `floats` holds the float features, and `extra_tokens` names the token
    features besides `FEATURES`."""

    def __init__(self, folder: Path, description: Mapping[str, Any]) -> None:
        self._folder = folder
        self.name: str = description.get("task", CORPUS_TASK)
        self.fingerprint: str = description.get("fingerprint", "")
        self.rate: float = description["rate"]
        self.counts: dict[str, int] = description["counts"]
        self.lengths = _mapped(folder / "lengths", np.int32).reshape(-1, 4)
        # Whether a change of the data would show in the files whose stamps the cache holds.
        self.is_watched: bool = description.get("is_watched", True)
        self.unread: list[str] = description.get("unread", [])
        names = json.loads((folder / NAMES).read_bytes())
        self.extra_tokens: list[str] = [name for name in names["tokens"] if name not in (*FEATURES, MASKABLE)]
        tokens = list(enumerate(names["tokens"]))
        self._ids = {name: _mapped(folder / f"{n}.ids", np.int32) for n, name in tokens}
        self._starts = {name: _mapped(folder / f"{n}.starts", np.int64) for n, name in tokens}
        floats = enumerate(names["floats"])
        self.floats = {name: _mapped(folder / f"{n}.floats", np.float32) for n, name in floats}

    @property
    def articles(self) -> np.ndarray:
        """The hash of each example's article."""
        return _mapped(self._folder / "articles", HASH)

    @property
    def all_articles(self) -> np.ndarray:
        """Also those of the records that gave no example, so that it is the same whatever the features."""
        return _mapped(self._folder / "all_articles", HASH)

    def __len__(self) -> int:
        return len(self.lengths)

    def rows(self, name: str, examples: np.ndarray) -> list[np.ndarray]:
        ids, starts = self._ids[name], self._starts[name]
        return [
            ids[a:b] for a, b in zip(starts[examples].tolist(), starts[examples + 1].tolist(), strict=True)
        ]


def task_fingerprint(splits: Mapping[str, list[Examples]]) -> str | None:
    """Of the texts and rates of a user's Tasks, if there are any."""
    parts = [(split, part.fingerprint, part.rate) for split in sorted(splits) for part in splits[split]]
    return hashlib.sha256(repr(parts).encode()).hexdigest() if any(part[1] for part in parts) else None


def in_batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, _BATCH)):
        yield batch


def write_records(records: Iterable[Record], featurizer: Featurizer, folder: Path) -> dict[str, int]:
    """Tokenises one split into `folder`, and returns the counts of what was cut or left out."""
    counts: Counter[str] = Counter()
    hashes = {"articles": bytearray(), "all_articles": bytearray()}

    def examples() -> Iterator[Example]:
        for batch in in_batches(records):
            hashed = dict(zip(map(id, batch), article_hashes(each.article for each in batch), strict=True))
            hashes["all_articles"] += np.array(list(hashed.values()), HASH).tobytes()
            for record, example in featurizer.with_examples(batch, counts):
                hashes["articles"] += hashed[id(record)].tobytes()
                yield example

    write_examples(examples(), folder)
    for name, joined in hashes.items():
        (folder / name).write_bytes(joined)
    return dict(+counts)


def write_examples(examples: Iterable[Example], folder: Path) -> None:
    """Writes what `Examples` reads. All examples have the features of the first."""
    folder.mkdir()
    examples = iter(examples)
    first = list(itertools.islice(examples, 1))
    further = {
        name: x for each in first for name, x in sorted(each.items()) if name not in (*FEATURES, LENGTHS)
    }
    floats = [name for name, value in further.items() if isinstance(value, float)]
    tokens = [*FEATURES, *(name for name in further if name not in floats)]
    storage.write_json(folder / NAMES, {"tokens": tokens, "floats": floats})
    names = [f"{n}.{part}" for n in range(len(tokens)) for part in ("ids", "starts")]
    names += ["lengths", *(f"{n}.floats" for n in range(len(floats)))]
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        for n in range(len(tokens)):
            files[f"{n}.starts"].write(np.int64(0).tobytes())
        for example in itertools.chain(first, examples):
            segments = {}
            for n, name in enumerate(tokens):
                ids = np.asarray(example[name], np.int32)
                files[f"{n}.ids"].write(ids.tobytes())
                files[f"{n}.starts"].write(np.int64(files[f"{n}.ids"].tell() // 4).tobytes())
                segments[name] = split_segments(ids)
            for n, name in enumerate(floats):
                files[f"{n}.floats"].write(np.float32(example[name]).tobytes())
            longest = {name: max(map(len, segments[name])) for name in tokens if name != MASKABLE}
            source, keyphrase = longest.pop("inputs"), longest.pop("keyphrases")
            # Further token features are padded like the targets.
            target, shortened = example.get(LENGTHS, (0, 0))
            lengths = [len(segments["inputs"]), source - shortened, keyphrase, max(target, *longest.values())]
            files["lengths"].write(np.array(lengths, np.int32).tobytes())


def write_manifest(folder: Path, splits: Mapping[str, Any], read: Mapping[str, Any]) -> None:
    """`read` holds the stamp of each file that a user's Task read."""
    storage.write_text(
        folder / MANIFEST, json.dumps({"splits": splits, "read": read}, indent=2, sort_keys=True)
    )
    checksums.write(folder, [MANIFEST, *(str(file.relative_to(folder)) for file in folder.glob("*/*"))])


def file_stamp(file: str) -> list[int] | None:
    """Tells whether a file that a user's Task reads has changed."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def is_whole(folder: Path) -> bool:
    return checksums.is_sound(folder) and all(
        file_stamp(file) == stamp
        for file, stamp in json.loads((folder / MANIFEST).read_bytes())["read"].items()
    )


def _mapped(file: Path, dtype: Any) -> np.ndarray:
    return np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.zeros(0, dtype)


def _source_files(module: str) -> list[Path]:
    """A module's file or a package's files, found without running them."""
    if module.endswith(".py"):
        if not Path(module).is_file():
            raise UserError(f"The task module {module} does not exist.")
        return [Path(module)]
    if module in _SHAPING:
        origin = Path(importlib.util.find_spec(module).origin)  # type: ignore[union-attr, arg-type]
        return sorted(origin.parent.glob("*.py"))
    top, *rest = module.split(".")
    spec = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)
    if spec and spec.submodule_search_locations:
        place = Path(next(iter(spec.submodule_search_locations)), *rest)
        files = sorted(place.rglob("*.py")) if place.is_dir() else [place.with_suffix(".py")]
    else:
        files = [Path(spec.origin)] if spec and spec.origin and not rest else []
    if not files or not files[0].is_file():
        raise UserError(
            f"There is no module {module!r} here or on Python's path. A path to a .py file works too."
        )
    return files
