"""Flags that several commands share: gin configs, the data, a saved model's checkpoint, and the language."""

import argparse
import logging
from typing import TYPE_CHECKING, Any

from kh_jax.data.dataset import Dataset
from kh_jax.errors import UserError
from kh_jax.text.languages import ENGLISH, language_code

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
        # "any" is a placeholder for `--init-from`, so that only the teacher is checked.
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


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--average", type=int, metavar="N", help="average the weights of the last N checkpoints"
    )
    parser.add_argument(
        "--step",
        type=int,
        metavar="N",
        help="use the checkpoint of this step, instead of the best checkpoint",
    )


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    """`main` imports the named modules before the command runs."""
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import your own module or .py file, whose code a saved model may then use; may be repeated",
    )


def add_language_argument(
    parser: argparse.ArgumentParser, from_model: bool = False, *, detected: bool = False
) -> None:
    """Adds `--language`, which defaults to English.

    Set `from_model` if the command can take the language from its model, and `detected` if it can detect the
    language from the text. With either, the default is None, and the help says where the language comes from.
    """
    defaults = [name for name, applies in (("the model's", from_model), ("detected", detected)) if applies]
    parser.add_argument(
        "--language",
        type=_parse_language,
        default=None if defaults else ENGLISH,
        metavar="CODE",
        help="the language code of the text, such as fr, or mul for mixed languages "
        f"(default: {', or '.join(defaults) or 'en'})",
    )


def add_unicode_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unicode",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="keep letters of every script when tokenising for ROUGE (the default); --no-unicode tokenises "
        "English as the Perl ROUGE script does, keeping only a to z and digits",
    )


def _parse_language(name: str) -> str:
    try:
        return language_code(name)
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
