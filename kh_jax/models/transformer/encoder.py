"""The Transformer encoder, which all backbone families share."""

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.layers.attention_kernels import AttentionMask
from kh_jax.layers.blocks import Attention, BlockConfig, FeedForward, Norm
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.embeddings import Embeddings
from kh_jax.layers.execution import Execution
from kh_jax.models.transformer.backbone import Backbone


class EncoderBlock(nnx.Module):
    def __init__(self, config: BlockConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.attention, self.attention_norm = Attention(config, rngs), Norm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config, rngs), Norm(config)

    def __call__(self, x: jax.Array, mask: AttentionMask, dropout: Dropout) -> jax.Array:
        rate = self.config.dropout
        queries, self_kv, attention_input = self.attention.project_separately(self.attention_norm.pre_norm(x))
        y = self.attention.self_attend(queries, self_kv, mask, dropout.fold("weights"))
        # In a post-norm block, the attention's input is also the residual. Using the copy that
        # `project_separately` returns lets `linear.fan_out` sum that input's gradients in an efficient order.
        x = x if self.config.norm_first else attention_input
        x = self.attention_norm.post_norm(x + dropout.fold("attention")(y, rate))
        y = self.feed_forward(self.feed_forward_norm.pre_norm(x), dropout.fold("hidden"))
        return self.feed_forward_norm.post_norm(x + dropout.fold("feed_forward")(y, rate))


class Encoder(nnx.Module):
    def __init__(self, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> None:
        self.config, self.execution = backbone.encoder_blocks(execution), execution
        self.blocks = nnx.List([EncoderBlock(self.config, rngs) for _ in range(backbone.encoder_layers)])
        self.relative = backbone.resolved_family.relative_bias(backbone, False, rngs)
        if self.config.norm_first:
            self.norm = Norm(self.config)

    def __call__(self, embeddings: Embeddings, ids: jax.Array, dropout: Dropout) -> jax.Array:
        """Returns the hidden states [batch, source, width] for `ids` [batch, source]."""
        x = dropout.fold("input")(embeddings(ids, jnp.arange(ids.shape[1])), self.config.dropout)
        mask = AttentionMask(ids >= 0, self.relative(ids.shape[1]) if self.relative else None)
        x = self.execution.run_layers(self.blocks, lambda block, i, x: block(x, mask, dropout.fold(i)), x)
        x = self.norm(x) if self.config.norm_first else x
        return dropout.fold("output")(x, self.config.dropout) if self.config.output_dropout else x
