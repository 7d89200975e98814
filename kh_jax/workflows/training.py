"""Connects the trainer to inference, which the `training` package may not import.

`train_on` calls `train` with the two things that need inference code: the saved models to warm-start from or
to distil, and a scorer that decodes validation examples.
"""

import functools
from collections.abc import Collection

import numpy as np

from kh_jax import storage
from kh_jax.backbones.tensor2tensor_folder import is_tensor2tensor_folder
from kh_jax.config.sections import Config
from kh_jax.corpus.store import Corpus
from kh_jax.data.dataset import Dataset, Split
from kh_jax.errors import UserError
from kh_jax.evaluation import scoring
from kh_jax.evaluation.custom_metrics import CustomMetrics, check_metrics
from kh_jax.inference.finders import finds_keyphrases, model_finder
from kh_jax.inference.pipeline import Pipeline
from kh_jax.inference.saved_model import SavedModel, read_model
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.metrics.keyphrases import keyphrase_metrics
from kh_jax.metrics.rouge import METRICS as ROUGE_METRICS
from kh_jax.models.custom_code import modules_of
from kh_jax.models.parameters import Weights
from kh_jax.storage.file_names import CHECKER
from kh_jax.text.detection import infer_language
from kh_jax.text.languages import ENGLISH
from kh_jax.training.loop import StopReason
from kh_jax.training.run_folder import Run
from kh_jax.training.train import train
from kh_jax.training.validation import Scorer, ValidationResult
from kh_jax.training.warm_start import LazySourceModel, SourceModel, read_tensor2tensor_model

_SAMPLES = 8
# Validation decodes as many headlines per article as `evaluate` does by default. It scores only the first,
# but which one comes first can depend on how many are decoded.
_HEADLINES = 3


def train_on(
    config: Config,
    out: storage.PathLike,
    data: Dataset,
    *,
    init_from: str | None = None,
    teacher: str | None = None,
    imports: Collection[str] = (),
    minutes: float | None = None,
    fraction: float = 1.0,
    profile: int | None = None,
) -> StopReason:
    """Trains or resumes the run `out`, and returns how training ended.

    Args:
        init_from: the run, export or Tensor2Tensor folder to take the initial weights from.
        teacher: the model to distil.
        imports: the modules that `init_from` and `teacher` may use, besides those of `config`.
        minutes, fraction, profile: as in `train`.
    """
    imports = [*imports, *modules_of(config)]
    check_metrics(config.evaluation)
    return train(
        config,
        out,
        data,
        minutes=minutes,
        fraction=fraction,
        profile=profile,
        start=warm_start(init_from, imports) if init_from else None,
        teacher=warm_start(teacher, imports) if teacher else None,
        imports=imports,
        make_scorer=functools.partial(_make_scorer, data, out),
    )


def warm_start(location: str, imports: Collection[str]) -> LazySourceModel:
    """Returns a handle that reads the model at `location` when it is first needed, and only once."""

    @functools.cache
    def read() -> SourceModel:
        if is_tensor2tensor_folder(location):
            return read_tensor2tensor_model(location)
        saved = read_model(location, imports=imports)
        return SourceModel(saved.config, saved.tokenizer, saved.weights, saved.history["step"])

    return LazySourceModel(location, read)


def _make_scorer(data: Dataset, out: storage.PathLike, run: Run, trained: np.ndarray) -> Scorer:
    """Builds the validation scorer. It skips the training articles, whose hashes are in `trained`."""
    idf = Corpus.open(data.corpus).idf() if data.corpus else Idf.empty()
    checker = storage.path(out) / CHECKER
    has_checker = (checker / "config.json").exists()
    # This model has no weights or history. The scorer is given the current weights at each validation.
    saved = SavedModel(run.config, run.tokenizer, idf, {}, {}, None, str(checker) if has_checker else None)
    split = data.split(["validation"], run.config.training.decode_examples).without(trained)
    # English is the default, so a stored run may record it whatever the language of its text.
    if run.config.features.language == ENGLISH:
        saved = saved.with_language(infer_language([record.article for record in split.records]))
    return _KeyphraseScorer(saved, split) if finds_keyphrases(saved) else _HeadlineScorer(saved, split)


class _HeadlineScorer:
    """Scores each validation article's first headline, as `evaluate` does.

    As there, a keyphrase finder picks the keyphrase from the article, without seeing the reference headline.
    """

    def __init__(self, saved: SavedModel, split: Split) -> None:
        self._records, self._pipeline = list(split.records), Pipeline(saved)
        if not all(record.headline for record in self._records):
            raise UserError(
                "Training.decode_examples needs validation articles that have headlines. Bind it to 0."
            )
        # Loads the entailment model now, so that a missing one fails before the first step.
        self._pipeline.checker(self._pipeline.settings())
        self._custom_metrics = CustomMetrics(saved.config.evaluation, split, self._pipeline.searcher.runner)
        # Scoring the references themselves reveals the names of the custom metrics.
        (custom,) = self._custom_metrics([[record.headline] for record in self._records])
        self.names = [*ROUGE_METRICS, *_without_name_clashes(custom)]

    def __call__(self, weights: Weights) -> ValidationResult:
        pipeline = self._pipeline
        pipeline.searcher.runner.use(weights)
        result = scoring.evaluate_headlines(
            pipeline, self._records, _HEADLINES, pipeline.settings(), custom_metrics=self._custom_metrics
        )
        pipeline.searcher.runner.use({})  # Frees the device memory for training.
        samples = [
            (record.headline, "".join(headline.text for headline in outcome.headlines[:1]))
            for record, outcome in zip(self._records[:_SAMPLES], result.outcomes, strict=False)
        ]
        rouge = {name: result.scores[f"{name}@1"] for name in ROUGE_METRICS}
        # The scores of the user's custom metrics are under "own".
        return ValidationResult(rouge | _without_name_clashes(result.scores.get("own", {})), samples)


def _without_name_clashes(custom: dict[str, float]) -> dict[str, float]:
    """Prefixes "own_" to custom metrics that have a built-in name. A seqio Task often has its own ROUGE."""
    return {
        f"own_{name}" if name in (*ROUGE_METRICS, "loss") else name: value for name, value in custom.items()
    }


class _KeyphraseScorer:
    """Scores a model that finds keyphrases, by its recall of each validation article's first keyphrase."""

    names = ("recall@1", "recall@5")

    def __init__(self, saved: SavedModel, split: Split) -> None:
        self._records = list(split.records)
        self._finder, self._language = model_finder(saved), saved.config.features.language

    def __call__(self, weights: Weights) -> ValidationResult:
        self._finder.runner.use(weights)
        ranked = scoring.ranked_keyphrases(self._finder, self._records, 5)
        self._finder.runner.use({})
        gold = [next(iter(record.keyphrases), "") for record in self._records]
        scores = keyphrase_metrics(ranked, gold, [1, 5], self._language)
        samples = [(reference, "; ".join(phrases)) for reference, phrases in zip(gold, ranked, strict=True)]
        return ValidationResult({name: scores[name] for name in self.names}, samples[:_SAMPLES])
