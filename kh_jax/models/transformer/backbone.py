"""`Backbone`, a Transformer's hyperparameters, and `Family`, the interface of BERT, T5 and the others."""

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


class TransformersModel(NamedTuple):
    """A whole model in the format of Hugging Face transformers: its `config.json`, and its tensors
    by name.
    """

    config: dict[str, Any]
    tensors: dict[str, Any]


class Family(abc.ABC):
    """Everything that is specific to one architecture of backbone, such as BERT or T5.

    Each family is implemented in one file of `kh_jax/backbones`. Other code calls these methods instead of
    checking which family it has.
    """

    #: The value of `Backbone.family` in gin.
    name: ClassVar[str]
    #: The values of `model_type` in a `config.json` that belong to this family.
    model_types: ClassVar[tuple[str, ...]] = ()
    #: The special tokens. With None, they are inferred from the kind of tokenizer.
    tokens: ClassVar[SpecialTokens | None] = None
    #: The number of end tokens that the decoder reads before the start token. BART reads one.
    decoder_prefix_length: ClassVar[int] = 0

    @abc.abstractmethod
    def settings(self, config: Mapping[str, Any], overrides: "Backbone") -> dict[str, Any]:
        """Translates a `config.json` to `Backbone` settings.

        `overrides` holds the settings that the user bound. The caller applies them on top of the result.
        """

    @abc.abstractmethod
    def encoder_blocks(self, backbone: "Backbone", defaults: BlockConfig) -> BlockConfig:
        """Returns the encoder's block config: `defaults`, with this family's differences."""

    def includes_decoder(self, backbone: "Backbone") -> bool:
        """Whether the backbone comes with a decoder. If not, a new one is added on top of its encoder."""
        return False

    def decoder_blocks(self, backbone: "Backbone", encoder: BlockConfig) -> BlockConfig:
        """Returns the decoder's block config, given the encoder's."""
        return encoder

    @abc.abstractmethod
    def embeddings(self, backbone: "Backbone", execution: Execution, rngs: nnx.Rngs) -> Embeddings: ...

    def relative_bias(self, backbone: "Backbone", causal: bool, rngs: nnx.Rngs) -> Any:
        """Returns a module that maps a length to an attention bias [head, query, key], or None for
        no bias.
        """
        return None

    def max_length(self, backbone: "Backbone") -> int | None:
        """Returns the maximum sequence length of the encoder and the decoder, or None if there is
        no limit.
        """
        return None

    def output_scale(self, backbone: "Backbone") -> float:
        """Returns the factor that multiplies the decoder's states before the output layer."""
        return 1.0

    @abc.abstractmethod
    def weight_names(self, backbone: "Backbone") -> dict[str, str]:
        """Maps regular expressions for our weight paths to the names in a pretrained checkpoint.

        Both omit the suffix, such as `/kernel` or `.weight`. A weight that matches none is newly initialised.
        """

    @abc.abstractmethod
    def normalize_names(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Renames a checkpoint's tensors to the names that `weight_names` uses, since checkpoints vary."""

    def to_transformers(self, backbone: "Backbone", weights: Mapping[str, Any]) -> TransformersModel | None:
        """Converts the encoder and a standard decoder to a model of Hugging Face transformers.

        Returns None if that library has no architecture with this backbone's blocks.
        """
        return None

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return repr(self.name)


@dataclass(frozen=True)
class Backbone:
    """The Transformer's architecture, tokenizer and pretrained weights.

    A setting that is left at 0, "" or None is filled in from the config file of the model that `name` points
    to: its `config.json`, or Tensor2Tensor's `hparams.json`.
    """

    #: A model on the Hugging Face Hub, a local folder in that format, or a Tensor2Tensor training folder. It
    #: provides the tokenizer, the default settings and the pretrained weights. It must be set, usually by a
    #: config such as sizes/bert_tiny.
    name: str = ""
    #: Whether to load the weights of `name`. If false, all weights are initialised randomly.
    pretrained: bool = True
    #: The architecture, as a key of `FAMILIES` in `backbones/families.py`. None detects it from the config
    #: file of `name`.
    family: Family | None = None
    #: The number of rows in the token embedding table. 0 takes it from the config file of `name`.
    vocabulary_size: int = 0
    #: The model dimension (d_model). 0 takes it from the config file of `name`.
    width: int = 0
    #: The number of attention heads. 0 takes it from the config file of `name`.
    heads: int = 0
    #: The dimension of each attention head. 0 takes it from a T5's config file, and is otherwise `width` /
    #: `heads`.
    head_width: int = 0
    #: The hidden dimension of the feed-forward layers (d_ff). 0 takes it from the config file of `name`.
    mlp_width: int = 0
    #: The number of encoder blocks. 0 takes it from the config file of `name`.
    encoder_layers: int = 0
    #: The number of decoder blocks. 0 takes it from the config file of `name`, which for BERT and RoBERTa
    #: means as many blocks as the pretrained encoder has.
    decoder_layers: int = 0
    #: The feed-forward activation: "relu", "gelu", "gelu_new" or "silu", with the prefix "gated-" for a gated
    #: layer, or a reference to a function, such as `@jax.nn.mish`. "" takes it from the config file of
    #: `name`.
    activation: str | Reference = ""
    #: Whether the feed-forward layer is gated. Set it only if `activation` is a reference to a function. None
    #: follows the config file of `name`.
    gated: bool | None = None
    #: The epsilon of the layer norms. 0 takes it from the config file of `name`.
    norm_epsilon: float = 0.0
    #: The number of rows in the learned position table of BERT, RoBERTa or BART. RoBERTa and BART reserve two
    #: of them. 0 takes it from the config file of `name`.
    positions: int = 0
    #: The number of token type (segment) embeddings of BERT or RoBERTa. 0 takes it from the config file of
    #: `name`.
    token_types: int = 0
    #: The number of buckets in T5's relative position bias. 0 takes it from the config file of `name`.
    relative_buckets: int = 0
    #: The distance beyond which T5's relative positions all share the last bucket. 0 takes it from the config
    #: file of `name`.
    relative_distance: int = 0
    #: Whether the output layer shares the token embedding table. None follows the config file of `name`.
    tied_output: bool | None = None
    #: The dropout rate of the embeddings and of each sub-layer's output. It also replaces the attention and
    #: activation rates in the config file of `name`, unless those are bound. None takes it from that file.
    dropout: float | None = None
    #: The dropout rate of the attention weights. None follows `dropout` if that is bound, and otherwise the
    #: config file of `name`. In a Tensor2Tensor model without a training folder, None means 0.
    attention_dropout: float | None = None
    #: One rate that replaces `dropout`, `attention_dropout` and `activation_dropout` in the decoder. None
    #: keeps those rates.
    decoder_dropout: float | None = None
    #: The dropout rate of the feed-forward layers' hidden units. None follows `dropout` if that is bound, and
    #: otherwise the config file of `name`. In a BERT or RoBERTa encoder and in a Tensor2Tensor model without
    #: a training folder, None means 0.
    activation_dropout: float | None = None
    #: Whether layer norm comes after each residual sum (post-norm) instead of before each sub-layer. BART and
    #: the encoders of BERT and RoBERTa are always post-norm. False leaves a Tensor2Tensor training folder's
    #: choice as it is.
    norm_after: bool = False
    #: Tensor2Tensor only: whether a learned "target space" vector is added to the encoder's input. None
    #: follows the training folder, and is true for a model without one.
    target_space: bool | None = None
    #: Tensor2Tensor only: whether the decoder's first input is a zero vector instead of the start token's
    #: embedding. None means true.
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
        """The family, which is never None after `families.resolve` has filled in the backbone."""
        assert self.family
        return self.family

    @property
    def is_gated(self) -> bool:
        return self.activation.startswith("gated-") if isinstance(self.activation, str) else bool(self.gated)

    @property
    def has_pretrained_decoder(self) -> bool:
        return self.pretrained and self.resolved_family.includes_decoder(self)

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
        defaults = BlockConfig(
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
        return self.resolved_family.encoder_blocks(self, defaults)

    def decoder_blocks(self, execution: Execution) -> BlockConfig:
        config = self.resolved_family.decoder_blocks(self, self.encoder_blocks(execution))
        if (rate := self.decoder_dropout) is not None:
            config = dataclasses.replace(
                config, dropout=rate, attention_dropout=rate, activation_dropout=rate
            )
        return config

    def attention_flops(self, queries: int, keys: int) -> float:
        """Returns the FLOPs of one attention layer, with its projections, for these sequence lengths."""
        return 4.0 * self.heads * self.head_width * (self.width * (queries + keys) + queries * keys)

    def block_flops(self, length: int) -> float:
        """Returns the FLOPs of one block's self-attention and feed-forward layer on one sequence."""
        matrices = 3 if self.is_gated else 2
        return self.attention_flops(length, length) + 2.0 * matrices * length * self.width * self.mlp_width
