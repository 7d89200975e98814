"""kh-jax keyphrases."""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator, Sequence

from kh_jax.cli.importing import add_import_argument
from kh_jax.cli.language_flag import add_language_argument
from kh_jax.cli.reading import add_reading_arguments, read_articles
from kh_jax.errors import UserError
from kh_jax.escaping import for_terminal
from kh_jax.keyphrases.choose import choose_different
from kh_jax.keyphrases.tfidf import Idf, rank_phrases
from kh_jax.reading.record import Record
from kh_jax.reading.rows import BadRow
from kh_jax.text.languages import ENGLISH

# Without a run, document frequencies come from this many of the file's first articles.
_IDF_ARTICLES = 5000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="articles; - reads standard input")
    parser.add_argument(
        "--run",
        metavar="RUN",
        help="a keyphrase model, or a headline model whose keyphrases to show (default: TF-IDF)",
    )
    parser.add_argument("-k", type=int, default=5, metavar="N", help="keyphrases per article (default: 5)")
    parser.add_argument("--json", action="store_true", help="print one JSON object per article")
    add_reading_arguments(parser)
    add_import_argument(parser)
    add_language_argument(parser, of_model=True)


def run(args: argparse.Namespace) -> None:
    if not 1 <= args.k <= 50:
        raise UserError(f"K must be between 1 and 50, not {args.k}.")
    rows: Iterator[Record | BadRow] = read_articles(args.file, args)
    rank: Callable[[Sequence[Record], int], list[list[str]]]
    if args.run:
        from kh_jax.inference.finders import default_finder
        from kh_jax.inference.saved_model import read_model

        saved = read_model(args.run, imports=args.imports).in_language(args.language)
        rank, language = default_finder(saved).rank, saved.config.features.language
    else:
        language = args.language or ENGLISH
        first = list(itertools.islice(rows, _IDF_ARTICLES))
        idf = Idf.fit((row.article for row in first if isinstance(row, Record)), language=language)
        rows = itertools.chain(first, rows)

        def rank(records: Sequence[Record], k: int) -> list[list[str]]:
            return [rank_phrases(record.article, idf, language=language) for record in records]

    while chunk := list(itertools.islice(rows, 128)):
        ranked = iter(rank([row for row in chunk if isinstance(row, Record)], args.k))
        for row in chunk:
            error = {"error": f"{row.where}: {row.reason}"} if isinstance(row, BadRow) else {}
            phrases = [] if error else choose_different(next(ranked), args.k, language)
            if args.json:
                print(json.dumps({"id": row.id, "keyphrases": phrases, **error}, ensure_ascii=False))
            else:
                print(
                    for_terminal(row.id),
                    for_terminal(f"error: {error['error']}" if error else "; ".join(phrases)),
                    sep="\t",
                )
