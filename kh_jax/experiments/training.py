"""The trainer, handed what it may not import: a model to start from, and decoding for its validations."""

import dataclasses
import functools
from collections.abc import Collection

from kh_jax import storage
from kh_jax.config.sections import Config
from kh_jax.data.dataset import Dataset
from kh_jax.experiments import evaluation
from kh_jax.experiments.own_metrics import OwnMetrics, check_metrics
from kh_jax.inference.finders import finds_keyphrases, model_finder
from kh_jax.inference.pipeline import Pipeline
from kh_jax.inference.saved_model import SavedModel, read_model
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.metrics.headlines import headline_metrics
from kh_jax.metrics.keyphrases import keyphrase_metrics
from kh_jax.models.parameters import Weights
from kh_jax.own_code import modules_of
from kh_jax.training.loop import Ending
from kh_jax.training.run_folder import Run
from kh_jax.training.train import train
from kh_jax.training.validation import Scorer, Validated
from kh_jax.training.warm_start import Donor, WarmStart

_SAMPLES = 8
_ROUGES = ("rouge1", "rouge2", "rougeL")


def train_on(
    config: Config,
    out: storage.PathLike,
    data: Dataset,
    *,
    init_from: str | None = None,
    imports: Collection[str] = (),
    minutes: float | None = None,
    profile: int | None = None,
) -> Ending:
    """`imports` are the modules that `init_from` may use, besides the config's own."""
    check_metrics(config.evaluation)
    return train(
        config,
        out,
        data.corpus,
        minutes=minutes,
        profile=profile,
        task=data.task,
        task_module=data.task_module,
        start=warm_start(init_from, [*imports, *modules_of(config)]) if init_from else None,
        make_scorer=functools.partial(_scorer, data),
    )


def warm_start(location: str, imports: Collection[str]) -> WarmStart:
    @functools.cache
    def read() -> Donor:
        saved = read_model(location, imports=imports)
        return Donor(saved.config, saved.tokenizer, saved.weights, saved.history["step"])

    return WarmStart(storage.path(location).name, read)


def _scorer(data: Dataset, run: Run) -> Scorer:
    saved = SavedModel(run.config, run.tokenizer, Idf.empty(), {}, {}, None)
    return (_KeyphraseScorer if finds_keyphrases(saved) else _HeadlineScorer)(saved, data)


class _HeadlineScorer:
    """One unchecked headline for each article, around its own first keyphrase, as the loss has it."""

    def __init__(self, saved: SavedModel, data: Dataset) -> None:
        split = data.split(["validation"], saved.config.training.decode_examples)
        self._records, self._headliner = list(split.records), Pipeline(saved)
        self._own = OwnMetrics(saved.config.evaluation, split, self._headliner.searcher.runner)
        self.names = [*_ROUGES, *_apart(self._own([[record.headline] for record in self._records]))]

    def __call__(self, weights: Weights) -> Validated:
        saved, runner = self._headliner.saved, self._headliner.searcher.runner
        decoding = dataclasses.replace(saved.config.decoding, check=False)
        runner.use(weights)
        outcomes = list(self._headliner.stream(self._records, 1, decoding))
        texts = [[headline.text for headline in outcome.headlines] for outcome in outcomes]
        own = self._own(texts, evaluation.first_scores(outcomes))
        runner.use({})  # The devices' memory goes back to training.
        references = evaluation.references_of(
            self._records, saved.tokenizer.masks_digits and not decoding.refill_digits
        )
        rouge = headline_metrics(texts, references, [1], saved.config.features.language)
        samples = [
            (record.headline, "".join(found)) for record, found in zip(self._records, texts, strict=True)
        ]
        return Validated({name: rouge[f"{name}@1"] for name in _ROUGES} | _apart(own), samples[:_SAMPLES])


def _apart(own: dict[str, float]) -> dict[str, float]:
    """A Task often has a ROUGE of its own."""
    return {f"own_{name}" if name in (*_ROUGES, "loss") else name: value for name, value in own.items()}


class _KeyphraseScorer:
    names = ("recall@1", "recall@5")

    def __init__(self, saved: SavedModel, data: Dataset) -> None:
        self._records = list(data.split(["validation"], saved.config.training.decode_examples).records)
        self._finder = model_finder(saved)

    def __call__(self, weights: Weights) -> Validated:
        self._finder.runner.use(weights)
        ranked = evaluation.ranked_keyphrases(self._finder, self._records, 5)
        self._finder.runner.use({})
        gold = [next(iter(record.keyphrases), "") for record in self._records]
        scores = keyphrase_metrics(ranked, gold, [1, 5])
        samples = [(wanted, "; ".join(found)) for wanted, found in zip(gold, ranked, strict=True)]
        return Validated({name: scores[name] for name in self.names}, samples[:_SAMPLES])
