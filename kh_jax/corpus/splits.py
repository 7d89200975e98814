"""Removes duplicates and gives each article one split, from hashes alone."""

import hashlib
from collections import Counter

import numpy as np

from kh_jax.errors import UserError
from kh_jax.reading.record import REJECTED, SPLITS, Record

TRAIN, VALIDATION, TEST = range(3)
DROPPED = -1
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT = 2000
# Two halves of a 128-bit hash of the article, and a hash of the headline with its rejected one.
KEY = np.dtype([("high", "<u8"), ("low", "<u8"), ("headline", "<u8")])


def record_key(record: Record) -> bytes:
    """Copies that differ only in letter case or white space have one key."""
    headlines = f"{record.headline}\0{record.columns.get(REJECTED, '')}"
    article, headline = (b"".join(text.casefold().encode().split()) for text in (record.article, headlines))
    return hashlib.sha256(article).digest()[:16] + hashlib.sha256(headline).digest()[:8]


def assign_splits(
    keys: np.ndarray, origins: np.ndarray, sizes: dict[int, int | None], dropped: Counter[str]
) -> np.ndarray:
    """Returns each row's split, or DROPPED, and counts the drops in `dropped`.

    Args:
        keys: [rows] of KEY.
        origins: [rows], the split whose files each row came from.
        sizes: how many training articles to move to each held-out split; None for the default.
    """
    articles, article_of = np.unique(keys[["high", "low"]], return_inverse=True)
    # The evaluation copy of an article stays: a test row wins over a validation row, and that over training.
    article_splits = np.full(len(articles), TRAIN, np.int8)
    np.maximum.at(article_splits, article_of, origins)
    splits = article_splits[article_of]
    candidates = np.flatnonzero(origins == splits)
    kept = candidates[np.unique(keys[candidates], return_index=True)[1]]
    counts = {
        "duplicate": len(candidates) - len(kept),
        "article is in the validation split": (splits[origins != splits] == VALIDATION).sum(),
        "article is in the test split": (splits[origins != splits] == TEST).sum(),
    }
    dropped.update({reason: int(count) for reason, count in counts.items() if count})

    # The two splits take from opposite ends of the hash order, so one's size never changes the other.
    pool = np.flatnonzero(article_splits == TRAIN)
    default = min(MAX_HELD_OUT, int(HELD_OUT_SHARE * len(pool)))
    wanted = {split: default if size is None else size for split, size in sizes.items()}
    if sum(wanted.values()) > len(pool):
        asked = " and ".join(f"{size:,} {SPLITS[split]} rows" for split, size in wanted.items())
        raise UserError(
            f"Cannot hold out {asked} of {len(pool):,} usable articles. "
            "Lower --validation-size or --test-size."
        )
    article_splits[pool[: wanted.get(TEST, 0)]] = TEST
    article_splits[pool[::-1][: wanted.get(VALIDATION, 0)]] = VALIDATION
    assigned = np.full(len(keys), DROPPED, np.int8)
    assigned[kept] = article_splits[article_of[kept]]
    return assigned
