"""Counts the held-out articles that share half of their word 5-grams with one training article.

    python benchmarks/split_leakage.py CORPUS...

The count is exact, and shares no code with `prepare`'s search for near-duplicates. It is made with two
definitions of a word. The exit status is 1 if either finds 0.2% of a test split or more.
"""

import argparse
import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from kh_jax.corpus.store import Corpus

LIMIT = 0.002
WORDS: dict[str, Callable[[str], list[str]]] = {"letters": re.compile(r"\w+").findall, "spaces": str.split}


def count_leaks(training: Iterable[str], held_out: list[str], words: Callable[[str], list[str]]) -> int:
    def grams(article: str) -> set[tuple[str, ...]]:
        tokens = words(article.lower())
        return set(zip(*(tokens[start:] for start in range(5)), strict=False))

    holders, sizes, leaked = defaultdict(list), [], set[int]()
    for number, own in enumerate(map(grams, held_out)):
        sizes.append(len(own))
        for gram in own:
            holders[gram].append(number)
    for article in training:
        shared = Counter(number for gram in holders.keys() & grams(article) for number in holders[gram])
        leaked.update(number for number, count in shared.items() if 2 * count >= sizes[number])
    return len(leaked)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", metavar="CORPUS")
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    args, worst = parser.parse_args(), 0.0
    for corpus in map(Corpus.open, args.corpora):
        held_out = list({record.article for record in corpus.records(args.split)})
        leaks = {
            name: count_leaks((record.article for record in corpus.records("train")), held_out, words)
            for name, words in WORDS.items()
        }
        worst = max(worst, max(leaks.values()) / len(held_out))
        print(json.dumps({"corpus": corpus.location, "articles": len(held_out), "leaked": leaks}), flush=True)
    return int(worst >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
