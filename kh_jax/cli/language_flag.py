"""The flags that name the text's language, and say which letters ROUGE counts."""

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


def add_unicode_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unicode",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="words keep their letters in ROUGE (the default); --no-unicode gives English the Perl script's "
        "tokens, which keep only a to z and digits",
    )


def _code(name: str) -> str:
    try:
        return language_code(name)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
