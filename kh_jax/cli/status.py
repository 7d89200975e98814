"""`kh-jax status`: shows the progress of a run or a sweep."""

import argparse
import dataclasses
import json
from typing import TYPE_CHECKING

from kh_jax import storage
from kh_jax.errors import UserError
from kh_jax.text.escaping import for_terminal

if TYPE_CHECKING:
    from kh_jax.reports.status import RunStatus, SweepStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN|DIR", help="the folder of a run or a sweep")
    parser.add_argument("--json", action="store_true", help="print the status as JSON")


def run(args: argparse.Namespace) -> None:
    from kh_jax.reports.status import has_started, run_status, sweep_status
    from kh_jax.sweeps.folder import MANIFEST, SweepFolder

    status: RunStatus | SweepStatus
    if MANIFEST in storage.names_in(args.folder):
        status = sweep_status(SweepFolder(args.folder))
        lines = _sweep_lines(status)
    elif has_started(args.folder):
        status = run_status(args.folder)
        lines = [
            for_terminal(status.state),
            *(f"  {name:<12}{text}" for name, text in _fields(status).items()),
        ]
    else:
        raise UserError(
            f"There is no run or sweep at {storage.path(args.folder)}. If its job is still queued, try again "
            "once it has started."
        )
    print(json.dumps(dataclasses.asdict(status)) if args.json else "\n".join(lines))


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min" if seconds >= 60 else f"{seconds:.0f} s"


def _fields(run: "RunStatus") -> dict[str, str]:
    """Returns the label and text of each figure that is known for the run."""
    fields = {}
    if run.steps is not None:
        fields["Step"] = f"{run.step:,} of {run.steps:,}"
    if run.loss is not None:
        fields["Loss"] = f"{run.loss:.3f}"
    if run.best_score is not None:
        fields["Best"] = (
            f"{for_terminal(run.best_metric or '')} {run.best_score:.3f} at step {run.best_step:,}"
        )
    if run.examples_per_second is not None:
        fields["Throughput"] = (
            f"{run.examples_per_second:,.1f} examples/s, {run.tokens_per_second:,.0f} tokens/s"
        )
    if run.mfu is not None:
        fields["MFU"] = f"{run.mfu:.1%}"
    if run.seconds_left:
        fields["Time left"] = _duration(run.seconds_left)
    if run.restarts is not None:
        fields["Restarts"] = str(run.restarts)
    if run.goodput is not None:
        fields["Goodput"] = (
            f"{run.goodput:.0%} of {_duration(run.job_seconds)} went into steps that were kept"
        )
    if run.error:
        fields["Error"] = for_terminal(run.error)
    return fields


def _sweep_lines(sweep: "SweepStatus") -> list[str]:
    """Returns a summary and a table of the sweep's rows. A row is one run, scored in one way."""
    columns = ("Step", "Loss", "Best", "Time left", "Restarts", "Error")
    table = [["Row", "State", *columns]]
    table += [
        [for_terminal(name), for_terminal(row.state), *(_fields(row).get(column, "") for column in columns)]
        for name, row in sweep.rows.items()
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    finished = sum(row.state == "finished" for row in sweep.rows.values())
    summary = f"{sweep.state}: {finished} of {len(sweep.rows)} rows are finished."
    if finished < len(sweep.rows):
        summary += f" Training time left: {_duration(sweep.seconds_left)}."
    return [summary, *("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)]
