"""Flags that say how a saved model is opened."""

import argparse


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--average", type=int, metavar="N", help="average the weights of the last N checkpoints"
    )
    parser.add_argument(
        "--step",
        type=int,
        metavar="N",
        help="use the checkpoint of this step, instead of the best checkpoint",
    )


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    """`main` imports the named modules before the command runs."""
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import your own module or .py file, whose code a saved model may then use; may be repeated",
    )
