"""kh-jax report."""

import argparse
import logging

from kh_jax import storage
from kh_jax.cli.importing import add_import_argument
from kh_jax.errors import UserError
from kh_jax.storage.file_names import RUN_MANIFEST
from kh_jax.text.escaping import without_controls

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="RUN|DIR", help="a sweep's folder, a run, or runs to compare"
    )
    parser.add_argument("--out", metavar="FILE", help="default: report.html in the first folder")
    parser.add_argument(
        "--tables", choices=("md", "csv", "tex"), help="print the tables in this form, and write no page"
    )
    parser.add_argument(
        "--data", metavar="CORPUS", help="score the runs on it now, in place of their stored scores"
    )
    parser.add_argument(
        "--split", choices=("validation", "test"), help="of that corpus (default: validation)"
    )
    parser.add_argument("--examples", type=int, default=200, metavar="N", help="of that split (default: 200)")
    parser.add_argument(
        "--baseline",
        default="",
        metavar="NAME",
        help="the variant, row or run that the others are tested against",
    )
    parser.add_argument(
        "--metric",
        default="",
        metavar="NAME",
        help="the score to test, by its name in `evaluate --json`, such as rouge2@1",
    )
    parser.add_argument(
        "--by", default="", metavar="length|COLUMN", help="add a table by article length, or by a kept column"
    )
    add_import_argument(parser)


def run(args: argparse.Namespace) -> None:
    from kh_jax.reports.html_report import GENERATOR, page
    from kh_jax.reports.sweep_results import sweep_results
    from kh_jax.reports.table_formats import FORMATS
    from kh_jax.sweeps.folder import SweepFolder

    if args.tables and args.out:
        raise UserError("--tables prints, so it takes no --out. Redirect it with > FILE.")
    if args.split and not args.data:
        raise UserError("--split chooses the articles of --data. Give that too.")
    if args.examples < 1:
        raise UserError("--examples must be at least 1.")
    folders = list(map(storage.path, args.folders))
    folder, question = folders[0], (args.baseline, args.metric, args.by)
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
    if len(folders) == 1 and SweepFolder(folder).is_sweep():
        if args.data:
            raise UserError("--data is for runs. A sweep has its scores already.")
        title, about, results, tables = sweep_results(SweepFolder(folder), *question)
        if unfinished := [result["name"] for result in results if "scores" not in result]:
            log.warning("These rows are not finished, and no table has them: %s", ", ".join(unfinished))
    else:
        from kh_jax.data.dataset import Dataset
        from kh_jax.reports.run_results import RunReport

        for each in folders:
            if SweepFolder(each).is_sweep():
                raise UserError(
                    f"{each} is a sweep, and has a report of its own. Give it alone, or give its runs."
                )
            if not (each.is_dir() and (each / RUN_MANIFEST).exists()):
                raise UserError(f"{each} is neither a run nor a sweep.")
        report = RunReport(folders, args.imports, *question)
        if args.data:
            tables, about = report.scored_on(
                Dataset(args.data).split([args.split or "validation"], args.examples)
            )
        else:
            tables, about = report.as_stored()
            advice = "For new scores and samples, and a heat map, add", "--data CORPUS"
        title, results = ", ".join(each.name for each in folders), report.results
        if len(folders) > 1 and not tables:
            raise UserError(
                f"{about} Run `kh-jax evaluate` on each with the same articles and -k, or add --data CORPUS."
            )
    if not args.tables:
        storage.write_output(out, page(title, about, results, tables, advice).encode())
        print(without_controls(str(out)))
    elif not tables:
        raise UserError(f"{folder} has no scores yet.")
    else:
        print(without_controls("\n".join(map(FORMATS[args.tables], tables))), end="")
