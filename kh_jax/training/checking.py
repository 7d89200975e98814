"""What can be known of a config before it has data, weights or devices."""

from kh_jax.config.sections import Config
from kh_jax.errors import UserError
from kh_jax.models.interface import Execution, Vocabulary
from kh_jax.models.parameters import Blueprint
from kh_jax.training.schedules import learning_rate
from kh_jax.training.step import TrainStep
from kh_jax.training.tracing import metric_names


def check_buildable(config: Config) -> Blueprint:
    """Builds the model, the objective, the optimiser and the schedule of a resolved config, on shapes
    alone."""
    size = config.backbone.vocabulary_size if config.backbone else config.words.size  # type: ignore[union-attr]
    blueprint = Blueprint(config.model, Vocabulary(size, 1, 2, 0), Execution())
    metric_names(TrainStep(blueprint, config))
    if config.training.steps:
        learning_rate(config, 0)
    return blueprint


def check_keyphrases(config: Config, data_has_them: bool) -> None:
    needs_them = config.model.reads_keyphrase or config.features.target != "headline"
    if needs_them and not (data_has_them or config.denoising.enabled):
        raise UserError("It needs keyphrases. Prepare the corpus with `--keyphrases headline`.")
