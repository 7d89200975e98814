"""What decides the ids in a token cache, and the key that names the cache by it."""

import hashlib
import importlib.machinery
import importlib.util
import os
from dataclasses import dataclass, field
from pathlib import Path

from kh_jax.config.sections import Denoising, Features
from kh_jax.corpus.store import Corpus
from kh_jax.data.batch import ExtraFeatures
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.features import Featurizer
from kh_jax.errors import UserError
from kh_jax.text.tokenizer import Tokenizer

# Raise this whenever the same records and settings come to give other ids, or a cache's files change their
# form. tests/data/test_featurizer_version.py fails until you do.
FEATURIZER_VERSION = 3
CACHED_SPLITS = ("train", "validation")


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
                    FEATURIZER_VERSION,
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
        for file in _source_files(self.task_module) if self.task_module else ():
            digest.update(file.read_bytes())
        return digest.hexdigest()[:32]


def file_stamp(file: str) -> list[int] | None:
    """Tells whether a file that a user's Task reads has changed."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _source_files(module: str) -> list[Path]:
    """A module's file or a package's files, found without running them."""
    if module.endswith(".py"):
        if not Path(module).is_file():
            raise UserError(f"The task module {module} does not exist.")
        return [Path(module)]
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
