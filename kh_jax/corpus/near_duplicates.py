"""Finds near-duplicates: two articles of which one has OVERLAP of its word 5-grams in the other.

MinHash proposes pairs, and an exact count of their 5-grams decides. Signatures are taken of passages and not
of whole articles, because a short article inside a long one has a low Jaccard similarity with the whole.
An article is paired with only a few of those that share a MinHash value, so the work is linear even when
thousands do. The 5-grams, signatures and proposed pairs stay on disk.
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

# Below a half, so that no other way of counting words finds that half of an article has leaked.
OVERLAP = 0.4
GRAM = np.dtype("<u4")
_WORDS_PER_GRAM = 5
_PASSAGE_GRAMS = 64
_PERMUTATIONS = 32
_NEIGHBOURS = 4
# Near-duplicates are expected to share a MinHash value for every ten 5-grams of the shorter one, or more.
_GRAMS_PER_VOTE = 50
_ARTICLES_AT_ONCE = 2000

# A 5-gram is boilerplate if this share of the articles have it, and at least this many.
_BOILERPLATE_SHARE, _BOILERPLATE_ARTICLES = 0.1, 100
_BOILERPLATE_SAMPLE = 4000
# An article with less text of its own than this is a copy of a much repeated story, and is compared whole.
_MIN_OWN_SHARE = 0.15

# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_UNSPACED = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]")
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")
_NOT_A_WORD = re.compile(r"\W")
_ASCII_MARKS = bytes(code for code in range(128) if _NOT_A_WORD.match(chr(code)))
_ASCII_TO_SPACES = bytes.maketrans(_ASCII_MARKS, b" " * len(_ASCII_MARKS))
_MIX = np.uint64(0x9E3779B97F4A7C15)


def _words(text: str) -> list[bytes]:
    """Runs of letters and digits, in lower case. A table for ASCII is faster than a pattern for all."""
    if not text.isascii():
        text = _NON_ASCII.sub(
            lambda run: _with_spaces(run[0]), unicodedata.normalize("NFKC", text).casefold()
        )
    return text.encode().lower().translate(_ASCII_TO_SPACES).split()


@functools.lru_cache(1 << 16)
def _with_spaces(run: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", _NOT_A_WORD.sub(" ", run))


def five_grams(article: str) -> np.ndarray:
    """The hash of each 5-gram, in reading order. An article of fewer words is one 5-gram."""
    words = _words(article)
    words += [b""] * (_WORDS_PER_GRAM - len(words))
    hashes = np.array(rensa.RMinHash.hash_token_sets([words])[0], np.uint64)
    hashes ^= hashes >> 32
    grams = np.zeros(len(words) - _WORDS_PER_GRAM + 1, np.uint64)
    for offset in range(_WORDS_PER_GRAM):
        grams = (grams + hashes[offset : offset + len(grams)]) * _MIX
    return (grams >> 32).astype(GRAM)


class NearDuplicates:
    """An index of articles, which are numbered as in `rows`.

    Args:
        files: together they hold the `five_grams` of every row, in order.
        lengths: [rows], how many 5-grams each row has.
        rows: [articles], a row of each article.
        scratch: a local folder for the index.
    """

    def __init__(self, files: Sequence[str], lengths: np.ndarray, rows: np.ndarray, scratch: Path) -> None:
        self._scratch = scratch
        with (scratch / "rows").open("wb") as joined:
            joined.writelines(storage.path(file).read_bytes() for file in files)
        grams, ends = _mapped(scratch / "rows", GRAM), np.cumsum(lengths, dtype=np.int64)

        def articles(chosen: np.ndarray) -> Iterator[np.ndarray]:
            return (grams[ends[row] - lengths[row] : ends[row]] for row in chosen)

        boilerplate = _boilerplate(list(articles(rows[:_BOILERPLATE_SAMPLE])))
        sizes: list[int] = []
        passages: list[int] = []
        self._signatures: list[Path] = []
        with (scratch / "sets").open("wb") as sets:
            for start in range(0, len(rows), _ARTICLES_AT_ONCE):
                part = [_without(boilerplate, x) for x in articles(rows[start : start + _ARTICLES_AT_ONCE])]
                for article in part:
                    sizes.append(sets.write(_distinct(article).tobytes()) // GRAM.itemsize)
                cut = [np.array_split(article, -(-len(article) // _PASSAGE_GRAMS)) for article in part]
                passages += map(len, cut)
                self._signatures.append(scratch / f"signatures-{start}")
                _signatures(list(itertools.chain(*cut))).T.tofile(self._signatures[-1])
        self._sets, self._sizes = _mapped(scratch / "sets", GRAM), np.array(sizes)
        self._ends = np.cumsum(self._sizes)
        self._article_of_passage = np.repeat(np.arange(len(rows), dtype=np.uint64), passages)

    def among(self, articles: np.ndarray) -> np.ndarray:
        """[links, 2]: an article, and one that holds OVERLAP of it. `articles` is a mask. In a large
        cluster, these are enough links to join it, and not all that there are."""

        def proposals(entries: np.ndarray) -> Iterator[np.ndarray]:
            for step in range(1, _NEIGHBOURS + 1):
                yield _pairs(entries[:-step], entries[step:])

        links = []
        for a, b in self._candidates(proposals(entries) for (entries,) in self._entries(articles)):
            shared = self._shared(a, b)
            links += [(x, y) for x, y in ((a, b), (b, a)) if shared >= OVERLAP * self._sizes[x]]
        return np.array(links, np.int64).reshape(-1, 2)

    def of(self, held_out: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Which of `others` are near-duplicates of an article in `held_out`. All three are masks."""
        found = np.zeros_like(others)
        if not held_out.any() or not others.any():
            return found

        def proposals(targets: np.ndarray, entries: np.ndarray) -> Iterator[np.ndarray]:
            places = np.searchsorted(targets, entries)
            for step in range(-_NEIGHBOURS, _NEIGHBOURS):
                yield _pairs(entries, targets.take(places + step, mode="wrap"))

        for a, b in self._candidates(itertools.starmap(proposals, self._entries(held_out, others))):
            found[a] = found[a] or self._shared(a, b) >= OVERLAP * min(self._sizes[a], self._sizes[b])
        return found

    def _entries(self, *masks: np.ndarray) -> Iterator[list[np.ndarray]]:
        """For each permutation and mask, the sorted numbers `MinHash value << 32 | article`."""
        of_passages = [mask[self._article_of_passage] for mask in masks]
        for permutation in range(_PERMUTATIONS):
            values = np.concatenate(
                [
                    _mapped(file, GRAM).reshape(_PERMUTATIONS, -1)[permutation].copy()
                    for file in self._signatures
                ]
            )
            entries = values.astype(np.uint64) << 32 | self._article_of_passage
            yield [_distinct(entries[mask]) for mask in of_passages]

    def _candidates(self, proposals: Iterable[Iterable[np.ndarray]]) -> Iterator[list[int]]:
        """The pairs that were proposed often enough for their length. A common phrase gives only a few."""
        votes = []
        for number, pairs in enumerate(proposals):
            (file := self._scratch / f"votes-{number}").unlink(missing_ok=True)
            np.sort(np.concatenate(list(pairs))).tofile(file)
            votes.append(_mapped(file, np.dtype(np.uint64)))
        for start in range(0, len(self._sizes), _ARTICLES_AT_ONCE):
            bounds = np.array([start, start + _ARTICLES_AT_ONCE], np.uint64) << 32
            part = np.concatenate([each[slice(*np.searchsorted(each, bounds))] for each in votes])
            codes, counts = np.unique(part, return_counts=True)
            both = np.stack([codes >> 32, codes & 0xFFFFFFFF], axis=1)
            yield from both[counts * _GRAMS_PER_VOTE >= self._sizes[both].min(axis=1)].tolist()

    def _shared(self, a: int, b: int) -> int:
        both = np.concatenate([self._sets[self._ends[x] - self._sizes[x] : self._ends[x]] for x in (a, b)])
        both.sort()
        return int(np.count_nonzero(both[1:] == both[:-1]))


def _mapped(file: Path, dtype: np.dtype) -> np.ndarray:
    return np.asarray(np.memmap(file, dtype, "r")) if file.stat().st_size else np.zeros(0, dtype)


def _distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique`, which takes many times as long on integers since it began to use a hash table."""
    values = np.sort(values)
    return np.delete(values, np.flatnonzero(values[1:] == values[:-1]))


def _boilerplate(sample: list[np.ndarray]) -> np.ndarray:
    grams, counts = np.unique(np.concatenate(list(map(_distinct, sample))), return_counts=True)
    return grams[counts >= max(_BOILERPLATE_ARTICLES, _BOILERPLATE_SHARE * len(sample))]


def _without(boilerplate: np.ndarray, grams: np.ndarray) -> np.ndarray:
    if not len(boilerplate):
        return grams
    own = grams[boilerplate.take(np.searchsorted(boilerplate, grams), mode="clip") != grams]
    return own if len(own) >= _MIN_OWN_SHARE * len(grams) else grams


def _signatures(passages: list[np.ndarray]) -> np.ndarray:
    """[passages, permutations]"""
    offsets = np.cumsum([0, *map(len, passages)], dtype=np.uint64)
    grams = np.concatenate(passages).astype(np.uint64) * _MIX
    matrix = rensa.RMinHash.digest_matrix_from_flat_token_hashes(grams, offsets, _PERMUTATIONS, seed=0)
    return np.array(matrix.to_rows(), GRAM)


def _pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`first article << 32 | second article`, for the entries whose MinHash values are equal."""
    same = first >> 32 == second >> 32
    return first[same] << 32 | second[same] & 0xFFFFFFFF
