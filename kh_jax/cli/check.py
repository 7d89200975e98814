"""`kh-jax check`: scores existing headlines with a model, and checks them against their articles."""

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
        help="check this headline instead of the one in each row; may be repeated",
    )
    outcomes.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    rows = outcomes.read_rows(args)

    from kh_jax.inference.pipeline import Outcome, chunk_size

    pipeline, decoding = outcomes.load_pipeline(args)
    no_headline = Outcome(
        [], "There is no headline to check. Give --headline, or name its column with --headline-column."
    )

    def check(records: Iterable[Record]) -> Iterator[Outcome]:
        records = iter(records)
        while chunk := list(itertools.islice(records, chunk_size())):
            if args.headline:
                first, *others = args.headline
                chunk = [
                    dataclasses.replace(record, headline=first, references=tuple(others)) for record in chunk
                ]
            for record, outcome in zip(chunk, pipeline.score_headlines(chunk, decoding), strict=True):
                yield outcome if record.headline else no_headline

    outcomes.run_and_output(
        args, rows, check, pipeline, decoding, {"subcommand": "check", "--headline": args.headline}
    )
