"""Splits a run's weights into trained and frozen ones, and builds the models from them.

    State.weights               what a checkpoint holds: all weights, or under LoRA only the trained ones
    State.frozen["base"]        under LoRA, the model's other weights
    State.frozen["reference"]   the initial values of the weights that training changes
    State.frozen["teacher"]     the teacher's weights

`State.frozen` never changes. It has no optimiser state, and its matrices are held in the compute dtype.

The reference is the model as it was before training, which some objectives compare with. It shares with the
model every weight that training does not change.

`Optimizer.frozen` is a separate mechanism. The weights that it matches get no gradients, but without LoRA
they stay in `State.weights`.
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


class WeightSplit:
    """The split of one run's weights. `shapes` describes `State.weights`, and `frozen_shapes` describes
    `State.frozen`.

    `frozen_models` names the frozen models that the objective requires. If it includes the teacher and
    `teacher` is None, as in `kh-jax plan` without `--teacher`, the teacher has the model's architecture.
    """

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
        self.abstract_models = dict.fromkeys((BASE, REFERENCE, TEACHER), abstract_model)
        if teacher:
            self.abstract_models[TEACHER] = AbstractModel(
                teacher.model, abstract_model.vocabulary, abstract_model.execution
            )
        shapes = {
            BASE: base,
            REFERENCE: {
                name: x for name, x in self.trained(self.shapes).items() if not lora.is_adapter(name)
            },
            TEACHER: self.abstract_models[TEACHER].shapes,
        }
        # These are float32, as on disk. The step holds them in the compute dtype.
        self.frozen_shapes = {name: shapes[name] for name in (BASE, *frozen_models) if shapes[name]}

    def trained(self, weights: Weights) -> Weights:
        """Returns the weights that get gradients: all but those that match `Optimizer.frozen`."""
        return {name: weight for name, weight in weights.items() if name not in self._untrained}

    def in_compute_dtype(self, frozen: FrozenWeights) -> dict[str, Weights]:
        return {name: self.abstract_models[name].for_inference(weights) for name, weights in frozen.items()}

    def merged(self, weights: Weights, frozen: FrozenWeights) -> Weights:
        """Returns the model's ordinary weights, with LoRA's adapters merged into the base."""
        return lora.merge(self._lora, weights, frozen.get(BASE, {}))

    def frozen_models(self, weights: Weights, frozen: FrozenWeights) -> dict[str, Trainable]:
        """Builds the reference and the teacher, if required. The reference shares the model's untrained
        weights."""
        shared = {REFERENCE: weights | frozen.get(BASE, {}), TEACHER: {}}
        return {
            name: self.abstract_models[name].bind(shared[name] | frozen.get(name, {}))
            for name in self._frozen_models
        }
