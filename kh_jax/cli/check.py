"""kh-jax check."""

import argparse
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from kh_jax.cli import outcomes
from kh_jax.reading.record import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--headline",
        action="append",
        default=[],
        metavar="TEXT",
        help="in place of each row's own headline; may be repeated",
    )
    outcomes.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    rows = outcomes.read_rows(args)

    from kh_jax.inference.pipeline import Outcome, chunk_size

    pipeline, decoding = outcomes.load(args)
    missing = Outcome(
        [], "There is no headline to check. Give --headline, or name its column with --headline-column."
    )

    def check(records: Iterable[Record]) -> Iterator[Outcome]:
        records = iter(records)
        while part := list(itertools.islice(records, chunk_size())):
            if args.headline:
                first, *others = args.headline
                part = [
                    dataclasses.replace(record, headline=first, references=tuple(others)) for record in part
                ]
            for record, outcome in zip(part, pipeline.judged(part, decoding), strict=True):
                yield outcome if record.headline else missing

    outcomes.deliver(args, rows, check, pipeline, decoding, args.headline)
