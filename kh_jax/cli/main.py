"""The entry point of `kh-jax`. It runs the chosen command, and turns errors into exit statuses."""

import argparse
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from kh_jax.devices import signals
from kh_jax.errors import MAX_TRANSIENT_ERRORS, UNAVAILABLE, UserError, exit_status_of
from kh_jax.text.escaping import TerminalFormatter, escape_controls
from kh_jax.version import __version__

# Each command is a module of this package with `add_arguments(parser)` and `run(args)`. Only the chosen
# module is imported, so that `--help` is fast.
COMMANDS = {
    "demo": "Train a small model on real news, then write headlines for unseen articles",
    "fit": "Prepare your own files, train a model on them and export it, in one command",
    "show": "Print the records that are read from a file or a corpus, as JSON Lines",
    "prepare": "Build a corpus, with training, validation and test splits, from your files",
    "cache": "Tokenise a corpus into the token cache, ahead of training",
    "train": "Train a model, or resume a run",
    "generate": "Write several headlines per article",
    "check": "Score your own headlines with a model, and check them against their articles",
    "pairs": "Build preference pairs from sampled headlines that pass and fail the entailment check",
    "keyphrases": "Find each article's keyphrases",
    "summarize": "Print seven extractive summaries of each article, one for each method",
    "evaluate": "Generate headlines or keyphrases for a split of a corpus, and score them",
    "score": "Compute ROUGE between files of predictions and references, with one headline a line",
    "rate": "Make blind sheets for human raters, and score the completed sheets",
    "export": "Export a run's model to a folder that holds only what inference needs",
    "schedule": "Print or plot a config's learning rate schedule",
    "sweep": "Train and score every run of an ablation or a hyperparameter search",
    "status": "Show the progress of a run or a sweep",
    "report": "Write an HTML report on a run, several runs or a sweep",
    "benchmark": "Measure training throughput on this device",
    "plan": "Estimate a config's memory, time and cost on given hardware, without needing that hardware",
    "launch": "Start a job locally, or on Slurm, Cloud TPU or GKE",
}


def _int_from_env(variable: str) -> int:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else 0


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default the process's arguments, and returns its exit status."""
    if argv is None:
        # Imports and JAX tracing create millions of long-lived objects. At its default threshold, the garbage
        # collector scans them so often that it takes a sixth of the time to the first step.
        gc.set_threshold(20_000)
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="kh-jax", description="News headline generators in JAX.")
    parser.add_argument("--version", action="version", version=f"kh_jax {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary + ".")
        if arguments[:1] == [name]:
            module = importlib.import_module(f"kh_jax.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    args = parser.parse_args(arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # JSON is UTF-8 in any locale.
    log = logging.getLogger("kh_jax")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(TerminalFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    # The GKE launcher sets these. A JobSet would restart a job for ever after transient errors and evictions,
    # so the job enforces its own limit on restarts of all kinds.
    restarts, max_restarts = (_int_from_env(name) for name in ("KH_JAX_RESTARTS", "KH_JAX_MAX_RESTARTS"))
    try:
        if restarts > max_restarts > 0:
            raise UserError(
                f"The job has been restarted {restarts} times, and gives up. Launch it again to resume."
            )
        if "imports" in args:
            from kh_jax.models.custom_code import import_user_modules

            args.imports = import_user_modules(args.imports)
        with signals.raise_on_sigterm():
            status = args.run_command(args) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader closed the pipe, as `head` does. Redirect stdout, or Python's flush at exit would fail
        # too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (error_status := exit_status_of(error)) is None:
            raise
        kind = "transient error, so try again" if error_status == UNAVAILABLE else "error"
        print(escape_controls(f"kh-jax: {kind}: {str(error) or repr(error)}"), file=sys.stderr)
        # The JobSet's `maxRestarts` counts only crashes. After many restarts, a transient error exits as a
        # crash, so that a lasting outage ends the job.
        return 1 if error_status == UNAVAILABLE and restarts >= MAX_TRANSIENT_ERRORS else error_status
    except signals.Terminated:
        print("kh-jax: terminated.", file=sys.stderr)
        # EX_TEMPFAIL asks the launcher to restart the command. A command that can continue where it stopped
        # sets `args.resumable`.
        return os.EX_TEMPFAIL if getattr(args, "resumable", False) else 143
    except KeyboardInterrupt:
        print("kh-jax: interrupted.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
        log.propagate = True
