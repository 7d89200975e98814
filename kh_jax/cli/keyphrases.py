"""`kh-jax keyphrases`: finds each article's keyphrases, with TF-IDF or a model."""

import argparse
import itertools
import json
from collections.abc import Iterable, Iterator

from kh_jax.cli.common_flags import add_import_argument, add_language_argument
from kh_jax.cli.reading import add_reading_arguments, read_articles
from kh_jax.errors import UserError
from kh_jax.keyphrases.choose import choose_different
from kh_jax.keyphrases.tfidf import Idf, rank_phrases
from kh_jax.keyphrases.whole import whole_phrases
from kh_jax.reading.record import Record
from kh_jax.reading.rows import BadRow
from kh_jax.text.detection import detect_other_language, infer_language, language_error
from kh_jax.text.escaping import for_terminal

# Without a run, document frequencies come from this many of the file's first articles.
_IDF_ARTICLES = 5000
# A row's id, its keyphrases, and an error message if the row could not be used.
RowKeyphrases = tuple[str, list[str], str | None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the articles; - reads standard input")
    parser.add_argument(
        "--run",
        metavar="RUN",
        help="use this keyphrase model, or show the keyphrases that this headline model would use "
        "(default: TF-IDF)",
    )
    parser.add_argument(
        "-k", type=int, default=5, metavar="N", help="the number of keyphrases per article (default: 5)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object per article")
    add_reading_arguments(parser)
    add_import_argument(parser)
    add_language_argument(parser, from_model=True, detected=True)


def run(args: argparse.Namespace) -> None:
    if not 1 <= args.k <= 50:
        raise UserError(f"K must be between 1 and 50, not {args.k}.")
    find_keyphrases = _by_model if args.run else _by_tfidf
    for id_, phrases, error in find_keyphrases(read_articles(args.file, args), args):
        if args.json:
            row = {"id": id_, "keyphrases": phrases} | ({"error": error} if error else {})
            print(json.dumps(row, ensure_ascii=False))
        else:
            print(
                for_terminal(id_), for_terminal(f"error: {error}" if error else "; ".join(phrases)), sep="\t"
            )


def _by_model(rows: Iterator[Record | BadRow], args: argparse.Namespace) -> Iterator[RowKeyphrases]:
    from kh_jax.inference.finders import default_finder
    from kh_jax.inference.saved_model import read_model

    saved = read_model(args.run, imports=args.imports).with_language(args.language)
    finder, language = default_finder(saved), saved.config.features.language
    while chunk := list(itertools.islice(rows, 128)):
        errors = [
            _bad_row_message(row) if isinstance(row, BadRow) else language_error(row.article, language)
            for row in chunk
        ]
        usable = [
            row for row, error in zip(chunk, errors, strict=True) if isinstance(row, Record) and not error
        ]
        ranked = iter(finder.rank(usable, args.k))
        for row, error in zip(chunk, errors, strict=True):
            phrases: Iterable[str] = [] if error else next(ranked)
            # `Decoding.polish` completes a fragment such as "New South" to the whole name or noun phrase.
            if phrases and saved.config.decoding.polish and isinstance(row, Record):
                phrases = whole_phrases(phrases, row.article, language)
            yield row.id, choose_different(phrases, args.k, language), error


def _by_tfidf(rows: Iterator[Record | BadRow], args: argparse.Namespace) -> Iterator[RowKeyphrases]:
    """TF-IDF works in any language, so a row in another language than the file's uses its own stop words."""
    first_rows = list(itertools.islice(rows, _IDF_ARTICLES))
    articles = [row.article for row in first_rows if isinstance(row, Record)]
    file_language = args.language or infer_language(articles)
    idf = Idf.fit(articles, language=file_language)
    for row in itertools.chain(first_rows, rows):
        if isinstance(row, BadRow):
            yield row.id, [], _bad_row_message(row)
            continue
        language = args.language or detect_other_language(row.article, file_language) or file_language
        yield (
            row.id,
            choose_different(rank_phrases(row.article, idf, language=language), args.k, language),
            None,
        )


def _bad_row_message(row: BadRow) -> str:
    return f"{row.where}: {row.reason}"
