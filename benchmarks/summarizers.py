"""Compares the native summarisers with sumy on one core: the sentences they take, and their speed.

python benchmarks/summarizers.py ARTICLES.jsonl[.gz]
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import argparse
import gzip
import json
import math
import time
from collections import Counter
from itertools import chain, cycle, islice

import loky
import numpy as np
from sumy.summarizers.kl import KLSummarizer
from sumy.summarizers.lsa import LsaSummarizer

from kh_jax.extractive import native, sumy_backend
from kh_jax.extractive.document import terms
from kh_jax.extractive.methods import (
    DEFAULT_WORDS,
    MAX_SENTENCES,
    METHODS,
    choose,
    distinct_sentences,
    extract,
    fill,
)
from kh_jax.extractive.parallel import extract_all
from kh_jax.extractive.ties import best_first
from kh_jax.text.words import STOP_WORDS


def own_order(ratings: np.ndarray) -> list[int]:
    """sumy's ranking, with ties left as its rounding leaves them."""
    return np.argsort(-ratings, kind="stable").tolist()


def take(ranking: list[int], sentences: list[str]) -> list[int]:
    return fill(ranking, [len(sentence.split()) for sentence in sentences], DEFAULT_WORDS)


def lsa_choices(articles: list[list[str]]) -> list[list[int]]:
    return [take(own_order(sumy_backend.ratings(a, [LsaSummarizer])[0]), a) for a in articles]


def greedy_score(method: str, sentences: list[str], taken: list[int], candidate: int) -> float:
    """The score that sumy gives a candidate once `taken` are in the summary. Its ratings hold only ranks."""
    every = [terms(sentence) for sentence in sentences]
    content = [[word for word in sentence if word not in STOP_WORDS] for sentence in every]
    counts = Counter(word for sentence in content for word in sentence)
    total = counts.total()
    probability = {word: count / total for word, count in counts.items()}
    if method == "klsum":
        kl = KLSummarizer()
        summary = [word for number in taken for word in every[number]]
        return kl._kl_divergence(kl._joint_freq(content[candidate], summary), probability)
    for number in taken:
        for word in content[number]:
            probability[word] **= 2
    return sum(probability[word] for word in content[candidate]) / max(len(content[candidate]), 1)


def is_tie(method: str, sentences: list[str], ratings: np.ndarray) -> bool:
    """Whether sumy scores the two sentences alike wherever the rankings part, within the extract."""
    ours = list(native.rankings(sentences)[METHODS.index(method) - 1])
    theirs = own_order(ratings)
    if method in ("sumbasic", "klsum"):  # after the first parting, the two summaries differ
        step = next(step for step in range(len(ours)) if ours[step] != theirs[step])
        scores = [greedy_score(method, sentences, ours[:step], order[step]) for order in (ours, theirs)]
        return math.isclose(*scores, rel_tol=1e-12)
    return np.allclose(ratings[ours], ratings[theirs], rtol=0, atol=1e-12 * ratings.max())


def time_whole_articles(texts: list[str], split: list[list[str]]) -> None:
    """The native back end alone, by the clock, with splitting and the start of workers included."""
    sentences = list(dict.fromkeys(chain.from_iterable(split)))[:MAX_SENTENCES]
    start = time.perf_counter()
    extract("\n\n".join(sentences))
    print(f"One article of {len(sentences)} sentences: {time.perf_counter() - start:.1f} s")
    for workers in sorted({1, loky.cpu_count()}):
        start = time.perf_counter()
        count = sum(1 for _ in extract_all(islice(cycle(texts), 10_000), workers=workers))
        print(
            f"{count} uncut articles, {workers} workers: {count / (time.perf_counter() - start):.0f} a second"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("articles", help='JSON Lines with an "article" key')
    parser.add_argument(
        "--max-sentences", type=int, default=150, help="cut longer articles: sumy's KL-Sum takes cubic time"
    )
    args = parser.parse_args()
    with (gzip.open if args.articles.endswith(".gz") else open)(
        args.articles, "rt", encoding="utf-8"
    ) as file:
        texts = [json.loads(line)["article"] for line in file if line.strip()]

    start = time.process_time()
    whole = [sentences for text in texts if (sentences := distinct_sentences(text))]
    splitting = time.process_time() - start
    articles = [sentences[: args.max_sentences] for sentences in whole]
    ours, theirs = [], []
    seconds = np.zeros((len(articles), 2))
    for number, sentences in enumerate(articles):  # by turns, so that both meet the same noise
        start = time.process_time()
        ours.append(choose(sentences))
        middle = time.process_time()
        theirs.append(sumy_backend.ratings(sentences))
        seconds[number] = middle - start, time.process_time() - middle

    cut = sum(len(sentences) > args.max_sentences for sentences in whole)
    print(f"{len(articles)} articles, {cut} cut to {args.max_sentences} sentences; ", end="")
    print(f"{len(texts) - len(articles)} blank ones left out")
    print(f"{'method':<10}{'same':>8}{'ties':>6}{'other':>7}{'same as --backend sumy':>25}")
    for column, method in enumerate(METHODS[1:]):
        outcomes: Counter[str] = Counter()
        for sentences, chosen, rated in zip(articles, ours, theirs, strict=True):
            mine, ratings = chosen[column + 1], rated[column]
            outcomes["backend"] += mine == take(best_first(ratings), sentences)
            if mine == take(own_order(ratings), sentences):
                outcomes["same"] += 1
            else:
                outcomes["ties" if is_tie(method, sentences, ratings) else "other"] += 1
        same, backend = outcomes["same"] / len(articles), outcomes["backend"] / len(articles)
        print(f"{method:<10}{same:>8.1%}{outcomes['ties']:>6}{outcomes['other']:>7}{backend:>25.1%}")

    runs = []
    for seed in "12":
        with loky.ProcessPoolExecutor(1, env={"PYTHONHASHSEED": seed}) as pool:
            runs.append(pool.submit(lsa_choices, articles).result())
    steady = np.mean([first == second for first, second in zip(*runs, strict=True)])
    print(f"sumy's LSA under two hash seeds agrees with itself on {steady:.1%}")

    print(f"Splitting sentences, for either back end: {1000 * splitting / len(texts):.2f} ms an article")
    for name, times in (("Mean", seconds.mean(axis=0)), ("Median", np.median(seconds, axis=0))):
        native_ms, sumy_ms = 1000 * times
        print(f"{name}: native {native_ms:.2f} ms, sumy {sumy_ms:.1f} ms, {sumy_ms / native_ms:.0f} times")
    time_whole_articles(texts, whole)


if __name__ == "__main__":
    main()
