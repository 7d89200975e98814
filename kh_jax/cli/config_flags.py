"""The arguments of commands that take gin configs."""

import argparse
import logging
from typing import TYPE_CHECKING, Any

from kh_jax.cli.model_flags import add_import_argument

if TYPE_CHECKING:
    from kh_jax.config.sections import Config

log = logging.getLogger(__name__)


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "configs",
        nargs="+",
        metavar="CONFIG",
        help="shipped configs such as models/add_fuse_key and sizes/bert_tiny, gin files, or a "
        "Tensor2Tensor training folder; later ones override earlier ones",
    )
    parser.add_argument(
        "--gin",
        action="append",
        default=[],
        metavar="BINDING",
        help="a gin binding that overrides the configs, such as 'Training.batch_size=16'; may be repeated",
    )
    parser.add_argument(
        "--hparams",
        action="append",
        default=[],
        metavar="NAME=VALUE,...",
        help="override settings by their Tensor2Tensor hparams names; may be repeated",
    )
    add_import_argument(parser)


def add_teacher_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--teacher", metavar="RUN", help="the run or export to distil from, with objectives/distillation"
    )


def read_teacher(args: argparse.Namespace, config: "Config") -> "Config | None":
    """Returns the config of `--teacher`, if given, for commands that need its size but not its weights."""
    from kh_jax.inference.saved_model import read_settings
    from kh_jax.training.teacher import check_frozen_models, needs_teacher

    if args.teacher:
        # Only the teacher is checked here, so "any" stands in for the path of `--init-from`.
        check_frozen_models(config, "any", args.teacher)
        return read_settings(args.teacher, args.imports)[0]
    if needs_teacher(config):
        log.info("With no --teacher, the teacher is taken to be of the model's own size.")
    return None


def read_config(args: argparse.Namespace, flags: dict[str, Any] | None = None) -> "Config":
    """Loads the config from the gin files, then `--gin`, then `--hparams`, then `flags`.

    `flags` maps gin names to the values of the command's other flags, such as `--steps`. A value of None
    means that the flag was not given.
    """
    from kh_jax.config.gin_files import load_config
    from kh_jax.config.hparams import hparams_bindings

    flag_bindings = [f"{name} = {value!r}" for name, value in (flags or {}).items() if value is not None]
    hparams_text = ",".join(args.hparams)
    hparams = hparams_bindings(hparams_text, load_config(args.configs, args.gin)) if hparams_text else []
    return load_config(args.configs, [*args.gin, *hparams, *flag_bindings])
