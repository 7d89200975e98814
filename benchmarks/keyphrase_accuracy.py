"""How a keyphrase model's gain over BASE depends on the accuracy of its keyphrases.

    kh-jax sweep sweeps/claim_keyphrases --data CORPUS --out SWEEP
    python benchmarks/keyphrase_accuracy.py SWEEP CORPUS --plot docs/keyphrase-accuracy.png

This is an analysis and no system's score, because it reads the reference's keyphrase. Each run of the sweep
writes one headline for each test article twice: from the reference's keyphrase, and from the tagger's best
wrong one. If a random share p of the articles gets the right phrase, an article's expected score is p times
the first plus (1 - p) times the second, so two decodes give the whole curve.
"""

import argparse
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kh_jax import storage
from kh_jax.corpus.store import Corpus
from kh_jax.devices import process
from kh_jax.inference.finders import model_finder
from kh_jax.inference.headliner import Headliner
from kh_jax.inference.saved_model import read_model
from kh_jax.metrics.headlines import best_of_k
from kh_jax.metrics.significance import Comparison, compare_over_seeds, seed_noise
from kh_jax.reading.record import Record
from kh_jax.reports import plots
from kh_jax.sweeps.folder import SweepFolder
from kh_jax.text.words import casefold, words

# The exact match of the paper's SLOT tagger, in its Table 1.
PAPER_ACCURACY = 0.61
BASELINE = "BASE"


def cached(file: Path, compute: Callable[[], Any]) -> Any:
    if not file.exists():
        storage.write_json(file, compute())
    return json.loads(file.read_text())


def is_same(phrase: str, other: str) -> bool:
    return words(casefold(phrase)) == words(casefold(other))


def rouge1(run: Path, records: list[Record], phrases: list[str]) -> list[float]:
    """The ROUGE-1 F1 of one headline for each article, written from its phrase."""
    model = Headliner(read_model(run))
    inputs = [dataclasses.replace(r, keyphrases=(p,)) for r, p in zip(records, phrases, strict=True)]
    texts = [[h.text for h in outcome.headlines] for outcome in model.stream(inputs, 1, model.settings())]
    return best_of_k(texts, [[record.headline] for record in records], 1)["rouge1"].tolist()


def gain(scores: np.ndarray, baseline: np.ndarray, comparisons: int) -> Comparison:
    """Both are [seed, article]. The interval covers the articles and the seeds."""
    noises = [(noise, len(each)) for each in (scores, baseline) if (noise := seed_noise([each]))]
    return compare_over_seeds(scores.mean(0) - baseline.mean(0), noises, comparisons)


def draw(gains: dict[str, dict[float, Comparison]], tagger_accuracy: float) -> plots.Picture:
    def on_axes(axes: Any) -> None:
        for system, curve in gains.items():
            percent = [100 * accuracy for accuracy in curve]
            axes.plot(percent, [each.difference for each in curve.values()], label=system)
            lows, highs = zip(*((each.low, each.high) for each in curve.values()), strict=True)
            axes.fill_between(percent, lows, highs, alpha=0.15)
        for accuracy, label in ((tagger_accuracy, "our tagger"), (PAPER_ACCURACY, "the paper's tagger")):
            axes.axvline(100 * accuracy, color="grey", linestyle=":")
            axes.text(100 * accuracy + 1, 0.97, label, va="top", transform=axes.get_xaxis_transform())
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(xlabel="Keyphrases that are the reference's (%)", ylabel="ROUGE-1 above BASE, K = 1")
        axes.set(title="Analysis: the gain from keyphrases, with 95% intervals", xlim=(0, 100))
        axes.legend(loc="lower right", frameon=False)

    return plots.Picture(on_axes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep", type=Path, help="the folder of a finished sweeps/claim_keyphrases")
    parser.add_argument("corpus", help="the corpus that it was run on")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    process.start()
    results, runs = SweepFolder(args.sweep).read().results, args.sweep / "runs"
    (cache := args.sweep / "keyphrase_accuracy").mkdir(exist_ok=True)

    records = list(Corpus.open(args.corpus).records("test")[: results[0]["scores"]["articles"]])
    (tagger,) = runs.glob("keyphrase-model-*")
    ranked = cached(cache / "predicted.json", lambda: model_finder(read_model(tagger)).rank(records, 5))
    right = [record.keyphrases[0] for record in records]
    wrong = [next(p for p in each if not is_same(p, gold)) for each, gold in zip(ranked, right, strict=True)]
    accuracy = float(np.mean([is_same(each[0], gold) for each, gold in zip(ranked, right, strict=True)]))
    print(f"The tagger's first keyphrase is the reference's for {accuracy:.1%} of {len(records)} articles.")

    def scores(system: str, name: str, phrases: list[str]) -> np.ndarray:
        def of_run(run: str) -> list[float]:
            return cached(cache / f"{run}-{name}.json", lambda: rouge1(runs / run, records, phrases))

        return np.array([of_run(result["run"]) for result in results if result["system"] == system])

    baseline = scores(BASELINE, "none", right)  # BASE reads no keyphrase.
    systems = [name for name in dict.fromkeys(result["system"] for result in results) if name != BASELINE]
    gains = {}
    for system in systems:
        with_right, with_wrong = scores(system, "right", right), scores(system, "wrong", wrong)
        gains[system] = {
            p: gain(p * with_right + (1 - p) * with_wrong, baseline, len(systems))
            for p in sorted({*np.linspace(0, 1, 11).tolist(), accuracy, PAPER_ACCURACY})
        }
        for p in (0, accuracy, PAPER_ACCURACY, 1):
            each = gains[system][p]
            print(f"{system} at {p:.0%}: {each.difference:+.2f} ({each.low:+.2f} to {each.high:+.2f})")
    if args.plot:
        plots.save(draw(gains, accuracy), args.plot)


if __name__ == "__main__":
    main()
