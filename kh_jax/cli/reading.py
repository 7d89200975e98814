"""The flags and the reader that every command that takes articles shares."""

import argparse
import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

from kh_jax.reading.columns import FLAGS, USUAL_NAMES
from kh_jax.reading.locations import find_sources
from kh_jax.reading.record import Record
from kh_jax.reading.rows import FORMATS, BadRow, ReadOptions, Tally
from kh_jax.reading.sources import read_records

logger = logging.getLogger(__name__)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "reading files",
        "Needed only where a file does not speak for itself. Column flags may be repeated.",
    )
    for field, flag in FLAGS.items():
        usual = ", ".join(USUAL_NAMES[field][:5])
        group.add_argument(
            flag, dest=f"{field}_column", action="append", metavar="NAME", help=f"default: {usual}"
        )
    group.add_argument(
        "--format",
        dest="file_format",
        choices=FORMATS,
        help="text: one article a file; titled: its first line is the headline; lines: one article a line",
    )
    add_encoding_argument(group)


def add_encoding_argument(parser: Any) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="such as cp1251; by default it is guessed")


def read_options(args: argparse.Namespace) -> ReadOptions:
    names = {field: given[::-1] for field in FLAGS if (given := getattr(args, f"{field}_column"))}
    return ReadOptions(
        args.file_format,
        args.encoding,
        {field: given[0] for field, given in names.items()},
        other_names={field: tuple(given[1:]) for field, given in names.items()},
        reported_headers=set(),
    )


def read_articles(
    location: str, args: argparse.Namespace, all_columns: bool = False
) -> Iterator[Record | BadRow]:
    """Streams a file, folder, pattern or "-". Reporting a `BadRow` is the caller's job.

    A location that does not exist is refused at once, before the first row is asked for.
    """
    sources, tally = find_sources([location], args.file_format), Tally()
    options = dataclasses.replace(read_options(args), all_columns=all_columns, reported_headers=None)

    def rows() -> Iterator[Record | BadRow]:
        yield from read_records(sources, options, tally)
        if not tally.rows:
            logger.warning("%s holds no articles.", "Standard input" if location == "-" else location)
        if tally.merged:
            logger.info("Joined to the row above, which has the same article: %d.", tally.merged)
        for reason, count in tally.dropped.items():
            logger.warning("Left out (%s): %d.", reason, count)
        for change, count in tally.changed.items():
            logger.info("%s%s: %d.", change[0].upper(), change[1:], count)

    return rows()
