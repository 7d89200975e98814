"""Keyphrases by TF-IDF over runs of 2 to 4 words."""

import functools
import io
import itertools
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kh_jax.errors import UserError
from kh_jax.text.languages import ENGLISH
from kh_jax.text.words import fold, gaps_and_words, is_plain_gap, is_stop_word, lower, unaccented

_FORMAT_VERSION = 1
_MIX = np.uint64(0x9E3779B97F4A7C15)
_ARTICLES_PER_MERGE = 2000


@dataclass(frozen=True, eq=False)
class Idf:
    """How many training articles hold each phrase. Phrases are known only by a 64-bit hash."""

    articles: int
    hashes: np.ndarray  # [phrase] uint64, ascending
    counts: np.ndarray  # [phrase] uint32

    @classmethod
    def empty(cls) -> "Idf":
        """Weighs all phrases alike."""
        return cls(0, np.zeros(0, np.uint64), np.zeros(0, np.uint32))

    @classmethod
    def fit(cls, articles: Iterable[str], *, max_phrases: int = 4_000_000, language: str = ENGLISH) -> "Idf":
        """Reads `articles` once. Counts are exact until `max_phrases` different phrases have been seen;
        from then on the rarest are forgotten, which keeps memory bounded and touches common phrases least."""
        total, hashes, counts = 0, np.zeros(0, np.uint64), np.zeros(0, np.uint32)
        stream = iter(articles)
        # Asking for counts makes NumPy sort, which is several times faster here than its hash table.
        while chunk := [
            np.unique(_candidates(a, language)[0], return_counts=True)[0]
            for a in itertools.islice(stream, _ARTICLES_PER_MERGE)
        ]:
            total += len(chunk)
            hashes, counts = _merge(hashes, counts, np.concatenate(chunk))
            if len(hashes) > max_phrases:
                # Down to half, so that a phrase that first appears late has room to build up a count.
                kept = np.sort(np.argsort(counts, kind="stable")[-max(max_phrases // 2, 1) :])
                hashes, counts = hashes[kept], counts[kept]
        # Most phrases occur in one article. `weights` takes an unknown phrase for one of those.
        return cls(total, hashes[counts > 1], counts[counts > 1])

    def weights(self, hashes: np.ndarray) -> np.ndarray:
        """log((1 + articles) / (1 + articles with the phrase)) + 1 for each of `hashes` [phrase]."""
        if not len(self.hashes):
            return np.ones(len(hashes))
        at = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        counts = np.where(self.hashes[at] == hashes, self.counts[at], 1)
        return np.log((1 + self.articles) / (1.0 + counts)) + 1

    def to_bytes(self) -> bytes:
        """Three NumPy arrays in a row, compressed. Equal counts give equal bytes."""
        buffer = io.BytesIO()
        for array in (np.array([_FORMAT_VERSION, self.articles], np.int64), self.hashes, self.counts):
            np.save(buffer, array, allow_pickle=False)
        return zlib.compress(buffer.getvalue(), 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Idf":
        try:
            buffer = io.BytesIO(zlib.decompress(data))
            version, articles = np.load(buffer, allow_pickle=False)
            if version == _FORMAT_VERSION:
                hashes, counts = (np.load(buffer, allow_pickle=False) for _ in range(2))
                return cls(int(articles), hashes, counts)
        except (zlib.error, ValueError, EOFError) as error:
            raise UserError(f"The IDF table is damaged ({error}). Restore it from a copy.") from None
        raise UserError(f"The IDF table has format version {version}, which is too new. Upgrade kh_jax.")


def rank_phrases(article: str, idf: Idf, *, lead_bias: float = 0.0, language: str = ENGLISH) -> list[str]:
    """All the article's phrases, best first, spelled as at their first occurrence.

    Phrases of 2 to 4 words come first, and single words after them for articles too short to have enough.
    A score is count x IDF / (1 + words before the phrase / 10) ** `lead_bias`. Of equal scores the earlier
    wins, then the shorter. The list is empty only if the article has no word.
    """
    hashes, first, last, pieces = _candidates(article, language)
    if not len(hashes):
        return list({fold(word, language): word for word in pieces[1::2]}.values())
    hashes, at, counts = np.unique(hashes, return_index=True, return_counts=True)
    first, last = first[at], last[at]
    scores = counts * idf.weights(hashes) * (1 + first / 10) ** -lead_bias
    order = np.lexsort((last, first, -scores, first == last))
    return [
        " ".join("".join(pieces[2 * a + 1 : 2 * b + 2]).split())
        for a, b in zip(first[order].tolist(), last[order].tolist(), strict=True)
    ]


def _candidates(article: str, language: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    """Each candidate's hash, first word and last word (all [candidate]), and the article's `gaps_and_words`.
    The candidates are those of `phrase_positions`, found a length at a time."""
    pieces = gaps_and_words(article)
    codes = np.fromiter(map(_code, pieces[1::2], itertools.repeat(language)), np.uint64)
    is_joined = np.fromiter(map(is_plain_gap, pieces[2:-1:2]), bool)
    word_hashes, is_content = codes >> 1, codes & 1 == 0
    first = np.flatnonzero(is_content)
    hashes = word_hashes[first]
    found = [(hashes, first, first)]
    for step in (1, 2, 3):
        goes_on = np.append(is_joined, False)[first + step - 1]
        first = first[goes_on]
        hashes = hashes[goes_on] * _MIX + word_hashes[first + step]
        may_end = is_content[first + step]
        found.append((hashes[may_end], first[may_end], first[may_end] + step))
    hashes, first, last = map(np.concatenate, zip(*found, strict=True))
    return hashes, first, last, pieces


@functools.lru_cache(1 << 16)
def _code(word: str, language: str) -> int:
    """The word's hash, and a last bit that marks a stop word. Python's own hash differs between processes."""
    return zlib.crc32(unaccented(lower(word, language)).encode()) << 1 | is_stop_word(word, language)


def _merge(hashes: np.ndarray, counts: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Adds one to a sorted table for each entry of `seen`."""
    new, new_counts = np.unique(seen, return_counts=True)
    at = np.searchsorted(hashes, new)
    known = at < len(hashes)
    known[known] = hashes[at[known]] == new[known]
    counts[at[known]] += new_counts[known].astype(np.uint32)
    return np.insert(hashes, at[~known], new[~known]), np.insert(counts, at[~known], new_counts[~known])
