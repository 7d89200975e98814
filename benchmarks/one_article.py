"""The time for one article's three headlines, beside transformers with the same weights and keyphrases.

    python benchmarks/one_article.py RUN PORTABLE CORPUS

PORTABLE is RUN's `export --format transformers`. All sides take turns on each test article. transformers runs
in float32 and in bfloat16, and the faster counts.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

import kh_jax
from kh_jax.corpus.store import Corpus


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("run", "portable", "corpus"):
        parser.add_argument(name)
    parser.add_argument("--articles", type=int, default=60)
    args = parser.parse_args()
    ours = kh_jax.load(args.run, warm=True)
    features, device = ours.saved.config.features, "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.portable)

    def theirs(model: Any, article: str, phrases: list[str]) -> None:
        ids = tokenizer(
            " ".join(article.split()), truncation=True, max_length=features.source_length
        ).input_ids
        prompts = tokenizer(
            [features.keyphrase_template.format(p) for p in phrases], add_special_tokens=False
        )
        batch = tokenizer.pad({"input_ids": [each + ids for each in prompts.input_ids]}, return_tensors="pt")
        with torch.inference_mode():
            tokenizer.batch_decode(model.generate(**batch.to(device)), skip_special_tokens=True)

    sides: dict[str, Callable[[str, list[str]], Any]] = {
        "kh_jax": lambda article, phrases: ours.headlines(article, 3, phrases, check=False),
        "kh_jax, finding and checking too": lambda article, _: ours.headlines(article, 3),
    }
    for dtype in ("float32", "bfloat16"):
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.portable, dtype=dtype).to(device)
        sides[f"transformers, {dtype}"] = functools.partial(theirs, model)
    times: dict[str, list[float]] = {side: [] for side in sides}
    for record in Corpus.open(args.corpus).records("test")[: args.articles + 1]:
        phrases = [str(headline.keyphrase) for headline in ours.headlines(record.article, 3, check=False)[0]]
        for side, work in sides.items():
            started = time.perf_counter()
            work(record.article, phrases)
            times[side].append(1000 * (time.perf_counter() - started))
    figures = {side: np.percentile(found[1:], [50, 95]) for side, found in times.items()}
    peer = np.min([pair for side, pair in figures.items() if side.startswith("transformers")], 0)
    for side, pair in figures.items():
        print(
            "{:34} median {:4.0f} ms, 95th percentile {:4.0f} ms; {:.2f} and {:.2f} of the peer's".format(
                side, *pair, *pair / peer
            )
        )


if __name__ == "__main__":
    main()
