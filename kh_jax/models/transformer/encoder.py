"""The embeddings and encoder of BERT, T5 and Tensor2Tensor's Transformer."""

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.precision import wide
from kh_jax.layers.attention_kernels import AttentionMask
from kh_jax.layers.blocks import Attention, BlockConfig, FeedForward, Norm
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import add_to_each, lookup, table
from kh_jax.layers.positions import RelativeBias, sinusoids
from kh_jax.models.transformer.backbone import Backbone


class Embeddings(nnx.Module):
    """One table for the article, the keyphrase and the headline.

    BERT adds learned positions, a type and a norm. Tensor2Tensor scales the vectors up and adds sinusoids.
    """

    def __init__(self, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> None:
        def drawn(rows: int, deviation: float) -> jax.Array:
            return deviation * jax.random.normal(rngs.params(), (rows, backbone.width))

        self.family, self.execution = backbone.family, execution
        deviation = {"t5": 1.0, "tensor2tensor": backbone.width**-0.5}.get(self.family, 0.02)
        self.words = table(drawn(backbone.vocabulary_size, deviation))
        if self.family == "bert":
            self.positions = table(drawn(backbone.positions, 0.02), None)
            self.types = nnx.Param(drawn(backbone.token_types, 0.02))
            self.norm = Norm(backbone.encoder_style(execution))

    def __call__(self, ids: jax.Array, positions: jax.Array | None) -> jax.Array:
        """[batch, position, width], for ids [batch, position]."""
        x = self.execution.place(lookup(self.words, ids, self.execution), "batch", None, "width")
        if self.family == "t5":
            return x
        if self.family == "tensor2tensor":
            width = x.shape[-1]
            return (wide(x) * width**0.5 + (0 if positions is None else sinusoids(positions, width))).astype(
                x.dtype
            )
        shared = self.types[...][0]
        if positions is not None:
            shared += lookup(self.positions, positions, self.execution)
        return self.norm(add_to_each(x, shared, self.execution))


class EncoderBlock(nnx.Module):
    def __init__(self, style: BlockConfig, rngs: nnx.Rngs) -> None:
        self.style = style
        self.attention, self.attention_norm = Attention(style, rngs), Norm(style)
        self.feed_forward, self.feed_forward_norm = FeedForward(style, rngs), Norm(style)

    def __call__(self, x: jax.Array, mask: AttentionMask, dropout: Dropout) -> jax.Array:
        rate = self.style.dropout
        queries, own, read = self.attention.project_long(self.attention_norm.before(x))
        y = self.attention.mix(queries, own, mask, dropout.fold("weights"))
        x = x if self.style.norm_first else read
        x = self.attention_norm.after(x + dropout.fold("attention")(y, rate))
        y = self.feed_forward(self.feed_forward_norm.before(x), dropout.fold("hidden"))
        return self.feed_forward_norm.after(x + dropout.fold("feed_forward")(y, rate))


class Encoder(nnx.Module):
    def __init__(self, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> None:
        self.style, self.execution = backbone.encoder_style(execution), execution
        self.blocks = nnx.List([EncoderBlock(self.style, rngs) for _ in range(backbone.encoder_layers)])
        if backbone.is_t5:
            self.relative = RelativeBias(
                backbone.heads, backbone.relative_buckets, backbone.relative_distance, False, rngs
            )
        if self.style.norm_first:
            self.norm = Norm(self.style)

    def __call__(self, embeddings: Embeddings, ids: jax.Array, dropout: Dropout) -> jax.Array:
        """Hidden states [batch, source, width] of ids [batch, source]."""
        x = dropout.fold("input")(embeddings(ids, jnp.arange(ids.shape[1])), self.style.dropout)
        mask = AttentionMask(ids >= 0, self.relative(ids.shape[1]) if self.style.t5 else None)
        x = self.execution.run_layers(self.blocks, lambda block, i, x: block(x, mask, dropout.fold(i)), x)
        x = self.norm(x) if self.style.norm_first else x
        return dropout.fold("output")(x, self.style.dropout) if self.style.t5 else x
