"""Removes duplicates and gives each article one split, from hashes alone."""

import hashlib
from collections import Counter

import numpy as np

from kh_jax.errors import UserError
from kh_jax.reading.record import SPLITS, Record

TRAIN, VALIDATION, TEST = range(3)
DROPPED = -1
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT = 2000
# Two halves of a 128-bit hash of the article, and a hash of the headline.
KEY = np.dtype([("high", "<u8"), ("low", "<u8"), ("headline", "<u4")])


def record_key(record: Record) -> bytes:
    """Copies that differ only in letter case or white space have one key."""
    article, headline = (
        b"".join(text.casefold().encode().split()) for text in (record.article, record.headline)
    )
    return hashlib.sha256(article).digest()[:16] + hashlib.sha256(headline).digest()[:4]


def assign_splits(
    keys: np.ndarray, origins: np.ndarray, sizes: dict[int, int | None], dropped: Counter[str]
) -> np.ndarray:
    """Returns each row's split, or DROPPED, and counts the drops in `dropped`.

    Args:
        keys: [rows] of KEY.
        origins: [rows], the split whose files each row came from.
        sizes: how many training rows to move to each held-out split; None for the default.
    """
    # Within an article, test rows sort first and then validation rows, so the evaluation copy stays.
    order = np.lexsort((-origins, keys["low"], keys["high"]))
    keys, splits = keys[order], origins[order]
    is_first = np.ones(len(keys), bool)
    is_first[1:] = (keys["high"][1:] != keys["high"][:-1]) | (keys["low"][1:] != keys["low"][:-1])
    first = np.flatnonzero(is_first)[np.cumsum(is_first) - 1]
    copies = ~is_first & (splits == splits[first])
    same_headline = keys["headline"] == keys["headline"][first]
    counts = {
        "duplicate": copies & same_headline,
        "duplicate article with another headline": copies & ~same_headline,
        "article is in the validation split": ~is_first & ~copies & (splits[first] == VALIDATION),
        "article is in the test split": ~is_first & ~copies & (splits[first] == TEST),
    }
    dropped.update({reason: int(rows.sum()) for reason, rows in counts.items() if rows.any()})
    splits[~is_first] = DROPPED

    # The two splits take from opposite ends of the hash order, so one's size never changes the other.
    pool = np.flatnonzero(splits == TRAIN)
    default = min(MAX_HELD_OUT, int(HELD_OUT_SHARE * len(pool)))
    wanted = {split: default if size is None else size for split, size in sizes.items()}
    if sum(wanted.values()) > len(pool):
        asked = " and ".join(f"{size:,} {SPLITS[split]} rows" for split, size in wanted.items())
        raise UserError(
            f"Cannot hold out {asked} of {len(pool):,} usable articles. "
            "Lower --validation-size or --test-size."
        )
    splits[pool[: wanted.get(TEST, 0)]] = TEST
    splits[pool[::-1][: wanted.get(VALIDATION, 0)]] = VALIDATION
    assigned = np.empty_like(splits)
    assigned[order] = splits
    return assigned
