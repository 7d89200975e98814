"""The arguments of commands that take gin configs."""

import argparse
from typing import TYPE_CHECKING, Any

from kh_jax.cli.importing import add_import_argument

if TYPE_CHECKING:
    from kh_jax.config.sections import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "configs",
        nargs="+",
        metavar="CONFIG",
        help="names such as models/add_fuse_key and sizes/bert_tiny, or gin files; later ones win",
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


def read_config(args: argparse.Namespace, flags: dict[str, Any] | None = None) -> "Config":
    """`flags` are bindings that the command's own flags give. Those that are None were not given."""
    from kh_jax.config.gin_files import load_config
    from kh_jax.config.hparams import hparams_bindings

    given = [f"{name} = {value!r}" for name, value in (flags or {}).items() if value is not None]
    text = ",".join(args.hparams)
    hparams = hparams_bindings(text, load_config(args.configs, args.gin)) if text else []
    return load_config(args.configs, [*args.gin, *hparams, *given])
