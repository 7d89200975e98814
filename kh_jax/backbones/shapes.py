"""Fills a `Backbone` from its model's `config.json`."""

import dataclasses
from typing import Any

from kh_jax.backbones import hub
from kh_jax.errors import UserError
from kh_jax.models.transformer.backbone import Backbone


def resolve(backbone: Backbone) -> Backbone:
    """Settings that are already given win. A backbone that has been resolved before needs no files."""
    if backbone.family and backbone.vocabulary_size and backbone.norm_epsilon:
        return backbone
    if not backbone.name:
        raise UserError("No size was chosen. Add one after the model, such as sizes/bert_tiny.")
    config = hub.read_json(backbone.name, "config.json")
    if config is None:
        raise UserError(f"{backbone.name} has no config.json, so it is not a Hugging Face model.")
    if backbone.family == "tensor2tensor":
        return _tensor2tensor(backbone, config)
    family = config.get("model_type", "bert" if "intermediate_size" in config else None)
    if family not in ("bert", "t5"):
        raise UserError(f"{backbone.name} is a model of type {family!r}. A backbone must be a BERT or a T5.")
    empty = Backbone()
    given = {name: value for name, value in vars(backbone).items() if value != getattr(empty, name)}
    try:
        found = _t5(config) if family == "t5" else _bert(config, given)
    except KeyError as error:
        raise UserError(f"The config.json of {backbone.name} lacks {error}.") from None
    if backbone.dropout is not None:
        found["attention_dropout"] = backbone.dropout
    return dataclasses.replace(backbone, **{"family": family, **found, **given})


def _tensor2tensor(backbone: Backbone, config: dict[str, Any]) -> Backbone:
    if backbone.pretrained or "vocab_size" not in config:
        raise UserError(
            "A Tensor2Tensor model has no pretrained weights, and needs a tokenizer's name. "
            "Start from sizes/transformer_base."
        )
    for name in ("width", "heads", "mlp_width", "encoder_layers", "decoder_layers"):
        if getattr(backbone, name) < 1:
            raise UserError(f"Backbone.{name} must be at least 1 in a Tensor2Tensor model.")
    if not backbone.head_width and backbone.width % backbone.heads:
        raise UserError(f"{backbone.heads} heads do not divide a width of {backbone.width}.")
    return dataclasses.replace(
        backbone,
        vocabulary_size=backbone.vocabulary_size or config["vocab_size"],
        head_width=backbone.head_width or backbone.width // backbone.heads,
        activation=backbone.activation or "relu",
        norm_epsilon=backbone.norm_epsilon or 1e-6,
        tied_output=backbone.tied_output is not False,
    )


def _bert(config: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    if config.get("position_embedding_type", "absolute") != "absolute":
        raise UserError("Only a BERT with absolute position embeddings can be a backbone.")
    width, heads = (
        given.get("width", config["hidden_size"]),
        given.get("heads", config["num_attention_heads"]),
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


def _t5(config: dict[str, Any]) -> dict[str, Any]:
    activation = config.get("feed_forward_proj", "relu")
    return {
        "vocabulary_size": config["vocab_size"],
        "width": config["d_model"],
        "heads": config["num_heads"],
        "head_width": config["d_kv"],
        "mlp_width": config["d_ff"],
        "encoder_layers": config["num_layers"],
        "decoder_layers": config.get("num_decoder_layers") or config["num_layers"],
        # T5 v1.1 says "gelu" and means the tanh form.
        "activation": "gated-gelu_new" if activation == "gated-gelu" else activation,
        "norm_epsilon": config.get("layer_norm_epsilon", 1e-6),
        "relative_buckets": config.get("relative_attention_num_buckets", 32),
        "relative_distance": config.get("relative_attention_max_distance", 128),
        # Files saved by transformers 5 call every T5 tied, and tell the two kinds apart by the scaling.
        "tied_output": config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True)),
        "dropout": config.get("dropout_rate", 0.1),
        "attention_dropout": config.get("dropout_rate", 0.1),
    }
