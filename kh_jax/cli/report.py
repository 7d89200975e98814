"""kh-jax report."""

import argparse
import logging
from typing import TYPE_CHECKING, Any

from kh_jax import storage
from kh_jax.cli.importing import add_import_argument
from kh_jax.errors import UserError
from kh_jax.escaping import without_controls
from kh_jax.stored import RUN_MANIFEST

if TYPE_CHECKING:
    from kh_jax.experiments.table_formats import Table

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN|DIR", help="a run, or a sweep's folder")
    parser.add_argument("--out", metavar="FILE", help="default: report.html in that folder")
    parser.add_argument(
        "--tables", choices=("md", "csv", "tex"), help="print the tables in this form, and write no page"
    )
    parser.add_argument("--data", metavar="CORPUS", help="score a run on its validation split, for samples")
    parser.add_argument("--examples", type=int, default=200, metavar="N", help="of that split (default: 200)")
    add_import_argument(parser)


def run(args: argparse.Namespace) -> None:
    from kh_jax.experiments.report import GENERATOR, page
    from kh_jax.experiments.sweep_folder import SweepFolder
    from kh_jax.experiments.table_formats import FORMATS

    if args.tables and args.out:
        raise UserError("--tables prints, so it takes no --out. Redirect it with > FILE.")
    folder = storage.path(args.folder)
    out = storage.path(args.out) if args.out else folder / "report.html"
    if (
        not args.tables
        and out.exists()
        and (out.is_dir() or GENERATOR.encode() not in out.read_bytes()[:500])
    ):
        raise UserError(f"{out} already exists and is not a report. Choose another --out, or remove it.")
    if args.out:
        storage.check_file("--out", args.out)
    advice = None
    if SweepFolder(folder).is_sweep():
        if args.data:
            raise UserError("--data is for a single run. A sweep has its scores already.")
        title, about, results, tables = SweepFolder(folder).for_report()
        if unfinished := [result["name"] for result in results if "scores" not in result]:
            log.warning("These rows are not finished, and no table has them: %s", ", ".join(unfinished))
    elif folder.is_dir() and (folder / RUN_MANIFEST).exists():
        result, tables, about = _of_run(folder, args)
        title, results = folder.name, [result]
        if not args.data:
            advice = "For new scores and samples, and a heat map, run", "kh-jax report RUN --data CORPUS"
    else:
        raise UserError(f"{folder} is neither a run nor a sweep.")
    if not args.tables:
        storage.write_output(out, page(title, about, results, tables, advice).encode())
        print(without_controls(str(out)))
    elif not tables:
        raise UserError(f"{folder} has no scores yet.")
    else:
        print(without_controls("\n".join(map(FORMATS[args.tables], tables))), end="")


def _of_run(folder: Any, args: argparse.Namespace) -> tuple[dict[str, Any], list["Table"], str]:
    """The run's result, its tables of scores, and what they are of."""
    from kh_jax.data.dataset import Dataset
    from kh_jax.devices import process
    from kh_jax.experiments import results
    from kh_jax.experiments.held_out import unseen_by
    from kh_jax.experiments.result_tables import result_tables
    from kh_jax.inference.saved_model import read_model
    from kh_jax.metrics.rouge import Variant
    from kh_jax.training.run_folder import read_evaluations, read_run

    result = results.described(folder.name, read_run(folder, args.imports).config, folder)
    if not args.data:
        # Each has a table of its own, since their Ks, limits and untrained baselines differ.
        label, tables = "{split} of {corpus}, step {step}, keyphrases: {keyphrases}", []
        for scores in read_evaluations(folder):
            if scores.get("samples"):
                result["samples"] = scores["samples"]
            system = label.format(**scores) + ", averaged" * bool(scores["averaged"])
            tables += result_tables([{"system": system, "scores": scores}], "")
        return (
            result,
            tables,
            "Scores are those that were stored with the run." if tables else "The run has no scores yet.",
        )
    if args.examples < 1:
        raise UserError("--examples must be at least 1.")
    split = unseen_by(Dataset(args.data).split(["validation"], args.examples), str(folder))
    process.start()
    result |= results.scored(
        read_model(folder, imports=args.imports), split, 5, None, Variant(stem=True), args.imports
    )
    return (
        result,
        result_tables([result], ""),
        f"Scores are for {len(split.records):,} validation articles of {storage.path(args.data).name}.",
    )
