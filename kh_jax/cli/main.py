"""Finds the command, runs it, and turns a user's mistake into one message."""

import argparse
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from kh_jax.devices import signals
from kh_jax.errors import MOST_FAULTS, UNAVAILABLE, UserError, status_of
from kh_jax.text.escaping import TerminalFormatter, without_controls
from kh_jax.version import __version__

# Each is a module of this package with `add_arguments(parser)` and `run(args)`. Only the chosen one is
# imported, so that help comes at once.
COMMANDS = {
    "demo": "Train on real news, then write headlines for unseen articles",
    "fit": "Train a model on your own file in one command",
    "show": "Print records as they are understood",
    "prepare": "Build a corpus from your files",
    "cache": "Tokenise a corpus ahead of training",
    "train": "Train a model, or resume a run",
    "generate": "Write several headlines per article",
    "check": "Score and check headlines of your own",
    "pairs": "Write preference pairs from a model's own checked samples",
    "keyphrases": "Find each article's keyphrases",
    "summarize": "Print each article's seven extracts",
    "evaluate": "Decode a split and score it",
    "score": "ROUGE of line-aligned files",
    "rate": "Make blind rating sheets, and score filled ones",
    "export": "Write a small folder for inference",
    "schedule": "Print or plot a config's learning rates",
    "sweep": "Train and score every run of an ablation",
    "status": "Show how far a run or a sweep has come",
    "report": "Write one HTML page for a run or a sweep",
    "benchmark": "Measure training throughput on this device",
    "plan": "Check whether a configuration fits some hardware",
    "launch": "Start a job locally, or on Slurm, Cloud TPU or GKE",
}


def _count(variable: str) -> int:
    return int(text) if (text := os.environ.get(variable, "")).isdecimal() else 0


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        # Imports and tracing make millions of lasting objects, which Python would search for cycles again
        # and again. That is a sixth of the time to a first step.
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
    # Under a JobSet, which would restart a job for ever after passing faults and evictions.
    restarts, most_restarts = (_count(name) for name in ("KH_JAX_RESTARTS", "KH_JAX_MOST_RESTARTS"))
    try:
        if restarts > most_restarts > 0:
            raise UserError(
                f"The job has been restarted {restarts} times, and gives up. Launch it again to resume."
            )
        if "imports" in args:
            from kh_jax.models.custom_code import import_named

            args.imports = import_named(args.imports)
        with signals.unwinding():
            status = args.run_command(args) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (failure := status_of(error)) is None:
            raise
        kind = "a passing fault, so try again" if failure == UNAVAILABLE else "error"
        print(without_controls(f"kh-jax: {kind}: {str(error) or repr(error)}"), file=sys.stderr)
        return 1 if failure == UNAVAILABLE and restarts >= MOST_FAULTS else failure
    except signals.Terminated:
        print("kh-jax: terminated.", file=sys.stderr)
        # A command that goes on where it stopped asks a launcher to start it again.
        return os.EX_TEMPFAIL if getattr(args, "goes_on", False) else 143
    except KeyboardInterrupt:
        print("kh-jax: interrupted.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)
        log.propagate = True
