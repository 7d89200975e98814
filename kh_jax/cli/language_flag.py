"""The flags that name the text's language, and say which letters ROUGE counts."""

import argparse

from kh_jax.errors import UserError
from kh_jax.text.languages import ENGLISH, language_code


def add_language_argument(
    parser: argparse.ArgumentParser, from_model: bool = False, *, detected: bool = False
) -> None:
    """Adds `--language`, which defaults to English.

    Set `from_model` if the command can take the language from its model, and `detected` if it can detect the
    language from the text. With either, the default is None, and the help says where the language comes from.
    """
    defaults = [name for name, applies in (("the model's", from_model), ("detected", detected)) if applies]
    parser.add_argument(
        "--language",
        type=_parse_language,
        default=None if defaults else ENGLISH,
        metavar="CODE",
        help="the language code of the text, such as fr, or mul for mixed languages "
        f"(default: {', or '.join(defaults) or 'en'})",
    )


def add_unicode_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unicode",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="keep letters of every script when tokenising for ROUGE (the default); --no-unicode tokenises "
        "English as the Perl ROUGE script does, keeping only a to z and digits",
    )


def _parse_language(name: str) -> str:
    try:
        return language_code(name)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
