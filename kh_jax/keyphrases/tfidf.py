"""Ranks an article's phrases of 2 to 4 words by TF-IDF."""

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
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ARTICLES_PER_MERGE = 2000


@dataclass(frozen=True, eq=False)
class Idf:
    """The document frequencies of phrases in the training articles. `Idf.fit(articles)` builds the table.

    Args:
        articles: the number of articles that were counted.
        hashes: [phrase] uint64 hashes of the phrases, ascending. The phrases' texts are not stored.
        counts: [phrase] uint32, the number of articles that contain each phrase.
    """

    articles: int
    hashes: np.ndarray
    counts: np.ndarray

    @classmethod
    def empty(cls) -> "Idf":
        """Returns a table that gives all phrases the same weight."""
        return cls(0, np.zeros(0, np.uint64), np.zeros(0, np.uint32))

    @classmethod
    def fit(cls, articles: Iterable[str], *, max_phrases: int = 4_000_000, language: str = ENGLISH) -> "Idf":
        """Counts the phrases of `articles`, in one pass.

        Counts are exact until `max_phrases` different phrases have been seen. From then on the rarest are
        dropped, which bounds the memory and affects common phrases least.
        """
        total, hashes, counts = 0, np.zeros(0, np.uint64), np.zeros(0, np.uint32)
        stream = iter(articles)
        # Asking for counts makes NumPy sort, which is several times faster here than its hash table.
        while chunk := [
            np.unique(_candidates(a, language)[0], return_counts=True)[0]
            for a in itertools.islice(stream, _ARTICLES_PER_MERGE)
        ]:
            total += len(chunk)
            hashes, counts = _add_counts(hashes, counts, np.concatenate(chunk))
            if len(hashes) > max_phrases:
                # Prune to half the limit, so that a phrase that first appears late has time to build up a
                # count.
                kept = np.sort(np.argsort(counts, kind="stable")[-max(max_phrases // 2, 1) :])
                hashes, counts = hashes[kept], counts[kept]
        # Most phrases occur in one article. They are dropped, since `weights` assumes 1 for an unknown
        # phrase.
        return cls(total, hashes[counts > 1], counts[counts > 1])

    def weights(self, hashes: np.ndarray) -> np.ndarray:
        """Returns log((1 + articles) / (1 + articles with the phrase)) + 1 for each of `hashes` [phrase]."""
        if not len(self.hashes):
            return np.ones(len(hashes))
        indices = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        counts = np.where(self.hashes[indices] == hashes, self.counts[indices], 1)
        return np.log((1 + self.articles) / (1.0 + counts)) + 1

    def to_bytes(self) -> bytes:
        """Serialises the table as three NumPy arrays, compressed. Equal tables give equal bytes."""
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
    """Ranks all of an article's phrases by TF-IDF.

    A phrase's score is count x IDF / (1 + words before the phrase / 10) ** `lead_bias`. Ties go to the
    earlier phrase, and then to the shorter.

    Args:
        article: the article's text.
        idf: the document frequencies.
        lead_bias: how strongly to favour phrases near the start. 0 ignores their position.
        language: the language code, for stop words and case folding.

    Returns:
        The phrases, best first, spelled as at their first occurrence. Those of 2 to 4 words come first, and
            single words follow, so that a very short article has enough too. The list is empty only if the
            article has no word.
    """
    hashes, first, last, pieces = _candidates(article, language)  # `pieces` is [gap, word, ..., word, gap].
    if not len(hashes):
        return list({fold(word, language): word for word in pieces[1::2]}.values())
    hashes, first_seen, counts = np.unique(hashes, return_index=True, return_counts=True)
    first, last = first[first_seen], last[first_seen]
    scores = counts * idf.weights(hashes) * (1 + first / 10) ** -lead_bias
    order = np.lexsort((last, first, -scores, first == last))
    return [
        " ".join("".join(pieces[2 * a + 1 : 2 * b + 2]).split())
        for a, b in zip(first[order].tolist(), last[order].tolist(), strict=True)
    ]


def _candidates(article: str, language: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[str]]:
    """Returns each candidate phrase's hash, first word and last word, and the article's `gaps_and_words`.

    The three arrays are [candidate]. A candidate has 1 to 4 words, no stop word at either end, and no
    punctuation or blank line inside. `phrase_positions` finds the same candidates without NumPy.
    """
    pieces = gaps_and_words(article)
    codes = np.fromiter(map(_word_code, pieces[1::2], itertools.repeat(language)), np.uint64)
    is_joined = np.fromiter(map(is_plain_gap, pieces[2:-1:2]), bool)
    word_hashes, is_content = codes >> 1, codes & 1 == 0
    first = np.flatnonzero(is_content)
    hashes = word_hashes[first]
    by_length = [(hashes, first, first)]
    for step in (1, 2, 3):
        can_extend = np.append(is_joined, False)[first + step - 1]
        first = first[can_extend]
        hashes = hashes[can_extend] * _HASH_MULTIPLIER + word_hashes[first + step]
        may_end = is_content[first + step]
        by_length.append((hashes[may_end], first[may_end], first[may_end] + step))
    hashes, first, last = map(np.concatenate, zip(*by_length, strict=True))
    return hashes, first, last, pieces


@functools.lru_cache(1 << 16)
def _word_code(word: str, language: str) -> int:
    """Returns the word's hash, followed by one bit that marks a stop word.

    It uses CRC-32, because Python's `hash` differs between processes.
    """
    return zlib.crc32(unaccented(lower(word, language)).encode()) << 1 | int(is_stop_word(word, language))


def _add_counts(hashes: np.ndarray, counts: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted table of `hashes` and `counts`, with one added for each hash in `seen`."""
    new, new_counts = np.unique(seen, return_counts=True)
    indices = np.searchsorted(hashes, new)
    known = indices < len(hashes)
    known[known] = hashes[indices[known]] == new[known]
    counts[indices[known]] += new_counts[known].astype(np.uint32)
    return np.insert(hashes, indices[~known], new[~known]), np.insert(
        counts, indices[~known], new_counts[~known]
    )
