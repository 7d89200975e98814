"""`kh-jax rate`: makes blind sheets for human raters, and scores the completed sheets."""

import argparse
import json
import logging
from collections.abc import Iterator

from kh_jax.cli.reading import add_encoding_argument, add_reading_arguments, read_articles
from kh_jax.corpus.store import Corpus
from kh_jax.errors import UserError
from kh_jax.reading.record import SPLITS, Record
from kh_jax.reading.rows import BadRow
from kh_jax.reports import rating
from kh_jax.storage.file_names import is_corpus
from kh_jax.text.escaping import for_terminal

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    sheet = actions.add_parser(
        "sheet",
        help="Write a shuffled rating sheet that hides which system wrote each headline, and a key to it",
    )
    sheet.set_defaults(action=_write_sheet)
    sheet.add_argument(
        "file", metavar="FILE|CORPUS", help="a file or corpus of articles with their reference headlines"
    )
    sheet.add_argument(
        "systems",
        metavar="SYSTEM",
        nargs="+",
        help="one file of `generate --json` output for each system; the file's name is the system's name",
    )
    sheet.add_argument("--out", required=True, metavar="SHEET", help="the CSV file to give to raters")
    sheet.add_argument(
        "--key",
        required=True,
        metavar="KEY",
        help="the JSON file that records which system wrote each headline; keep it from the raters",
    )
    sheet.add_argument(
        "--split", choices=SPLITS, help="the split to use, if the articles come from a corpus (default: test)"
    )
    sheet.add_argument(
        "--articles",
        type=int,
        default=100,
        metavar="N",
        help="the number of articles to sample (default: 100)",
    )
    sheet.add_argument(
        "-k",
        type=int,
        default=3,
        metavar="N",
        help="the number of headlines per article from each system (default: 3)",
    )
    sheet.add_argument(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="the random seed for sampling articles and shuffling headlines (default: 0)",
    )
    sheet.add_argument(
        "--lower-case",
        action="store_true",
        help="lower-case all headlines, so that capitalisation does not reveal the system",
    )
    add_reading_arguments(sheet)

    score = actions.add_parser(
        "score",
        help="Compute each system's share of qualified headlines (those that enough raters call usable), "
        "and the raters' agreement, from completed sheets",
    )
    score.set_defaults(action=_score_sheets)
    score.add_argument("key", metavar="KEY", help="the file that `rate sheet --key` wrote")
    score.add_argument(
        "sheets", metavar="SHEET", nargs="+", help="one completed sheet for each rater, as CSV or xlsx"
    )
    score.add_argument(
        "--min-votes",
        type=int,
        metavar="N",
        help="the number of yes votes that a headline needs to count as qualified (default: 2)",
    )
    add_encoding_argument(score)
    score.add_argument("--json", action="store_true", help="print the scores as one JSON object")


def run(args: argparse.Namespace) -> None:
    args.action(args)


def _write_sheet(args: argparse.Namespace) -> None:
    systems = rating.read_systems(args.systems)
    items = rating.draw_items(
        _records(args), systems, articles=args.articles, k=args.k, seed=args.seed, lower_case=args.lower_case
    )
    rating.write_sheet(items, args.out, args.key)
    articles = len({item.record.id for item in items})
    print(
        f"Wrote {len(items)} headlines for {articles} articles to {args.out}.\n"
        "Give each rater a copy. Under `usable` they write yes if the headline suits its article, or no.\n"
        f"Keep {args.key} from them."
    )


def _records(args: argparse.Namespace) -> Iterator[Record]:
    if args.file != "-" and is_corpus(args.file):
        yield from Corpus.open(args.file).records(args.split or "test")
        return
    if args.split:
        raise UserError(f"{args.file} is not a corpus. Leave out --split.")
    for row in read_articles(args.file, args):
        if isinstance(row, BadRow):
            log.warning("Skipped %s: %s.", row.where, row.reason)
        else:
            yield row


def _score_sheets(args: argparse.Namespace) -> None:
    result = rating.score_sheets(args.key, args.sheets, args.min_votes, args.encoding)
    if result["unrated"]:
        log.warning("Left out %d headlines that some rater did not rate.", result["unrated"])
    if args.json:
        print(json.dumps(result, ensure_ascii=False))
        return
    width = max(map(len, result["systems"]))
    print(" " * width + "  headlines  qualified  unanimous   per vote")
    for system, rates in result["systems"].items():
        row = "{headlines:11}{qualified:10.1f}%{unanimous:10.1f}%{per_vote:10.1f}%".format(**rates)
        print(for_terminal(system).ljust(width) + row)
    print(
        "Qualified: at least {min_votes} of {raters} votes. Unanimous: every rater voted yes. "
        "Per vote: the share of all votes that are yes.".format(**result)
    )
    if result["agreement"] is not None:
        kappa = "undefined" if result["kappa"] is None else f"{result['kappa']:.2f}"
        print(f"Pairs of raters agree on {result['agreement']:.1f}% of headlines. Fleiss' kappa is {kappa}.")
