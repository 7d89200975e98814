"""`kh-jax demo`: trains a small model on real news, and shows its headlines and scores."""

import argparse
import os
import shlex
import shutil
import sys
import textwrap

from kh_jax.cli.printing import as_text
from kh_jax.reports.score_tables import headline_table
from kh_jax.text.escaping import for_terminal

_ARTICLES_SHOWN = 5
_NEXT_STEPS = """\
Try it on an article of your own:
  {kh} generate {run} article.txt

Train on your own articles, from a CSV or JSON Lines file with a headline and an article in each row:
  {kh} fit news.csv --out model
  {kh} generate model new.csv -k 3"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        default="demo",
        metavar="DIR",
        help="the folder for the demo's files; the run is written to DIR/run (default: demo)",
    )


def run(args: argparse.Namespace) -> None:
    from kh_jax.workflows.demo import run_demo
    from kh_jax.workflows.demo_news import CREDIT

    demo = run_demo(args.out)
    for record, outcome in list(zip(demo.records, demo.evaluation.outcomes, strict=True))[:_ARTICLES_SHOWN]:
        print(
            "\n" + textwrap.fill(textwrap.shorten(for_terminal(record.article), 290, placeholder=" ..."), 100)
        )
        print(as_text(f"Published as: {record.headline}", outcome))
    print(f"\nScores on {len(demo.records)} unseen articles, with predicted keyphrases")
    print(headline_table(demo.evaluation.scores), end="\n\n")
    kh = "kh-jax" if shutil.which("kh-jax") else shlex.join([sys.executable, "-m", "kh_jax"])
    print(_NEXT_STEPS.format(kh=kh, run=shlex.quote(os.path.join(args.out, "run"))), end="\n\n")
    print(textwrap.fill(CREDIT, 100))
