"""`kh-jax generate`: writes several headlines for each article."""

import argparse
import itertools
import logging
from collections.abc import Iterable, Iterator

from kh_jax.cli import outcomes
from kh_jax.errors import UserError
from kh_jax.reading.record import Record

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-k",
        type=int,
        metavar="N",
        help="the maximum number of headlines per article (default: 3, or one per --keyphrase)",
    )
    parser.add_argument(
        "--attention",
        metavar="PATH",
        help="plot the first headline's attention over its article, to a .png, .svg or .pdf file",
    )
    outcomes.add_arguments(parser)


def run(args: argparse.Namespace) -> None:
    rows = outcomes.read_rows(args)
    k = (len(args.keyphrase) or 3) if args.k is None else args.k
    if 0 < k < len(args.keyphrase):
        raise UserError(f"{len(args.keyphrase)} keyphrases need -k {len(args.keyphrase)} or more.")

    from kh_jax.devices import hosts
    from kh_jax.inference.attention_map import attention
    from kh_jax.inference.pipeline import Outcome, check_k
    from kh_jax.reports import plots

    check_k(k)
    if plot_path := args.attention:
        plots.check_path("--attention", args.attention)
    pipeline, decoding = outcomes.load_pipeline(args)
    # Fail early on a keyphrase that the model cannot write. With an extended vocabulary the model can copy
    # any word of the article, so the pipeline checks the keyphrase against each article instead.
    if not pipeline.saved.config.features.extended_vocabulary:
        for phrase in args.keyphrase:
            # Any article will do for this check, so "a" is a placeholder.
            pipeline.check_phrase(
                phrase, pipeline.searcher.runner.featurizer.sources([Record("", "a")])[0], decoding
            )
    total = with_fewer = 0

    def generate(records: Iterable[Record]) -> Iterator[Outcome]:
        nonlocal total, with_fewer, plot_path
        records, read_ahead = itertools.tee(records)
        for outcome, record in zip(pipeline.stream(read_ahead, k, decoding), records, strict=True):
            total += 1
            if outcome.why_fewer:
                with_fewer += 1
            yield outcome
            if plot_path and outcome.headlines and hosts.is_first():
                first = outcome.headlines[0]
                plots.save(plots.heat_map(first.text, *attention(pipeline, record, first)), plot_path)
                plot_path = None  # Only one article is plotted.

    resume_key = {"subcommand": "generate", "number of headlines": k}
    outcomes.run_and_output(args, rows, generate, pipeline, decoding, resume_key)
    if with_fewer:
        log.warning(
            "%d of %d articles got fewer than %d different headlines. Each says why.", with_fewer, total, k
        )
