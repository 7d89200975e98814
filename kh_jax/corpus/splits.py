"""Removes duplicates and assigns each article to one split.

An article's hash decides its split, so it stays in that split when the corpus grows. A cluster of
near-duplicates goes to the split of one of its members, the leader. If an article is held out because
of its date or the file that it came from, its near-duplicates in other splits are dropped instead.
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
# A corpus with fewer articles is all training data, unless the user gives sizes.
MIN_ARTICLES = 20
# A larger cluster comes from a template or shared boilerplate, and would dominate a held-out split.
MAX_CLUSTER_SIZE = 20
MOVED = "moved to the split of its near-duplicates"
# The two halves of a 128-bit hash of the article, and a hash of the headline. For a preference pair, the
# last also covers the rejected headline.
KEY = np.dtype([("high", "<u8"), ("low", "<u8"), ("headline", "<u8")])

# How many articles to draw for each held-out split. None stands for HELD_OUT_SHARE.
Sizes = dict[int, int | None]


def record_key(record: Record) -> bytes:
    """Returns the bytes of a `KEY`. Copies that differ only in case or white space have the same key."""
    headlines = f"{record.headline}\0{record.columns.get(REJECTED, '')}"
    article, headline = (b"".join(text.casefold().encode().split()) for text in (record.article, headlines))
    return hashlib.sha256(article).digest()[:16] + hashlib.sha256(headline).digest()[:8]


@dataclass(frozen=True)
class Articles:
    """The distinct articles of a corpus, sorted by hash.

    Attributes:
        keys: [articles] of KEY.
        origins: [articles], the split from whose files each article came.
        first_rows: [articles], the index of each article's first row.
        article_of_row: [rows], the index of each row's article.
        is_kept: [rows], false for a duplicate of another row.
    """

    keys: np.ndarray
    origins: np.ndarray
    first_rows: np.ndarray
    article_of_row: np.ndarray
    is_kept: np.ndarray

    def count_rows(self, articles: np.ndarray) -> int:
        """Counts the kept rows of the articles in the mask `articles` [articles]."""
        return int(articles[self.article_of_row[self.is_kept]].sum())

    def row_splits(self, splits: np.ndarray) -> np.ndarray:
        """Expands `splits` [articles] to [rows], with `DROPPED` for duplicates."""
        return np.where(self.is_kept, splits[self.article_of_row], DROPPED).astype(np.int8)


def find_articles(keys: np.ndarray, origins: np.ndarray, dropped: Counter[str]) -> Articles:
    """Groups rows into articles by their `keys` [rows], and counts the duplicates in `dropped`.

    `origins` [rows] is the split from whose files each row came.
    """
    _, first_rows, article_of_row = np.unique(keys[["high", "low"]], return_index=True, return_inverse=True)
    # An article that is in the files of several splits stays in test, or else in validation.
    article_origins = np.full(len(first_rows), TRAIN, np.int8)
    np.maximum.at(article_origins, article_of_row, origins)
    splits = article_origins[article_of_row]
    candidates = np.flatnonzero(origins == splits)
    is_kept = np.zeros(len(keys), bool)
    is_kept[candidates[np.unique(keys[candidates], return_index=True)[1]]] = True
    _add_count(dropped, "duplicate", len(candidates) - is_kept.sum())
    for split in (VALIDATION, TEST):
        _add_count(
            dropped, f"article is in the {SPLITS[split]} split", (splits[origins != splits] == split).sum()
        )
    return Articles(keys[first_rows], article_origins, first_rows, article_of_row, is_kept)


def assign_splits(
    articles: Articles,
    sizes: Sizes,
    tally: Tally,
    near_duplicates: NearDuplicates | None,
    times: np.ndarray | None,
) -> np.ndarray:
    """Returns each article's split, or DROPPED, and counts in `tally` the rows that were dropped or moved.

    Args:
        sizes: how many articles to draw from the training files for each held-out split.
        near_duplicates: finds the articles' near-duplicates. None lets them fall in different splits.
        times: [articles], timestamps by which to hold out the latest articles, or None to draw by hash. A
            training article whose time is NaN is dropped.
    """
    splits = articles.origins.copy()

    def drop_near_duplicates_of(split: int) -> None:
        if near_duplicates:
            # A validation article is dropped only if it resembles a test article. Test articles always stay.
            droppable = (splits == TRAIN) | ((splits == VALIDATION) & (split == TEST))
            copies = near_duplicates.duplicates_of(splits == split, droppable)
            splits[copies] = DROPPED
            reason = f"near-duplicate of a {SPLITS[split]} article"
            _add_count(tally.dropped, reason, articles.count_rows(copies))

    if times is not None:
        splits[(splits == TRAIN) & np.isnan(times)] = DROPPED
    for split in (TEST, VALIDATION):
        drop_near_duplicates_of(split)
    pool = splits == TRAIN  # The articles from which the held-out splits are drawn.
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
        # The leaders if there were no clusters: each article of the pool leads itself.
        unclustered = np.where(pool, np.arange(len(pool)), -1)
        leaders = (
            _leaders(near_duplicates.links_among(pool), articles.keys, unclustered)
            if near_duplicates
            else unclustered
        )
        drawn = _draw(articles.keys, leaders, sizes)
        splits[pool] = drawn[pool]
        # An article counts as moved if clustering changed its split, and it has no leader or shares its
        # leader with another article. Adding 1 lets `bincount` take the -1 that stands for no leader.
        is_moved = (drawn != _draw(articles.keys, unclustered, sizes)) & (
            (leaders < 0) | (np.bincount(leaders + 1)[leaders + 1] > 1)
        )
        _add_count(tally.changed, MOVED, articles.count_rows(is_moved))
    _check_splits(splits, sizes, by_date=times is not None)
    return splits


def _leaders(links: np.ndarray, keys: np.ndarray, unclustered: np.ndarray) -> np.ndarray:
    """Returns each article's leader [articles], whose hash decides its split, or -1 if it is never drawn.

    `links` [links, 2] holds pairs of near-duplicates, the first of which is largely contained in the second.
    """
    import scipy.sparse.csgraph

    graph = scipy.sparse.coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(len(keys),) * 2)
    _, clusters = scipy.sparse.csgraph.connected_components(graph, directed=False)
    # The low half of the hash picks the leader and the high half the split. So a cluster is as likely to be
    # held out as a single article.
    order = np.argsort(keys["low"], kind="stable")
    leaders = order[np.unique(clusters[order], return_index=True)[1]][clusters]
    # An oversized cluster is broken up: articles that are largely contained in another go to training, and
    # the rest lead themselves. Otherwise a footer that also occurs as an article of its own would join all
    # the articles with that footer into one cluster.
    is_oversized = np.bincount(clusters)[clusters] > MAX_CLUSTER_SIZE
    leaders = np.where(is_oversized | (unclustered < 0), unclustered, leaders)
    leaders[links[is_oversized[links[:, 0]], 0]] = -1
    return leaders


def _draw(keys: np.ndarray, leaders: np.ndarray, sizes: Sizes) -> np.ndarray:
    """Returns splits [articles]. Test is drawn from the lowest hashes, and validation from the highest."""
    cluster_sizes = np.bincount(leaders[leaders >= 0], minlength=len(keys))
    splits = np.full(len(keys), TRAIN, np.int8)
    # A split without a size is drawn first, so that it does not depend on the size given for the other split.
    for split, size in sorted(sizes.items(), key=lambda item: item[1] is not None):
        available = np.flatnonzero((cluster_sizes > 0) & (splits == TRAIN))
        if size is None:
            quantile = keys["high"][available] / 2.0**64
            splits[available[(quantile if split == TEST else 1 - quantile) < HELD_OUT_SHARE]] = split
            continue
        for leader in available if split == TEST else available[::-1]:
            if cluster_sizes[leader] <= size:
                splits[leader], size = split, size - cluster_sizes[leader]
            if not size:
                break
    return np.where(leaders >= 0, splits[leaders], TRAIN)


def _latest(times: np.ndarray, pool: np.ndarray, size: int | None, default: int) -> np.ndarray:
    """Returns the indices of the `size` latest articles in the mask `pool`, with ties broken by hash.

    If `size` is None, it returns the `default` latest, and all others with the same time as the earliest of
    them.
    """
    order = np.flatnonzero(pool)[np.argsort(-times[pool], kind="stable")]
    if size is None and len(order):
        return order[times[order] >= times[order[:default][-1]]]
    return order[:size]


def _check_splits(splits: np.ndarray, sizes: Sizes, by_date: bool) -> None:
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


def _add_count(counter: Counter[str], reason: str, rows: int) -> None:
    if rows:
        counter[reason] += int(rows)
