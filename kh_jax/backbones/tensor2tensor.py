"""Tensor2Tensor's Transformer.

`Backbone.name` is either a Tensor2Tensor training folder, or any other model, whose vocabulary is then used
for a newly initialised Transformer.
"""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.backbones.tensor2tensor_folder import NORM_AFTER, is_tensor2tensor_folder, read_subwords
from kh_jax.devices.precision import to_float32
from kh_jax.errors import UserError
from kh_jax.layers.blocks import BlockConfig
from kh_jax.layers.embeddings import Embeddings
from kh_jax.layers.execution import Execution
from kh_jax.layers.positions import sinusoids
from kh_jax.models.transformer.backbone import Backbone, Family

_SIZES = ("width", "heads", "mlp_width", "encoder_layers", "decoder_layers")
# The number of rows in Tensor2Tensor's target space table. One row is added to the encoder's input to
# identify the kind of output, such as its language. Only that row is kept here, but the scale of its Glorot
# initialisation depends on this number.
_TARGET_SPACES = 32
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "output": "output_transform"}

log = logging.getLogger(__name__)


class SinusoidEmbeddings(Embeddings):
    """Multiplies the token embeddings by the square root of the width, and adds sinusoidal positions.

    With `zero_start`, the decoder's first input has a zero vector in place of the start token's embedding.
    """

    tokens_only = False  # These embeddings add positions.

    def __init__(self, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> None:
        width = backbone.width
        super().__init__(backbone.vocabulary_size, width, width**-0.5, execution, rngs)
        self.zero_start = backbone.zero_start
        self.target_space = (
            nnx.Param(nnx.initializers.glorot_uniform()(rngs.params(), (_TARGET_SPACES, width))[0])
            if backbone.target_space
            else None
        )

    def _embed(self, ids: jax.Array, positions: jax.Array | None, scale: Any, shift: Any) -> jax.Array:
        x = self.lookup_tokens(ids)
        width = x.shape[-1]
        shift = shift + (0 if positions is None else sinusoids(positions, width))
        return (to_float32(x) * (scale * width**0.5) + shift).astype(x.dtype)

    def __call__(self, ids: jax.Array, positions: jax.Array | None) -> jax.Array:
        return self._embed(ids, positions, 1, 0 if self.target_space is None else self.target_space[...])

    def for_decoder(self, ids: jax.Array, positions: jax.Array) -> jax.Array:
        return self._embed(
            ids, positions, jnp.where(positions > 0, 1.0, 0.0)[:, None] if self.zero_start else 1, 0
        )


class Tensor2Tensor(Family):
    name = "tensor2tensor"

    def settings(self, config: Mapping[str, Any], overrides: Backbone) -> dict[str, Any]:
        """`config` is a training folder's hyperparameters, or another model's `config.json`.

        `overrides` holds the settings that the user bound, which take precedence over `config`.
        """
        settings = {
            "activation": "relu",
            "norm_epsilon": 1e-6,
            "tied_output": True,
            "target_space": True,
            "zero_start": True,
        }
        if is_tensor2tensor_folder(overrides.name):
            settings |= _settings_from_hparams(config, overrides)
        elif overrides.pretrained or "vocab_size" not in config:
            raise UserError(
                "Backbone.name must be a Tensor2Tensor training folder. For a new model with another's "
                "vocabulary, start from sizes/transformer_base."
            )
        else:
            settings["vocabulary_size"] = config["vocab_size"]
        sizes: dict[str, Any] = {name: getattr(overrides, name) or settings.get(name, 0) for name in _SIZES}
        for name in (name for name, size in sizes.items() if size < 1):
            raise UserError(f"Backbone.{name} must be at least 1 in a Tensor2Tensor model.")
        if not overrides.head_width and sizes["width"] % sizes["heads"]:
            raise UserError(f"{sizes['heads']} heads do not divide a width of {sizes['width']}.")
        return settings | {"head_width": sizes["width"] // sizes["heads"]}

    def includes_decoder(self, backbone: Backbone) -> bool:
        return backbone.pretrained

    def encoder_blocks(self, backbone: Backbone, defaults: BlockConfig) -> BlockConfig:
        return dataclasses.replace(defaults, attention_bias=False)

    def embeddings(self, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> Embeddings:
        return SinusoidEmbeddings(backbone, execution, rngs)

    def weight_names(self, backbone: Backbone) -> dict[str, str]:
        block, layer = r"(\w+coder)/blocks/(\d+)", r"\1/layer_\2"
        norm = "layer_postprocess/layer_norm" if backbone.norm_after else "layer_prepostprocess/layer_norm"
        attentions = {"attention": "self_attention", "cross/reads/main": "encdec_attention"}
        return {
            r"embeddings/(words|target_space)": r"\1",
            r"(\w+coder)/norm": rf"\1/{norm}",
            f"{block}/attention_norm": f"{layer}/self_attention/{norm}",
            f"{block}/cross/norms/main": f"{layer}/encdec_attention/{norm}",
            f"{block}/feed_forward_norm": f"{layer}/ffn/{norm}",
            f"{block}/feed_forward/expand": f"{layer}/ffn/conv1",
            f"{block}/feed_forward/output": f"{layer}/ffn/conv2",
            **{
                f"{block}/{ours}/{projection}": f"{layer}/{theirs}/multihead_attention/{stored}"
                for ours, theirs in attentions.items()
                for projection, stored in _PROJECTIONS.items()
            },
        }

    def normalize_names(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Converts a checkpoint's arrays to Hugging Face's conventions.

        Names get the suffix `.weight` or `.bias`, kernels are transposed, and each array is replaced by a
        function that returns it.
        """
        renamed = {}
        for name, tensor in stored.items():
            module = re.sub(r"/(kernel|bias|layer_norm_scale|layer_norm_bias)$", "", name)
            suffix = ".bias" if name.endswith("bias") else ".weight"
            renamed[module + suffix] = (tensor.T if name.endswith("/kernel") else tensor).view
        return renamed


def _settings_from_hparams(hparams: Mapping[str, Any], overrides: Backbone) -> dict[str, Any]:
    if not overrides.pretrained:
        log.warning(
            "Backbone.pretrained is False, so %s gives its vocabulary and no weights.", overrides.name
        )
    tokens = len(read_subwords(overrides.name))
    return {
        "vocabulary_size": tokens + -tokens % hparams.get("vocab_divisor", 1),
        "width": hparams["hidden_size"],
        "heads": hparams["num_heads"],
        "mlp_width": hparams["filter_size"],
        "encoder_layers": hparams.get("num_encoder_layers") or hparams["num_hidden_layers"],
        "decoder_layers": hparams.get("num_decoder_layers") or hparams["num_hidden_layers"],
        "norm_epsilon": hparams.get("norm_epsilon", 1e-6),
        "norm_after": hparams["layer_preprocess_sequence"] == NORM_AFTER[0],
        "target_space": hparams.get("use_target_space_embedding", True),
        "dropout": hparams.get("layer_prepostprocess_dropout", 0.0),
        "attention_dropout": hparams.get("attention_dropout", 0.0),
        "activation_dropout": hparams.get("relu_dropout", 0.0),
    }
