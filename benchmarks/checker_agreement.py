"""How well the checker agrees with labels of faithfulness, beside word overlap.

    python benchmarks/checker_agreement.py LABELS.jsonl.gz --part tuning
    python benchmarks/checker_agreement.py LABELS.jsonl.gz --part test --checker NAME

Each row has an `article`, a `headline`, and `faithful`, which is true or false. Rows whose `split` is "test"
are the test part, and the others the tuning part. A file with no `split` is halved by a hash of the article.
AUC does not depend on the share of faithful rows, so --most takes a sample of each label to save time.
"""

import argparse
import random
import zlib
from typing import Any

import duckdb
import numpy as np
from scipy.stats import rankdata

from kh_jax.decoding.settings import Decoding
from kh_jax.devices import process
from kh_jax.inference.checker import Checker
from kh_jax.metrics.evidence import Evidence

_THRESHOLDS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7)


def read_part(file: str, part: str, most: int | None) -> list[dict[str, Any]]:
    def is_test(row: dict[str, Any]) -> bool:
        return row["split"] == "test" if "split" in row else zlib.crc32(row["article"].encode()) % 2 == 1

    table = duckdb.read_json(file)
    rows = [dict(zip(table.columns, row, strict=True)) for row in table.fetchall()]
    rows = [row for row in rows if is_test(row) == (part == "test")]
    chosen = []
    for label in (True, False):
        own = [row for row in rows if row["faithful"] == label]
        random.Random(0).shuffle(own)
        chosen += own[:most]
    return chosen


def auc(scores: np.ndarray, labels: np.ndarray) -> float:
    return float((rankdata(scores)[labels].mean() - (labels.sum() + 1) / 2) / (~labels).sum())


def interval(scores: np.ndarray, labels: np.ndarray, articles: np.ndarray) -> np.ndarray:
    """95% of the AUC, by a bootstrap over articles."""
    groups = [np.flatnonzero(articles == article) for article in np.unique(articles)]
    draws = np.random.default_rng(0).integers(len(groups), size=(1000, len(groups)))
    samples = (np.concatenate([groups[number] for number in draw]) for draw in draws)
    return np.quantile([auc(scores[rows], labels[rows]) for rows in samples], [0.025, 0.975])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file")
    parser.add_argument("--part", choices=("tuning", "test"), default="tuning")
    parser.add_argument("--checker", default=Decoding().checker)
    parser.add_argument("--most", type=int, help="rows of each label")
    args = parser.parse_args()
    process.start()
    rows = read_part(args.file, args.part, args.most)
    labels = np.array([row["faithful"] for row in rows])
    articles = np.array([zlib.crc32(row["article"].encode()) for row in rows])
    cases = [(Evidence(row["article"]), row["headline"]) for row in rows]
    entailment = Checker(args.checker)([(evidence.passage(text), text) for evidence, text in cases])
    support = np.array([e.support(text, p) for (e, text), p in zip(cases, entailment, strict=True)])
    overlap = np.array([evidence.overlap(text) for evidence, text in cases])

    print(f"{len(rows)} rows of {len(set(articles))} articles, {labels.sum()} of them faithful.")
    for name, scores in {"Word overlap": overlap, "Entailment": entailment, "Support": support}.items():
        low, high = interval(scores, labels, articles)
        print(f"{name}: AUC {auc(scores, labels):.3f} ({low:.3f} to {high:.3f})")
    for threshold in _THRESHOLDS:
        right, wrong = ((support[own] >= threshold).mean() for own in (labels, ~labels))
        print(f"At {threshold}: {right:.0%} of faithful rows pass, {wrong:.0%} of the rest.")


if __name__ == "__main__":
    main()
