"""kh-jax train."""

import argparse
import os

from kh_jax.cli.configuring import add_config_arguments, read_config
from kh_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--data", metavar="CORPUS", help="a folder that `prepare` wrote")
    parser.add_argument(
        "--out", required=True, metavar="RUN", help="the run's folder; a run there is resumed"
    )
    parser.add_argument("--steps", type=int, metavar="N", help="the run's length, which shapes its schedule")
    parser.add_argument(
        "--minutes",
        type=float,
        metavar="M",
        help="save and stop after this long; the schedule stays as it is",
    )
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument("--profile", type=int, metavar="STEP", help="trace three steps from this one on")
    parser.add_argument("--task", metavar="NAME", help="a seqio Task or Mixture of your own")
    parser.add_argument("--task-module", metavar="MODULE", help="the module or .py file that registers it")


def run(args: argparse.Namespace) -> int:
    if bool(args.task) != bool(args.task_module):
        raise UserError("--task and --task-module go together: the Task's name, and the module that adds it.")
    if not args.data and not args.task:
        raise UserError("Give a corpus with --data. `kh-jax prepare FILE --out CORPUS` makes one.")
    if args.minutes is not None and not args.minutes > 0:
        raise UserError("--minutes must be above 0.")
    config = read_config(args, {"Training.steps": args.steps, "Training.seed": args.seed})

    from kh_jax.training.loop import Ending
    from kh_jax.training.train import train

    task = {"task": args.task, "task_module": args.task_module} if args.task else {}
    ending = train(config, args.out, args.data, minutes=args.minutes, profile=args.profile, **task)
    # The launchers take EX_TEMPFAIL to mean "start me again".
    return {Ending.TERMINATED: os.EX_TEMPFAIL, Ending.INTERRUPTED: 130}.get(ending, 0)
