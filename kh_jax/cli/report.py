"""`kh-jax report`: writes an HTML report on runs or a sweep, or prints its tables."""

import argparse
import logging

from kh_jax import storage
from kh_jax.cli.common_flags import add_import_argument
from kh_jax.errors import UserError
from kh_jax.storage.file_names import RUN_MANIFEST
from kh_jax.text.escaping import escape_controls

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="RUN|DIR", help="a sweep's folder, one run, or several runs to compare"
    )
    parser.add_argument(
        "--out", metavar="FILE", help="the HTML file to write (default: report.html in the first folder)"
    )
    parser.add_argument(
        "--tables",
        choices=("md", "csv", "tex"),
        help="print the tables as Markdown, CSV or LaTeX, instead of writing the HTML page",
    )
    parser.add_argument(
        "--data",
        metavar="CORPUS",
        help="evaluate the runs on this corpus now, instead of using their stored scores",
    )
    parser.add_argument(
        "--split",
        choices=("validation", "test"),
        help="the split of --data to evaluate on (default: validation)",
    )
    parser.add_argument(
        "--examples",
        type=int,
        default=200,
        metavar="N",
        help="the number of articles of --data to evaluate on (default: 200)",
    )
    parser.add_argument(
        "--baseline",
        default="",
        metavar="NAME",
        help="the variant, sweep row or run that the others are compared with in significance tests",
    )
    parser.add_argument(
        "--metric",
        default="",
        metavar="NAME",
        help="the metric for the significance tests, by its name in `evaluate --json`, such as rouge2@1",
    )
    parser.add_argument(
        "--by",
        default="",
        metavar="length|COLUMN",
        help="add a table of scores by article length, or by a column stored with `prepare --keep`",
    )
    add_import_argument(parser)


def run(args: argparse.Namespace) -> None:
    from kh_jax.reports.html_report import GENERATOR_META_TAG, page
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
    folder, comparison = folders[0], (args.baseline, args.metric, args.by)
    out = storage.path(args.out) if args.out else folder / "report.html"
    # Only an earlier report may be overwritten. It is recognised by its <meta name="generator"> tag.
    if (
        not args.tables
        and out.exists()
        and (out.is_dir() or GENERATOR_META_TAG.encode() not in out.read_bytes()[:500])
    ):
        raise UserError(f"{out} already exists and is not a report. Choose another --out, or remove it.")
    if args.out:
        storage.check_output_file("--out", args.out)
    advice = None
    if len(folders) == 1 and SweepFolder(folder).is_sweep():
        if args.data:
            raise UserError("--data is for runs. A sweep has its scores already.")
        title, description, results, tables = sweep_results(SweepFolder(folder), *comparison)
        if unfinished := [result["name"] for result in results if "scores" not in result]:
            log.warning("These rows are not finished, and no table has them: %s", ", ".join(unfinished))
    else:
        from kh_jax.data.dataset import Dataset
        from kh_jax.reports.run_results import RunReport

        for run_folder in folders:
            if SweepFolder(run_folder).is_sweep():
                raise UserError(
                    f"{run_folder} is a sweep, and has a report of its own. Give it alone, or give its runs."
                )
            if not (run_folder.is_dir() and (run_folder / RUN_MANIFEST).exists()):
                raise UserError(f"{run_folder} is neither a run nor a sweep.")
        report = RunReport(folders, args.imports, *comparison)
        if args.data:
            tables, description = report.evaluate_tables(
                Dataset(args.data).split([args.split or "validation"], args.examples)
            )
        else:
            tables, description = report.stored_tables()
            # The page shows these as one sentence, with the second part formatted as code.
            advice = "For new scores and samples, and a heat map, add", "--data CORPUS"
        title, results = ", ".join(run_folder.name for run_folder in folders), report.results
        if len(folders) > 1 and not tables:
            raise UserError(
                f"{description} Run `kh-jax evaluate` on each with the same articles and -k, "
                "or add --data CORPUS."
            )
    if not args.tables:
        storage.write_output(out, page(title, description, results, tables, advice).encode())
        print(escape_controls(str(out)))
    elif not tables:
        raise UserError(f"{folder} has no scores yet.")
    else:
        print(escape_controls("\n".join(map(FORMATS[args.tables], tables))), end="")
