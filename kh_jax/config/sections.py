"""Every setting of a run, as frozen dataclasses. A class's name is its name in gin."""

from dataclasses import dataclass, field
from typing import Literal

from kh_jax.decoding.settings import Decoding
from kh_jax.devices.mesh import Mesh
from kh_jax.errors import UserError, require_between, suggestion
from kh_jax.models.custom_code import Reference
from kh_jax.models.interface import ModelConfig
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.text.languages import ENGLISH, language_code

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


@dataclass(frozen=True)
class Features:
    """What a model reads and writes. Lengths count tokens, opening and closing ones included, and `train`
    counts what they cut. `source_prefix` and `keyphrase_template` are text around the article and the
    keyphrase.

    The sources `sentences` and `extracts` are up to `segments` sequences of `source_length` each.
    `chosen_sentences` is the article if it fits, and else the sentences that the summarisers pick.
    `lead_and_passage` is the article's start if that holds the keyphrase's sentence. Otherwise up to half of
    it is the lead, and the rest is the passage around the keyphrase. Each keyphrase is then encoded apart.

    A BERT reads the keyphrase between [CLS] and [SEP], which gives attention somewhere to rest.
    `first_pieces_only` reads it bare, and by its words' first pieces, as the authors' code does.

    In training, `found_share` of the keyphrases give way to one that TF-IDF finds, and `absent_share` to
    none. A pair is left out unless the source holds `least_support` of its headline's content words, and
    then also its numbers and quotations. `language` is the corpus's, unless it is bound."""

    source: Literal[
        "article",
        "lead_and_passage",
        "chosen_sentences",
        "first_sentence",
        "sentences",
        "extracts",
        "joined_extracts",
    ] = "article"
    target: Literal["headline", "keyphrase", "span"] = "headline"
    source_length: int = 512
    target_length: int = 48
    keyphrase_length: int = 16
    segments: int = 7
    source_prefix: str = ""
    keyphrase_template: str = "{}"
    first_pieces_only: bool = False
    extended_vocabulary: bool = False
    language: str = ENGLISH
    found_share: float = 0.0
    absent_share: float = 0.0
    least_support: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "language", language_code(self.language))
        least = {"source_length": 4, "target_length": 2, "keyphrase_length": 1, "segments": 1}
        for name, value in least.items():
            if getattr(self, name) < value:
                raise UserError(f"Features.{name} must be at least {value}.")
        require_between(self, "found_share absent_share least_support", 0, 1)
        if self.found_share + self.absent_share > 1:
            raise UserError("Features.found_share and Features.absent_share add up to more than 1.")
        if self.keyphrase_template.count("{}") != 1:
            raise UserError("Features.keyphrase_template must hold {} once, where the keyphrase goes.")
        if self.source == "lead_and_passage" and (self.extended_vocabulary or self.target != "headline"):
            raise UserError(
                "Features.source = 'lead_and_passage' is for a model that writes headlines with a fixed "
                "vocabulary. Bind it to 'article'."
            )
        if self.target == "span" and (self.source != "article" or self.source_prefix):
            raise UserError("A span is a place in the article: Features.source and its prefix cannot change.")

    @property
    def hierarchical(self) -> bool:
        return self.source in ("sentences", "extracts")

    @property
    def needs_extracts(self) -> bool:
        return self.source in ("extracts", "joined_extracts")


@dataclass(frozen=True)
class Denoising:
    """With a `method`, the target is a masked part of the article, and headlines are not read.

    "spans" is T5's span corruption: `noise_density` of the tokens are masked, in spans of `mean_span_length`
    on average. The target is as long as that takes, whatever `Features.target_length` is. "lead_sentence"
    masks one of the first `lead_sentences` sentences. Masks are drawn from the seed and the step."""

    method: Literal["none", "spans", "lead_sentence"] = "none"
    noise_density: float = 0.15
    mean_span_length: float = 3.0
    lead_sentences: int = 3

    def __post_init__(self) -> None:
        require_between(self, "noise_density", 0.01, 0.5)
        require_between(self, "mean_span_length lead_sentences", 1)

    @property
    def enabled(self) -> bool:
        return self.method != "none"


@dataclass(frozen=True)
class Lora:
    """Low-rank adaptation (Hu et al., 2021), which a `rank` above 0 turns on. The backbone's weights are
    frozen, and `alpha` / `rank` times the product of two trained matrices is added to each adapted kernel.
    Weights that the backbone lacks, such as the decoder under a BERT, are trained in full.

    `targets` holds patterns of the kernels to adapt, such as "*/query/kernel". By default they are all of the
    backbone's attention and feed-forward kernels. What `Optimizer.frozen` matches gets no adapter."""

    rank: int = 0
    alpha: float = 16.0
    targets: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_between(self, "rank", 0)
        require_between(self, "alpha", 1e-6)


@dataclass(frozen=True)
class WordVocabulary:
    """For models with no backbone: the corpus's `size` most frequent words. `mask_digits` writes each
    digit as #.

    `glove` is a text file of word vectors, plain or gzipped, as wide as every word table of the model.
    They start those tables unscaled, and words that it lacks get random vectors of the same variance."""

    size: int = 40_000
    mask_digits: bool = False
    glove: str = ""

    def __post_init__(self) -> None:
        require_between(self, "size", 4)


@dataclass(frozen=True)
class Optimizer:
    """`beta1` is also momentum, and `beta2` the decay of any squared-gradient average. Weight decay spares
    biases and norms. `frozen` holds patterns of weights that are not trained, such as "encoder/*".
    `l2` is Tensor2Tensor's weight decay: a term of the loss, which spares only biases.

    `factory` makes an Optax optimiser of `learning_rate`. It takes the place of `name`, and of the settings
    down to `centered`."""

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
    l2: float = 0.0
    factory: Reference | None = None

    def __post_init__(self) -> None:
        require_between(self, "beta1 beta2", 0, 1)
        require_between(self, "epsilon weight_decay l2 initial_accumulator", 0)
        require_between(self, "clip_norm", 1e-12)


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up to `learning_rate`, over `warmup_steps` if given and else over `warmup_share` of the
    run, then a decay. `halve_after` halves the rate after that many validations without a new best.

    `factors` is a Tensor2Tensor schedule string, which takes the place of `decay`; `learning_rate` is
    then its constant. Pretrained weights get `pretrained_scale` times the rate.

    `function` takes the number of updates done, and gives the rate, in place of the warm-up and the decay."""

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
    function: Reference | None = None

    @property
    def factor_names(self) -> list[str]:
        return [name.strip() for name in self.factors.split("*") if name.strip()]

    def __post_init__(self) -> None:
        if self.function and self.factors:
            raise UserError("Schedule.function and Schedule.factors each give the rate. Bind only one.")
        for name in self.factor_names:
            if name not in FACTORS:
                raise UserError(f"Schedule.factors: there is no factor {name!r}.{suggestion(name, FACTORS)}")
        require_between(self, "learning_rate warmup_steps pretrained_scale", 0)
        require_between(self, "warmup_share decay_rate", 0, 1)
        require_between(self, "halve_after decay_steps", 1)


@dataclass(frozen=True)
class Training:
    """`batch_size` counts the examples of one update, over all devices and microbatches. `batch_tokens`
    takes its place, and gives short examples more rows, in multiples of `row_multiple`. Tensor2Tensor counts
    tokens per device, so `--hparams` multiplies its batch size by `stands_for_devices`. `epochs` sets the
    run's length if `steps` is None. Batches take at most `length_buckets` shapes, each compiled
    once. A checkpoint is also saved `save_minutes` after the last, which bounds the work that a lost machine
    costs. `keep_checkpoints` are kept besides the best.

    `objective` is the function that training minimises, and None is cross-entropy.

    The logged `loss` is less the constant entropy of `label_smoothing`, and `nll` is unsmoothed. A step that
    is not finite is skipped, and `max_bad_steps` in a row stop the run. The `dtype` "auto" is bfloat16 on
    TPUs, on GPUs from Ampere on and on CPUs with AVX-512 BF16.

    A validation takes the loss on its first `validation_examples`, and decodes its first `decode_examples`.
    The best checkpoint, `patience` and the halving of the rate follow `best_metric`, which is any logged
    loss or score, and under "auto" should fall if it is a loss and else rise."""

    steps: int | None = None
    epochs: float = 3.0
    batch_size: int = 32
    batch_tokens: int | None = None
    row_multiple: int = 8
    stands_for_devices: int = 1
    microbatches: int = 1
    length_buckets: int = 4
    seed: int = 0
    objective: Reference | None = None
    label_smoothing: float = 0.1
    keyphrase_choice: Literal["first", "random"] = "first"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    log_every: int = 10
    save_every: int = 500
    save_minutes: float | None = 10.0
    keep_checkpoints: int = 2
    validate_every: int = 500
    validation_examples: int | None = None
    decode_examples: int = 0
    best_metric: str = "validation_loss"
    best_mode: Literal["auto", "min", "max"] = "auto"
    patience: int | None = None
    max_bad_steps: int = 10
    wandb_project: str = ""

    def __post_init__(self) -> None:
        require_between(
            self,
            "batch_size microbatches length_buckets log_every save_every validate_every max_bad_steps",
            1,
        )
        require_between(self, "validation_examples patience batch_tokens row_multiple stands_for_devices", 1)
        require_between(self, "keep_checkpoints", 2)
        require_between(self, "steps epochs seed decode_examples save_minutes", 0)
        require_between(self, "label_smoothing", 0, 0.99)
        setting = "row_multiple" if self.batch_tokens else "batch_size"
        if getattr(self, setting) % self.microbatches:
            raise UserError(f"Training.{setting} must be a multiple of Training.microbatches.")

    @property
    def best_sign(self) -> int:
        """Times this, `best_metric` is best when lowest."""
        falls = (
            self.best_metric.endswith(("loss", "nll"))
            if self.best_mode == "auto"
            else self.best_mode == "min"
        )
        return 1 if falls else -1

    def rows(self, length: int) -> int:
        """The size of a batch whose longer side, source or target, is padded to `length`."""
        if self.batch_tokens is None:
            return self.batch_size
        return self.row_multiple * max(1, self.batch_tokens // length // self.row_multiple)


@dataclass(frozen=True)
class Evaluation:
    """Each of `metrics` takes `targets` and `predictions`, as in seqio, and gives numbers by name."""

    metrics: tuple[Reference, ...] = ()


@dataclass(frozen=True)
class Config:
    """`words` is None for a model with a backbone, whose tokenizer it uses. `own_model` names the class of a
    `model` from outside the package."""

    model: ModelConfig
    words: WordVocabulary | None = None
    features: Features = field(default_factory=Features)
    denoising: Denoising = field(default_factory=Denoising)
    lora: Lora = field(default_factory=Lora)
    optimizer: Optimizer = field(default_factory=Optimizer)
    schedule: Schedule = field(default_factory=Schedule)
    training: Training = field(default_factory=Training)
    mesh: Mesh = field(default_factory=Mesh)
    decoding: Decoding = field(default_factory=Decoding)
    evaluation: Evaluation = field(default_factory=Evaluation)
    own_model: Reference | None = None

    @property
    def backbone(self) -> Backbone | None:
        return getattr(self.model, "backbone", None)

    @property
    def width(self) -> int:
        """The model's hidden size. It is 0 while a backbone is unresolved."""
        return getattr(self.backbone or self.model, "width", 0)
