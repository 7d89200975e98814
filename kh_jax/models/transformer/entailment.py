"""An encoder with an entailment classification head, which predicts whether one text follows from another."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.models.interface import Vocabulary
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.models.transformer.encoder import Encoder


@dataclass(frozen=True)
class Entailment:
    """The config of an entailment classifier, which is loaded pretrained and is never trained here.

    `labels` is the number of classes.
    """

    backbone: Backbone
    labels: int
    classifier: Callable[["Entailment", Execution, nnx.Rngs], nnx.Module]

    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> nnx.Module:
        return self.classifier(self, execution, rngs)


class Classifier(nnx.Module):
    """The entailment classifier of RoBERTa and XLM-R."""

    def __init__(self, config: Entailment, execution: Execution, rngs: nnx.Rngs) -> None:
        backbone = config.backbone
        self.embeddings = backbone.resolved_family.embeddings(backbone, execution, rngs)
        self.encoder = Encoder(backbone, execution, rngs)
        self.pool = nnx.Linear(backbone.width, backbone.width, rngs=rngs)
        self.classify = nnx.Linear(backbone.width, config.labels, rngs=rngs)

    def constants(self) -> None:
        """Returns None, because this classifier, unlike DeBERTa's, has no arrays to precompute."""

    def __call__(self, ids: jax.Array, constants: None) -> jax.Array:
        """Returns the label probabilities [pair, label] for `ids` [pair, position], which hold both texts."""
        first_token = self.encoder(self.embeddings, ids, Dropout())[:, 0].astype(jnp.float32)
        return jax.nn.softmax(self.classify(jnp.tanh(self.pool(first_token))))
