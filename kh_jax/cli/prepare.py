"""`kh-jax prepare`: builds a corpus, and reports how many rows were kept, merged and dropped."""

import argparse
import json
import shlex
from typing import Any

from kh_jax.cli.common_flags import add_language_argument
from kh_jax.cli.reading import add_reading_arguments, read_options
from kh_jax.corpus.clicks import DROP_REASONS, Mining
from kh_jax.corpus.dates import DATE_ORDERS
from kh_jax.corpus.filters import FILTERS
from kh_jax.corpus.prepare import KEYPHRASE_CHOICES, MAX_BAD_SHARE, prepare
from kh_jax.corpus.split_spools import SPLIT_BY_CHOICES
from kh_jax.text.escaping import escape_controls
from kh_jax.text.languages import language_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "files",
        nargs="+",
        metavar="FILE",
        help="the input: files, folders, glob patterns, tfds:NAME, or - for standard input",
    )
    add(
        "--out",
        required=True,
        metavar="CORPUS",
        help="the corpus folder to write, which must be new; local, on gs:// or on s3://",
    )
    for split in ("validation", "test"):
        add(
            f"--{split}",
            action="append",
            metavar="FILE",
            help=f"take the {split} split from this file; may be repeated",
        )
        add(
            f"--{split}-size",
            type=int,
            metavar="N",
            help=f"hold out N of the input's articles as the {split} split (default: 5%%)",
        )
    add(
        "--split-by",
        choices=SPLIT_BY_CHOICES,
        default="hash",
        help="hold out articles by a hash of their text (the default), or hold out the latest by date",
    )
    add(
        "--date-order",
        choices=DATE_ORDERS,
        type=str.upper,
        help="the order of day, month and year in dates such as 03/04/2021, if no row settles it",
    )
    add(
        "--allow-near-duplicates",
        action="store_true",
        help="allow near-duplicate articles in different splits, to reproduce a published benchmark",
    )
    add(
        "--keyphrases",
        choices=KEYPHRASE_CHOICES,
        default="auto",
        help="where the training keyphrases come from; auto (the default) takes a keyphrase column, or "
        "else the queries of a click log (rows of a search query and the clicked article), or else phrases "
        "of the headline",
    )
    add(
        "--filter",
        choices=FILTERS,
        help="drop rows by a published benchmark's rules on length and content (default: for a click log, "
        "keyaware, the rules of Liu et al., 2020; otherwise none)",
    )
    add(
        "--extracts",
        action="store_true",
        help="also store seven extractive summaries of each article, for coarse-to-fine models",
    )
    add(
        "--weight-column",
        metavar="NAME",
        help="the column that holds each row's weight in the loss; a weight of 0 drops the row",
    )
    add(
        "--rejected-column",
        metavar="NAME",
        help="the column that holds a worse headline, for objectives/preference",
    )
    add(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="also store this input column in the corpus; may be repeated",
    )
    add(
        "--unlabelled",
        action="store_true",
        help="keep articles that have no headline, for objectives/denoising",
    )
    add(
        "--max-bad-share",
        type=float,
        default=MAX_BAD_SHARE,
        metavar="SHARE",
        help="fail if more than this fraction of a split's rows are unusable; five such rows are always "
        "allowed (default: %(default)s)",
    )
    add(
        "--memory-mb",
        type=int,
        default=Mining.memory_mb,
        metavar="MB",
        help="the memory limit, in megabytes, for mining a click log (default: %(default)s)",
    )
    add(
        "--beam",
        nargs="?",
        const=[],
        type=shlex.split,
        metavar="OPTIONS",
        help="run on Apache Beam, with optional pipeline options, as in --beam='--runner=DataflowRunner ...'",
    )
    add("--json", action="store_true", help="print the corpus's manifest as JSON, instead of the summary")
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
    print(json.dumps(corpus.manifest) if args.json else _summary(corpus.location, corpus.manifest))


def _summary(location: str, manifest: dict[str, Any]) -> str:
    """Returns the row counts at each stage, from rows read to records kept, and the corpus's statistics."""
    remaining = manifest["rows"]
    lines = [f"{remaining:>11,}  rows read"]
    removed = {"joined to another row of the same article": manifest["merged"]} if manifest["merged"] else {}
    for reason in sorted(
        manifest["dropped"], key=lambda r: DROP_REASONS.index(r) if r in DROP_REASONS else len(DROP_REASONS)
    ):
        removed[f"dropped: {reason}"] = manifest["dropped"][reason]
    for label, count in removed.items():
        remaining -= count
        lines.append(f"{-count:>11,}  {label} ({remaining:,} left)")
    splits = ", ".join(f"{count:,} {split}" for split, count in manifest["splits"].items())
    lines.append(f"{remaining:>11,}  kept in {location}: {splits}")
    lines += [f"{count:>11,}  changed: {change}" for change, count in manifest["changed"].items()]
    statistics = manifest["statistics"]
    source = manifest["keyphrase_source"]
    leak = " They would leak the answer, so evaluation uses predicted ones." if source == "headline" else ""
    lines += [
        f"Articles average {statistics['article_words']:.0f} words and headlines "
        f"{statistics['headline_words']:.1f}, of which {statistics['first_sentence_overlap']:.1f} are in "
        "the first sentence.",
        f"Language: {language_name(manifest['language'])}.",
        f"Source of keyphrases: {source}.{leak}",
    ]
    return escape_controls("\n".join(lines))
