"""The shape of a Transformer, and what a family of them must say about itself."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
from flax import nnx

from kh_jax.errors import UserError, require_between
from kh_jax.layers.blocks import ACTIVATIONS, BlockConfig
from kh_jax.layers.embeddings import Embeddings
from kh_jax.layers.execution import Execution
from kh_jax.models.custom_code import Reference
from kh_jax.text.tokenizer import SpecialTokens


class Portable(NamedTuple):
    """A whole model as transformers has it: its `config.json`, and its tensors by name."""

    config: dict[str, Any]
    tensors: dict[str, Any]


class Family(abc.ABC):
    """All that sets one kind of backbone apart. Each has a file in `kh_jax/backbones`, and nothing else asks
    which it has. `name` is its name in gin, and `model_types` are those of a `config.json` that it reads.

    `decoder_lead` counts the end tokens that its decoder reads before the start token. With no `tokens`, they
    follow from the kind of tokenizer.
    """

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]] = ()
    tokens: ClassVar[SpecialTokens | None] = None
    decoder_lead: ClassVar[int] = 0

    @abc.abstractmethod
    def settings(self, config: Mapping[str, Any], given: "Backbone") -> dict[str, Any]:
        """The `Backbone` settings that a `config.json` stands for. Those that are `given` will win."""

    @abc.abstractmethod
    def encoder_blocks(self, backbone: "Backbone", usual: BlockConfig) -> BlockConfig: ...

    def brings_decoder(self, backbone: "Backbone") -> bool:
        """Whether the decoder is one of the backbone's own, and not a new one on top of its encoder."""
        return False

    def decoder_blocks(self, backbone: "Backbone", encoder: BlockConfig) -> BlockConfig:
        return encoder

    @abc.abstractmethod
    def embeddings(self, backbone: "Backbone", execution: Execution, rngs: nnx.Rngs) -> Embeddings: ...

    def score_bias(self, backbone: "Backbone", causal: bool, rngs: nnx.Rngs) -> Any:
        """For relative positions: a module that maps a length to [head, query, key]."""
        return None

    def longest(self, backbone: "Backbone") -> int | None:
        """The most tokens that a stack can read, if it has a limit."""
        return None

    def output_scale(self, backbone: "Backbone") -> float:
        """Multiplies the decoder's states before the output layer."""
        return 1.0

    def weight_names(self, backbone: "Backbone") -> dict[str, str]:
        """From patterns of our paths to the stored names, both less their last part. The rest are new."""
        return {}

    def tidy(self, stored: dict[str, Any]) -> dict[str, Any]:
        """A file's tensors under the names of `weight_names`, however its maker spelled them."""
        return stored

    def portable(self, backbone: "Backbone", weights: Mapping[str, Any]) -> Portable | None:
        """The encoder and a plain decoder, if transformers has their blocks."""
        return None

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return repr(self.name)


@dataclass(frozen=True)
class Backbone:
    """`name` is a Hugging Face model or a folder. It gives the tokenizer, the weights if `pretrained`, and
    every setting left at its empty value here. An `activation` by name is gated if it begins with "gated-",
    and a function of your own if `gated`. `dropout` sets the other rates too, unless they are bound.
    `norm_after` puts the norm after the residual.

    `name` may also be a Tensor2Tensor training folder. In that family, `target_space` adds a learnt vector to
    the encoder's input, and with `zero_start` the decoder starts from a zero vector and not a token."""

    name: str = ""
    pretrained: bool = True
    family: Family | None = None
    vocabulary_size: int = 0
    width: int = 0
    heads: int = 0
    head_width: int = 0
    mlp_width: int = 0
    encoder_layers: int = 0
    decoder_layers: int = 0
    activation: str | Reference = ""
    gated: bool | None = None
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
    target_space: bool | None = None
    zero_start: bool | None = None

    def __post_init__(self) -> None:
        require_between(self, "dropout attention_dropout decoder_dropout activation_dropout", 0, 0.99)
        require_between(self, "vocabulary_size width heads head_width mlp_width norm_epsilon positions", 0)
        require_between(
            self, "encoder_layers decoder_layers token_types relative_buckets relative_distance", 0
        )
        if isinstance(self.activation, str) and self.gated is not None:
            raise UserError('Backbone.gated is for an activation of your own. Write, say, "gated-silu".')

    @property
    def resolved_family(self) -> Family:
        """The family of a backbone that has been resolved."""
        assert self.family
        return self.family

    @property
    def is_gated(self) -> bool:
        return self.activation.startswith("gated-") if isinstance(self.activation, str) else bool(self.gated)

    @property
    def has_pretrained_decoder(self) -> bool:
        return self.pretrained and self.resolved_family.brings_decoder(self)

    def _activation(self) -> Callable[[jax.Array], jax.Array]:
        if isinstance(self.activation, Reference):
            self.activation.require("Backbone.activation", "x")
            return self.activation
        if (name := self.activation.removeprefix("gated-")) not in ACTIVATIONS:
            raise UserError(
                f"The activation {self.activation!r} is not one of {', '.join(ACTIVATIONS)}. For another, "
                "import it and bind a reference, such as @jax.nn.mish."
            )
        return ACTIVATIONS[name]

    def encoder_blocks(self, execution: Execution) -> BlockConfig:
        usual = BlockConfig(
            width=self.width,
            heads=self.heads,
            head_width=self.head_width,
            mlp_width=self.mlp_width,
            activation=self._activation(),
            gated=self.is_gated,
            epsilon=self.norm_epsilon,
            dropout=self.dropout or 0.0,
            attention_dropout=self.attention_dropout or 0.0,
            activation_dropout=self.activation_dropout or 0.0,
            norm_first=not self.norm_after,
            execution=execution,
        )
        return self.resolved_family.encoder_blocks(self, usual)

    def decoder_blocks(self, execution: Execution) -> BlockConfig:
        config = self.resolved_family.decoder_blocks(self, self.encoder_blocks(execution))
        if (rate := self.decoder_dropout) is not None:
            config = dataclasses.replace(
                config, dropout=rate, attention_dropout=rate, activation_dropout=rate
            )
        return config

    def attention_flops(self, queries: int, keys: int) -> float:
        return 4.0 * self.heads * self.head_width * (self.width * (queries + keys) + queries * keys)

    def block_flops(self, length: int) -> float:
        """Self-attention and the feed-forward layer, on one sequence."""
        matrices = 3 if self.is_gated else 2
        return self.attention_flops(length, length) + 2.0 * matrices * length * self.width * self.mlp_width
