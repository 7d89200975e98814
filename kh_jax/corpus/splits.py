"""Removes duplicates and gives each article one split.

An article's hash decides its split, so the split stays the same when the corpus grows. Near-duplicates follow
one of their cluster. Where a split is fixed by a file or by dates, its near-duplicates in other splits are
dropped instead.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass

import numpy as np

from kh_jax.corpus.near_duplicates import NearDuplicates
from kh_jax.errors import UserError
from kh_jax.reading.record import REJECTED, SPLITS, Record
from kh_jax.reading.rows import Tally

TRAIN, VALIDATION, TEST = range(3)
DROPPED = -1
HELD_OUT_SHARE = 0.05
# A smaller corpus is all training data, unless sizes are given.
MIN_ARTICLES = 20
# A larger cluster is a template or a chain of boilerplate, and would swamp a held-out split.
MAX_CLUSTER = 20
MOVED = "moved to the split of its near-duplicates"
# Two halves of a 128-bit hash of the article, and a hash of the headline with its rejected one.
KEY = np.dtype([("high", "<u8"), ("low", "<u8"), ("headline", "<u8")])

# How many articles to draw for each held-out split. None stands for HELD_OUT_SHARE.
Sizes = dict[int, int | None]


def record_key(record: Record) -> bytes:
    """Copies that differ only in letter case or white space have one key."""
    headlines = f"{record.headline}\0{record.columns.get(REJECTED, '')}"
    article, headline = (b"".join(text.casefold().encode().split()) for text in (record.article, headlines))
    return hashlib.sha256(article).digest()[:16] + hashlib.sha256(headline).digest()[:8]


@dataclass(frozen=True)
class Articles:
    """The distinct articles of a corpus, sorted by hash.

    Attributes:
        keys: [articles] of KEY.
        origins: [articles], the split whose files each came from.
        first_rows: [articles], each one's first row.
        of_row: [rows], each row's article.
        is_kept: [rows], false for a copy of another row.
    """

    keys: np.ndarray
    origins: np.ndarray
    first_rows: np.ndarray
    of_row: np.ndarray
    is_kept: np.ndarray

    def count_rows(self, articles: np.ndarray) -> int:
        return int(articles[self.of_row[self.is_kept]].sum())

    def row_splits(self, splits: np.ndarray) -> np.ndarray:
        return np.where(self.is_kept, splits[self.of_row], DROPPED).astype(np.int8)


def find_articles(keys: np.ndarray, origins: np.ndarray, dropped: Counter[str]) -> Articles:
    """Groups rows by their `keys` [rows], and counts the copies in `dropped`. `origins` [rows] holds the
    split whose files each row came from."""
    _, first_rows, article_of = np.unique(keys[["high", "low"]], return_index=True, return_inverse=True)
    # The evaluation copy of an article stays: a test row wins over a validation row, and that over training.
    article_origins = np.full(len(first_rows), TRAIN, np.int8)
    np.maximum.at(article_origins, article_of, origins)
    splits = article_origins[article_of]
    candidates = np.flatnonzero(origins == splits)
    is_kept = np.zeros(len(keys), bool)
    is_kept[candidates[np.unique(keys[candidates], return_index=True)[1]]] = True
    _count(dropped, "duplicate", len(candidates) - is_kept.sum())
    for split in (VALIDATION, TEST):
        _count(
            dropped, f"article is in the {SPLITS[split]} split", (splits[origins != splits] == split).sum()
        )
    return Articles(keys[first_rows], article_origins, first_rows, article_of, is_kept)


def assign_splits(
    articles: Articles, sizes: Sizes, tally: Tally, near: NearDuplicates | None, times: np.ndarray | None
) -> np.ndarray:
    """Returns each article's split, or DROPPED, and counts in `tally` the rows that were dropped or moved.

    Args:
        near: None lets near-duplicates fall in different splits.
        times: [articles], to hold out the latest. NaN drops a training article. None draws by hash.
    """
    splits = articles.origins.copy()

    def drop_near_duplicates_of(split: int) -> None:
        if near:
            # The files of a held-out split lose articles only to the test files.
            may_go = (splits == TRAIN) | ((splits == VALIDATION) & (split == TEST))
            copies = near.of(splits == split, may_go)
            splits[copies] = DROPPED
            reason = f"near-duplicate of a {SPLITS[split]} article"
            _count(tally.dropped, reason, articles.count_rows(copies))

    if times is not None:
        splits[(splits == TRAIN) & np.isnan(times)] = DROPPED
    for split in (TEST, VALIDATION):
        drop_near_duplicates_of(split)
    pool = splits == TRAIN
    if pool.sum() < MIN_ARTICLES:
        sizes = {split: size or 0 for split, size in sizes.items()}
    sizes = {split: sizes[split] for split in (TEST, VALIDATION) if sizes.get(split, 0) != 0}
    if sum(size or 0 for size in sizes.values()) > pool.sum():
        asked = " and ".join(f"{size:,} {SPLITS[split]}" for split, size in sizes.items() if size)
        raise UserError(
            f"Cannot hold out {asked} articles of {pool.sum():,} usable ones. "
            "Lower --validation-size or --test-size."
        )
    if times is not None:
        for split, size in sizes.items():
            splits[_latest(times, splits == TRAIN, size, int(HELD_OUT_SHARE * pool.sum()))] = split
            drop_near_duplicates_of(split)
    elif sizes:
        alone = np.where(pool, np.arange(len(pool)), -1)
        leaders = _leaders(near.among(pool), articles.keys, alone) if near else alone
        drawn = _draw(articles.keys, leaders, sizes)
        splits[pool] = drawn[pool]
        is_moved = (drawn != _draw(articles.keys, alone, sizes)) & (
            (leaders < 0) | (np.bincount(leaders + 1)[leaders + 1] > 1)
        )
        _count(tally.changed, MOVED, articles.count_rows(is_moved))
    _check(splits, sizes, by_date=times is not None)
    return splits


def _leaders(links: np.ndarray, keys: np.ndarray, alone: np.ndarray) -> np.ndarray:
    """[articles]: the article whose hash decides for each one's cluster, or -1 if it must not be held out."""
    import scipy.sparse.csgraph

    graph = scipy.sparse.coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(len(keys),) * 2)
    _, clusters = scipy.sparse.csgraph.connected_components(graph, directed=False)
    # The hash's other half picks the leader, so that a cluster is as likely to be held out as one article.
    order = np.argsort(keys["low"], kind="stable")
    leaders = order[np.unique(clusters[order], return_index=True)[1]][clusters]
    # In an oversized cluster, an article whose text is mostly its own stands alone, and the others train.
    # So a footer that is also an article does not tie together all the articles that end in it.
    is_oversized = np.bincount(clusters)[clusters] > MAX_CLUSTER
    leaders = np.where(is_oversized | (alone < 0), alone, leaders)
    leaders[links[is_oversized[links[:, 0]], 0]] = -1
    return leaders


def _draw(keys: np.ndarray, leaders: np.ndarray, sizes: Sizes) -> np.ndarray:
    """[articles] of splits. Test takes from the low end of the hash order, and validation from the high."""
    members = np.bincount(leaders[leaders >= 0], minlength=len(keys))
    splits = np.full(len(keys), TRAIN, np.int8)
    # Shares go first, so that a size for one split leaves the other's share as it is.
    for split, size in sorted(sizes.items(), key=lambda item: item[1] is not None):
        free = np.flatnonzero((members > 0) & (splits == TRAIN))
        if size is None:
            place = keys["high"][free] / 2.0**64
            splits[free[(place if split == TEST else 1 - place) < HELD_OUT_SHARE]] = split
            continue
        for leader in free if split == TEST else free[::-1]:
            if members[leader] <= size:
                splits[leader], size = split, size - members[leader]
            if not size:
                break
    return np.where(leaders >= 0, splits[leaders], TRAIN)


def _latest(times: np.ndarray, pool: np.ndarray, size: int | None, default: int) -> np.ndarray:
    """A given size is exact, and the hash breaks ties. The default grows to take in all of its first date."""
    order = np.flatnonzero(pool)[np.argsort(-times[pool], kind="stable")]
    if size is None and len(order):
        return order[times[order] >= times[order[:default][-1]]]
    return order[:size]


def _check(splits: np.ndarray, sizes: Sizes, by_date: bool) -> None:
    if by_date and None in sizes.values() and not (splits == TRAIN).any():
        raise UserError(
            "--split-by date leaves nothing to train on: too few dates differ, or the earlier articles are "
            "near-duplicates of the latest. Check --date-column, or give --validation-size and --test-size."
        )
    for split, size in sizes.items():
        if size and not (splits == split).any():
            raise UserError(
                f"Cannot hold out {size:,} {SPLITS[split]} articles, because too many articles are "
                "near-duplicates of each other. --allow-near-duplicates lets them fall in different splits."
            )


def _count(counter: Counter[str], reason: str, rows: int) -> None:
    if rows:
        counter[reason] += int(rows)
