"""`fit` on real news, and then the scores of its headlines."""

import dataclasses
import logging
from typing import NamedTuple

from kh_jax import storage
from kh_jax.experiments import fit
from kh_jax.experiments.demo_news import demo_corpus
from kh_jax.experiments.evaluation import Evaluation, evaluate_headlines
from kh_jax.experiments.results import headline_samples
from kh_jax.inference.pipeline import Pipeline
from kh_jax.inference.saved_model import read_model
from kh_jax.reading.record import Record
from kh_jax.training.run_folder import write_evaluation

_SCORED_ARTICLES = 20

log = logging.getLogger(__name__)


class Demo(NamedTuple):
    run: str
    records: list[Record]
    evaluation: Evaluation


def run_demo(out: storage.PathLike) -> Demo:
    """Whatever an earlier call finished in `out` is used again."""
    folder = storage.path(out)
    fit.start(folder)
    log.info("1/4 Preparing the articles.")
    corpus = demo_corpus(folder / "corpus")
    run = fit.train_models(corpus, folder)

    log.info("\n4/4 Writing headlines for %d articles that training never saw.", _SCORED_ARTICLES)
    pipeline = Pipeline(read_model(run))
    every = corpus.splits["test"] // _SCORED_ARTICLES
    records = [
        dataclasses.replace(record, keyphrases=())
        for record in corpus.records("test")[::every][:_SCORED_ARTICLES]
    ]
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
