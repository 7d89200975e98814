"""`kh-jax summarize`: each article's seven extracts."""

import argparse
import json
import logging
from collections.abc import Iterator
from itertools import chain, islice, tee

from kh_jax.cli.language_flag import add_language_argument
from kh_jax.cli.reading import add_reading_arguments, read_articles
from kh_jax.extractive.methods import BACKENDS, METHODS
from kh_jax.extractive.parallel import extract_all
from kh_jax.reading.rows import BadRow
from kh_jax.text.detection import sample_language
from kh_jax.text.escaping import for_terminal

_DETECTED_ARTICLES = 100

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="articles; - reads standard input")
    parser.add_argument("--json", action="store_true", help="print one JSON object per article")
    parser.add_argument(
        "--backend", choices=BACKENDS, default="native", help="sumy is the slower reference (default: native)"
    )
    add_reading_arguments(parser)
    add_language_argument(parser, detected=True)


def run(args: argparse.Namespace) -> None:
    rows, read_ahead = tee(read_articles(args.file, args))
    articles: Iterator[str] = ("" if isinstance(row, BadRow) else row.article for row in read_ahead)
    first = list(islice(articles, _DETECTED_ARTICLES))
    language, articles = sample_language(first, args.language), chain(first, articles)
    total = unread = 0
    for texts, row in zip(extract_all(articles, backend=args.backend, language=language), rows, strict=True):
        total += 1
        extracts = dict(zip(METHODS, texts, strict=True))
        result: dict[str, object] = {"id": row.id, "extracts": extracts}
        # A bad row keeps its place, so that the output lines up with the input.
        if isinstance(row, BadRow):
            unread += 1
            result["error"] = row.reason
            _log.warning("%s: %s", row.where, row.reason)
        if args.json:
            print(json.dumps(result, ensure_ascii=False))
        else:
            print(
                for_terminal(row.id),
                *(f"  {method:<9} {text}".rstrip() for method, text in extracts.items()),
                sep="\n",
            )
    if unread:
        _log.warning("%d of %d rows gave no article, and have empty extracts.", unread, total)
