"""Records which articles a model was trained on, so that evaluation can leave them out.

The record is called a digest: a sorted array of 64-bit hashes, one for each article, in a file of the run or
export. A run's digest includes the digests of the model that it started from and of its teacher.
"""

import hashlib
import re
from collections.abc import Iterable

import numpy as np

from kh_jax import storage
from kh_jax.storage import checksums
from kh_jax.storage.file_names import KEYPHRASE_MODEL, TRAINED_ARTICLES

HASH = np.dtype("<u8")
_ASCII_NON_ALPHANUMERIC = bytes(byte for byte in range(128) if not chr(byte).isalnum())


def article_hashes(articles: Iterable[str]) -> np.ndarray:
    """Returns a 64-bit hash of each article. Case, spacing and punctuation are ignored, since two copies of
    the same story often differ in them."""

    def letters(text: str) -> bytes:
        # Bytes translate many times faster than text, and most characters are ASCII.
        kept = text.casefold().encode(errors="replace").translate(None, _ASCII_NON_ALPHANUMERIC)
        return kept if kept.isascii() else re.sub(r"\W+", "", kept.decode()).encode()

    return np.frombuffer(b"".join(hashlib.sha256(letters(text)).digest()[:8] for text in articles), HASH)


def union(digests: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(0, HASH), *digests]))


def is_trained(hashes: np.ndarray, digest: np.ndarray) -> np.ndarray:
    """Returns a bool array that says whether each of the `hashes` is in the `digest`."""
    return np.searchsorted(digest, hashes, "right") > np.searchsorted(digest, hashes, "left")


def read_training_hashes(location: storage.PathLike) -> np.ndarray:
    """Returns the digest of a run or an export, which is empty if the folder has none."""
    file = storage.path(location) / TRAINED_ARTICLES
    if not checksums.matches(file, checksums.read(location).get(TRAINED_ARTICLES)):
        raise checksums.damaged(location, TRAINED_ARTICLES)
    return np.frombuffer(file.read_bytes() if TRAINED_ARTICLES in storage.names_in(location) else b"", HASH)


def read_hashes_with_keyphrase_model(location: storage.PathLike) -> np.ndarray:
    """Returns a model's digest joined with that of its keyphrase model. A keyphrase model that was trained on
    an article has seen words of its headline."""
    return union(
        read_training_hashes(folder) for folder in (location, storage.path(location) / KEYPHRASE_MODEL)
    )
