"""The flags, model loading and output that `generate`, `check` and `pairs` share.

Each input row gives one `Outcome`: its headlines, or an error. Outcomes are printed in input order, or
written to the file `--out`. With `--out`, they are saved in parts as they are computed, so that an
interrupted command can resume.
"""

import argparse
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from kh_jax import storage
from kh_jax.cli import table_files
from kh_jax.cli.common_flags import add_import_argument, add_language_argument
from kh_jax.cli.decoding_flags import add_decoding_arguments, decoding_changes
from kh_jax.cli.printing import as_json, as_object, as_text
from kh_jax.cli.reading import add_reading_arguments, read_articles, read_options
from kh_jax.data.progress import with_progress
from kh_jax.errors import UserError, did_you_mean
from kh_jax.reading.columns import column_names_for, normalize_column_name
from kh_jax.reading.record import Record
from kh_jax.reading.rows import BadRow

if TYPE_CHECKING:
    from kh_jax.decoding.settings import Decoding
    from kh_jax.inference.pipeline import Outcome, Pipeline

# Turns outcomes into the rows of `--out`. Before its iterator ends, the function must fill its third argument
# with the names and types of the table's last columns.
MakeRows = Callable[
    [argparse.Namespace, Iterator[tuple[Record | BadRow, "Outcome"]], dict[str, type]],
    Iterator[table_files.Row],
]
# The fields of `inference.candidates.Headline` that become columns, with their types.
_HEADLINE_FIELDS = {
    "text": str,
    "keyphrase": str,
    "score": float,
    "unsupported": str,
    "support": float,
    "evidence": str,
    "faults": str,
}

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object per article")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="write the results to this .jsonl, .csv or .parquet file; if interrupted, the same command "
        "resumes",
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="copy this input column into the --out file; may be repeated",
    )
    parser.add_argument(
        "--keep-all",
        action="store_true",
        help="copy every input column except the article into the --out file",
    )
    parser.add_argument(
        "--keep-article",
        action="store_true",
        help="copy the article into the --out file, so that `prepare` can read that file",
    )
    add_model_arguments(parser)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run or export that holds the model")
    parser.add_argument(
        "file", metavar="FILE", nargs="?", default="-", help="the articles (default: standard input)"
    )
    parser.add_argument(
        "--keyphrase",
        action="append",
        default=[],
        metavar="TEXT",
        help="use this keyphrase for every article; may be repeated",
    )
    parser.add_argument(
        "--keyphrases",
        metavar="tfidf|RUN",
        help="find keyphrases with TF-IDF or with this keyphrase model, for rows that have none",
    )
    parser.add_argument(
        "--dtype",
        choices=("auto", "bfloat16", "float32"),
        default="auto",
        help="the precision to compute in (default: auto, the faster one on this device)",
    )
    add_decoding_arguments(parser)
    add_reading_arguments(parser)
    add_import_argument(parser)
    add_language_argument(parser, from_model=True)


def read_rows(args: argparse.Namespace) -> Iterator[Record | BadRow]:
    """Returns the input rows. The output flags are checked first, before the model is loaded."""
    if args.out:
        table_files.format_of(args.out)
        storage.check_output_file("--out", args.out)
        table_files.check_is_new(args.out)
    elif args.keep or args.keep_all or args.keep_article:
        raise UserError(
            "--keep, --keep-all and --keep-article carry columns into a file. Name it with --out."
        )
    rows = read_articles(args.file, args, all_columns=bool(args.keep or args.keep_all))
    if not args.keep:
        return rows
    first_rows = list(itertools.islice(rows, 100))
    names = list(dict.fromkeys(name for row in first_rows for name in getattr(row, "whole", ())))
    for name in args.keep:
        if first_rows and normalize_column_name(name) not in map(normalize_column_name, names):
            listed = ", ".join(map(repr, names[:20])) or "none"
            raise UserError(
                f"--keep: there is no column {name!r}. The columns are: {listed}.{did_you_mean(name, names)}"
            )
    return itertools.chain(first_rows, rows)


def load_pipeline(args: argparse.Namespace) -> tuple["Pipeline", "Decoding"]:
    from kh_jax.devices import process
    from kh_jax.inference.finders import named_finder
    from kh_jax.inference.pipeline import Pipeline
    from kh_jax.inference.saved_model import read_model

    process.start()
    saved = read_model(args.run, imports=args.imports).with_language(args.language)
    pipeline = Pipeline(saved, named_finder(args.keyphrases, saved, args.imports, args.dtype), args.dtype)
    changes = decoding_changes(args)
    if (args.keyphrase or args.keyphrases) and not saved.config.model.reads_keyphrase:
        changes.setdefault("require_keyphrase", True)
    return pipeline, pipeline.settings(**changes)


def run_and_output(
    args: argparse.Namespace,
    rows: Iterable[Record | BadRow],
    process: Callable[[Iterable[Record]], Iterable["Outcome"]],
    pipeline: "Pipeline",
    decoding: "Decoding",
    resume_key: dict[str, Any],
    make_rows: MakeRows | None = None,
) -> None:
    """Runs `process` on the rows, and prints each outcome or writes them all to `--out`.

    Args:
        args: the command's parsed flags.
        rows: the input. A `BadRow` keeps its position, and gets an error as its outcome.
        process: turns records into outcomes, one for each and in order.
        pipeline: the loaded model.
        decoding: the decoding settings in use.
        resume_key: the subcommand and its own flags, such as `-k`, under the names that an error message
            gives them. Unfinished work is resumed only if these, the model and the settings are unchanged.
        make_rows: turns outcomes into the rows of `--out`. By default there is one row for each article.
    """
    from kh_jax.devices import hosts
    from kh_jax.inference import resumable
    from kh_jax.inference.pipeline import Outcome

    rows, read_ahead = itertools.tee(rows)
    records = (
        Record(row.id, "")
        if isinstance(row, BadRow)
        else dataclasses.replace(row, keyphrases=tuple(args.keyphrase) or row.keyphrases)
        for row in read_ahead
    )
    # This description of the command is stored with the unfinished work. If a later command differs, it is
    # refused, with an error message that quotes the keys whose values differ.
    command = {
        "model": resumable.model_digest(pipeline.saved),
        "way to find keyphrases": args.keyphrases,
        **resume_key,
        "decoding": [args.dtype, vars(decoding)],
    }
    outcomes = (
        resumable.resumable(process, records, table_files.parts_folder(args.out), command)
        if args.out
        else process(records)
    )
    total = failed = 0
    args.resumable = bool(args.out)  # If true, `main` exits on SIGTERM with a status that asks for a retry.

    def rows_with_outcomes() -> Iterator[tuple[Record | BadRow, Outcome]]:
        nonlocal total, failed
        for outcome, row in zip(outcomes, rows, strict=True):
            outcome = Outcome([], f"{row.where}: {row.reason}") if isinstance(row, BadRow) else outcome
            total += 1
            if outcome.error:
                failed += 1
            yield row, outcome

    check_lock: Callable[[], None]

    def lock() -> None:
        nonlocal check_lock
        check_lock = stack.enter_context(storage.lock_output(args.out))
        table_files.check_is_new(args.out)  # Another job may have finished while the model was loading.

    with contextlib.ExitStack() as stack, hosts.exit_on_failure():
        if args.out:
            hosts.on_first(lock)
        if args.out and hosts.is_first():
            columns: dict[str, type] = {}

            def output_rows() -> Iterator[table_files.Row]:
                yield from (make_rows or _row_per_article)(
                    args, with_progress(rows_with_outcomes(), "articles"), columns
                )
                check_lock()

            table_files.write_table(output_rows(), args.out, columns)
            log.info("Wrote the results for %s rows to %s.", f"{total:,}", args.out)
        else:
            for row, outcome in rows_with_outcomes():
                if hosts.is_first():
                    print((as_json if args.json else as_text)(row.id, outcome), flush=True)
    if failed and not make_rows:
        log.warning(
            "%d of %d rows got no headline. The output gives the error for each of them.", failed, total
        )


def _row_per_article(
    args: argparse.Namespace, rows: Iterator[tuple[Record | BadRow, "Outcome"]], columns: dict[str, type]
) -> Iterator[table_files.Row]:
    """Yields an output row for each article.

    JSON Lines has the headlines as a list. CSV and Parquet have a numbered group of columns for each
    headline.
    """
    column_names, is_json_lines = read_options(args).columns, table_files.format_of(args.out) == ".jsonl"
    kept, excluded = (
        set(map(normalize_column_name, args.keep)),
        {*column_names_for("article", column_names), "id"},
    )
    headline_columns: dict[tuple[int, int], tuple[str, type]] = {}
    for row, outcome in rows:
        result = as_object(row.id, outcome)
        copied = {
            f"input_{name}" if _is_output_column(name) else name: value
            for name, value in getattr(row, "whole", {}).items()
            if normalize_column_name(name) in kept
            or (args.keep_all and normalize_column_name(name) not in excluded)
        }
        if args.keep_article:
            copied["article"] = row.article if isinstance(row, Record) else ""
        to_flatten = [] if is_json_lines else result.pop("headlines")
        for number, headline in enumerate(to_flatten, 1):
            for position, (name, kind) in enumerate(_HEADLINE_FIELDS.items()):
                if name in headline:
                    column, value = f"{'headline' if name == 'text' else name}_{number}", headline[name]
                    result[column] = "; ".join(value) if isinstance(value, tuple) else value
                    headline_columns[number, position] = column, kind
        yield {"id": row.id} | copied | result
    columns.update(
        [
            *(headline_columns[position] for position in sorted(headline_columns)),
            ("why_fewer", str),  # Why the article got fewer headlines than were requested.
            ("error", str),
        ]
    )


def _is_output_column(name: str) -> bool:
    """Returns whether the command itself may write a column of this name."""
    stem, _, number = name.rpartition("_")
    return name in ("id", "headlines", "why_fewer", "error") or (
        number.isdecimal() and stem in ("headline", *_HEADLINE_FIELDS)
    )
