"""`kh-jax fit`: prepares a corpus from the user's files, trains on it and exports the model."""

import argparse
import shlex

from kh_jax.cli.common_flags import add_language_argument
from kh_jax.cli.reading import add_reading_arguments, read_options
from kh_jax.errors import UserError
from kh_jax.text.escaping import escape_controls


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="files of articles with their headlines")
    parser.add_argument(
        "--out",
        required=True,
        metavar="DIR",
        help="a new folder for the exported model; the corpus and the runs are written to DIR.training",
    )
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="the number of training steps for the headline model (default: chosen for the hardware)",
    )
    add_reading_arguments(parser)
    add_language_argument(parser, detected=True)


def run(args: argparse.Namespace) -> None:
    if args.steps is not None and args.steps < 1:
        raise UserError("--steps must be at least 1.")

    from kh_jax.workflows.fit import fit

    folder = fit(args.files, args.out, steps=args.steps, options=read_options(args), language=args.language)
    lines = [
        "Write headlines for new articles, or score the model on those that were held out:",
        f"  kh-jax generate {shlex.quote(args.out)} new.csv",
        f"  kh-jax evaluate {shlex.quote(str(folder / 'run'))} --data {shlex.quote(str(folder / 'corpus'))}",
    ]
    print(escape_controls("\n".join(lines)))
