"""Finds near-duplicates: pairs of articles where one has at least `MIN_OVERLAP` of its 5-grams in the other.

MinHash proposes candidate pairs, and an exact count of their shared word 5-grams decides. Signatures are
computed for passages and not for whole articles, because a short article inside a long one has a low Jaccard
similarity with the whole. An article is paired with only a few of those that share a MinHash value, so the
work stays linear even when thousands do. The 5-grams, signatures and proposed pairs stay on disk.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import rensa

from kh_jax import storage

# The aim is that no training article contains half of a held-out article. The threshold is lower than that,
# so that this also holds if the overlap is measured with another tokenisation.
MIN_OVERLAP = 0.4
GRAM_DTYPE = np.dtype("<u4")
_WORDS_PER_GRAM = 5
_PASSAGE_GRAMS = 64
_PERMUTATIONS = 32
# An article is paired with this many on either side of it, among the articles that share a MinHash value.
_NEIGHBOURS = 4
# Each shared MinHash value is a vote for a pair. A pair's shared 5-grams are counted only if it has at least
# one vote per `_GRAMS_PER_VOTE` 5-grams of the shorter article. That leaves a wide margin, since
# near-duplicates are expected to get at least one vote per ten 5-grams.
_GRAMS_PER_VOTE = 50
_ARTICLES_PER_CHUNK = 2000

# A 5-gram is boilerplate if this share of the articles have it, and at least this many.
_BOILERPLATE_SHARE, _BOILERPLATE_ARTICLES = 0.1, 100
_BOILERPLATE_SAMPLE = 4000
# If less than this share of an article is left without its boilerplate, the article is taken to be a copy of
# a much repeated story, and is compared whole.
_MIN_NON_BOILERPLATE_SHARE = 0.15

# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")
_NOT_A_WORD = re.compile(r"\W")
_ASCII_MARKS = bytes(code for code in range(128) if _NOT_A_WORD.match(chr(code)))
_ASCII_TO_SPACES = bytes.maketrans(_ASCII_MARKS, b" " * len(_ASCII_MARKS))
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _words(text: str) -> list[bytes]:
    """Returns the runs of letters and digits, in lower case. ASCII uses a table, which is faster than a
    regex."""
    if not text.isascii():
        text = _NON_ASCII.sub(
            lambda run: _with_spaces(run[0]), unicodedata.normalize("NFKC", text).casefold()
        )
    return text.encode().lower().translate(_ASCII_TO_SPACES).split()


@functools.lru_cache(1 << 16)
def _with_spaces(run: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", _NOT_A_WORD.sub(" ", run))


def five_grams(article: str) -> np.ndarray:
    """Returns the hash of each word 5-gram, in reading order. A shorter article is padded to one 5-gram."""
    words = _words(article)
    words += [b""] * (_WORDS_PER_GRAM - len(words))
    hashes = np.array(rensa.RMinHash.hash_token_sets([words])[0], np.uint64)
    hashes ^= hashes >> 32
    grams = np.zeros(len(words) - _WORDS_PER_GRAM + 1, np.uint64)
    for offset in range(_WORDS_PER_GRAM):
        grams = (grams + hashes[offset : offset + len(grams)]) * _HASH_MULTIPLIER
    return (grams >> 32).astype(GRAM_DTYPE)


class NearDuplicates:
    """An index of distinct articles. Several input rows may hold the same article.

    Args:
        files: together they hold the `five_grams` of every row, in order.
        lengths: [rows], how many 5-grams each row has.
        rows: [articles], the index of one row that holds each article. An article's number is its position
            in this array.
        scratch: a local folder for the index.
    """

    def __init__(self, files: Sequence[str], lengths: np.ndarray, rows: np.ndarray, scratch: Path) -> None:
        self._scratch = scratch
        with (scratch / "rows").open("wb") as joined:
            joined.writelines(storage.path(file).read_bytes() for file in files)
        grams, ends = _memmap(scratch / "rows", GRAM_DTYPE), np.cumsum(lengths, dtype=np.int64)

        def articles(selected_rows: np.ndarray) -> Iterator[np.ndarray]:
            return (grams[ends[row] - lengths[row] : ends[row]] for row in selected_rows)

        boilerplate = _boilerplate(list(articles(rows[:_BOILERPLATE_SAMPLE])))
        sizes: list[int] = []
        passages: list[int] = []
        self._signatures: list[Path] = []
        with (scratch / "sets").open("wb") as sets:
            for start in range(0, len(rows), _ARTICLES_PER_CHUNK):
                chunk = [
                    _without_boilerplate(boilerplate, article)
                    for article in articles(rows[start : start + _ARTICLES_PER_CHUNK])
                ]
                sizes += [
                    sets.write(_distinct(article).tobytes()) // GRAM_DTYPE.itemsize for article in chunk
                ]
                passages_by_article = [
                    np.array_split(article, -(-len(article) // _PASSAGE_GRAMS)) for article in chunk
                ]
                passages += map(len, passages_by_article)
                self._signatures.append(scratch / f"signatures-{start}")
                _signatures(list(itertools.chain(*passages_by_article))).T.tofile(self._signatures[-1])
        self._sets, self._sizes = _memmap(scratch / "sets", GRAM_DTYPE), np.array(sizes)
        self._ends = np.cumsum(self._sizes)
        self._article_of_passage = np.repeat(np.arange(len(rows), dtype=np.uint64), passages)

    def links_among(self, articles: np.ndarray) -> np.ndarray:
        """Returns the links between near-duplicates, as pairs of article numbers [links, 2].

        In each pair, the second article contains at least `MIN_OVERLAP` of the first one's 5-grams. Only the
        articles in the mask `articles` [articles] are compared. A large cluster of near-duplicates gets
        enough links to connect it, but not one for every pair.
        """

        def proposals(entries: np.ndarray) -> Iterator[np.ndarray]:
            for step in range(1, _NEIGHBOURS + 1):
                yield _pairs(entries[:-step], entries[step:])

        links = []
        for a, b in self._candidates(proposals(entries) for (entries,) in self._minhash_entries(articles)):
            shared = self._count_shared(a, b)
            links += [pair for pair in ((a, b), (b, a)) if shared >= MIN_OVERLAP * self._sizes[pair[0]]]
        return np.array(links, np.int64).reshape(-1, 2)

    def duplicates_of(self, held_out: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Returns which of `others` are near-duplicates of one in `held_out`. All are masks [articles]."""
        is_duplicate = np.zeros_like(others)
        if not held_out.any() or not others.any():
            return is_duplicate

        def proposals(targets: np.ndarray, entries: np.ndarray) -> Iterator[np.ndarray]:
            positions = np.searchsorted(targets, entries)
            for step in range(-_NEIGHBOURS, _NEIGHBOURS):
                yield _pairs(entries, targets.take(positions + step, mode="wrap"))

        for a, b in self._candidates(itertools.starmap(proposals, self._minhash_entries(held_out, others))):
            is_duplicate[a] = is_duplicate[a] or self._count_shared(a, b) >= MIN_OVERLAP * min(
                self._sizes[a], self._sizes[b]
            )
        return is_duplicate

    def _minhash_entries(self, *masks: np.ndarray) -> Iterator[list[np.ndarray]]:
        """For each permutation, yields a sorted array per mask, of `MinHash value << 32 | article`."""
        passage_masks = [mask[self._article_of_passage] for mask in masks]
        for permutation in range(_PERMUTATIONS):
            values = np.concatenate(
                [
                    _memmap(file, GRAM_DTYPE).reshape(_PERMUTATIONS, -1)[permutation].copy()
                    for file in self._signatures
                ]
            )
            entries = values.astype(np.uint64) << 32 | self._article_of_passage
            yield [_distinct(entries[mask]) for mask in passage_masks]

    def _candidates(self, proposals: Iterable[Iterable[np.ndarray]]) -> Iterator[list[int]]:
        """Yields the pairs with enough votes for their length. Sharing a common phrase gives only a few."""
        votes = []
        for number, pairs in enumerate(proposals):
            (file := self._scratch / f"votes-{number}").unlink(missing_ok=True)
            np.sort(np.concatenate(list(pairs))).tofile(file)
            votes.append(_memmap(file, np.dtype(np.uint64)))
        for start in range(0, len(self._sizes), _ARTICLES_PER_CHUNK):
            bounds = np.array([start, start + _ARTICLES_PER_CHUNK], np.uint64) << 32
            chunk = np.concatenate([each[slice(*np.searchsorted(each, bounds))] for each in votes])
            codes, counts = np.unique(chunk, return_counts=True)
            both = np.stack([codes >> 32, codes & 0xFFFFFFFF], axis=1)
            yield from both[counts * _GRAMS_PER_VOTE >= self._sizes[both].min(axis=1)].tolist()

    def _count_shared(self, a: int, b: int) -> int:
        both = np.concatenate(
            [self._sets[self._ends[index] - self._sizes[index] : self._ends[index]] for index in (a, b)]
        )
        both.sort()
        return int(np.count_nonzero(both[1:] == both[:-1]))


def _memmap(file: Path, dtype: np.dtype) -> np.ndarray:
    return np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.zeros(0, dtype)


def _distinct(values: np.ndarray) -> np.ndarray:
    """Like `np.unique`, whose hash table is many times slower on integers than sorting is."""
    values = np.sort(values)
    return np.delete(values, np.flatnonzero(values[1:] == values[:-1]))


def _boilerplate(sample: list[np.ndarray]) -> np.ndarray:
    grams, counts = np.unique(np.concatenate(list(map(_distinct, sample))), return_counts=True)
    return grams[counts >= max(_BOILERPLATE_ARTICLES, _BOILERPLATE_SHARE * len(sample))]


def _without_boilerplate(boilerplate: np.ndarray, grams: np.ndarray) -> np.ndarray:
    if not len(boilerplate):
        return grams
    remaining = grams[boilerplate.take(np.searchsorted(boilerplate, grams), mode="clip") != grams]
    return remaining if len(remaining) >= _MIN_NON_BOILERPLATE_SHARE * len(grams) else grams


def _signatures(passages: list[np.ndarray]) -> np.ndarray:
    """Returns the MinHash signatures, [passages, permutations]."""
    offsets = np.cumsum([0, *map(len, passages)], dtype=np.uint64)
    grams = np.concatenate(passages).astype(np.uint64) * _HASH_MULTIPLIER
    matrix = rensa.RMinHash.digest_matrix_from_flat_token_hashes(grams, offsets, _PERMUTATIONS, seed=0)
    return np.array(matrix.to_rows(), GRAM_DTYPE)


def _pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns `first article << 32 | second article` wherever the two entries have the same MinHash value."""
    same = first >> 32 == second >> 32
    return first[same] << 32 | second[same] & 0xFFFFFFFF
