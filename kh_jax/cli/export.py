"""kh-jax export."""

import argparse
import dataclasses
import logging

from kh_jax import storage
from kh_jax.cli.decoding_flags import add_decoding_arguments, decoding_changes
from kh_jax.cli.importing import add_import_argument
from kh_jax.errors import UserError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run or an export")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--format", choices=("kh_jax", "transformers"), default="kh_jax", help="the library that will open it"
    )
    parser.add_argument("--keyphrases", metavar="tfidf|RUN", help="a keyphrase model for the export to carry")
    parser.add_argument("--average", type=int, metavar="N", help="take the mean of the last N checkpoints")
    parser.add_argument("--step", type=int, metavar="N", help="take this checkpoint, in place of the best")
    add_decoding_arguments(parser)
    add_import_argument(parser)


def run(args: argparse.Namespace) -> None:
    from kh_jax.export.for_transformers import write_for_transformers
    from kh_jax.export.native import write_export
    from kh_jax.inference.finders import finds_keyphrases
    from kh_jax.inference.saved_model import read_model
    from kh_jax.inference.settings import changed_settings

    portable = args.format == "transformers"
    if portable and args.keyphrases:
        raise UserError(
            "Only kh_jax runs a keyphrase model. Leave out --keyphrases, or --format transformers."
        )
    storage.check_new_folder(args.out)
    saved = read_model(args.run, args.average, args.imports, args.step)
    if args.keyphrases:
        carried = None if args.keyphrases == "tfidf" else read_model(args.keyphrases, imports=args.imports)
        if finds_keyphrases(saved) or (carried and not finds_keyphrases(carried)):
            raise UserError(
                "RUN must be a headline model, and --keyphrases a keyphrase model such as models/slot."
            )
        saved = dataclasses.replace(saved, keyphrase_model=carried)
    if changes := decoding_changes(args):
        # The stored scores were measured with the run's own settings.
        config = dataclasses.replace(saved.config, decoding=changed_settings(saved.config, changes))
        saved = dataclasses.replace(saved, config=config, history=saved.history | {"evaluations": []})
    (write_for_transformers if portable else write_export)(saved, args.out)
    log.info("Exported step %d to %s.", saved.history["step"], args.out)
