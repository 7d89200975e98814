"""kh-jax generate."""

import argparse
import dataclasses
import itertools
import logging

from kh_jax.cli.decoding_flags import add_decoding_arguments, decoding_changes
from kh_jax.cli.importing import add_import_argument
from kh_jax.cli.language_flag import add_language_argument
from kh_jax.cli.printing import as_json, as_text
from kh_jax.cli.reading import add_reading_arguments, read_articles
from kh_jax.errors import UserError
from kh_jax.reading.record import Record
from kh_jax.reading.rows import BadRow

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run or an export")
    parser.add_argument(
        "file", metavar="FILE", nargs="?", default="-", help="articles (default: standard input)"
    )
    parser.add_argument(
        "-k", type=int, metavar="N", help="headlines per article (default: 3, or one per --keyphrase)"
    )
    parser.add_argument(
        "--keyphrase", action="append", default=[], metavar="TEXT", help="write about this; may be repeated"
    )
    parser.add_argument(
        "--keyphrases",
        metavar="tfidf|RUN",
        help="how to find keyphrases for records that have none of their own",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object per article")
    parser.add_argument(
        "--attention", metavar="PATH", help="draw where the first headline looked, as a .png, .svg or .pdf"
    )
    add_decoding_arguments(parser)
    add_reading_arguments(parser)
    add_import_argument(parser)
    add_language_argument(parser, of_model=True)


def run(args: argparse.Namespace) -> None:
    rows = read_articles(args.file, args)
    k = (len(args.keyphrase) or 3) if args.k is None else args.k
    if 0 < k < len(args.keyphrase):
        raise UserError(f"{len(args.keyphrase)} keyphrases need -k {len(args.keyphrase)} or more.")

    from kh_jax import pictures
    from kh_jax.devices import hosts, process
    from kh_jax.inference.finders import named_finder
    from kh_jax.inference.headliner import Headliner, Outcome
    from kh_jax.inference.heat_map import draw_attention
    from kh_jax.inference.saved_model import read_model

    if args.attention:
        pictures.check_path("--attention", args.attention)
    process.start()
    saved = read_model(args.run, imports=args.imports).in_language(args.language)
    headliner = Headliner(saved, named_finder(args.keyphrases, saved, args.imports))
    changes = decoding_changes(args)
    if (args.keyphrase or args.keyphrases) and not saved.config.model.reads_keyphrase:
        changes.setdefault("require_keyphrase", True)
    decoding = headliner.settings(**changes)
    # An extended vocabulary can write whatever the article holds, so it is checked article by article.
    for phrase in () if saved.config.features.extended_vocabulary else args.keyphrase:
        headliner.check_phrase(
            phrase, headliner.searcher.runner.featurizer.sources([Record("", "a")])[0], decoding
        )

    def record(row: Record | BadRow) -> Record:
        if isinstance(row, BadRow):
            return Record(row.id, "")
        return dataclasses.replace(row, keyphrases=tuple(args.keyphrase) or row.keyphrases)

    rows, read_ahead = itertools.tee(rows)
    total = failed = short = 0
    to_draw = args.attention
    for outcome, row in zip(headliner.stream(map(record, read_ahead), k, decoding), rows, strict=True):
        if isinstance(row, BadRow):
            outcome = Outcome([], f"{row.where}: {row.reason}")
        total, failed, short = (
            total + 1,
            failed + bool(outcome.error),
            short + (0 < len(outcome.headlines) < k),
        )
        if hosts.is_first():
            print(as_json(row.id, outcome) if args.json else as_text(row.id, outcome), flush=True)
            if to_draw and outcome.headlines:
                draw_attention(headliner, record(row), outcome.headlines[0], to_draw)
                to_draw = None
    if short:
        log.warning("%d of %d articles got fewer than %d different headlines.", short, total, k)
    if failed:
        log.warning("%d of %d rows got no headline. Each has its error in its place.", failed, total)
