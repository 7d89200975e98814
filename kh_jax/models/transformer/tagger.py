"""SLOT, the keyphrase tagger of Liu et al. (2020): an encoder that predicts a span's first and last token."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.attention_kernels import MASKED
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import Linear
from kh_jax.layers.output import Scores
from kh_jax.models.interface import ModelConfig, ModelInputs, Shapes, Trainable, Vocabulary
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.models.transformer.encoder import Encoder


@dataclass(frozen=True)
class Slot(ModelConfig):
    """The keyphrase tagger: an encoder that predicts the keyphrase's first and last token in the article.

    All its settings are in `Backbone`.
    """

    backbone: Backbone = field(default_factory=Backbone)

    def build(self, vocabulary: Vocabulary, execution: Execution, rngs: nnx.Rngs) -> "SpanTagger":
        return SpanTagger(self.backbone, execution, rngs)


class SpanTagger(Trainable):
    def __init__(self, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> None:
        self.backbone = backbone
        self.embeddings = backbone.resolved_family.embeddings(backbone, execution, rngs)
        self.encoder = Encoder(backbone, execution, rngs)
        self.span = Linear(
            backbone.width,
            2,
            init=nnx.initializers.normal(0.02),
            execution=execution,
            rngs=rngs,
            axes=("width", None),
        )

    def span_log_probs(self, inputs: jax.Array, dropout: Dropout) -> jax.Array:
        """Returns [batch, 2, source]: the log-probabilities of the span's first and last position."""
        logits = self.span(self.encoder(self.embeddings, inputs, dropout), float32_output=True).swapaxes(1, 2)
        return jax.nn.log_softmax(jnp.where(inputs[:, None] >= 0, logits, MASKED))

    def score(
        self,
        batch: ModelInputs,
        dropout: Dropout,
        label_smoothing: float = 0.0,
        full_distribution: bool = False,
    ) -> Scores:
        """Scores the span's two ends. The distribution is over source positions instead of the vocabulary."""
        inputs, targets = batch["inputs"], batch["targets"]
        log_probs = self.span_log_probs(inputs, dropout)
        nll = -jnp.take_along_axis(log_probs, jnp.maximum(targets, 0)[..., None], -1)[..., 0]
        is_token = inputs[:, None] >= 0
        uniform_loss = -jnp.where(is_token, log_probs, 0).sum(-1) / jnp.maximum(is_token.sum(-1), 1)
        losses = (1 - label_smoothing) * nll + label_smoothing * uniform_loss
        return Scores.masked(targets, nll, losses, log_probs if full_distribution else None)

    def flops(self, shapes: Shapes) -> float:
        batch, source = shapes["inputs"]
        return batch * self.backbone.encoder_layers * self.backbone.block_flops(source)
