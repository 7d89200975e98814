"""T5, T5 v1.1, Flan-T5 and mT5: no biases, RMS norms before each sub-layer, and relative positions."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from flax import nnx

from kh_jax.backbones.weights import to_hf_tensors
from kh_jax.layers.blocks import BlockConfig
from kh_jax.layers.embeddings import Embeddings
from kh_jax.layers.execution import Execution
from kh_jax.layers.positions import RelativeBias
from kh_jax.models.transformer.backbone import Backbone, Family, TransformersModel
from kh_jax.text.tokenizer import SpecialTokens


class T5(Family):
    name = "t5"
    model_types = ("t5",)
    tokens = SpecialTokens("<pad>", "</s>", "<unk>", encoder_adds_start=False)
    architecture = "T5ForConditionalGeneration"

    def settings(self, config: Mapping[str, Any], overrides: Backbone) -> dict[str, Any]:
        activation = config.get("feed_forward_proj", "relu")
        return {
            "vocabulary_size": config["vocab_size"],
            "width": config["d_model"],
            "heads": config["num_heads"],
            "head_width": config["d_kv"],
            "mlp_width": config["d_ff"],
            "encoder_layers": config["num_layers"],
            "decoder_layers": config.get("num_decoder_layers") or config["num_layers"],
            # In a T5 v1.1 config, "gated-gelu" means the tanh approximation of GELU.
            "activation": "gated-gelu_new" if activation == "gated-gelu" else activation,
            "norm_epsilon": config.get("layer_norm_epsilon", 1e-6),
            "relative_buckets": config.get("relative_attention_num_buckets", 32),
            "relative_distance": config.get("relative_attention_max_distance", 128),
            # transformers 5 saves every T5 with tie_word_embeddings set, and records the real choice in
            # scale_decoder_outputs.
            "tied_output": config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True)),
            "dropout": config.get("dropout_rate", 0.1),
            "attention_dropout": config.get("dropout_rate", 0.1),
        }

    def includes_decoder(self, backbone: Backbone) -> bool:
        return True

    def encoder_blocks(self, backbone: Backbone, defaults: BlockConfig) -> BlockConfig:
        activation_dropout = (
            defaults.dropout if backbone.activation_dropout is None else backbone.activation_dropout
        )
        return dataclasses.replace(
            defaults,
            rms_norm=True,
            bias=False,
            scaled_scores=False,
            output_dropout=True,
            activation_dropout=activation_dropout,
        )

    def embeddings(self, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> Embeddings:
        return Embeddings(backbone.vocabulary_size, backbone.width, 1.0, execution, rngs)

    def relative_bias(self, backbone: Backbone, causal: bool, rngs: nnx.Rngs) -> RelativeBias:
        return RelativeBias(
            backbone.heads, backbone.relative_buckets, backbone.relative_distance, causal, rngs
        )

    def output_scale(self, backbone: Backbone) -> float:
        return backbone.width**-0.5 if backbone.tied_output else 1.0

    def weight_names(self, backbone: Backbone) -> dict[str, str]:
        # "(.)\w+" turns query, key, value and output into q, k, v and o. "main" attends to the article.
        names = {
            r"embeddings/words": "shared",
            r"output_words": "lm_head",
            r"(..coder)/norm": r"\1.final_layer_norm",
            r"(..coder)/relative/embedding": r"\1.block.0.layer.0.SelfAttention.relative_attention_bias",
            r"(..coder)/blocks/(\d+)/attention/(.)\w+": r"\1.block.\2.layer.0.SelfAttention.\3",
            r"(..coder)/blocks/(\d+)/attention_norm": r"\1.block.\2.layer.0.layer_norm",
            r"decoder/blocks/(\d+)/cross/reads/main/(.)\w+": r"decoder.block.\1.layer.1.EncDecAttention.\2",
            r"decoder/blocks/(\d+)/cross/norms/main": r"decoder.block.\1.layer.1.layer_norm",
        }
        for stack, sublayer_index in (("encoder", 1), ("decoder", 2)):
            ours, theirs = rf"{stack}/blocks/(\d+)/feed_forward", rf"{stack}.block.\1.layer.{sublayer_index}"
            names[f"{ours}_norm"] = f"{theirs}.layer_norm"
            # The activation is applied to "expand", and "gate" is the linear branch.
            names[f"{ours}/expand"] = f"{theirs}.DenseReluDense.{'wi_0' if backbone.is_gated else 'wi'}"
            names[f"{ours}/gate"] = f"{theirs}.DenseReluDense.wi_1"
            names[f"{ours}/output"] = f"{theirs}.DenseReluDense.wo"
        return names

    def normalize_names(self, stored: dict[str, Any]) -> dict[str, Any]:
        return {re.sub(r"^..coder\.embed_tokens", "shared", name): tensor for name, tensor in stored.items()}

    def to_transformers(self, backbone: Backbone, weights: Mapping[str, Any]) -> TransformersModel | None:
        config = {
            "model_type": self.name,
            "architectures": [self.architecture],
            "vocab_size": backbone.vocabulary_size,
            "d_model": backbone.width,
            "num_heads": backbone.heads,
            "d_kv": backbone.head_width,
            "d_ff": backbone.mlp_width,
            "num_layers": backbone.encoder_layers,
            "num_decoder_layers": backbone.decoder_layers,
            "feed_forward_proj": {"gated-gelu_new": "gated-gelu"}.get(
                str(backbone.activation), backbone.activation
            ),
            "layer_norm_epsilon": backbone.norm_epsilon,
            "relative_attention_num_buckets": backbone.relative_buckets,
            "relative_attention_max_distance": backbone.relative_distance,
            "tie_word_embeddings": backbone.tied_output,
        }
        # transformers has no post-norm T5, and would read our exact "gated-gelu" as the tanh approximation.
        if backbone.norm_after or backbone.activation == "gated-gelu":
            return None
        tensors = to_hf_tensors(self.weight_names(backbone), weights)
        if not backbone.tied_output:
            # Without weight tying, transformers expects a separate embedding table for each stack.
            tensors |= {
                f"{stack}.embed_tokens.weight": tensors["shared.weight"] for stack in ("encoder", "decoder")
            }
        return TransformersModel(config, tensors)


class MT5(T5):
    """mT5: T5 v1.1 in 101 languages.

    Its output layer is always treated as untied, so the decoder's states are never scaled. If a checkpoint
    has no separate output layer, the embedding table initialises it.
    """

    name = "mt5"
    model_types = ("mt5",)
    architecture = "MT5ForConditionalGeneration"

    def settings(self, config: Mapping[str, Any], overrides: Backbone) -> dict[str, Any]:
        return super().settings({"feed_forward_proj": "gated-gelu", **config}, overrides) | {
            "tied_output": False
        }

    def normalize_names(self, stored: dict[str, Any]) -> dict[str, Any]:
        stored = super().normalize_names(stored)
        return {"lm_head.weight": stored["shared.weight"]} | stored if "shared.weight" in stored else stored
