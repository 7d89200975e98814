"""Tensor2Tensor's Transformer. It is all new, and takes only its vocabulary from `Backbone.name`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from kh_jax.devices.precision import wide
from kh_jax.errors import UserError
from kh_jax.layers.blocks import BlockConfig
from kh_jax.layers.embeddings import Embeddings
from kh_jax.layers.execution import Execution
from kh_jax.layers.positions import sinusoids
from kh_jax.models.transformer.backbone import Backbone, Family


class SinusoidEmbeddings(Embeddings):
    """Scales the vectors up, and adds sinusoids."""

    bare = False

    def __call__(self, ids: jax.Array, positions: jax.Array | None) -> jax.Array:
        x = self.look_up(ids)
        width = x.shape[-1]
        return (wide(x) * width**0.5 + (0 if positions is None else sinusoids(positions, width))).astype(
            x.dtype
        )


class Tensor2Tensor(Family):
    name = "tensor2tensor"

    def settings(self, config: Mapping[str, Any], given: Backbone) -> dict[str, Any]:
        if given.pretrained or "vocab_size" not in config:
            raise UserError(
                "A Tensor2Tensor model has no pretrained weights, and needs a tokenizer's name. "
                "Start from sizes/transformer_base."
            )
        for name in ("width", "heads", "mlp_width", "encoder_layers", "decoder_layers"):
            if getattr(given, name) < 1:
                raise UserError(f"Backbone.{name} must be at least 1 in a Tensor2Tensor model.")
        if not given.head_width and given.width % given.heads:
            raise UserError(f"{given.heads} heads do not divide a width of {given.width}.")
        return {
            "vocabulary_size": config["vocab_size"],
            "head_width": given.width // given.heads,
            "activation": "relu",
            "norm_epsilon": 1e-6,
            "tied_output": True,
        }

    def encoder_blocks(self, backbone: Backbone, usual: BlockConfig) -> BlockConfig:
        return dataclasses.replace(usual, attention_bias=False)

    def embeddings(self, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> Embeddings:
        return SinusoidEmbeddings(
            backbone.vocabulary_size, backbone.width, backbone.width**-0.5, execution, rngs
        )
