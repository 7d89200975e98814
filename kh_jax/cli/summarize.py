"""`kh-jax summarize`: prints seven extractive summaries of each article, one for each method."""

import argparse
import json
import logging
from collections.abc import Iterator
from itertools import chain, islice, tee

from kh_jax.cli.common_flags import add_language_argument
from kh_jax.cli.reading import add_reading_arguments, read_articles
from kh_jax.extractive.methods import BACKENDS, METHODS
from kh_jax.extractive.parallel import extract_all
from kh_jax.reading.rows import BadRow
from kh_jax.text.detection import infer_language
from kh_jax.text.escaping import for_terminal

_LANGUAGE_SAMPLE_SIZE = 100

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the articles; - reads standard input")
    parser.add_argument("--json", action="store_true", help="print one JSON object per article")
    parser.add_argument(
        "--backend",
        choices=BACKENDS,
        default="native",
        help="the implementation of the methods; sumy is the slower reference library (default: native)",
    )
    add_reading_arguments(parser)
    add_language_argument(parser, detected=True)


def run(args: argparse.Namespace) -> None:
    rows, read_ahead = tee(read_articles(args.file, args))
    articles: Iterator[str] = ("" if isinstance(row, BadRow) else row.article for row in read_ahead)
    sample = list(islice(articles, _LANGUAGE_SAMPLE_SIZE))
    language, articles = infer_language(sample, args.language), chain(sample, articles)
    total = bad_rows = 0
    for texts, row in zip(extract_all(articles, backend=args.backend, language=language), rows, strict=True):
        total += 1
        extracts = dict(zip(METHODS, texts, strict=True))
        result: dict[str, object] = {"id": row.id, "extracts": extracts}
        # A bad row is printed too, so that the output lines up with the input.
        if isinstance(row, BadRow):
            bad_rows += 1
            result["error"] = row.reason
            log.warning("%s: %s", row.where, row.reason)
        if args.json:
            print(json.dumps(result, ensure_ascii=False))
        else:
            print(
                for_terminal(row.id),
                *(f"  {method:<9} {text}".rstrip() for method, text in extracts.items()),
                sep="\n",
            )
    if bad_rows:
        log.warning("%d of %d rows gave no article, and have empty extracts.", bad_rows, total)
