"""The flag that names a user's own modules. `main` imports them before the command runs."""

import argparse


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import your own module or .py file, whose code a saved model may then use; may be repeated",
    )
