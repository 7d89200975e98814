"""Each objective on real text, beside plain training for the same time.

    python benchmarks/objective_effects.py prepare ARTICLES.jsonl FOLDER
    python benchmarks/objective_effects.py time FOLDER --teacher RUN
    python benchmarks/objective_effects.py run FOLDER --teacher RUN

`prepare` makes three corpora with the same splits: plain, weighted, and with rejected headlines. A headline
that calls itself a "statement" weighs 0.1. A rejected headline is the real one with one word replaced by
another word of the article's opening. `time` measures each system's step, and needs a quiet machine. `run`
trains each system for as many steps as fit in --seconds, and scores it on the validation split. The teacher
is any larger run of the same recipe.
"""

import argparse
import dataclasses
import json
import random
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kh_jax.config.gin_files import load_config
from kh_jax.config.sections import Config
from kh_jax.corpus.prepare import prepare
from kh_jax.data.dataset import Dataset
from kh_jax.evaluation.held_out import without_training_articles
from kh_jax.evaluation.scoring import evaluate_headlines, references_of
from kh_jax.inference.likelihood import Likelihood
from kh_jax.inference.pipeline import Pipeline
from kh_jax.inference.saved_model import read_model, read_settings
from kh_jax.metrics.headlines import best_of_k
from kh_jax.metrics.significance import compare
from kh_jax.reading.locations import find_sources
from kh_jax.reading.record import REJECTED, Record
from kh_jax.reading.rows import ReadOptions, Tally
from kh_jax.reading.sources import read_records
from kh_jax.training.benchmark import benchmark
from kh_jax.workflows.training import train_on

_STATEMENT = re.compile(r"\bstatement\b", re.IGNORECASE)
_WORD = re.compile(r"\b[A-Za-z]{5,}\b")


class System(NamedTuple):
    """It trains for a `share` of the time, from the system named `start` or else the pretrained model, and is
    compared with `baseline`. One with no baseline is a first stage, and is not scored."""

    recipe: tuple[str, ...] = ()
    corpus: str = "plain"
    share: float = 1.0
    start: str | None = None
    baseline: str | None = "plain"


SYSTEMS = {
    "plain": System(),
    "weights": System(("objectives/weighted",), "weighted"),
    "lora": System(("Lora.rank = 16", "Schedule.learning_rate = 3e-3")),
    "distillation": System(("objectives/distillation",)),
    "spans": System(("objectives/denoising",), share=0.5, baseline=None),
    "spans, then plain": System(share=0.5, start="spans"),
    "lead": System(("objectives/denoising", "Denoising.method = 'lead_sentence'"), share=0.5, baseline=None),
    "lead, then plain": System(share=0.5, start="lead"),
    "plain, then more": System(share=0.5, start="plain"),
    "plain, then preference": System(("objectives/preference",), "pairs", 0.5, "plain", "plain, then more"),
}


def config_of(system: System, *bindings: str) -> Config:
    configs = ["runs/small_headlines", *(item for item in system.recipe if "=" not in item)]
    common = ["Features.source = 'article'", "Decoding.check = False", "Training.validation_examples = 16"]
    return load_config(configs, [*(item for item in system.recipe if "=" in item), *common, *bindings])


def corrupted(record: Record) -> str:
    chance, own = random.Random(record.headline), list(_WORD.finditer(record.headline))
    others = [
        word for word in _WORD.findall(record.article[:400]) if word.lower() not in record.headline.lower()
    ]
    if not (own and others):
        return ""
    place, word = chance.choice(own), chance.choice(others)
    word = word.upper() if place[0].isupper() else word.title() if place[0].istitle() else word.lower()
    return record.headline[: place.start()] + word + record.headline[place.end() :]


def write_corpora(articles: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "rows.jsonl").open("w") as file:
        for record in read_records(find_sources([articles]), ReadOptions(), Tally(), need_headline=True):
            if isinstance(record, Record) and (rejected := corrupted(record)):
                row = {"id": record.id, "article": record.article, "headline": record.headline}
                weight = 0.1 if _STATEMENT.search(record.headline) else 1
                file.write(json.dumps(row | {"weight": weight, "rejected": rejected}) + "\n")
    prepare(folder / "rows.jsonl", folder / "plain")
    prepare(folder / "rows.jsonl", folder / "weighted", weight_column="weight")
    prepare(folder / "rows.jsonl", folder / "pairs", rejected_column="rejected")


def time_steps(folder: Path, teacher: str) -> None:
    seconds: dict[str, float] = {}
    for system in SYSTEMS.values():
        if repr(system.recipe) not in seconds:
            taught = read_settings(teacher)[0] if "objectives/distillation" in system.recipe else None
            found = benchmark(config_of(system), 8, str(folder / system.corpus), taught)
            seconds[repr(system.recipe)] = found["step_seconds"]
    (folder / "step_seconds.json").write_text(json.dumps(seconds, indent=2))


def scores_of(run: Path, records: list[Record]) -> dict[str, Any]:
    """One headline for each article, around TF-IDF's keyphrase. A pair is right if the real headline is the
    likelier."""
    pipeline = Pipeline(read_model(run))
    outcomes = evaluate_headlines(pipeline, records, 1, pipeline.settings()).outcomes
    texts = [[headline.text for headline in outcome.headlines] for outcome in outcomes]
    likelihood = Likelihood(pipeline.searcher.runner)
    rejected = [dataclasses.replace(record, headline=record.columns[REJECTED]) for record in records]
    return {
        "rouge1": list(best_of_k(texts, references_of(records), 1)["rouge1"]),
        "statements": 100 * np.mean([bool(_STATEMENT.search(" ".join(group))) for group in texts]),
        "pairs": 100 * np.mean(np.greater(likelihood(records), likelihood(rejected))),
        "headlines": texts,
    }


def run_systems(folder: Path, teacher: str, seconds: float, articles: int) -> None:
    step_seconds = json.loads((folder / "step_seconds.json").read_text())
    records = list(
        without_training_articles(
            Dataset(str(folder / "pairs")).split(["validation"], articles), teacher
        ).records
    )
    print("| System | Steps | ROUGE-1 | Difference | Statements | Pairs right |\n|---|---|---|---|---|---|")
    found = {}
    for name, system in SYSTEMS.items():
        steps, run = round(system.share * seconds / step_seconds[repr(system.recipe)]), folder / "runs" / name
        if not (file := run / "scores.json").exists():
            train_on(
                config_of(system, f"Training.steps = {steps}"),
                run,
                Dataset(str(folder / system.corpus)),
                init_from=system.start and str(folder / "runs" / system.start),
                teacher=teacher if "objectives/distillation" in system.recipe else None,
            )
            file.write_text(json.dumps(scores_of(run, records) if system.baseline else {}))
        found[name] = scores = json.loads(file.read_text())
        if not system.baseline:
            print(f"| {name} | {steps} | | | | |", flush=True)
            continue
        lead = compare(scores["rouge1"], found[system.baseline]["rouge1"])
        print(
            f"| {name} | {steps} | {np.mean(scores['rouge1']):.1f} | {lead.difference:+.1f} "
            f"({lead.low:.1f} to {lead.high:.1f}) | {scores['statements']:.0f}% | {scores['pairs']:.0f}% |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    stages = parser.add_subparsers(dest="stage", required=True)
    preparing, timing, running = map(stages.add_parser, ("prepare", "time", "run"))
    preparing.add_argument("articles")
    for stage in (preparing, timing, running):
        stage.add_argument("folder", type=Path)
    for stage in (timing, running):
        stage.add_argument("--teacher", required=True)
    running.add_argument("--seconds", type=float, default=100, help="of training for each system")
    running.add_argument("--articles", type=int, default=150, help="to score")
    args = parser.parse_args()
    if args.stage == "prepare":
        write_corpora(args.articles, args.folder)
    elif args.stage == "time":
        time_steps(args.folder, args.teacher)
    else:
        run_systems(args.folder, args.teacher, args.seconds, args.articles)


if __name__ == "__main__":
    main()
