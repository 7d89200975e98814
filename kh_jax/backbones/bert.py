"""BERT: a post-norm encoder. It has no decoder, so a newly initialised one is added on top."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx

from kh_jax.backbones.bart import Bart, stack_config
from kh_jax.backbones.weights import to_hf_tensors
from kh_jax.errors import UserError
from kh_jax.layers.blocks import ACTIVATIONS, BlockConfig, Norm
from kh_jax.layers.embeddings import Embeddings
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import add_broadcast, embedding_table, lookup
from kh_jax.models.transformer.backbone import Backbone, Family, TransformersModel
from kh_jax.text.tokenizer import SpecialTokens

_WEIGHT_NAMES = {
    r"embeddings/words": "embeddings.word_embeddings",
    r"embeddings/positions": "embeddings.position_embeddings",
    r"embeddings/types": "embeddings.token_type_embeddings",
    r"embeddings/norm": "embeddings.LayerNorm",
    r"encoder/blocks/(\d+)/attention/(query|key|value)": r"encoder.layer.\1.attention.self.\2",
    r"encoder/blocks/(\d+)/attention/output": r"encoder.layer.\1.attention.output.dense",
    r"encoder/blocks/(\d+)/attention_norm": r"encoder.layer.\1.attention.output.LayerNorm",
    r"encoder/blocks/(\d+)/feed_forward/expand": r"encoder.layer.\1.intermediate.dense",
    r"encoder/blocks/(\d+)/feed_forward/output": r"encoder.layer.\1.output.dense",
    r"encoder/blocks/(\d+)/feed_forward_norm": r"encoder.layer.\1.output.LayerNorm",
}
# An export for transformers runs our decoder's embeddings through BART's embedding norm, whose epsilon is
# fixed and differs from BERT's. Scaling the embeddings up by this factor makes that epsilon negligible.
_EXPORT_EMBEDDING_SCALE = 1024


class BertEmbeddings(Embeddings):
    """Adds learned position embeddings and the first token type's embedding, and applies a norm.

    `first` is the row of the position table for position 0.
    """

    tokens_only = False  # These embeddings include positions and a norm.

    def __init__(self, backbone: Backbone, first: int, execution: Execution, rngs: nnx.Rngs) -> None:
        super().__init__(backbone.vocabulary_size, backbone.width, 0.02, execution, rngs)
        self.first = first
        self.positions = embedding_table(
            0.02 * jax.random.normal(rngs.params(), (backbone.positions, backbone.width)), None
        )
        self.types = nnx.Param(
            0.02 * jax.random.normal(rngs.params(), (backbone.token_types, backbone.width))
        )
        self.norm = Norm(backbone.encoder_blocks(execution))

    def __call__(self, ids: jax.Array, positions: jax.Array | None) -> jax.Array:
        shared = self.types[...][0]
        if positions is not None:
            shared += lookup(self.positions, positions + self.first, self.execution)
        return self.norm(add_broadcast(self.lookup_tokens(ids), shared, self.execution))


class Bert(Family):
    name = "bert"
    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    tokens = SpecialTokens("[CLS]", "[SEP]", "[UNK]", encoder_adds_start=True)
    first_position = 0

    def settings(self, config: Mapping[str, Any], overrides: Backbone) -> dict[str, Any]:
        if config.get("position_embedding_type", "absolute") != "absolute":
            raise UserError("Only an encoder with absolute position embeddings can be a backbone.")
        width, heads = (
            overrides.width or config["hidden_size"],
            overrides.heads or config["num_attention_heads"],
        )
        activation = config.get("hidden_act", "gelu")
        return {
            "vocabulary_size": config["vocab_size"],
            "width": width,
            "heads": heads,
            "head_width": width // heads,
            "mlp_width": config["intermediate_size"],
            "encoder_layers": config["num_hidden_layers"],
            "decoder_layers": config["num_hidden_layers"],
            "activation": {"gelu_pytorch_tanh": "gelu_new", "swish": "silu"}.get(activation, activation),
            "norm_epsilon": config.get("layer_norm_eps", 1e-12),
            "positions": config.get("max_position_embeddings", 512),
            "token_types": config.get("type_vocab_size", 2),
            "tied_output": True,
            "dropout": config.get("hidden_dropout_prob", 0.1),
            "attention_dropout": config.get("attention_probs_dropout_prob", 0.1),
        }

    def encoder_blocks(self, backbone: Backbone, defaults: BlockConfig) -> BlockConfig:
        return dataclasses.replace(defaults, norm_first=False)

    def decoder_blocks(self, backbone: Backbone, encoder: BlockConfig) -> BlockConfig:
        return dataclasses.replace(
            encoder,
            activation=ACTIVATIONS["relu"] if isinstance(backbone.activation, str) else encoder.activation,
            epsilon=1e-6,
            activation_dropout=encoder.dropout
            if backbone.activation_dropout is None
            else backbone.activation_dropout,
            norm_first=not backbone.norm_after,
            # The new sub-layers start with small outputs. At full scale they swamp the pretrained embeddings,
            # and the model learns markedly more slowly.
            output_scale=0.1,
        )

    def embeddings(self, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> Embeddings:
        return BertEmbeddings(backbone, self.first_position, execution, rngs)

    def max_length(self, backbone: Backbone) -> int:
        return backbone.positions - self.first_position

    def weight_names(self, backbone: Backbone) -> dict[str, str]:
        return _WEIGHT_NAMES

    def normalize_names(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Removes the prefix that models with a head have, and renames old checkpoints' gamma and beta."""
        return {
            re.sub(
                r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name.removeprefix(f"{self.name}."))
            ): tensor
            for name, tensor in stored.items()
        }

    def to_transformers(self, backbone: Backbone, weights: Mapping[str, Any]) -> TransformersModel | None:
        """Converts the model to an EncoderDecoderModel.

        Our decoder's blocks are the same as mBART's, or with `norm_after` the same as BART's.
        """
        if backbone.is_gated or backbone.heads * backbone.head_width != backbone.width:
            return None
        encoder = {
            "model_type": self.name,
            "vocab_size": backbone.vocabulary_size,
            "hidden_size": backbone.width,
            "num_attention_heads": backbone.heads,
            "intermediate_size": backbone.mlp_width,
            "num_hidden_layers": backbone.encoder_layers,
            "hidden_act": backbone.activation,
            "layer_norm_eps": backbone.norm_epsilon,
            "max_position_embeddings": backbone.positions,
            "type_vocab_size": backbone.token_types,
        }
        decoder = {
            "model_type": "bart" if backbone.norm_after else "mbart",
            **stack_config(backbone, "decoder", backbone.decoder_layers),
            "encoder_layers": backbone.decoder_layers,  # transformers sizes its cache by this.
            "activation_function": "relu",
            "max_position_embeddings": self.max_length(backbone),
            "is_decoder": True,
            "add_cross_attention": True,
            "tie_word_embeddings": False,
        }
        decoder_weights = {path: weight for path, weight in weights.items() if path.startswith("decoder/")}
        names = Bart().weight_names(backbone) | {"decoder/norm": "decoder.layer_norm"}
        positions = weights["embeddings/positions"][self.first_position :] + weights["embeddings/types"][0]
        embeddings = {
            "embed_tokens.weight": _EXPORT_EMBEDDING_SCALE * weights["embeddings/words"],
            # BART reserves the first two rows of its position table.
            "embed_positions.weight": _EXPORT_EMBEDDING_SCALE * np.pad(positions, ((2, 0), (0, 0))),
            "layernorm_embedding.weight": weights["embeddings/norm/scale"],
            "layernorm_embedding.bias": weights["embeddings/norm/bias"],
        }
        tensors = {
            **to_hf_tensors(_WEIGHT_NAMES, weights, "encoder."),
            # The pooler is never used, but transformers would report its weights as missing.
            "encoder.pooler.dense.weight": np.zeros((backbone.width, backbone.width), np.float32),
            "encoder.pooler.dense.bias": np.zeros(backbone.width, np.float32),
            **to_hf_tensors(names, decoder_weights, "decoder.model."),
            **{f"decoder.model.decoder.{name}": tensor for name, tensor in embeddings.items()},
            "decoder.lm_head.weight": weights.get("output_words", weights["embeddings/words"]),
        }
        config = {"model_type": "encoder-decoder", "architectures": ["EncoderDecoderModel"]}
        return TransformersModel(
            config | {"encoder": encoder, "decoder": decoder, "tie_word_embeddings": False}, tensors
        )
