"""BART: a post-norm encoder and decoder, each with its own learned position embeddings."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from kh_jax.backbones.weights import to_hf_tensors
from kh_jax.errors import UserError
from kh_jax.layers.blocks import BlockConfig, Norm
from kh_jax.layers.embeddings import Embeddings
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import add_broadcast, embedding_table, lookup
from kh_jax.models.transformer.backbone import Backbone, Family, TransformersModel
from kh_jax.text.tokenizer import SpecialTokens

# BART offsets its positions by two, so the first two rows of a position table are never read.
_FIRST_POSITION = 2
_PROJECTIONS = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}


class _Positions(nnx.Module):
    """Adds one stack's position embeddings, and applies its embedding norm."""

    def __init__(self, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> None:
        self.execution = execution
        self.positions = embedding_table(
            0.02 * jax.random.normal(rngs.params(), (backbone.positions, backbone.width)), None
        )
        self.norm = Norm(backbone.encoder_blocks(execution))

    def __call__(self, x: jax.Array, positions: jax.Array | None) -> jax.Array:
        if positions is not None:
            rows = lookup(self.positions, positions + _FIRST_POSITION, self.execution)
            x = add_broadcast(x, rows, self.execution)
        return self.norm(x)


class BartEmbeddings(Embeddings):
    tokens_only = False  # These embeddings include positions and a norm.

    def __init__(self, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> None:
        super().__init__(backbone.vocabulary_size, backbone.width, 0.02, execution, rngs)
        self.encoder, self.decoder = (_Positions(backbone, execution, rngs) for _ in range(2))

    def __call__(self, ids: jax.Array, positions: jax.Array | None) -> jax.Array:
        return self.encoder(self.lookup_tokens(ids), positions)

    def for_decoder(self, ids: jax.Array, positions: jax.Array) -> jax.Array:
        return self.decoder(self.lookup_tokens(ids), positions)


def stack_config(backbone: Backbone, stack: str, layers: int) -> dict[str, Any]:
    """Returns the entries of a BART `config.json` for one `stack`, "encoder" or "decoder"."""
    return {
        "vocab_size": backbone.vocabulary_size,
        "d_model": backbone.width,
        f"{stack}_layers": layers,
        f"{stack}_attention_heads": backbone.heads,
        f"{stack}_ffn_dim": backbone.mlp_width,
    }


class Bart(Family):
    name = "bart"
    model_types = ("bart",)
    tokens = SpecialTokens("<s>", "</s>", "<unk>", encoder_adds_start=True)
    decoder_prefix_length = 1  # The decoder reads one end token before the start token.

    def settings(self, config: Mapping[str, Any], overrides: Backbone) -> dict[str, Any]:
        if config.get("scale_embedding") or any(
            config[f"encoder_{size}"] != config[f"decoder_{size}"] for size in ("attention_heads", "ffn_dim")
        ):
            raise UserError(
                "Only a BART with unscaled embeddings, and stacks of one width, can be a backbone."
            )
        width, heads = (
            overrides.width or config["d_model"],
            overrides.heads or config["encoder_attention_heads"],
        )
        return {
            "vocabulary_size": config["vocab_size"],
            "width": width,
            "heads": heads,
            "head_width": width // heads,
            "mlp_width": config["encoder_ffn_dim"],
            "encoder_layers": config["encoder_layers"],
            "decoder_layers": config["decoder_layers"],
            "activation": config.get("activation_function", "gelu"),
            "norm_epsilon": 1e-5,
            "positions": config.get("max_position_embeddings", 1024) + _FIRST_POSITION,
            "tied_output": config.get("tie_word_embeddings", True),
            "dropout": config.get("dropout", 0.1),
            "attention_dropout": config.get("attention_dropout", 0.0),
            "activation_dropout": config.get("activation_dropout", 0.0),
        }

    def includes_decoder(self, backbone: Backbone) -> bool:
        return True

    def encoder_blocks(self, backbone: Backbone, defaults: BlockConfig) -> BlockConfig:
        return dataclasses.replace(defaults, norm_first=False)

    def embeddings(self, backbone: Backbone, execution: Execution, rngs: nnx.Rngs) -> Embeddings:
        return BartEmbeddings(backbone, execution, rngs)

    def max_length(self, backbone: Backbone) -> int:
        return backbone.positions - _FIRST_POSITION

    def weight_names(self, backbone: Backbone) -> dict[str, str]:
        """`final_logits_bias` is left out: BART never trains it, so it is zero."""
        block, layer = r"(..coder)/blocks/(\d+)", r"\1.layers.\2"
        names = {
            r"embeddings/words": "shared",
            r"output_words": "lm_head",
            r"embeddings/(..coder)/positions": r"\1.embed_positions",
            r"embeddings/(..coder)/norm": r"\1.layernorm_embedding",
            f"{block}/attention_norm": f"{layer}.self_attn_layer_norm",
            f"{block}/cross/norms/main": f"{layer}.encoder_attn_layer_norm",
            f"{block}/feed_forward/expand": f"{layer}.fc1",
            f"{block}/feed_forward/output": f"{layer}.fc2",
            f"{block}/feed_forward_norm": f"{layer}.final_layer_norm",
        }
        for ours, theirs in _PROJECTIONS.items():
            names[f"{block}/attention/{ours}"] = f"{layer}.self_attn.{theirs}"
            names[f"{block}/cross/reads/main/{ours}"] = f"{layer}.encoder_attn.{theirs}"
        return names

    def normalize_names(self, stored: dict[str, Any]) -> dict[str, Any]:
        return {
            re.sub(r"^..coder\.embed_tokens", "shared", name.removeprefix("model.")): tensor
            for name, tensor in stored.items()
        }

    def to_transformers(self, backbone: Backbone, weights: Mapping[str, Any]) -> TransformersModel | None:
        if backbone.is_gated or backbone.heads * backbone.head_width != backbone.width:
            return None
        config = {
            "model_type": self.name,
            "architectures": ["BartForConditionalGeneration"],
            **stack_config(backbone, "encoder", backbone.encoder_layers),
            **stack_config(backbone, "decoder", backbone.decoder_layers),
            "activation_function": backbone.activation,
            "max_position_embeddings": self.max_length(backbone),
            "tie_word_embeddings": backbone.tied_output,
        }
        tensors = to_hf_tensors(self.weight_names(backbone), weights, "model.")
        if not backbone.tied_output:
            tensors["lm_head.weight"] = tensors.pop("model.lm_head.weight")
            tensors |= {
                f"model.{stack}.embed_tokens.weight": tensors["model.shared.weight"]
                for stack in ("encoder", "decoder")
            }
        return TransformersModel(config, tensors)
