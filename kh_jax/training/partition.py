"""Which of a run's weights are trained, which are frozen, and the models that are made of them.

    State.weights               what a checkpoint holds: all weights, or under LoRA only the trained ones
    State.frozen["base"]        under LoRA, the model's other weights
    State.frozen["reference"]   the starting values of the trained weights. The reference shares the rest
    State.frozen["teacher"]     the teacher's weights

`State.frozen` never changes. It has no optimiser state, and its matrices are held in the compute dtype.
"""

from collections.abc import Collection, Mapping

from kh_jax.config.sections import Config
from kh_jax.models.interface import Trainable
from kh_jax.models.parameters import AbstractModel, Weights
from kh_jax.training import lora
from kh_jax.training.objectives import REFERENCE, TEACHER
from kh_jax.training.optimizers import frozen_names

BASE = "base"

FrozenWeights = Mapping[str, Weights]


class Partition:
    """`frozen_models` are those that the objective requires. If a teacher is among them and none is given, as
    in planning, it has the model's own size."""

    def __init__(
        self,
        abstract_model: AbstractModel,
        config: Config,
        frozen_models: Collection[str],
        teacher: Config | None,
    ) -> None:
        self._lora, self._frozen_models = config.lora, frozen_models
        self.shapes, base = lora.split(config, abstract_model.shapes)
        self._untrained = frozen_names(config.optimizer, abstract_model.shapes)
        self.blueprints = dict.fromkeys((BASE, REFERENCE, TEACHER), abstract_model)
        if teacher:
            self.blueprints[TEACHER] = AbstractModel(
                teacher.model, abstract_model.vocabulary, abstract_model.execution
            )
        shapes = {
            BASE: base,
            REFERENCE: {
                name: x for name, x in self.trained(self.shapes).items() if not lora.is_adapter(name)
            },
            TEACHER: self.blueprints[TEACHER].shapes,
        }
        # In float32, as they are stored.
        self.frozen_shapes = {name: shapes[name] for name in (BASE, *frozen_models) if shapes[name]}

    def trained(self, weights: Weights) -> Weights:
        return {name: weight for name, weight in weights.items() if name not in self._untrained}

    def in_compute_dtype(self, frozen: FrozenWeights) -> dict[str, Weights]:
        return {name: self.blueprints[name].for_inference(weights) for name, weights in frozen.items()}

    def merged(self, weights: Weights, frozen: FrozenWeights) -> Weights:
        """The model's plain weights."""
        return lora.merge(self._lora, weights, frozen.get(BASE, {}))

    def model(self, weights: Weights, frozen: FrozenWeights) -> Trainable:
        return self.blueprints[BASE].bind(self.merged(weights, frozen))

    def frozen_models(self, weights: Weights, frozen: FrozenWeights) -> dict[str, Trainable]:
        shared = {REFERENCE: weights | frozen.get(BASE, {}), TEACHER: {}}
        return {
            name: self.blueprints[name].bind(shared[name] | frozen.get(name, {}))
            for name in self._frozen_models
        }
