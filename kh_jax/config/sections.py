"""Every setting of a run, as frozen dataclasses. A class's name is its name in gin."""

from dataclasses import dataclass, field
from typing import Any, Literal

from kh_jax.errors import UserError, suggestion
from kh_jax.models.interface import ModelConfig
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.text.features import Features

FACTORS = (
    "constant",
    "linear_warmup",
    "linear_decay",
    "rsqrt_decay",
    "rsqrt_normalized_decay",
    "rsqrt_hidden_size",
    "cosdecay",
    "single_cycle_cos_decay",
    "multi_cycle_cos_decay",
    "exp_decay",
    "legacy",
)


def _require(section: Any, names: str, least: float, most: float = float("inf")) -> None:
    for name in names.split():
        value = getattr(section, name)
        if value is not None and not least <= value <= most:
            bounds = f"at least {least}" if most == float("inf") else f"between {least} and {most}"
            raise UserError(f"{type(section).__name__}.{name} must be {bounds}, not {value}.")


@dataclass(frozen=True)
class WordVocabulary:
    """For models with no backbone: the corpus's most frequent words. `glove` is a file of word vectors."""

    size: int = 40_000
    mask_digits: bool = False
    glove: str = ""

    def __post_init__(self) -> None:
        _require(self, "size", 4)


@dataclass(frozen=True)
class Optimizer:
    """`beta1` is also momentum, and `beta2` the decay of any squared-gradient average. Weight decay spares
    biases and norms. `frozen` holds patterns of weights that are not trained, such as "encoder/*"."""

    name: Literal["adamw", "bert_adam", "adafactor", "adagrad", "adadelta", "rmsprop", "sgd"] = "adamw"
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    initial_accumulator: float = 0.0
    centered: bool = False
    clip_norm: float | None = 1.0
    clip_each_microbatch: bool = False
    frozen: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _require(self, "beta1 beta2", 0, 1)
        _require(self, "epsilon weight_decay initial_accumulator", 0)
        _require(self, "clip_norm", 1e-12)


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up to `learning_rate`, over `warmup_steps` if given and else over `warmup_share` of the
    run, then a decay. `halve_after` halves the rate after that many validations without a new best.

    `factors` is a Tensor2Tensor schedule string, which takes the place of `decay`; `learning_rate` is
    then its constant. Pretrained weights get `pretrained_scale` times the rate."""

    learning_rate: float = 3e-4
    warmup_steps: int | None = None
    warmup_share: float = 0.1
    decay: Literal["linear", "cosine", "rsqrt", "constant"] = "linear"
    halve_after: int | None = None
    factors: str = ""
    decay_steps: int = 5000
    decay_rate: float = 1.0
    staircase: bool = False
    pretrained_scale: float = 1.0

    @property
    def factor_names(self) -> list[str]:
        return [name.strip() for name in self.factors.split("*") if name.strip()]

    def __post_init__(self) -> None:
        for name in self.factor_names:
            if name not in FACTORS:
                raise UserError(f"Schedule.factors: there is no factor {name!r}.{suggestion(name, FACTORS)}")
        _require(self, "learning_rate warmup_steps pretrained_scale", 0)
        _require(self, "warmup_share decay_rate", 0, 1)
        _require(self, "halve_after decay_steps", 1)


@dataclass(frozen=True)
class Training:
    """`batch_size` counts the examples of one update, over all devices and microbatches. `batch_tokens`
    takes its place, and gives short examples more rows, in multiples of `row_multiple`. Tensor2Tensor counts
    tokens per device, so `--hparams` multiplies its batch size by `stands_for_devices`. `epochs` sets the
    run's length if `steps` is None. Batches take at most `shapes` shapes, each compiled once."""

    steps: int | None = None
    epochs: float = 3.0
    batch_size: int = 32
    batch_tokens: int | None = None
    row_multiple: int = 8
    stands_for_devices: int = 1
    microbatches: int = 1
    shapes: int = 4
    seed: int = 0
    label_smoothing: float = 0.1
    keyphrase_choice: Literal["first", "random"] = "first"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    log_every: int = 10
    save_every: int = 500
    keep_checkpoints: int = 2
    validate_every: int = 500
    validation_examples: int | None = None
    patience: int | None = None
    max_bad_steps: int = 10

    def __post_init__(self) -> None:
        _require(self, "batch_size microbatches shapes log_every save_every validate_every max_bad_steps", 1)
        _require(self, "validation_examples patience batch_tokens row_multiple stands_for_devices", 1)
        _require(self, "keep_checkpoints", 2)
        _require(self, "steps epochs seed", 0)
        _require(self, "label_smoothing", 0, 0.99)
        setting = "row_multiple" if self.batch_tokens else "batch_size"
        if getattr(self, setting) % self.microbatches:
            raise UserError(f"Training.{setting} must be a multiple of Training.microbatches.")

    def rows(self, length: int) -> int:
        """The size of a batch whose longer side, source or target, is padded to `length`."""
        if self.batch_tokens is None:
            return self.batch_size
        return self.row_multiple * max(1, self.batch_tokens // length // self.row_multiple)


@dataclass(frozen=True)
class Mesh:
    """Devices along each axis. The data axis takes those that are left, and spans the slices.
    `fused_attention` allows cuDNN's or Pallas's kernel where the device has one. `deterministic` makes a
    GPU give the same bits for the same seed, as other devices do. `scan_layers` has no effect, and stays for
    the configs that bind it."""

    fsdp: int = 1
    tensor: int = 1
    rematerialize: bool = False
    scan_layers: bool = False
    pmap: bool = False
    fused_attention: bool = True
    deterministic: bool = False

    def __post_init__(self) -> None:
        _require(self, "fsdp tensor", 1)
        if self.pmap and self.fsdp * self.tensor > 1:
            raise UserError("Mesh.pmap is pure data parallelism: Mesh.fsdp and Mesh.tensor must be 1.")


@dataclass(frozen=True)
class Decoding:
    """A run's defaults for `generate` and `evaluate`. `top_p` turns search into nucleus sampling."""

    beam: int = 4
    length_penalty: float = 1.0
    max_tokens: int = 32
    min_words: int = 1
    max_words: int | None = None
    max_characters: int | None = None
    no_repeat_ngram: int = 3
    require_keyphrase: bool = False
    polish: bool = False
    allow_new_numbers: bool = False
    refill_digits: bool = True
    diversity: float = 0.0
    carry_diversity: bool = True
    top_p: float | None = None
    seed: int = 0
    lead_bias: float = 0.0

    def __post_init__(self) -> None:
        _require(self, "beam", 1, 128)
        _require(self, "max_tokens", 2, 512)
        _require(self, "length_penalty", 0, 10)
        _require(self, "min_words no_repeat_ngram diversity lead_bias", 0)
        _require(self, "seed", 0, 2**32 - 1)
        _require(self, "max_words max_characters", 1, 10_000)
        _require(self, "top_p", 1e-6, 1)
        if self.min_words > (self.max_words or self.min_words):
            raise UserError(
                f"The minimum of {self.min_words} words is above the maximum of {self.max_words}."
            )
        if self.min_words >= self.max_tokens:
            raise UserError(f"{self.min_words} words do not fit in Decoding.max_tokens = {self.max_tokens}.")
        if 2 * self.min_words - 1 > (self.max_characters or 2 * self.min_words):
            raise UserError(f"{self.min_words} words do not fit in {self.max_characters} characters.")


@dataclass(frozen=True)
class Config:
    """`words` is None for a model with a backbone, whose tokenizer it uses."""

    model: ModelConfig
    words: WordVocabulary | None = None
    features: Features = field(default_factory=Features)
    optimizer: Optimizer = field(default_factory=Optimizer)
    schedule: Schedule = field(default_factory=Schedule)
    training: Training = field(default_factory=Training)
    mesh: Mesh = field(default_factory=Mesh)
    decoding: Decoding = field(default_factory=Decoding)

    @property
    def backbone(self) -> Backbone | None:
        return getattr(self.model, "backbone", None)

    @property
    def width(self) -> int:
        """The model's hidden size. It is 0 while a backbone is unresolved."""
        return getattr(self.backbone or self.model, "width", 0)
