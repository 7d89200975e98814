"""`kh-jax evaluate`: decodes a split with a headline or keyphrase model, and scores the output."""

import argparse
import dataclasses
import json
import logging
from typing import Any

from kh_jax import storage
from kh_jax.cli.common_flags import (
    add_checkpoint_arguments,
    add_data_arguments,
    add_import_argument,
    add_language_argument,
    add_unicode_argument,
    read_data,
)
from kh_jax.cli.decoding_flags import add_decoding_arguments, decoding_changes
from kh_jax.cli.printing import as_json
from kh_jax.data.trained_articles import read_training_hashes
from kh_jax.errors import UserError
from kh_jax.metrics.rouge import Variant
from kh_jax.reading.record import SPLITS
from kh_jax.reports.score_tables import headline_table, keyphrase_table
from kh_jax.storage.file_names import RUN_MANIFEST
from kh_jax.text.escaping import escape_controls

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN", help="the run or export to evaluate: a headline model or a keyphrase model"
    )
    add_data_arguments(parser)
    parser.add_argument(
        "--split",
        choices=SPLITS,
        help="the split to score (default: test, or validation if there is no test split)",
    )
    parser.add_argument(
        "--keyphrases",
        metavar="tfidf|gold|RUN",
        help="where keyphrases come from: TF-IDF, the corpus (gold), or a keyphrase model (default: the "
        "keyphrase model stored with the evaluated model, or else tfidf)",
    )
    parser.add_argument(
        "-k",
        type=int,
        metavar="N",
        help="how many outputs to generate per article (default: 3 headlines, or 5 keyphrases)",
    )
    parser.add_argument(
        "--examples",
        type=int,
        metavar="N",
        help="score only the first N articles (default: all, but at most 2,000 if `prepare` drew the "
        "split with its default size, 5%% of the data)",
    )
    parser.add_argument(
        "--limit-words",
        type=int,
        metavar="N",
        help="truncate to N words when computing the first headline's ROUGE",
    )
    parser.add_argument(
        "--limit-bytes",
        type=int,
        metavar="N",
        help="truncate to N bytes when computing the first headline's ROUGE",
    )
    add_unicode_argument(parser)
    parser.add_argument(
        "--predictions",
        metavar="FILE",
        help="also write the headlines to this file, in the format of `generate --json`",
    )
    add_checkpoint_arguments(parser)
    parser.add_argument(
        "--gin",
        action="append",
        default=[],
        metavar="BINDING",
        help="a gin import, or a binding of Evaluation.metrics, to add your own metrics; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    add_decoding_arguments(parser)
    add_import_argument(parser)
    add_language_argument(parser, from_model=True)


def run(args: argparse.Namespace) -> None:
    data = read_data(args)
    if any(value is not None and value < 1 for value in (args.examples, args.k)):
        raise UserError("--examples and -k must be at least 1.")
    if args.predictions:
        storage.check_output_file("--predictions", args.predictions)
    split = data.split([args.split] if args.split else ["test", "validation"], args.examples)

    from kh_jax.devices import hosts, process
    from kh_jax.evaluation.evaluator import evaluate_model
    from kh_jax.evaluation.held_out import without_training_articles
    from kh_jax.inference.finders import finds_keyphrases
    from kh_jax.inference.saved_model import read_model
    from kh_jax.training.run_folder import write_evaluation

    process.start()
    saved = read_model(args.run, args.average, args.imports, args.step).with_language(args.language)
    if args.gin:
        from kh_jax.config.gin_files import load_evaluation

        saved = dataclasses.replace(
            saved, config=dataclasses.replace(saved.config, evaluation=load_evaluation(args.gin))
        )
    split = without_training_articles(split, args.run, args.keyphrases)
    is_keyphrase_model = finds_keyphrases(saved)
    if is_keyphrase_model and (args.keyphrases or args.predictions or args.gin or decoding_changes(args)):
        raise UserError(
            "This run finds keyphrases, so --keyphrases, --predictions, --gin and decoding flags do not fit."
        )
    result = evaluate_model(
        saved,
        split,
        args.k or (5 if is_keyphrase_model else 3),
        keyphrases=args.keyphrases,
        variant=Variant(
            stem=True, limit_words=args.limit_words, limit_bytes=args.limit_bytes, unicode=args.unicode
        ),
        decoding_changes=decoding_changes(args),
        imports=args.imports,
    )
    if not hosts.is_first():
        return
    scores = {
        "corpus": data.name,
        "split": split.name,
        "averaged": args.average,
        # How many articles were left out as training data, or None if the model has no record of that data.
        "trained_on": len(split.left_out) if len(read_training_hashes(args.run)) else None,
        **result.scores,
    }
    if scores["keyphrases"] == "gold":
        scores["warning"] = (
            "These are the corpus's own keyphrases. Gold ones occur in the reference headline and leak the "
            "answer, so such scores overstate what new articles get."
        )
        log.warning(scores["warning"])
    if args.predictions:
        lines = (
            as_json(record.id, outcome) + "\n"
            for record, outcome in zip(split.records, result.outcomes, strict=True)
        )
        storage.write_output(args.predictions, "".join(lines).encode())
    print(json.dumps(scores) if args.json else escape_controls(_as_text(scores)))
    folder = storage.path(args.run)
    # So that stored scores are comparable, the run keeps only those with the default ROUGE tokenisation
    # (`--unicode`), articles and decoding settings.
    if (folder / RUN_MANIFEST).exists() and args.unicode and not args.examples and not decoding_changes(args):
        settings = {
            "mean-of": args.average,
            "step": args.step,
            "words": args.limit_words,
            "bytes": args.limit_bytes,
        }
        suffix = "".join(f"-{label}-{number}" for label, number in settings.items() if number)
        write_evaluation(folder, split.fingerprint, scores | {"details": result.details}, suffix)


def _as_text(scores: dict[str, Any]) -> str:
    title = "{articles} {split} articles of {corpus}; step {step}; keyphrases: {keyphrases}".format(**scores)
    if scores["trained_on"]:
        title += f"; {scores['trained_on']} more are left out, as it was trained on them"
    if "tfidf" in scores:
        return f"{title}\n{keyphrase_table({scores['keyphrases']: scores, 'tfidf': scores['tfidf']})}"
    # "limited" says whether --limit-words or --limit-bytes was given.
    table = headline_table(scores, "recall" if scores["limited"] else "f1")
    if "retrieval" not in scores:
        table += "\nThere is no retrieval test: it needs queries, which `prepare --keyphrases clicks` keeps."
    return f"{title}\n{table}"
