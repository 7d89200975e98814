"""`fit` on real news, and then the scores of its headlines."""

import logging
from typing import NamedTuple

from kh_jax import storage
from kh_jax.data.dataset import Dataset, Split
from kh_jax.evaluation.evaluator import Evaluated, evaluate_model
from kh_jax.inference.saved_model import read_model
from kh_jax.reading.record import Record
from kh_jax.training.run_folder import write_evaluation
from kh_jax.workflows import fit
from kh_jax.workflows.demo_news import demo_corpus

_SCORED_ARTICLES = 20

log = logging.getLogger(__name__)


class Demo(NamedTuple):
    run: str
    records: list[Record]
    evaluation: Evaluated


def run_demo(out: storage.PathLike) -> Demo:
    """Whatever an earlier call finished in `out` is used again."""
    folder = storage.path(out)
    fit.start(folder)
    log.info("1/4 Preparing the articles.")
    corpus = demo_corpus(folder / "corpus")
    run = fit.train_models(corpus, folder)

    log.info("\n4/4 Writing headlines for %d articles that training never saw.", _SCORED_ARTICLES)
    records = list(corpus.records("test")[:: corpus.splits["test"] // _SCORED_ARTICLES][:_SCORED_ARTICLES])
    split = Split(Dataset(corpus.location), "test", None, records, corpus.fingerprint)
    found = evaluate_model(read_model(run), split, 3)
    about = {"corpus": "corpus", "split": "test", "averaged": None, "trained_on": 0}
    write_evaluation(run, corpus.fingerprint, about | found.scores | {"details": found.details})
    return Demo(str(run), records, found)
