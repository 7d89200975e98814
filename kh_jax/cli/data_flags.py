"""The flags that name a corpus, a seqio Task, or both."""

import argparse

from kh_jax.data.dataset import Dataset
from kh_jax.errors import UserError


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="CORPUS", help="a corpus folder, written by `kh-jax prepare`")
    parser.add_argument(
        "--task", metavar="NAME", help="the name of your own seqio Task or Mixture; needs --task-module"
    )
    parser.add_argument(
        "--task-module",
        metavar="MODULE",
        help="the module or .py file that registers the seqio Task given by --task",
    )


def read_data(args: argparse.Namespace) -> Dataset:
    if bool(args.task) != bool(args.task_module):
        raise UserError("--task and --task-module go together: the Task's name, and the module that adds it.")
    if not args.data and not args.task:
        raise UserError("Give a corpus with --data. `kh-jax prepare FILE --out CORPUS` makes one.")
    return Dataset(args.data, args.task, args.task_module) if args.task else Dataset(args.data)
