"""Tensor2Tensor's Transformer. `Backbone.name` is one of its training folders, or any other model that lends
its vocabulary to a new one."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.backbones.tensor2tensor_folder import NORM_AFTER, is_training_folder, read_subwords
from kh_jax.devices.precision import to_float32
from kh_jax.errors import UserError
from kh_jax.layers.blocks import BlockConfig
from kh_jax.layers.embeddings import Embeddings
from kh_jax.layers.execution import Execution
from kh_jax.layers.positions import sinusoids
from kh_jax.models.transformer.backbone import Backbone, Family

_SIZES = ("width", "heads", "mlp_width", "encoder_layers", "decoder_layers")
# The rows of Tensor2Tensor's table of target spaces. One problem uses one, but its first values depend on
# this.
_TARGET_SPACES = 32
_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "output": "output_transform"}

log = logging.getLogger(__name__)


class SinusoidEmbeddings(Embeddings):
    """Scales the vectors up, and adds sinusoids."""

    bare = False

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
        x = self.look_up(ids)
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

    def settings(self, config: Mapping[str, Any], given: Backbone) -> dict[str, Any]:
        """`config` is a training folder's hyperparameters, or another model's `config.json`."""
        found = {
            "activation": "relu",
            "norm_epsilon": 1e-6,
            "tied_output": True,
            "target_space": True,
            "zero_start": True,
        }
        if is_training_folder(given.name):
            found |= _trained_settings(config, given)
        elif given.pretrained or "vocab_size" not in config:
            raise UserError(
                "Backbone.name must be a Tensor2Tensor training folder. For a new model with another's "
                "vocabulary, start from sizes/transformer_base."
            )
        else:
            found["vocabulary_size"] = config["vocab_size"]
        sizes: dict[str, Any] = {name: getattr(given, name) or found.get(name, 0) for name in _SIZES}
        for name in (name for name, size in sizes.items() if size < 1):
            raise UserError(f"Backbone.{name} must be at least 1 in a Tensor2Tensor model.")
        if not given.head_width and sizes["width"] % sizes["heads"]:
            raise UserError(f"{sizes['heads']} heads do not divide a width of {sizes['width']}.")
        return found | {"head_width": sizes["width"] // sizes["heads"]}

    def brings_decoder(self, backbone: Backbone) -> bool:
        return backbone.pretrained

    def encoder_blocks(self, backbone: Backbone, usual: BlockConfig) -> BlockConfig:
        return dataclasses.replace(usual, attention_bias=False)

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

    def tidy(self, stored: dict[str, Any]) -> dict[str, Any]:
        """`stored` holds arrays. They get the endings and the transposed kernels of Hugging Face's files."""
        tidied = {}
        for name, tensor in stored.items():
            module = re.sub(r"/(kernel|bias|layer_norm_scale|layer_norm_bias)$", "", name)
            ending = ".bias" if name.endswith("bias") else ".weight"
            tidied[module + ending] = (tensor.T if name.endswith("/kernel") else tensor).view
        return tidied


def _trained_settings(hparams: Mapping[str, Any], given: Backbone) -> dict[str, Any]:
    if not given.pretrained:
        log.warning("Backbone.pretrained is False, so %s gives its vocabulary and no weights.", given.name)
    tokens = len(read_subwords(given.name))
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
