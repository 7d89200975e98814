"""`kh-jax export`: writes a model's weights, tokenizer and settings to a folder for inference."""

import argparse
import dataclasses
import logging

from kh_jax import storage
from kh_jax.cli.common_flags import add_checkpoint_arguments, add_import_argument
from kh_jax.cli.decoding_flags import add_decoding_arguments, decoding_changes
from kh_jax.errors import UserError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run or export to read the model from")
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder to write, which must be new")
    parser.add_argument(
        "--format",
        choices=("kh_jax", "transformers"),
        default="kh_jax",
        help="the library that will load the export (default: kh_jax)",
    )
    parser.add_argument(
        "--keyphrases",
        metavar="tfidf|RUN",
        help="a keyphrase model to store in the export, or tfidf to store none and use TF-IDF",
    )
    add_checkpoint_arguments(parser)
    add_decoding_arguments(parser)
    add_import_argument(parser)


def run(args: argparse.Namespace) -> None:
    from kh_jax.export.for_transformers import write_for_transformers
    from kh_jax.export.native import write_export
    from kh_jax.inference.finders import finds_keyphrases
    from kh_jax.inference.saved_model import read_model
    from kh_jax.inference.settings import override_decoding

    for_transformers = args.format == "transformers"
    if for_transformers and args.keyphrases:
        raise UserError(
            "Only kh_jax runs a keyphrase model. Leave out either --keyphrases or --format transformers."
        )
    storage.check_new_folder(args.out)
    saved = read_model(args.run, args.average, args.imports, args.step)
    if args.keyphrases:
        keyphrase_model = (
            None if args.keyphrases == "tfidf" else read_model(args.keyphrases, imports=args.imports)
        )
        if finds_keyphrases(saved) or (keyphrase_model and not finds_keyphrases(keyphrase_model)):
            raise UserError(
                "RUN must be a headline model, and --keyphrases a keyphrase model such as models/slot."
            )
        saved = dataclasses.replace(saved, keyphrase_model=keyphrase_model)
    if changes := decoding_changes(args):
        # Drop the stored scores, because they were measured with the old decoding settings.
        config = dataclasses.replace(saved.config, decoding=override_decoding(saved.config, changes))
        saved = dataclasses.replace(saved, config=config, history=saved.history | {"evaluations": []})
    (write_for_transformers if for_transformers else write_export)(saved, args.out)
    log.info("Exported step %d to %s.", saved.history["step"], args.out)
