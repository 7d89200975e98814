"""The flags and the reader that are shared by all commands that read articles."""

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

log = logging.getLogger(__name__)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "reading files",
        "These are needed only if a file's format, encoding or columns are not detected correctly. A "
        "column flag may be repeated, for files that name the column differently.",
    )
    for field, flag in FLAGS.items():
        common_names = ", ".join(USUAL_NAMES[field][:5])
        group.add_argument(
            flag,
            dest=f"{field}_column",
            action="append",
            metavar="NAME",
            help=f"the name of the {field} column (default: a common name, such as {common_names})",
        )
    group.add_argument(
        "--format",
        dest="file_format",
        choices=FORMATS,
        help="the file format (default: detected); text is one article per file, titled is the same with "
        "the headline on the first line, and lines is one article per line",
    )
    add_encoding_argument(group)


def add_encoding_argument(parser: Any) -> None:
    parser.add_argument(
        "--encoding",
        metavar="NAME",
        help="the text encoding of the input, such as cp1251 (default: detected)",
    )


def read_options(args: argparse.Namespace) -> ReadOptions:
    # If a column flag is repeated, its last value is tried first.
    names = {field: values[::-1] for field in FLAGS if (values := getattr(args, f"{field}_column"))}
    return ReadOptions(
        args.file_format,
        args.encoding,
        {field: values[0] for field, values in names.items()},
        other_names={field: tuple(values[1:]) for field, values in names.items()},
        logged_column_choices=set(),  # Makes the reader log which column it takes for each field.
    )


def read_articles(
    location: str, args: argparse.Namespace, all_columns: bool = False
) -> Iterator[Record | BadRow]:
    """Streams a file, folder, pattern or "-". Reporting a `BadRow` is the caller's job.

    A location that does not exist is refused at once, before the first row is asked for.
    """
    sources, tally = find_sources([location], args.file_format), Tally()
    # Without `logged_column_choices`, the choice of columns is logged only if a likely column is left unused.
    options = dataclasses.replace(read_options(args), all_columns=all_columns, logged_column_choices=None)

    def rows() -> Iterator[Record | BadRow]:
        yield from read_records(sources, options, tally)
        if not tally.rows:
            log.warning("%s holds no articles.", "Standard input" if location == "-" else location)
        if tally.merged:
            log.info("Rows merged into the previous row, because they repeat its article: %d.", tally.merged)
        for reason, count in tally.dropped.items():
            log.warning("Left out (%s): %d.", reason, count)
        for change, count in tally.changed.items():
            log.info("%s%s: %d.", change[0].upper(), change[1:], count)

    return rows()
