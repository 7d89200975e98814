"""`kh-jax train`: trains a model, or resumes a run."""

import argparse
import os
from typing import TYPE_CHECKING

from kh_jax import storage
from kh_jax.cli.common_flags import (
    add_config_arguments,
    add_data_arguments,
    add_teacher_argument,
    read_config,
    read_data,
)
from kh_jax.errors import UserError

if TYPE_CHECKING:
    from kh_jax.config.sections import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_data_arguments(parser)
    parser.add_argument(
        "--out",
        required=True,
        metavar="RUN",
        help="the run's folder; if it already holds a run, that run is resumed",
    )
    parser.add_argument(
        "--steps",
        type=int,
        metavar="N",
        help="the total number of training steps, on which the learning rate schedule may depend",
    )
    parser.add_argument(
        "--minutes",
        type=float,
        metavar="M",
        help="save a checkpoint and stop after this many minutes; the schedule is not shortened",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed; sets Training.seed")
    parser.add_argument(
        "--profile",
        type=int,
        metavar="STEP",
        help="write a profiler trace of three steps, starting at this step",
    )
    parser.add_argument(
        "--init-from",
        metavar="RUN",
        help="warm-start from the weights of this run or export, with a new optimiser state; or continue "
        "from a Tensor2Tensor folder, with its optimiser state and step",
    )
    add_teacher_argument(parser)
    parser.add_argument("--wandb", metavar="PROJECT", help="also log to this Weights & Biases project")


def read_train_config(args: argparse.Namespace) -> "Config":
    if args.minutes is not None and not args.minutes > 0:
        raise UserError("--minutes must be above 0.")
    return read_config(
        args, {"Training.steps": args.steps, "Training.seed": args.seed, "Training.wandb_project": args.wandb}
    )


def run(args: argparse.Namespace) -> int:
    data, config = read_data(args), read_train_config(args)
    storage.check_local_folder(args.out)

    from kh_jax.training.loop import StopReason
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
    # The launchers restart a job that exits with EX_TEMPFAIL.
    return {StopReason.TERMINATED: os.EX_TEMPFAIL, StopReason.INTERRUPTED: 130}.get(ending, 0)
