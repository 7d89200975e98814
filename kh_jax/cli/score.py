"""`kh-jax score`: computes ROUGE between files in which line n belongs to article n."""

import argparse
import dataclasses
import json
import logging
import unicodedata
from typing import Any

from kh_jax.cli.common_flags import add_language_argument, add_unicode_argument
from kh_jax.cli.reading import add_encoding_argument
from kh_jax.errors import UserError
from kh_jax.reading.formats import read_text_lines
from kh_jax.text.detection import infer_language
from kh_jax.text.escaping import for_terminal
from kh_jax.text.words import spaced_words

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions",
        metavar="PREDICTIONS",
        help="a file with one predicted headline per line; - reads standard input",
    )
    parser.add_argument(
        "references",
        metavar="REFERENCE",
        nargs="+",
        help="a file with one reference per line; give several files for several references per article",
    )
    parser.add_argument(
        "--stem",
        action="store_true",
        help="stem words before matching, with Porter's stemmer for English or else the language's stemmer",
    )
    parser.add_argument(
        "--limit-words", type=int, metavar="N", help="truncate predictions and references to N words"
    )
    parser.add_argument(
        "--limit-bytes", type=int, metavar="N", help="truncate predictions and references to N bytes"
    )
    add_unicode_argument(parser)
    parser.add_argument(
        "--against",
        metavar="FILE",
        help="another system's predictions, to compare with in paired significance tests",
    )
    parser.add_argument("--json", action="store_true", help="print the scores as one JSON object")
    add_encoding_argument(parser)
    add_language_argument(parser, detected=True)


def run(args: argparse.Namespace) -> None:
    from kh_jax.metrics.rouge import MEASURES, METRICS, Variant, rouge
    from kh_jax.metrics.significance import compare

    variant = Variant(args.stem, args.limit_words, args.limit_bytes, args.unicode)
    files = {
        name: [unicodedata.normalize("NFC", line) for line in read_text_lines(name, args.encoding)]
        for name in (args.predictions, *args.references, args.against)
        if name
    }
    # The number of articles is given by the last line that has text in any file. Later lines are ignored.
    count = max((n for lines in files.values() for n, line in enumerate(lines, 1) if line.strip()), default=0)
    for name, lines in files.items():
        if len(lines) < count:
            longest = max(files, key=lambda other: len(files[other]))
            raise UserError(
                f"{name} has {len(lines)} lines, and {longest} has {count}. Line n of every file must "
                "belong to the same article."
            )
    predictions = files[args.predictions][:count]
    references = list(zip(*(files[name][:count] for name in args.references), strict=True))
    for number, group in enumerate(references, 1):
        if not "".join(group).strip():
            raise UserError(f"Line {number} has no reference. Add one, or remove that line from every file.")
    if blank := sum(not prediction.strip() for prediction in predictions):
        log.warning("%d of %d predictions are blank, and score 0.", blank, len(predictions))

    # The language is detected from the references alone, so that all systems are scored in the same way.
    texts = [text for group in references for text in group]
    if args.language:
        variant = dataclasses.replace(variant, language=args.language)
    elif args.unicode and not all(map(str.isascii, texts)):
        variant = dataclasses.replace(variant, language=infer_language(texts))
    scores = rouge(predictions, references, variant)
    result: dict[str, Any] = {
        **scores.means(),
        "variant": str(scores.variant),
        "lines": len(predictions),
        "mean_words": sum(len(spaced_words(prediction)) for prediction in predictions) / len(predictions),
    }
    if args.against:
        other = rouge(files[args.against][:count], references, variant)
        result["against"] = {
            metric: {
                measure: dataclasses.asdict(
                    compare(scores.each(metric, measure), other.each(metric, measure))
                )
                for measure in MEASURES
            }
            for metric in METRICS
        }
    if args.json:
        print(json.dumps(result))
        return

    print(" " * 6 + "".join(f"{measure:>11}" for measure in MEASURES))
    for metric in METRICS:
        print(metric + "".join(f"{result[metric][measure]:11.2f}" for measure in MEASURES))
    print("{lines} lines, {mean_words:.1f} words a prediction. {variant}.".format(**result))
    if args.against:
        print(f"\nMinus {for_terminal(args.against)}, with the 95% bootstrap interval and the paired t-test:")
        row = "{} {:<9} {difference:+7.2f}  [{low:+.2f}, {high:+.2f}]  p = {p_value:.2g}"
        for metric, measures in result["against"].items():
            for measure, comparison in measures.items():
                print(row.format(metric, measure, **comparison))
