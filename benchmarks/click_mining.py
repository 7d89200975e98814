"""Generates a click log with planted keyphrases, mines it, and reports time, memory and recovery.

    python benchmarks/click_mining.py --rows 160000 --memory-mb 1024

Each article has about 400 words and ten queries, scattered through the log. The log takes 2.6 GB for each
million rows, in the temporary folder. With `--keyphrases headline` each row is another article, which
measures `prepare` without mining.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from kh_jax.corpus.store import Corpus
from kh_jax.text.words import STOP_WORDS

_COMMON = ["the", "of", "to", "in", "a", "and", "for", "on", "that", "with"]
_SYLLABLES = [consonant + vowel for consonant in "bdfgklprtvz" for vowel in "aeiou"]


def write_log(
    file: Path, rows: int, per_article: int, length: int, seed: int = 0, true_headlines: bool = False
) -> dict[str, str]:
    """Returns the phrase planted in each article, by id. Articles have about `length` words. A headline's
    other words are random, or with `true_headlines` the first of its article."""
    random = np.random.default_rng(seed)
    rare = sorted({"".join(random.choice(_SYLLABLES, 3)) for _ in range(40_000)} - STOP_WORDS)
    random.shuffle(rare)
    vocabulary = np.array(_COMMON + rare, dtype=object)
    zipf = np.cumsum(1 / np.arange(1, len(vocabulary) + 1))

    def some(count: int) -> list[str]:
        return [rare[place] for place in random.integers(len(rare), size=count)]

    planted, fixed, queries = {}, [], []
    for number in range(rows // per_article):
        phrase, decoy = " ".join(some(int(random.integers(2, 5)))), " ".join(some(2))
        size = 20 * random.integers(length // 40, 3 * length // 40)
        words = vocabulary[np.searchsorted(zipf, random.random(size) * zipf[-1])]
        sentences = words.reshape(-1, 20).tolist()
        sentences[random.integers(len(sentences))].insert(5, phrase)
        texts = [" ".join(sentence).capitalize() + "." for sentence in sentences]
        article = "\n\n".join(" ".join(texts[start : start + 3]) for start in range(0, len(texts), 3))
        others = words[:5].tolist() if true_headlines else some(5)
        headline = " ".join([*others[:2], phrase, *others[2:]]).title()
        planted[str(number)] = phrase
        fixed.append(json.dumps({"id": number, "headline": headline, "article": article})[1:])
        # Five queries hold the phrase and three a less clicked decoy. The two most clicked share nothing.
        asked = [
            phrase,
            f"the {phrase}?",
            f"{some(1)[0]} {phrase}",
            f"{phrase} {some(1)[0]}",
            f"{phrase} news",
        ]
        asked += [decoy, f"{decoy} {some(1)[0]}", f"who is {decoy}", " ".join(some(3)), " ".join(some(2))]
        clicks = [*random.integers(20, 100, 5), *random.integers(1, 30, 3), *random.integers(500, 5000, 2)]
        pairs = list(zip(asked, clicks, strict=True))[:per_article]
        queries += [f'{{"query": "{query}", "clicks": {count}, ' for query, count in pairs]
    with file.open("w") as log:
        for row in random.permutation(len(queries)).tolist():
            log.write(f"{queries[row]}{fixed[row // per_article]}\n")
    return planted


def measure(command: list[str]) -> tuple[float, float]:
    """Returns seconds, and the peak resident MB of the command and its workers together."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=sys.stderr)
    while process.poll() is None:
        try:
            peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=160_000)
    parser.add_argument("--memory-mb", type=int, default=1024)
    parser.add_argument("--words", type=int, default=400, help="mean article length")
    parser.add_argument("--keyphrases", choices=["clicks", "headline"], default="clicks")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log, out = Path(folder, "log.jsonl"), Path(folder, "corpus")
        planted = write_log(log, args.rows, 10 if args.keyphrases == "clicks" else 1, args.words)
        flags = ["--keyphrases", args.keyphrases, "--memory-mb", str(args.memory_mb)]
        seconds, peak = measure(
            [sys.executable, "-m", "kh_jax", "prepare", str(log), "--out", str(out), *flags]
        )
        corpus = Corpus.open(out)
        records = (record for split in corpus.splits for record in corpus.records(split))
        result = {
            "rows": args.rows,
            "log_mb": round(log.stat().st_size / 1e6),
            "articles": len(planted),
            "recovered": sum(record.keyphrases[0] == planted[record.id] for record in records),
            "seconds": round(seconds, 1),
            "peak_mb": round(peak),
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
