"""The step of `prepare` between reading and writing: it assigns every row to a split.

The rows arrive in spools, which are temporary JSON Lines files. A row's origin is the split whose input files
it was read from. A held-out split that has no files is drawn from the training rows.

A row's key holds hashes of its article (in two halves, "high" and "low") and of its headline. Its grams are
the article's 5-grams, by which near-duplicates are found.
"""

import itertools
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kh_jax import storage
from kh_jax.corpus import staging
from kh_jax.corpus.dates import DATE_ORDERS, read_dates
from kh_jax.corpus.near_duplicates import NearDuplicates
from kh_jax.corpus.splits import (
    DROPPED,
    KEY,
    MIN_ARTICLES,
    TRAIN,
    Articles,
    Sizes,
    assign_splits,
    find_articles,
)
from kh_jax.corpus.staging import Spool
from kh_jax.errors import UserError, did_you_mean
from kh_jax.reading.record import SPLITS
from kh_jax.reading.rows import Tally

logger = logging.getLogger(__name__)

SPLIT_BY_CHOICES = ("hash", "date")
NO_DATE = "no readable date"

# A spool's location, and the split of each of its rows.
Part = tuple[str, np.ndarray]


@dataclass(frozen=True)
class Splitting:
    """How to split a corpus. The fields other than `sizes` are the arguments of `prepare` with the same
    names."""

    sizes: Sizes
    split_by: str
    date_order: str | None
    allow_near_duplicates: bool
    language: str
    max_bad_share: float

    def __post_init__(self) -> None:
        for flag, value, known in (
            ("--split-by", self.split_by, SPLIT_BY_CHOICES),
            ("--date-order", self.date_order or DATE_ORDERS[0], DATE_ORDERS),
        ):
            if value not in known:
                raise UserError(f"{flag} must be one of {', '.join(known)}.{did_you_mean(value, known)}")
        if self.date_order and self.split_by != "date":
            raise UserError("--date-order applies only with --split-by date.")
        if self.split_by == "date" and not self.sizes:
            raise UserError(
                "--split-by date has no split to draw, since the held-out splits come from files. Leave it "
                "out, or give a size for a split that has no file."
            )


def split_spools(spools: list[Spool], splitting: Splitting, tally: Tally, work: str) -> list[Part]:
    """Returns the parts of the corpus in their order, and counts in `tally` what was dropped or moved.

    Rows that are drawn for a held-out split are copied to new spools under `work`, and are marked as dropped
    in their original ones.
    """
    lengths = [len(spool.keys) // KEY.itemsize for spool in spools]
    keys = np.frombuffer(b"".join(spool.keys for spool in spools), KEY)
    origins = np.repeat(np.array([spool.split for spool in spools], np.int8), lengths)
    articles = find_articles(keys, origins, tally.dropped)
    times = _article_times(spools, articles, splitting, tally) if splitting.split_by == "date" else None
    # TRAIN is 0, so `origins.any()` is true if some row was read from a validation or test file.
    holds_out = origins.any() or any(size != 0 for size in splitting.sizes.values())
    with storage.scratch_folder(work) as scratch:
        near_duplicates = None
        if holds_out and not splitting.allow_near_duplicates:
            logger.info("Finding near-duplicates...")
            gram_counts = np.concatenate([spool.gram_counts for spool in spools])
            near_duplicates = NearDuplicates(
                [s.grams for s in spools], gram_counts, articles.first_rows, scratch
            )
        splits = assign_splits(articles, splitting.sizes, tally, near_duplicates, times)
        _report_shortfalls(splits, splitting.sizes)
        splits = articles.row_splits(splits)
        is_drawn = (splits > TRAIN) & (origins == TRAIN)
        bounds = np.cumsum(lengths)[:-1]
        splits_by_spool = np.split(np.where(is_drawn, DROPPED, splits), bounds)
        drawn = _in_hash_order(
            spools, np.split(is_drawn, bounds), keys["low"][is_drawn], splits[is_drawn], scratch, work
        )
    return [*zip((spool.location for spool in spools), splits_by_spool, strict=True), *drawn]


def _report_shortfalls(splits: np.ndarray, sizes: Sizes) -> None:
    for split, size in sizes.items():
        name, count = SPLITS[split], (splits == split).sum()
        if size and count < size:
            logger.warning(
                "The %s split has %d articles, not %d: no other cluster of near-duplicates fits in it.",
                *(name, count, size),
            )
        elif size is None and not count and len(splits) >= MIN_ARTICLES:
            logger.warning("No article fell in the %s split. To have one, give --%s-size.", name, name)


def _article_times(spools: list[Spool], articles: Articles, splitting: Splitting, tally: Tally) -> np.ndarray:
    """Returns the earliest timestamp of each training article [articles], or NaN if it has none."""
    texts = [date if spool.split == TRAIN else "" for spool in spools for date in spool.dates]
    if not any(texts):
        raise UserError("--split-by date needs dates, and no row has one. Name them with --date-column.")
    timestamps = read_dates(dict.fromkeys(texts), splitting.date_order, splitting.language)
    times = np.full(len(articles.keys), np.nan)
    np.fmin.at(times, articles.article_of_row, [timestamps[text] for text in texts])
    is_training = articles.origins == TRAIN
    is_undated = is_training & np.isnan(times)
    if num_undated := articles.count_rows(is_undated):
        examples = dict.fromkeys(texts[row] for row in articles.first_rows[is_undated])
        total = articles.count_rows(is_training)
        problem = (
            f"{num_undated:,} of {total:,} rows have {NO_DATE}: {', '.join(map(repr, list(examples)[:3]))}."
        )
        if num_undated == total or num_undated > splitting.max_bad_share * total:
            raise UserError(
                f"{problem} Mend them, choose another --date-column, give the --language of their months, or "
                "raise --max-bad-share to drop them."
            )
        logger.warning("%s They are dropped.", problem)
        tally.dropped[NO_DATE] += num_undated
    return times


def _in_hash_order(
    spools: list[Spool],
    masks: list[np.ndarray],
    hashes: np.ndarray,
    splits: np.ndarray,
    scratch: Path,
    work: str,
) -> list[Part]:
    """Copies the rows that `masks` mark to new spools, sorted by split and then by hash.

    The first N articles of a held-out split are then a random sample of it, however the input was sorted.
    """
    parts = []
    with (scratch / "drawn").open("w+b") as drawn:
        offsets = [0]
        for spool, mask in zip(spools, masks, strict=True):
            with storage.path(spool.location).open("rb") as file:
                for line in itertools.compress(file, mask):
                    offsets.append(offsets[-1] + drawn.write(line))
        order = np.lexsort((hashes, splits))
        for start in range(0, len(order), staging.SPOOL_ROWS):
            rows, location = order[start : start + staging.SPOOL_ROWS], f"{work}/drawn-{start}"
            with storage.path(location).open("wb") as file:
                for row in rows:
                    drawn.seek(offsets[row])
                    file.write(drawn.readline())
            parts.append((location, splits[rows]))
    return parts
