"""The flags that name the text's language, and say which letters ROUGE counts."""

import argparse

from kh_jax.errors import UserError
from kh_jax.text.languages import ENGLISH, language_code


def add_language_argument(
    parser: argparse.ArgumentParser, of_model: bool = False, *, detected: bool = False
) -> None:
    """Where the default is `of_model` or `detected`, it parses as None."""
    defaults = [name for name, holds in (("the model's", of_model), ("detected", detected)) if holds]
    parser.add_argument(
        "--language",
        type=_code,
        default=None if defaults else ENGLISH,
        metavar="CODE",
        help="the text's language, such as fr, or mul for several "
        f"(default: {', or '.join(defaults) or 'en'})",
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
