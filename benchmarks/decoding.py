"""The time to write three headlines, beside CTranslate2 with the same weights, prompts and beam width.

    python benchmarks/decoding.py RUN CORPUS

The bare search is given three keyphrases, and checks nothing. It still forces each keyphrase into its
headline, which CTranslate2 does not. The default also finds the keyphrases, and checks and ranks the
candidates. All sides take turns on the corpus's validation articles, first one by one and then as a batch.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import ctranslate2
import jax
import tokenizers

import kh_jax
from kh_jax.corpus.store import Corpus
from kh_jax.devices import process
from kh_jax.inference.headliner import Headliner
from kh_jax.reading.record import Record

K = 3
# Articles, and the keyphrases of each.
Side = Callable[[Sequence[str], Sequence[list[str]]], Any]


def converted(run: str, folder: str) -> str:
    export = [sys.executable, "-m", "kh_jax", "export", run, "--format", "transformers"]
    subprocess.run([*export, "--out", f"{folder}/export"], check=True, stdout=sys.stderr)
    return ctranslate2.converters.TransformersConverter(f"{folder}/export").convert(f"{folder}/converted")


def peer(ours: Headliner, model: str, dtype: str) -> Side:
    on_gpu, featurizer = jax.default_backend() == "gpu", ours.searcher.runner.featurizer
    translator = ctranslate2.Translator(model, "cuda" if on_gpu else "cpu", compute_type=dtype)
    tokenizer, decoding = tokenizers.Tokenizer.from_str(ours.saved.tokenizer.definition), ours.settings()

    def write(articles: Sequence[str], phrases: Sequence[list[str]]) -> list[str]:
        records = [
            Record("", article, keyphrases=(phrase,))
            for article, own in zip(articles, phrases, strict=True)
            for phrase in own
        ]
        prompts = featurizer.keyphrases([record.keyphrases[0] for record in records])
        sources = [
            list(map(tokenizer.id_to_token, [*prompt, *source.ids]))
            for prompt, source in zip(prompts, featurizer.sources(records), strict=True)
        ]
        results = translator.translate_batch(
            sources,
            beam_size=decoding.beam,
            max_decoding_length=decoding.max_tokens,
            min_decoding_length=decoding.min_words,
            length_penalty=decoding.length_penalty,
            no_repeat_ngram_size=decoding.no_repeat_ngram,
        )
        return [tokenizer.decoder.decode(result.hypotheses[0]) for result in results]

    return write


def seconds(side: Side, articles: Sequence[str], phrases: Sequence[list[str]]) -> float:
    started = time.perf_counter()
    side(articles, phrases)
    return time.perf_counter() - started


def report(title: str, times: dict[str, float], dtype: str) -> None:
    print(title)
    for side, each in times.items():
        print(f"  {side:24}{1000 * each:6.0f} ms an article")
    print(f"  bare search over CTranslate2: {times['bare search'] / times[f'CTranslate2, {dtype}']:.2f}")
    print(f"  default over bare search: {times['default'] / times['bare search']:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run")
    parser.add_argument("corpus")
    parser.add_argument("--articles", type=int, default=20, help="that are timed, and that make the batch")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    args = parser.parse_args()
    process.start()
    ours = kh_jax.load(args.run, dtype=args.dtype, warm=True)
    records = Corpus.open(args.corpus).records("validation")[: args.articles]
    articles = [record.article for record in records]
    # This also compiles the batch's programs.
    phrases = [[str(each.keyphrase) for each in found] for found in ours.headlines(articles, K, check=False)]
    sides: dict[str, Side] = {
        "bare search": lambda articles, phrases: ours.headlines(articles, K, phrases, check=False),
        "default": lambda articles, _: ours.headlines(articles, K),
    }
    with tempfile.TemporaryDirectory() as folder:
        model = converted(args.run, folder)
        sides |= {f"CTranslate2, {dtype}": peer(ours, model, dtype) for dtype in (args.dtype, "int8")}

    singly: dict[str, list[float]] = {name: [] for name in sides}
    for article, own in zip(articles, phrases, strict=True):
        for name, side in sides.items():
            singly[name].append(seconds(side, [article], [own]))
    report("One article, median", {name: statistics.median(x) for name, x in singly.items()}, args.dtype)
    sides["default"](articles, phrases)  # It compiles further programs, for the spare keyphrases.
    batch = {name: seconds(side, articles, phrases) / len(articles) for name, side in sides.items()}
    report(f"A batch of {len(articles)}", batch, args.dtype)


if __name__ == "__main__":
    main()
