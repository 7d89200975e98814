"""`kh-jax show`: prints the records that are read from a file or a corpus, as JSON Lines."""

import argparse
import json
import logging

from kh_jax.cli.reading import add_reading_arguments, read_articles
from kh_jax.corpus.store import Corpus
from kh_jax.errors import UserError
from kh_jax.reading.locations import predefined_splits
from kh_jax.reading.record import SPLITS, Record
from kh_jax.reading.rows import BadRow
from kh_jax.storage.file_names import is_corpus

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE|CORPUS", help="a file, folder, glob pattern or corpus, or - for standard input"
    )
    parser.add_argument(
        "--split", choices=SPLITS, help="print only this split of a corpus (default: all splits)"
    )
    add_reading_arguments(parser)


def run(args: argparse.Namespace) -> None:
    if args.file != "-" and is_corpus(args.file):
        corpus = Corpus.open(args.file)
        for split in [args.split] if args.split else corpus.splits:
            for record in corpus.records(split):
                _print_record(record, **({} if args.split else {"split": split}))
        return
    location = predefined_splits(args.file).get(args.split) if args.split else args.file
    if location is None:
        raise UserError(f"{args.file} is not a corpus with a {args.split} split. Leave out --split.")
    good = bad = 0
    for row in read_articles(location, args):
        if isinstance(row, BadRow):
            log.warning("Skipped %s: %s.", row.where, row.reason)
            bad += 1
        else:
            _print_record(row)
            good += 1
    if bad and not good:
        raise UserError("No row could be read. Check the file, or name its --format and columns.")
    if bad:
        log.warning("Skipped %d of %d rows.", bad, good + bad)


def _print_record(record: Record, **extra_fields: str) -> None:
    shown = {
        name: value for name, value in vars(record).items() if value or name in ("headline", "keyphrases")
    }
    print(json.dumps(shown | extra_fields, ensure_ascii=False))
