"""The whole job on real news: prepare, train a keyphrase tagger and a headline model, and score them."""

import dataclasses
import logging
from typing import NamedTuple

import jax

from kh_jax import storage
from kh_jax.config.gin_files import load_config
from kh_jax.corpus.store import Corpus
from kh_jax.devices import precision, process
from kh_jax.errors import UserError
from kh_jax.experiments.demo_news import demo_corpus
from kh_jax.experiments.evaluation import Evaluation, evaluate_headlines
from kh_jax.experiments.results import headline_samples
from kh_jax.inference.export import write_export
from kh_jax.inference.pipeline import Pipeline
from kh_jax.inference.saved_model import read_model
from kh_jax.reading.record import Record
from kh_jax.stored import KEYPHRASE_MODEL
from kh_jax.training.loop import Ending
from kh_jax.training.run_folder import write_evaluation
from kh_jax.training.train import train

# Sized for six minutes in all on two CPU cores, which are much faster if they have bfloat16. On a slower
# machine, training stops at the time limit.
_STEPS, _MINUTES = {"bfloat16": 150, "float32": 60}, 2.25
_SCORED_ARTICLES = 50

log = logging.getLogger(__name__)


class Demo(NamedTuple):
    run: str
    records: list[Record]
    evaluation: Evaluation


def run_demo(out: storage.PathLike) -> Demo:
    """Whatever an earlier call finished in `out` is used again."""
    folder = storage.path(out)
    if folder.is_file():
        raise UserError(f"{folder} is a file. Choose another --out.")
    storage.check_local_folder(folder)
    process.start()
    run, tagger = folder / "run", folder / "tagger"
    log.info("1/4 Preparing the articles.")
    corpus = demo_corpus(folder / "corpus")
    log.info("\n2/4 Training a tagger to find keyphrases.")
    _train("runs/keyphrases", [], tagger, corpus, None)
    log.info("\n3/4 Fine-tuning Flan-T5 to write headlines.")
    steps = _STEPS[precision.compute_dtype("auto", jax.devices())]
    bindings = [f"Training.steps={steps}", "Training.validation_examples=32"]
    _train("runs/headlines", bindings, run, corpus, _MINUTES)
    if not (run / KEYPHRASE_MODEL).exists():
        write_export(read_model(tagger), run / KEYPHRASE_MODEL)

    log.info("\n4/4 Writing headlines for %d articles that training never saw.", _SCORED_ARTICLES)
    pipeline = Pipeline(read_model(run))
    every = corpus.splits["test"] // _SCORED_ARTICLES
    records = [dataclasses.replace(record, keyphrases=()) for record in corpus.records("test")[::every]]
    evaluation = evaluate_headlines(pipeline, records, 3, pipeline.settings())
    about = {
        "corpus": "corpus",
        "split": "test",
        "step": pipeline.saved.history["step"],
        "keyphrases": "slot",
        "averaged": None,
        "trained_on": 0,
    }
    samples = headline_samples(records, evaluation.outcomes)
    write_evaluation(run, corpus.fingerprint, about | evaluation.scores | {"samples": samples})
    return Demo(str(run), records, evaluation)


def _train(
    config: str, bindings: list[str], out: storage.PathLike, corpus: Corpus, minutes: float | None
) -> None:
    if (
        train(load_config([config], bindings), out, corpus.location, minutes=minutes, time_is_final=True)
        >= Ending.INTERRUPTED
    ):
        raise KeyboardInterrupt
