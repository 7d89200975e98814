"""kh-jax generate."""

import argparse
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from kh_jax.cli import outcomes
from kh_jax.errors import UserError
from kh_jax.reading.record import Record

if TYPE_CHECKING:
    from kh_jax.inference.pipeline import Outcome

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-k",
        type=int,
        metavar="N",
        help="the most headlines per article (default: 3, or one per --keyphrase)",
    )
    parser.add_argument(
        "--attention", metavar="PATH", help="draw where the first headline looked, as a .png, .svg or .pdf"
    )
    outcomes.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    rows = outcomes.read_rows(args)
    k = (len(args.keyphrase) or 3) if args.k is None else args.k
    if 0 < k < len(args.keyphrase):
        raise UserError(f"{len(args.keyphrase)} keyphrases need -k {len(args.keyphrase)} or more.")

    from kh_jax.devices import hosts
    from kh_jax.inference.attention_map import attention
    from kh_jax.inference.pipeline import check_k
    from kh_jax.reports import plots

    check_k(k)
    if to_draw := args.attention:
        plots.check_path("--attention", args.attention)
    pipeline, decoding = outcomes.load(args)
    # An extended vocabulary can write whatever the article holds, so it is checked article by article.
    for phrase in () if pipeline.saved.config.features.extended_vocabulary else args.keyphrase:
        pipeline.check_phrase(
            phrase, pipeline.searcher.runner.featurizer.sources([Record("", "a")])[0], decoding
        )
    total = short = 0

    def write(records: Iterable[Record]) -> Iterator["Outcome"]:
        nonlocal total, short, to_draw
        records, read_ahead = itertools.tee(records)
        for outcome, record in zip(pipeline.stream(read_ahead, k, decoding), records, strict=True):
            total, short = total + 1, short + bool(outcome.why_fewer)
            yield outcome
            if to_draw and outcome.headlines and hosts.is_first():
                first = outcome.headlines[0]
                plots.save(plots.heat_map(first.text, *attention(pipeline, record, first)), to_draw)
                to_draw = None

    outcomes.deliver(args, rows, write, pipeline, decoding, k)
    if short:
        log.warning(
            "%d of %d articles got fewer than %d different headlines. Each says why.", short, total, k
        )
