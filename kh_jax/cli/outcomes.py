"""What `generate`, `check` and `pairs` share: a model's flags, and where each row's outcome goes."""

import argparse
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from kh_jax import storage
from kh_jax.cli import table_files
from kh_jax.cli.decoding_flags import add_decoding_arguments, decoding_changes
from kh_jax.cli.importing import add_import_argument
from kh_jax.cli.language_flag import add_language_argument
from kh_jax.cli.printing import as_json, as_object, as_text
from kh_jax.cli.reading import add_reading_arguments, read_articles, read_options
from kh_jax.data.progress import with_progress
from kh_jax.errors import UserError, suggestion
from kh_jax.reading.columns import names_for, plain
from kh_jax.reading.record import Record
from kh_jax.reading.rows import BadRow

if TYPE_CHECKING:
    from kh_jax.decoding.settings import Decoding
    from kh_jax.inference.pipeline import Outcome, Pipeline

Work = Callable[[Iterable[Record]], Iterable["Outcome"]]
# Turns outcomes into the rows of `--out`, and by its end has filled in the types of the table's last columns.
Table = Callable[
    [argparse.Namespace, Iterator[tuple[Record | BadRow, "Outcome"]], dict[str, type]],
    Iterator[table_files.Row],
]
_CELLS = {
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
        help="write a .jsonl, .csv or .parquet file; the same command goes on after a kill",
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="carry this column into --out; may be repeated",
    )
    parser.add_argument("--keep-all", action="store_true", help="carry every column but the article")
    parser.add_argument(
        "--keep-article", action="store_true", help="carry the article, so that `prepare` can read --out"
    )
    add_model_arguments(parser)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run or an export")
    parser.add_argument(
        "file", metavar="FILE", nargs="?", default="-", help="articles (default: standard input)"
    )
    parser.add_argument(
        "--keyphrase", action="append", default=[], metavar="TEXT", help="write about this; may be repeated"
    )
    parser.add_argument(
        "--keyphrases",
        metavar="tfidf|RUN",
        help="how to find keyphrases for records that have none of their own",
    )
    parser.add_argument(
        "--dtype", choices=("auto", "bfloat16", "float32"), default="auto", help="default: the faster one"
    )
    add_decoding_arguments(parser)
    add_reading_arguments(parser)
    add_import_argument(parser)
    add_language_argument(parser, of_model=True)


def read_rows(args: argparse.Namespace) -> Iterator[Record | BadRow]:
    """What can be refused without the model is refused first."""
    if args.out:
        table_files.kind_of(args.out)
        storage.check_file("--out", args.out)
        table_files.check_is_new(args.out)
    elif args.keep or args.keep_all or args.keep_article:
        raise UserError(
            "--keep, --keep-all and --keep-article carry columns into a file. Name it with --out."
        )
    rows = read_articles(args.file, args, all_columns=bool(args.keep or args.keep_all))
    if not args.keep:
        return rows
    first = list(itertools.islice(rows, 100))
    names = list(dict.fromkeys(name for row in first for name in getattr(row, "whole", ())))
    for name in args.keep if first else ():
        if plain(name) not in map(plain, names):
            has = ", ".join(map(repr, names[:20])) or "none"
            raise UserError(
                f"--keep: there is no column {name!r}. The columns are: {has}.{suggestion(name, names)}"
            )
    return itertools.chain(first, rows)


def load(args: argparse.Namespace) -> tuple["Pipeline", "Decoding"]:
    from kh_jax.devices import process
    from kh_jax.inference.finders import named_finder
    from kh_jax.inference.pipeline import Pipeline
    from kh_jax.inference.saved_model import read_model

    process.start()
    saved = read_model(args.run, imports=args.imports).in_language(args.language)
    pipeline = Pipeline(saved, named_finder(args.keyphrases, saved, args.imports, args.dtype), args.dtype)
    changes = decoding_changes(args)
    if (args.keyphrase or args.keyphrases) and not saved.config.model.reads_keyphrase:
        changes.setdefault("require_keyphrase", True)
    return pipeline, pipeline.settings(**changes)


def deliver(
    args: argparse.Namespace,
    rows: Iterable[Record | BadRow],
    work: Work,
    pipeline: "Pipeline",
    decoding: "Decoding",
    task: Any,
    table: Table | None = None,
) -> None:
    """Prints each row's outcome, or writes `--out`. `task` tells this work from other work by that model.
    By default `--out` has a row for each article."""
    from kh_jax.devices import hosts
    from kh_jax.inference import archive
    from kh_jax.inference.pipeline import Outcome

    rows, read_ahead = itertools.tee(rows)
    records = (
        Record(row.id, "")
        if isinstance(row, BadRow)
        else dataclasses.replace(row, keyphrases=tuple(args.keyphrase) or row.keyphrases)
        for row in read_ahead
    )
    command = {
        "model": archive.model_digest(pipeline.saved),
        "way to find keyphrases": args.keyphrases,
        "number of headlines": task,
        "decoding": [args.dtype, vars(decoding)],
    }
    outcomes = (
        archive.resumable(work, records, table_files.parts_folder(args.out), command)
        if args.out
        else work(records)
    )
    total = failed = 0
    args.goes_on = bool(args.out)

    def paired() -> Iterator[tuple[Record | BadRow, Outcome]]:
        nonlocal total, failed
        for outcome, row in zip(outcomes, rows, strict=True):
            outcome = Outcome([], f"{row.where}: {row.reason}") if isinstance(row, BadRow) else outcome
            total, failed = total + 1, failed + bool(outcome.error)
            yield row, outcome

    check_lock: Callable[[], None]

    def lock() -> None:
        nonlocal check_lock
        check_lock = stack.enter_context(storage.lock_output(args.out))
        table_files.check_is_new(args.out)  # Another job may have finished while the model was read.

    with contextlib.ExitStack() as stack, hosts.leaving_on_failure():
        if args.out:
            hosts.on_first(lock)
        if args.out and hosts.is_first():
            columns: dict[str, type] = {}

            def cells() -> Iterator[table_files.Row]:
                yield from (table or _row_per_article)(args, with_progress(paired(), "articles"), columns)
                check_lock()

            table_files.write_table(cells(), args.out, columns)
            log.info("Wrote the results for %s rows to %s.", f"{total:,}", args.out)
        else:
            for row, outcome in paired():
                if hosts.is_first():
                    print((as_json if args.json else as_text)(row.id, outcome), flush=True)
    if failed and not table:
        log.warning("%d of %d rows got no headline. Each has its error in its place.", failed, total)


def _row_per_article(
    args: argparse.Namespace, rows: Iterator[tuple[Record | BadRow, "Outcome"]], columns: dict[str, type]
) -> Iterator[table_files.Row]:
    """A table has a group of columns for each headline, and JSON Lines a list."""
    given, nested = read_options(args).columns, table_files.kind_of(args.out) == ".jsonl"
    wanted, left = set(map(plain, args.keep)), {*names_for("article", given), "id"}
    seen: dict[tuple[int, int], tuple[str, type]] = {}
    for row, outcome in rows:
        found = as_object(row.id, outcome)
        carried = {
            f"input_{name}" if _is_ours(name) else name: value
            for name, value in getattr(row, "whole", {}).items()
            if plain(name) in wanted or (args.keep_all and plain(name) not in left)
        }
        if args.keep_article:
            carried["article"] = row.article if isinstance(row, Record) else ""
        for number, headline in enumerate(() if nested else found.pop("headlines"), 1):
            for place, (name, kind) in enumerate(_CELLS.items()):
                if name in headline:
                    column, value = f"{'headline' if name == 'text' else name}_{number}", headline[name]
                    found[column] = "; ".join(value) if isinstance(value, tuple) else value
                    seen[number, place] = column, kind
        yield {"id": row.id} | carried | found
    columns.update([*(seen[place] for place in sorted(seen)), ("why_fewer", str), ("error", str)])


def _is_ours(name: str) -> bool:
    stem, _, number = name.rpartition("_")
    return name in ("id", "headlines", "why_fewer", "error") or (
        number.isdecimal() and stem in ("headline", *_CELLS)
    )
