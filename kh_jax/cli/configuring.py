"""The arguments of commands that take gin configs."""

import argparse
import logging
from typing import TYPE_CHECKING, Any

from kh_jax.cli.importing import add_import_argument

if TYPE_CHECKING:
    from kh_jax.config.sections import Config

log = logging.getLogger(__name__)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "configs",
        nargs="+",
        metavar="CONFIG",
        help="names such as models/add_fuse_key and sizes/bert_tiny, gin files, or a Tensor2Tensor training "
        "folder; later ones win",
    )
    parser.add_argument(
        "--gin",
        action="append",
        default=[],
        metavar="BINDING",
        help="one more binding, such as 'Training.batch_size=16'; may be repeated",
    )
    parser.add_argument(
        "--hparams",
        action="append",
        default=[],
        metavar="NAME=VALUE,...",
        help="settings by Tensor2Tensor's names; may be repeated",
    )
    add_import_argument(parser)


def add_teacher_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--teacher", metavar="RUN", help="a run or export, for objectives/distillation")


def read_teacher(args: argparse.Namespace, config: "Config") -> "Config | None":
    """The teacher's config, for the commands that need only its size."""
    from kh_jax.inference.saved_model import read_settings
    from kh_jax.training.teacher import check_frozen_models, needs_teacher

    if args.teacher:
        check_frozen_models(config, "any", args.teacher)
        return read_settings(args.teacher, args.imports)[0]
    if needs_teacher(config):
        log.info("With no --teacher, the teacher is taken to be of the model's own size.")
    return None


def read_config(args: argparse.Namespace, flags: dict[str, Any] | None = None) -> "Config":
    """`flags` are bindings that the command's own flags give. Those that are None were not given."""
    from kh_jax.config.gin_files import load_config
    from kh_jax.config.hparams import hparams_bindings

    given = [f"{name} = {value!r}" for name, value in (flags or {}).items() if value is not None]
    text = ",".join(args.hparams)
    hparams = hparams_bindings(text, load_config(args.configs, args.gin)) if text else []
    return load_config(args.configs, [*args.gin, *hparams, *given])
