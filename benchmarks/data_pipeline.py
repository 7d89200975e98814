"""The way from a corpus to a batch, at scale.

    python benchmarks/data_pipeline.py tokenise --rows 200000
    python benchmarks/data_pipeline.py first-batch --examples 100000000
    python benchmarks/data_pipeline.py batches CORPUS

`tokenise` times `kh-jax cache` beside `kh-jax prepare`, on generated articles. `first-batch` opens a
synthetic cache in a fresh process, beside a shuffle of all its examples at once. `batches` gives each
accelerator recipe's padding on a corpus, and the examples that one thread makes over those that eight H100s
would use at 50% MFU.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from click_mining import measure, write_log

from kh_jax.config.gin_files import load_config
from kh_jax.config.resolve import resolve, vocabulary_of
from kh_jax.data import shards
from kh_jax.data.batch import ExtraFeatures
from kh_jax.data.batches import Batches
from kh_jax.data.cache_store import Store
from kh_jax.data.cached_split import CachedSplit, manifest_entry
from kh_jax.data.dataset import Dataset
from kh_jax.data.loading import cache_request, new_tokenizer
from kh_jax.data.token_cache import open_cache
from kh_jax.devices.hardware import hardware
from kh_jax.layers.execution import Execution
from kh_jax.models.parameters import AbstractModel

RECIPES = (["runs/accelerator_headlines"], ["models/add_fuse_key", "runs/accelerator_keyaware"])
# The synthetic cache lists these again and again. A window still holds about as many different files as
# shards.
_DIFFERENT_SHARDS = 200


def tokenise(rows: int, words: int, folder: Path) -> None:
    write_log(folder / "news.jsonl", rows, 1, words, true_headlines=True)
    os.environ["KH_JAX_CACHE"] = str(folder / "cache")
    kh, corpus = [sys.executable, "-m", "kh_jax"], str(folder / "corpus")
    base, peak = measure(
        [*kh, "prepare", str(folder / "news.jsonl"), "--out", corpus, "--keyphrases", "headline"]
    )
    print(f"prepare, {rows:,} rows: {base:.0f} s, {peak:.0f} MB")
    for recipe in RECIPES:
        seconds, peak = measure([*kh, "cache", *recipe, "--data", corpus])
        print(f"cache {' '.join(recipe)}: {seconds:.0f} s, {seconds / base:.2f} of prepare's; {peak:.0f} MB")


def _source_lengths(count: int) -> np.ndarray:
    return np.random.default_rng(count).lognormal(5.1, 0.4, count).clip(8, 512).astype(np.int32)


def first_batch(examples: int, folder: Path) -> None:
    store, summaries, size = Store(folder), [], shards.RECORDS_PER_SHARD
    rows = [
        shards.to_arrays({"inputs": [5] * length, "keyphrases": [6] * 4, "targets": [7] * (8 + length % 16)})
        for length in _source_lengths(size).tolist()
    ]
    for number in range(_DIFFERENT_SHARDS):
        summary = shards.write_examples(rows, np.full(size, number, np.uint64), store.put)
        summaries.append(summary | {"articles": store.put(b""), "counts": {}})
    entry = manifest_entry(summaries, folder.joinpath, store.put)
    count = -(-examples // size)
    entry |= {"files": np.resize(entry["files"], count).tolist(), "sizes": [size] * count}
    store.write_json("entry", entry)
    for name, work, arguments in (
        ("first batch", _open_and_draw, (folder, 0)),
        ("first batch of epoch 5", _open_and_draw, (folder, 5)),
        ("one shuffle of all examples", _shuffle_all, (count * size,)),
    ):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print("{}: {:.2f} s, {:.0f} MB".format(name, *fresh.submit(_timed, work, arguments).result()))


def _timed(work: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[float, float]:
    """Seconds after the imports, and the whole process's peak memory."""
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def _open_and_draw(folder: Path, epoch: int) -> None:
    store = Store(folder)
    split = CachedSplit(store.read_json("entry"), lambda name: store.get(name) or folder / "missing")
    batches = Batches([split], load_config(RECIPES[1]))
    batches.batch(epoch * batches.epoch_steps)


def _shuffle_all(count: int) -> None:
    buckets, order = _source_lengths(count) // 128, np.random.default_rng(0).permutation(count)
    order[np.argsort(buckets[order], kind="stable")]


def batches(corpus: str, bindings: list[str]) -> None:
    peak = 8 * hardware("h100-8").flops
    for recipe in RECIPES:
        config = resolve(load_config(recipe, bindings))
        tokenizer = new_tokenizer(config, None)
        tasks = open_cache(cache_request(config, tokenizer, Dataset(corpus), ExtraFeatures()))["train"]
        source = Batches(tasks, config)
        started = time.perf_counter()
        epoch = [source.batch(step) for step in range(source.epoch_steps)]
        seconds = time.perf_counter() - started
        abstract_model = AbstractModel(config.model, vocabulary_of(config, tokenizer), Execution())
        model = abstract_model.bind(abstract_model.shapes)
        shapes = [{name: ids.shape for name, ids in batch.items()} for batch in epoch]
        padding = np.concatenate([ids.ravel() < 0 for batch in epoch for ids in batch.values()]).mean()
        # The devices work on padding too, and so would be slower than this.
        needed = 3 * sum(map(model.flops, shapes)) * (1 - padding) / (0.5 * peak)
        print(
            f"{' '.join(recipe)}: {len(set(map(str, shapes)))} shapes, {padding:.1%} padding, "
            f"{source.examples / seconds:,.0f} examples/s, {needed / seconds:.1f} times what the devices use"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("tokenise", "first-batch", "batches"))
    parser.add_argument("corpus", nargs="?")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--words", type=int, default=130, help="mean article length")
    parser.add_argument("--examples", type=int, default=100_000_000)
    parser.add_argument("--gin", action="append", default=[], metavar="BINDING")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.what == "tokenise":
            tokenise(args.rows, args.words, Path(folder))
        elif args.what == "first-batch":
            first_batch(args.examples, Path(folder))
        else:
            batches(args.corpus, args.gin)


if __name__ == "__main__":
    main()
