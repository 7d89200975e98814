"""The flag that names the text's language."""

import argparse

from kh_jax.errors import UserError
from kh_jax.text.languages import ENGLISH, language_code


def add_language_argument(parser: argparse.ArgumentParser, of_model: bool = False) -> None:
    """Where the default is `of_model`, it parses as None."""
    parser.add_argument(
        "--language",
        type=_code,
        default=None if of_model else ENGLISH,
        metavar="CODE",
        help="such as fr, for stop words, sentence ends and stems (default: "
        + ("the model's)" if of_model else "en)"),
    )


def _code(name: str) -> str:
    try:
        return language_code(name)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
