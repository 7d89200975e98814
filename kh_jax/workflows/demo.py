"""The `demo` command: trains as `fit` does on a small set of real news, and scores the headlines."""

import logging
from typing import NamedTuple

from kh_jax import storage
from kh_jax.data.dataset import Dataset, Split
from kh_jax.evaluation.evaluator import EvaluationResult, evaluate_model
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
    evaluation: EvaluationResult


def run_demo(out: storage.PathLike) -> Demo:
    """Runs the demo in the folder `out`, and reuses whatever an earlier call finished there."""
    folder = storage.path(out)
    fit.start_jax_on_one_host(folder)
    log.info("1/4 Preparing the articles.")
    corpus = demo_corpus(folder / "corpus")
    run = fit.train_models(corpus, folder)  # This logs stages 2/4 and 3/4.

    log.info("\n4/4 Writing headlines for %d articles that training never saw.", _SCORED_ARTICLES)
    records = list(corpus.records("test")[:: corpus.splits["test"] // _SCORED_ARTICLES][:_SCORED_ARTICLES])
    # The split's `limit` is None, because the records are already chosen.
    split = Split(Dataset(corpus.location), "test", None, records, corpus.fingerprint)
    evaluation = evaluate_model(read_model(run), split, 3)  # Each article gets 3 headlines.
    # No checkpoints were averaged, and no test article had to be left out because the model trained on it.
    # The corpus is named after its folder.
    header = {"corpus": "corpus", "split": "test", "averaged": None, "trained_on": 0}
    write_evaluation(run, corpus.fingerprint, header | evaluation.scores | {"details": evaluation.details})
    return Demo(str(run), records, evaluation)
