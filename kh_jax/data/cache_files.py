"""What a token cache is made of: the key that names it, and flat arrays that are read through memory maps."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kh_jax import checksums, storage
from kh_jax.config.sections import Features
from kh_jax.corpus.store import Corpus
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.features import Featurizer, split_segments
from kh_jax.errors import UserError
from kh_jax.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
MANIFEST = "cache.json"
FEATURES = ("inputs", "keyphrases", "targets")
FILES = ("lengths", *(f"{name}.{part}" for name in FEATURES for part in ("ids", "starts")))
CACHED_SPLITS = ("train", "validation")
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
    """`task_module` is a module's name or a Python file."""

    features: Features
    tokenizer: Tokenizer
    corpus: str | None
    task: str = CORPUS_TASK
    task_module: str | None = None

    def featurizer(self) -> Featurizer:
        wanted = self.corpus and self.features.found_share
        return Featurizer(
            self.features, self.tokenizer, Corpus.open(self.corpus or "").idf() if wanted else None
        )

    def key(self) -> str:
        corpus = Corpus.open(self.corpus).fingerprint if self.corpus else None
        digest = hashlib.sha256(
            repr(
                (
                    FORMAT_VERSION,
                    self.features,
                    self.tokenizer.definition,
                    self.tokenizer.tokens,
                    corpus,
                    self.task,
                )
            ).encode()
        )
        for module in (*_SHAPING, *filter(None, [self.task_module])):
            for file in _source_files(module):
                digest.update(file.read_bytes())
        return digest.hexdigest()[:32]


class Examples:
    """One split of one Task. `lengths` is [example, 4]: segments, then the longest source segment, the
    longest keyphrase and the target. `counts` says what was cut or left out."""

    def __init__(self, folder: Path, description: Mapping[str, Any]) -> None:
        self.name: str = description.get("task", CORPUS_TASK)
        self.fingerprint: str = description.get("fingerprint", "")
        self.rate: float = description["rate"]
        self.counts: dict[str, int] = description["counts"]
        self.lengths = _mapped(folder / "lengths", np.int32).reshape(-1, 4)
        self._ids = {name: _mapped(folder / f"{name}.ids", np.int32) for name in FEATURES}
        self._starts = {name: _mapped(folder / f"{name}.starts", np.int64) for name in FEATURES}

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


def write_examples(examples: Iterable[Mapping[str, Any]], folder: Path) -> None:
    """Writes what `Examples` reads."""
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in FILES}
        for name in FEATURES:
            files[f"{name}.starts"].write(np.int64(0).tobytes())
        for example in examples:
            segments = {}
            for name in FEATURES:
                ids = np.asarray(example[name], np.int32)
                files[f"{name}.ids"].write(ids.tobytes())
                files[f"{name}.starts"].write(np.int64(files[f"{name}.ids"].tell() // 4).tobytes())
                segments[name] = split_segments(ids)
            lengths = [len(segments["inputs"]), *(max(map(len, segments[name])) for name in FEATURES)]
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


def _mapped(file: Path, dtype: type) -> np.ndarray:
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
