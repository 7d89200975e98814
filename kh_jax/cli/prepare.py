"""`kh-jax prepare`: builds a corpus, and says what became of every row."""

import argparse
import json
import shlex
from typing import Any

from kh_jax.cli.language_flag import add_language_argument
from kh_jax.cli.reading import add_reading_arguments, read_options
from kh_jax.corpus.clicks import FUNNEL, Mining
from kh_jax.corpus.dates import DATE_ORDERS
from kh_jax.corpus.filters import FILTERS
from kh_jax.corpus.prepare import KEYPHRASE_CHOICES, MAX_BAD_SHARE, prepare
from kh_jax.corpus.splitting import SPLIT_BY_CHOICES
from kh_jax.text.escaping import without_controls
from kh_jax.text.languages import language_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="files, folders, patterns, tfds:NAME, or - for stdin")
    add("--out", required=True, metavar="CORPUS", help="a new folder, local, on gs:// or on s3://")
    for split in ("validation", "test"):
        add(f"--{split}", action="append", metavar="FILE", help=f"the {split} split's own file")
        add(f"--{split}-size", type=int, metavar="N", help=f"draw N {split} articles from FILE..., not 5%%")
    add("--split-by", choices=SPLIT_BY_CHOICES, default="hash", help="date: hold out the latest articles")
    add("--date-order", choices=DATE_ORDERS, type=str.upper, help="how to read 03/04/2021 if no row shows")
    add(
        "--allow-near-duplicates",
        action="store_true",
        help="let them fall in different splits, as a published benchmark does",
    )
    add(
        "--keyphrases",
        choices=KEYPHRASE_CHOICES,
        default="auto",
        help="auto: column, else clicks, else headline",
    )
    add("--filter", choices=FILTERS, help="a paper's rules (default: keyaware for a click log, else none)")
    add("--extracts", action="store_true", help="store each article's seven extracts")
    add("--weight-column", metavar="NAME", help="each row's weight in the loss; 0 leaves the row out")
    add("--rejected-column", metavar="NAME", help="a worse headline, for objectives/preference")
    add(
        "--keep", action="append", default=[], metavar="COLUMN", help="store this column too; may be repeated"
    )
    add("--unlabelled", action="store_true", help="keep articles with no headline, for objectives/denoising")
    add(
        "--max-bad-share",
        type=float,
        default=MAX_BAD_SHARE,
        metavar="SHARE",
        help="stop above this share of bad rows (default: %(default)s)",
    )
    add(
        "--memory-mb",
        type=int,
        default=Mining.memory_mb,
        metavar="MB",
        help="cap for mining a click log (default: %(default)s)",
    )
    add(
        "--beam",
        nargs="?",
        const=[],
        type=shlex.split,
        metavar="OPTIONS",
        help="run on Apache Beam, as in --beam='--runner=DataflowRunner ...'",
    )
    add("--json", action="store_true", help="print the corpus's manifest")
    add_reading_arguments(parser)
    add_language_argument(parser, detected=True)


def run(args: argparse.Namespace) -> None:
    corpus = prepare(
        args.files,
        args.out,
        validation=args.validation,
        test=args.test,
        validation_size=args.validation_size,
        test_size=args.test_size,
        split_by=args.split_by,
        date_order=args.date_order,
        allow_near_duplicates=args.allow_near_duplicates,
        keyphrases=args.keyphrases,
        filter=args.filter,
        extracts=args.extracts,
        options=read_options(args),
        mining=Mining(memory_mb=args.memory_mb),
        max_bad_share=args.max_bad_share,
        beam=args.beam,
        language=args.language,
        weight_column=args.weight_column,
        rejected_column=args.rejected_column,
        keep=args.keep,
        unlabelled=args.unlabelled,
    )
    print(json.dumps(corpus.manifest) if args.json else report(corpus.location, corpus.manifest))


def report(location: str, manifest: dict[str, Any]) -> str:
    """A funnel from the rows read to the records kept."""
    left = manifest["rows"]
    lines = [f"{left:>11,}  rows read"]
    steps = {"joined to another row of the same article": manifest["merged"]} if manifest["merged"] else {}
    for reason in sorted(manifest["dropped"], key=lambda r: FUNNEL.index(r) if r in FUNNEL else len(FUNNEL)):
        steps[f"dropped: {reason}"] = manifest["dropped"][reason]
    for step, count in steps.items():
        left -= count
        lines.append(f"{-count:>11,}  {step} ({left:,} left)")
    splits = ", ".join(f"{count:,} {split}" for split, count in manifest["splits"].items())
    lines.append(f"{left:>11,}  kept in {location}: {splits}")
    lines += [f"{count:>11,}  changed: {change}" for change, count in manifest["changed"].items()]
    figures = manifest["statistics"]
    lines.append(
        f"Articles average {figures['article_words']:.0f} words and headlines "
        f"{figures['headline_words']:.1f}, of which {figures['first_sentence_overlap']:.1f} are in "
        "the first sentence."
    )
    lines.append(f"Language: {language_name(manifest['language'])}.")
    leak = (
        " They leak the answer, so evaluation predicts its own."
        if manifest["keyphrase_source"] == "headline"
        else ""
    )
    lines.append(f"Keyphrases: {manifest['keyphrase_source']}.{leak}")
    return without_controls("\n".join(lines))
