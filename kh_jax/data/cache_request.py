"""The inputs that determine a token cache's contents, and the key that is hashed from them."""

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
from kh_jax.data.examples import TrainingFeaturizer
from kh_jax.errors import UserError
from kh_jax.text.tokenizer import Tokenizer

# Increase this whenever a change to the code gives other ids for the same records and settings, or changes
# the format of a cache's files. tests/data/test_featurizer_version.py fails until you do.
FEATURIZER_VERSION = 4
CACHED_SPLITS = ("train", "validation")


@dataclass(frozen=True)
class CacheRequest:
    """Describes one token cache.

    Attributes:
        task_module: the module name or Python file that registers the user's Task.
        revision: fingerprints of the Task's current data, if that differs from the data first cached. Only a
            Task that reads through a function or from a bucket gets a revision, because no local file would
            show the change. See `loading.with_current_revision`.
    """

    features: Features
    tokenizer: Tokenizer
    corpus: str | None
    task: str = CORPUS_TASK
    task_module: str | None = None
    extra: ExtraFeatures = field(default_factory=ExtraFeatures)
    denoising: Denoising = field(default_factory=Denoising)
    revision: str | None = None

    def featurizer(self) -> TrainingFeaturizer:
        # `found_share` is the share of examples whose keyphrase is replaced by one that TF-IDF finds.
        idf = Corpus.open(self.corpus).idf() if self.corpus and self.features.found_share else None
        return TrainingFeaturizer(self.features, self.tokenizer, idf, self.extra, self.denoising)

    def key(self) -> str:
        """Returns the name of the cache's folder: a hash of the request and of the Task's source code."""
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
    """Returns a file's size and modification time, or None if it is missing. Comparing stamps shows whether a
    file that a user's Task reads has changed."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _source_files(module: str) -> list[Path]:
    """Returns a module's file, or all Python files of a package, without importing it."""
    if module.endswith(".py"):
        if not Path(module).is_file():
            raise UserError(f"The task module {module} does not exist.")
        return [Path(module)]
    package, *submodules = module.split(".")
    spec = importlib.machinery.PathFinder.find_spec(package, [os.getcwd()]) or importlib.util.find_spec(
        package
    )
    if spec and spec.submodule_search_locations:
        path = Path(next(iter(spec.submodule_search_locations)), *submodules)
        files = sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
    else:
        files = [Path(spec.origin)] if spec and spec.origin and not submodules else []
    if not files or not files[0].is_file():
        raise UserError(
            f"There is no module {module!r} here or on Python's path. A path to a .py file works too."
        )
    return files
