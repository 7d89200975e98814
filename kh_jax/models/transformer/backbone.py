"""The shape of a BERT, a T5 or Tensor2Tensor's Transformer, and the block styles that follow from it."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from kh_jax.errors import UserError
from kh_jax.layers.blocks import ACTIVATIONS, BlockConfig
from kh_jax.layers.execution import Execution


@dataclass(frozen=True)
class Backbone:
    """`name` is a Hugging Face model or a folder. It gives the tokenizer, the weights if `pretrained`, and
    every setting left at its empty value here. A BERT's decoder is new; a T5 brings its own. The
    family "tensor2tensor" is all new, and takes only the vocabulary from `name`."""

    name: str = ""
    pretrained: bool = True
    family: Literal["", "bert", "t5", "tensor2tensor"] = ""
    vocabulary_size: int = 0
    width: int = 0
    heads: int = 0
    head_width: int = 0
    mlp_width: int = 0
    encoder_layers: int = 0
    decoder_layers: int = 0
    activation: str = ""
    norm_epsilon: float = 0.0
    positions: int = 0
    token_types: int = 0
    relative_buckets: int = 0
    relative_distance: int = 0
    tied_output: bool | None = None
    dropout: float | None = None
    attention_dropout: float | None = None
    decoder_dropout: float | None = None
    activation_dropout: float | None = None
    norm_after: bool = False

    @property
    def is_t5(self) -> bool:
        return self.family == "t5"

    def encoder_style(self, execution: Execution) -> BlockConfig:
        activation = self.activation.removeprefix("gated-")
        if activation not in ACTIVATIONS:
            raise UserError(f"The activation {self.activation!r} is not one of {', '.join(ACTIVATIONS)}.")
        dropout = self.dropout or 0.0
        inner_dropout = dropout * self.is_t5 if self.activation_dropout is None else self.activation_dropout
        return BlockConfig(
            width=self.width,
            heads=self.heads,
            head_width=self.head_width,
            mlp_width=self.mlp_width,
            activation=activation,
            gated=activation != self.activation,
            t5=self.is_t5,
            epsilon=self.norm_epsilon,
            dropout=dropout,
            attention_dropout=self.attention_dropout or 0.0,
            activation_dropout=inner_dropout,
            norm_first=self.family != "bert" and not self.norm_after,
            attention_bias=self.family == "bert",
            execution=execution,
        )

    def decoder_style(self, execution: Execution) -> BlockConfig:
        style = self.encoder_style(execution)
        if self.family == "bert":
            # New sub-layers start quiet. At full scale they drown the pretrained embeddings, and the model
            # learns markedly more slowly.
            style = dataclasses.replace(
                style,
                activation="relu",
                epsilon=1e-6,
                activation_dropout=style.dropout
                if self.activation_dropout is None
                else self.activation_dropout,
                norm_first=not self.norm_after,
                output_scale=0.1,
            )
        if (rate := self.decoder_dropout) is not None:
            style = dataclasses.replace(style, dropout=rate, attention_dropout=rate, activation_dropout=rate)
        return style

    def attention_flops(self, queries: int, keys: int) -> float:
        return 4.0 * self.heads * self.head_width * (self.width * (queries + keys) + queries * keys)

    def block_flops(self, length: int) -> float:
        """Self-attention and the feed-forward layer, on one sequence."""
        matrices = 3 if self.activation.startswith("gated-") else 2
        return self.attention_flops(length, length) + 2.0 * matrices * length * self.width * self.mlp_width
