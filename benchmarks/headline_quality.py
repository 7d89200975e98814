"""runs/small_headlines beside flan-t5-small fine-tuned with transformers, given the same training time.

    python benchmarks/headline_quality.py train OUT --steps N
    python benchmarks/headline_quality.py score OUT --other-domain FILE

`train` must have the machine to itself. Choose N so that our run fits the time; it is cut off there if not.
The peer's learning rate is the one with the lowest validation loss. `score` gives both sides the same
keyphrases, from one tagger, and the same beam width. Each stage keeps its results in OUT and skips what is
there.
"""

import argparse
import dataclasses
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from t5_peer import Peer

from kh_jax import storage
from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.gin_files import load_config
from kh_jax.corpus.prepare import prepare
from kh_jax.corpus.store import Corpus
from kh_jax.data.dataset import Dataset
from kh_jax.devices import precision, process
from kh_jax.inference.finders import model_finder
from kh_jax.inference.headliner import Headliner
from kh_jax.inference.saved_model import read_model
from kh_jax.keyphrases.choose import choose_different
from kh_jax.keyphrases.whole import whole_phrases
from kh_jax.metrics.faithfulness import faithfulness_metrics
from kh_jax.metrics.headlines import best_of_k
from kh_jax.metrics.significance import compare
from kh_jax.reading.record import Record
from kh_jax.storage.file_names import is_corpus
from kh_jax.text.words import contains_phrase
from kh_jax.training.train import train
from kh_jax.workflows.demo_news import demo_corpus

SEEDS = (0, 1, 2)
RATES = (3e-4, 1e-3)
RECIPE = load_config(["runs/small_headlines"])
# Both sides learn from the same pairs, and neither has a second model to choose its headlines.
UNCHECKED = ("Features.least_support=0", "Decoding.check=False", "Decoding.check_quotations=False")
NAME = "google/flan-t5-small"


def kept(file: Path, make: Callable[[], Any]) -> Any:
    if not file.exists():
        storage.write_json(file, make())
    return json.loads(file.read_text())


def new_peer(seed: int) -> Peer:
    """It reads as much of the article as ours does, after a prompt of about twelve tokens. Like ours, it
    uses bfloat16 only on a CPU where that is the faster."""
    bfloat16 = precision.compute_dtype("auto", jax.devices("cpu")) == "bfloat16"
    return Peer(NAME, RECIPE.features.source_length + 12, seed, bfloat16)


def train_peer(out: Path, corpus: Corpus, rate: float, seed: int, seconds: float) -> dict[str, float]:
    def make() -> dict[str, float]:
        peer = new_peer(seed)
        spent = peer.train(corpus.records("train"), rate, RECIPE.training.batch_size, seconds)
        torch.save(peer.model.state_dict(), out / f"peer-{rate}-{seed}.pt")
        return spent | {"validation_loss": peer.validation_loss(corpus.records("validation"))}

    found = kept(out / f"peer-{rate}-{seed}.json", make)
    print(f"peer, rate {rate}, seed {seed}: {found}", flush=True)
    return found


def train_all(out: Path, corpus: Corpus, steps: int, seconds: float, rates: list[float]) -> None:
    rate = min(rates, key=lambda rate: train_peer(out, corpus, rate, SEEDS[0], seconds)["validation_loss"])
    storage.write_json(out / "peer-rate.json", rate)
    for seed in SEEDS:
        run = out / f"ours-{seed}"
        if not run.exists():
            config = load_config(
                ["runs/small_headlines"], [*UNCHECKED, f"Training.steps={steps}", f"Training.seed={seed}"]
            )
            train(config, run, Dataset(corpus.location), minutes=seconds / 60)
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        print(
            f"ours, seed {seed}:", {name: sum(row[name] for row in rows) for name in ("examples", "seconds")}
        )
        train_peer(out, corpus, rate, seed, seconds)


def with_phrases(out: Path, name: str, records: list[Record], corpus: Corpus) -> list[Record]:
    """The tagger's three keyphrases, or the first gold one; of those, only what T5 can write."""
    tokenizer = read_tokenizer(NAME)

    def make() -> list[list[str]]:
        if name == "gold":
            ranked = [list(record.keyphrases) for record in records]
        else:
            train(load_config(["runs/keyphrases"]), out / "tagger", Dataset(corpus.location))
            ranked = [
                list(whole_phrases(p, record.article))
                for p, record in zip(
                    model_finder(read_model(out / "tagger")).rank(records, 3), records, strict=True
                )
            ]
        writable = [
            (p for p in phrases if tokenizer.unknown not in tokenizer.encode([p])[0]) for phrases in ranked
        ]
        return [choose_different(phrases, 1 if name == "gold" else 3) for phrases in writable]

    pairs = zip(records, kept(out / f"keyphrases-{name}.json", make), strict=True)
    return [dataclasses.replace(record, keyphrases=tuple(phrases)) for record, phrases in pairs if phrases]


def written(out: Path, side: str, seed: int, name: str, records: list[Record], k: int) -> list[list[str]]:
    def make() -> list[list[str]]:
        if side == "peer":
            peer, rate = new_peer(seed), json.loads((out / "peer-rate.json").read_text())
            peer.model.eval().load_state_dict(torch.load(out / f"peer-{rate}-{seed}.pt"))
            return peer.headlines(records, RECIPE.decoding.beam)
        model = Headliner(read_model(out / f"ours-{seed}"))
        return [[h.text for h in outcome.headlines] for outcome in model.stream(records, k, model.settings())]

    return kept(out / f"{side}-{seed}-{name}.json", make)


def score(out: Path, name: str, by_seed: list[list[Record]], k: int, sides: list[str]) -> None:
    """The interval resamples articles, each with its mean over the seeds that wrote for it."""
    records = [record for each in by_seed for record in each]
    _, article = np.unique([record.article for record in records], return_inverse=True)
    seeds = np.repeat(SEEDS, [len(each) for each in by_seed])
    print(f"\n{name}: {article.max() + 1} articles, best of {k}")
    means = []
    for side in sides:
        texts = [group for seed in SEEDS for group in written(out, side, seed, name, by_seed[seed], k)]
        rouge = best_of_k(texts, [[record.headline] for record in records], k)
        pairs = [
            pair
            for group, r in zip(texts, records, strict=True)
            for pair in zip(group, r.keyphrases, strict=False)
        ]
        first = rouge["rouge1"]
        figures = {
            "ROUGE-1/2/L": [each.mean() for each in rouge.values()],
            "ROUGE-1 by seed": [first[seeds == seed].mean() for seed in SEEDS],
            "% with keyphrase": [100 * np.mean([contains_phrase(*pair) for pair in pairs])],
            "% unsupported": [faithfulness_metrics(texts, [r.article for r in records])["unsupported"]],
        }
        shown = (f"{label} {'/'.join(f'{x:.2f}' for x in values)}" for label, values in figures.items())
        print(f"  {side}: {'; '.join(shown)}", flush=True)
        means.append(np.bincount(article, first) / np.bincount(article))
    if len(means) == 2:
        print(f"  ours less the peer's ROUGE-1: {compare(*means)}")


def in_thirds(records: list[Record]) -> list[list[Record]]:
    return [records[seed :: len(SEEDS)] for seed in SEEDS]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=("train", "score"))
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=86, help="fills the time on two float32 cores")
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--peer-rates", nargs="+", type=float, default=RATES, metavar="RATE")
    parser.add_argument("--other-domain", metavar="FILE", help="more articles; each seed takes a third")
    parser.add_argument("--other-every", type=int, default=1, metavar="N", help="take every Nth of those")
    parser.add_argument("--sides", nargs="+", choices=("ours", "peer"), default=["ours", "peer"])
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s", force=True)
    logging.getLogger("kh_jax").setLevel(logging.INFO)
    process.start()
    out, corpus = args.out, demo_corpus(args.out / "corpus")
    if args.stage == "train":
        train_all(out, corpus, args.steps, args.seconds, args.peer_rates)
        return
    test = list(corpus.records("test"))
    score(out, "predicted", [with_phrases(out, "predicted", test, corpus)] * len(SEEDS), 3, args.sides)
    score(out, "gold", in_thirds(with_phrases(out, "gold", test, corpus)), 1, args.sides)
    if args.other_domain:
        if not is_corpus(out / "other"):
            prepare([args.other_domain], out / "other", validation_size=0, test_size=0, keyphrases="none")
        other = list(Corpus.open(out / "other").records("train"))[:: args.other_every]
        score(out, "other", in_thirds(with_phrases(out, "other", other, corpus)), 3, args.sides)


if __name__ == "__main__":
    main()
