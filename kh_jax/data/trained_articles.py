"""The digest of a model's training articles, by which evaluation leaves out what the model has seen.

It is a sorted array of 64-bit hashes, one for each article, in a file of the run or export. A run's digest
includes those of the model that it started from and of its teacher.
"""

import hashlib
import re
from collections.abc import Iterable

import numpy as np

from kh_jax import storage
from kh_jax.storage import checksums
from kh_jax.storage.file_names import KEYPHRASE_MODEL, TRAINED_ARTICLES

HASH = np.dtype("<u8")
_ASCII_GAPS = bytes(byte for byte in range(128) if not chr(byte).isalnum())


def article_hashes(articles: Iterable[str]) -> np.ndarray:
    """Letter case, spacing and punctuation do not count, since two exports of one story often differ in
    them."""

    def letters(text: str) -> bytes:
        # Bytes translate many times faster than text, and most characters are ASCII.
        kept = text.casefold().encode(errors="replace").translate(None, _ASCII_GAPS)
        return kept if kept.isascii() else re.sub(r"\W+", "", kept.decode()).encode()

    return np.frombuffer(b"".join(hashlib.sha256(letters(text)).digest()[:8] for text in articles), HASH)


def union(digests: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(0, HASH), *digests]))


def is_trained(hashes: np.ndarray, digest: np.ndarray) -> np.ndarray:
    """Whether each of the `hashes` is in the `digest`."""
    return np.searchsorted(digest, hashes, "right") > np.searchsorted(digest, hashes, "left")


def read_digest(location: storage.PathLike) -> np.ndarray:
    """Of a run or an export. It is empty if the folder has none."""
    file = storage.path(location) / TRAINED_ARTICLES
    if not checksums.matches(file, checksums.read(location).get(TRAINED_ARTICLES)):
        raise checksums.damaged(location, TRAINED_ARTICLES)
    return np.frombuffer(file.read_bytes() if TRAINED_ARTICLES in storage.names_in(location) else b"", HASH)


def read_with_keyphrase_model(location: storage.PathLike) -> np.ndarray:
    """A keyphrase model that has seen an article has seen words of its headline."""
    return union(read_digest(place) for place in (location, storage.path(location) / KEYPHRASE_MODEL))
