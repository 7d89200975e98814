"""`kh-jax sweep`: trains and scores every run of a sweep. Each run is a row of the sweep's table."""

import argparse
import dataclasses
import logging
import os
import signal

from kh_jax import storage
from kh_jax.cli.common_flags import add_data_arguments, add_import_argument, read_data
from kh_jax.errors import UserError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sweep", metavar="SWEEP", help="a shipped sweep such as sweeps/small_headlines, or a gin file"
    )
    add_data_arguments(parser)
    parser.add_argument(
        "--out", required=True, metavar="DIR", help="the sweep's folder; an unfinished sweep in it is resumed"
    )
    parser.add_argument(
        "--gin",
        action="append",
        default=[],
        metavar="BINDING",
        help="a gin binding for the sweep, such as 'Sweep.seeds=[0,1]', or for every run, such as "
        "'Training.steps=500'; may be repeated",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        metavar="N",
        help="the number of runs to train at once, on a CPU (default: 1)",
    )
    parser.add_argument(
        "--share",
        metavar="NAME",
        help="divide the runs among all jobs that give this same name; `launch --parallel` sets it for you",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="check every run's config and list the runs, without training"
    )
    add_import_argument(parser)


def run(args: argparse.Namespace) -> int:
    if args.jobs < 1:
        raise UserError("--jobs must be at least 1.")
    storage.check_local_folder(args.out)
    from kh_jax.config.sweep_plan import load_sweep
    from kh_jax.reports.html_report import page
    from kh_jax.reports.sweep_results import sweep_results
    from kh_jax.reports.table_formats import as_text
    from kh_jax.sweeps.folder import SweepFolder, manifest_of
    from kh_jax.sweeps.scheduler import Scheduler, check
    from kh_jax.sweeps.tuning import is_decided

    data, folder = read_data(args), SweepFolder(args.out)
    plan = load_sweep(args.sweep, args.gin, data.fingerprint(), folder.digest_names())
    plan = dataclasses.replace(plan, imports=(*plan.imports, *args.imports))
    if args.dry_run:
        check(plan, data, folder)
        # The due rows can run now or have run. A tuning trial is decided once it is scored or has diverged.
        for name in folder.due(manifest_of(plan)):
            result = folder.result(name)
            is_finished = is_decided(result) if name in plan.trials else "scores" in result
            print(name, "finished" if is_finished else "to do")
        if plan.trials:
            log.info("The scores of the tuning trials decide which further runs are added.")
        return 0

    def report() -> None:
        title, description, results, tables = sweep_results(folder)
        print("\n".join(map(as_text, tables)), flush=True)
        if args.share:  # This job's output may go unread, so write the report to a file too.
            storage.write_text(
                page_file := storage.path(args.out) / "report.html", page(title, description, results, tables)
            )
            log.info("The report is %s.", page_file)
        else:
            log.info("`kh-jax report` on %s gives the curves and samples.", folder.location)

    args.resumable = True
    outcome = Scheduler(plan, data, folder, args.jobs, args.share).run(report)
    if outcome.signal:
        log.info("Stopped. Run the same command to go on.")
        return 130 if outcome.signal == signal.SIGINT else os.EX_TEMPFAIL
    if outcome.failed:
        reasons = "".join(f"\n{name}: {reason}" for name, reason in outcome.failed.items())
        rows = len(folder.due(manifest_of(plan)))
        raise UserError(
            f"{len(outcome.failed)} of {rows} rows failed. The same command retries them.{reasons}"
        )
    return 0
