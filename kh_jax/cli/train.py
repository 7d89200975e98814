"""kh-jax train."""

import argparse
import os
from typing import TYPE_CHECKING

from kh_jax import storage
from kh_jax.cli.configuring import add_config_arguments, add_teacher_argument, read_config
from kh_jax.cli.data_flags import add_data_arguments, read_data
from kh_jax.errors import UserError

if TYPE_CHECKING:
    from kh_jax.config.sections import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_data_arguments(parser)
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
    parser.add_argument("--seed", type=int, metavar="N", help="sets Training.seed")
    parser.add_argument("--profile", type=int, metavar="STEP", help="trace three steps from this one on")
    parser.add_argument(
        "--init-from",
        metavar="RUN",
        help="start from this run's or export's weights, with a new optimiser; or go on from a Tensor2Tensor "
        "folder, with its optimiser and step",
    )
    add_teacher_argument(parser)
    parser.add_argument("--wandb", metavar="PROJECT", help="log to this Weights & Biases project too")


def config_of(args: argparse.Namespace) -> "Config":
    if args.minutes is not None and not args.minutes > 0:
        raise UserError("--minutes must be above 0.")
    return read_config(
        args, {"Training.steps": args.steps, "Training.seed": args.seed, "Training.wandb_project": args.wandb}
    )


def run(args: argparse.Namespace) -> int:
    data, config = read_data(args), config_of(args)
    storage.check_local_folder(args.out)

    from kh_jax.training.loop import Ending
    from kh_jax.workflows.training import train_on

    ending = train_on(
        config,
        args.out,
        data,
        init_from=args.init_from,
        teacher=args.teacher,
        imports=args.imports,
        minutes=args.minutes,
        profile=args.profile,
    )
    # The launchers take EX_TEMPFAIL to mean "start me again".
    return {Ending.TERMINATED: os.EX_TEMPFAIL, Ending.INTERRUPTED: 130}.get(ending, 0)
