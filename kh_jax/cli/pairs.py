"""`kh-jax pairs`: builds preference pairs from a model's own samples.

In each pair, the chosen headline passes the entailment check and the rejected headline fails it.
"""

import argparse
import dataclasses
import logging
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kh_jax.cli import outcomes, table_files
from kh_jax.errors import UserError
from kh_jax.reading.record import REJECTED, Record
from kh_jax.reading.rows import BadRow

if TYPE_CHECKING:
    from kh_jax.inference.pipeline import Outcome

_TOP_P, _SAMPLES = 0.9, 8
_COLUMNS = {"headline": str, REJECTED: str, "keyphrase": str, "support": float, "rejected_support": float}

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-k",
        type=int,
        default=3,
        metavar="N",
        help="the number of keyphrases per article; each gives at most one pair (default: 3)",
    )
    parser.add_argument(
        "--out",
        required=True,
        metavar="FILE",
        help="the .jsonl, .csv or .parquet file to write; if interrupted, the same command resumes",
    )
    outcomes.add_model_arguments(parser)
    parser.set_defaults(top_p=_TOP_P, beam=_SAMPLES, check=True, keep=[], keep_all=False, keep_article=False)
    parser.epilog = (
        f"For this command, --beam is the number of samples per keyphrase (default: {_SAMPLES}), "
        f"and --top-p defaults to {_TOP_P}."
    )


def run(args: argparse.Namespace) -> None:
    if args.beam < 2:
        raise UserError("A pair needs at least two samples. Raise --beam.")
    rows = outcomes.read_rows(args)

    from kh_jax.inference.pairs import build_pairs
    from kh_jax.inference.pipeline import check_k

    check_k(args.k)
    pipeline, decoding = outcomes.load_pipeline(args)
    if not (decoding.check and decoding.threshold):
        raise UserError(
            "A pair needs a sample that fails the check. Give --check, and a --min-support above 0."
        )
    # Sample only with a keyphrase. If a pair had none, `kh-jax prepare` would assign it one that might be in
    # neither headline.
    decoding = dataclasses.replace(decoding, free_first=False, free_candidates=False)
    resume_key = {"subcommand": "pairs", "number of keyphrases": args.k}
    outcomes.run_and_output(
        args,
        rows,
        lambda records: pipeline.stream(records, args.k, decoding, build_pairs),
        pipeline,
        decoding,
        resume_key,
        _row_per_pair,
    )
    log.info(
        "Train on them: kh-jax prepare %s --out CORPUS --rejected-column rejected", shlex.quote(args.out)
    )


def _row_per_pair(
    _: argparse.Namespace, rows: Iterator[tuple[Record | BadRow, "Outcome"]], columns: dict[str, type]
) -> Iterator[table_files.Row]:
    """Yields a row for each pair, with the article's date, so that `prepare` can split by date.

    An outcome's headlines alternate between chosen and rejected.
    """
    articles = pairs = 0
    for row, outcome in rows:
        articles += 1
        if isinstance(row, BadRow) or outcome.error:
            log.warning("Article %s gives no pair. %s", row.id, outcome.error)
            continue
        for number, (chosen, rejected) in enumerate(
            zip(outcome.headlines[::2], outcome.headlines[1::2], strict=True), 1
        ):
            supports = [round(headline.support or 0.0, 4) for headline in (chosen, rejected)]
            cells: list[Any] = [chosen.text, rejected.text, chosen.keyphrase, *supports]
            id_and_date = {"id": f"{row.id}:{number}", **({"date": row.date} if row.date else {})}
            yield id_and_date | dict(zip(_COLUMNS, cells, strict=True)) | {"article": row.article}
            pairs += 1
    columns.update(_COLUMNS | {"article": str})
    log.info("%s articles gave %s pairs.", f"{articles:,}", f"{pairs:,}")
