"""The settings of a run, as frozen dataclasses called sections. Gin binds a field as `Class.field`."""

from dataclasses import dataclass, field
from typing import Literal

from kh_jax.decoding.settings import Decoding
from kh_jax.devices.mesh import Mesh
from kh_jax.errors import UserError, did_you_mean, require_between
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
    """What a model reads and writes. Lengths are in tokens, including start and end tokens. `train` reports
    how many examples are truncated to these lengths."""

    #: What the encoder reads. "article" is the article from its start. "lead_and_passage" is the same if the
    #: keyphrase's sentence ends within `source_length`. Otherwise the article's start fills up to half of
    #: that length, and the passage around the keyphrase fills the rest, so each keyphrase has its own
    #: source. "chosen_sentences" is the article if it fits, and otherwise the sentences that the extractive
    #: summarisers pick. "first_sentence" is the article's first sentence. "sentences" and "extracts" give a
    #: hierarchical model one segment for each sentence, or for each extractive summary. "joined_extracts" is
    #: those summaries as one sequence.
    source: Literal[
        "article",
        "lead_and_passage",
        "chosen_sentences",
        "first_sentence",
        "sentences",
        "extracts",
        "joined_extracts",
    ] = "article"
    #: What the model predicts: the headline, the text of the first keyphrase, or with "span" that keyphrase's
    #: first and last token in the article, which is for the `Slot` model.
    target: Literal["headline", "keyphrase", "span"] = "headline"
    #: The maximum length of the source, or of each of its segments.
    source_length: int = 512
    #: The maximum length of a training target.
    target_length: int = 48
    #: The maximum length of a keyphrase, including the text that `keyphrase_template` adds.
    keyphrase_length: int = 16
    #: The maximum number of segments, when `source` is "sentences" or "extracts".
    segments: int = 7
    #: Text that is put before the source, such as "summarize: ".
    source_prefix: str = ""
    #: The text that the model reads for a keyphrase, with `{}` where the keyphrase goes.
    keyphrase_template: str = "{}"
    #: Whether to keep only the first subword piece of each word of a keyphrase, with no special tokens, as
    #: the code of Liu et al. (2020) does. Otherwise a BERT reads the keyphrase between [CLS] and [SEP], which
    #: serve as attention sinks.
    first_pieces_only: bool = False
    #: Whether each article's out-of-vocabulary words get temporary ids, so that a `PointerGenerator` can copy
    #: them.
    extended_vocabulary: bool = False
    #: The language code, for stop words, sentence ends and stems. If it is left at English, a run takes the
    #: corpus's language.
    language: str = ENGLISH
    #: The fraction of training examples whose keyphrase is replaced by one that TF-IDF finds in the article.
    found_share: float = 0.0
    #: The fraction of training examples whose keyphrase is replaced by the empty one.
    absent_share: float = 0.0
    #: A training example is dropped unless the text that the model sees has this fraction of the headline's
    #: content words, and all of the headline's numbers and quotations. 0 keeps every example.
    least_support: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "language", language_code(self.language))
        minimums = {"source_length": 4, "target_length": 2, "keyphrase_length": 1, "segments": 1}
        for name, minimum in minimums.items():
            if getattr(self, name) < minimum:
                raise UserError(f"Features.{name} must be at least {minimum}.")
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
    """Pretraining on articles without headlines: a part of the article is masked and becomes the target. The
    masks are drawn from the seed and the step."""

    #: "none" turns denoising off. "spans" is T5's span corruption, whose target may be longer than
    #: `Features.target_length`. "lead_sentence" masks one of the article's first sentences.
    method: Literal["none", "spans", "lead_sentence"] = "none"
    #: The fraction of the tokens that "spans" masks.
    noise_density: float = 0.15
    #: The mean length in tokens of a span that "spans" masks.
    mean_span_length: float = 3.0
    #: "lead_sentence" masks one of this many sentences at the start of the article.
    lead_sentences: int = 3

    def __post_init__(self) -> None:
        require_between(self, "noise_density", 0.01, 0.5)
        require_between(self, "mean_span_length lead_sentences", 1)

    @property
    def enabled(self) -> bool:
        return self.method != "none"


@dataclass(frozen=True)
class Lora:
    """Low-rank adaptation (Hu et al., 2021). The backbone's weights are frozen, and the product of two
    trained matrices is added to each adapted kernel. Weights that the backbone lacks, such as the decoder of
    a BERT model, are trained in full."""

    #: The rank of each adapter. 0 turns LoRA off.
    rank: int = 0
    #: Each adapter's product is scaled by `alpha` / `rank`.
    alpha: float = 16.0
    #: Glob patterns of the kernels to adapt, such as `"*/query/kernel"`. Empty means all of the backbone's
    #: attention and feed-forward kernels. A kernel that `Optimizer.frozen` matches gets no adapter.
    targets: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_between(self, "rank", 0)
        require_between(self, "alpha", 1e-6)


@dataclass(frozen=True)
class WordVocabulary:
    """The vocabulary of a model that has no backbone. It is built from the corpus's training split."""

    #: The maximum size of the vocabulary: the special tokens, and then the most frequent words.
    size: int = 40_000
    #: Whether each digit is replaced by #.
    mask_digits: bool = False
    #: A text file of word vectors, plain or gzipped, that initialises the word embeddings unscaled. The
    #: vectors must be as wide as every embedding table of the model. Words that the file lacks get random
    #: vectors of the same variance. "" initialises all of them randomly.
    glove: str = ""

    def __post_init__(self) -> None:
        require_between(self, "size", 4)


@dataclass(frozen=True)
class Optimizer:
    """How gradients update the weights. The learning rate is set in `Schedule`."""

    #: The optimiser. "bert_adam" is Adam without bias correction, as in BERT's code.
    name: Literal["adamw", "bert_adam", "adafactor", "adagrad", "adadelta", "rmsprop", "sgd"] = "adamw"
    #: The decay rate of Adam's first moment, and the momentum of SGD and RMSProp.
    beta1: float = 0.9
    #: The decay rate of the average of squared gradients, in Adam, Adadelta and RMSProp.
    beta2: float = 0.999
    #: The constant that keeps the denominator above zero, in Adam, Adagrad, Adadelta and RMSProp.
    epsilon: float = 1e-8
    #: Decoupled weight decay, as in AdamW. Biases and norms are not decayed.
    weight_decay: float = 0.01
    #: The initial value of the squared-gradient accumulator, in Adagrad and RMSProp.
    initial_accumulator: float = 0.0
    #: Whether RMSProp normalises by the gradient's variance instead of its mean square.
    centered: bool = False
    #: The global norm to which the gradient is clipped. None turns clipping off.
    clip_norm: float | None = 1.0
    #: Whether each microbatch's gradient is also clipped before it is accumulated, as in the code of Liu et
    #: al. (2020).
    clip_each_microbatch: bool = False
    #: Glob patterns of the weights that are not trained, such as `"encoder/*"`.
    frozen: tuple[str, ...] = ()
    #: The coefficient of an L2 penalty in the loss, on all weights but biases. This is Tensor2Tensor's
    #: `weight_decay`.
    l2: float = 0.0
    #: A function that takes `learning_rate` and returns an Optax optimiser, such as `@optax.lion`. It
    #: replaces `name`, `beta1`, `beta2`, `epsilon`, `weight_decay`, `initial_accumulator` and `centered`.
    #: None uses `name`.
    factory: Reference | None = None

    def __post_init__(self) -> None:
        require_between(self, "beta1 beta2", 0, 1)
        require_between(self, "epsilon weight_decay l2 initial_accumulator", 0)
        require_between(self, "clip_norm", 1e-12)


@dataclass(frozen=True)
class Schedule:
    """The learning rate at each step. By default it is a linear warm-up followed by `decay`. Either `factors`
    or `function` can replace that."""

    #: The peak learning rate. With `factors`, it is the value of the factor "constant", and scales "legacy".
    learning_rate: float = 3e-4
    #: The number of warm-up steps. None uses `warmup_share`.
    warmup_steps: int | None = None
    #: The fraction of the run's steps that are warm-up, if `warmup_steps` is None.
    warmup_share: float = 0.1
    #: How the rate falls after the warm-up. "linear" and "cosine" reach 0 at the end of the run.
    decay: Literal["linear", "cosine", "rsqrt", "constant"] = "linear"
    #: The rate is halved after every this many validations in a row without a new best. None never halves it.
    halve_after: int | None = None
    #: A Tensor2Tensor schedule string, such as `"constant*linear_warmup*rsqrt_decay"`. The rate is the
    #: product of its factors. "" uses the warm-up and `decay`.
    factors: str = ""
    #: The number of steps over which the factors "linear_decay", "cosdecay", "multi_cycle_cos_decay" and
    #: "exp_decay" decay.
    decay_steps: int = 5000
    #: The factor "exp_decay" multiplies the rate by this every `decay_steps` steps.
    decay_rate: float = 1.0
    #: Whether the factor "exp_decay" falls in discrete jumps instead of continuously.
    staircase: bool = False
    #: The learning rate of pretrained weights is multiplied by this.
    pretrained_scale: float = 1.0
    #: A function from the number of completed updates to the learning rate, such as an Optax schedule. It
    #: replaces `learning_rate`, the warm-up and `decay`. None uses those.
    function: Reference | None = None

    @property
    def factor_names(self) -> list[str]:
        return [name.strip() for name in self.factors.split("*") if name.strip()]

    def __post_init__(self) -> None:
        if self.function and self.factors:
            raise UserError("Schedule.function and Schedule.factors each give the rate. Bind only one.")
        for name in self.factor_names:
            if name not in FACTORS:
                raise UserError(
                    f"Schedule.factors: there is no factor {name!r}.{did_you_mean(name, FACTORS)}"
                )
        require_between(self, "learning_rate warmup_steps pretrained_scale", 0)
        require_between(self, "warmup_share decay_rate", 0, 1)
        require_between(self, "halve_after decay_steps", 1)


@dataclass(frozen=True)
class Training:
    """The length of a run, its batches and objective, and when it validates and saves."""

    #: The number of updates. None derives it from `epochs`.
    steps: int | None = None
    #: The number of passes over the training data, if `steps` is None.
    epochs: float = 3.0
    #: The number of examples in one update, over all devices and microbatches.
    batch_size: int = 32
    #: The number of tokens in one update, counting the padded source or target, whichever is longer. It
    #: replaces `batch_size`, so batches of short examples have more rows. None uses `batch_size`.
    batch_tokens: int | None = None
    #: With `batch_tokens`, the number of examples in a batch is a multiple of this.
    row_multiple: int = 8
    #: The number of devices that a Tensor2Tensor recipe assumes. Tensor2Tensor's `batch_size` counts tokens
    #: per device, so `--hparams` multiplies it by this.
    stands_for_devices: int = 1
    #: The number of microbatches over which each update's gradient is accumulated.
    microbatches: int = 1
    #: The maximum number of shapes to which batches are padded. The step is compiled once for each.
    length_buckets: int = 4
    #: The seed of the initial weights, the order of examples, dropout and denoising masks.
    seed: int = 0
    #: The function that training minimises. None is cross-entropy.
    objective: Reference | None = None
    #: The amount of label smoothing. The entropy of the smoothed labels, a constant, is subtracted from the
    #: logged `loss`. The logged `nll` is unsmoothed.
    label_smoothing: float = 0.1
    #: Which of a record's keyphrases an example is trained with: the first, or a random one each time.
    keyphrase_choice: Literal["first", "random"] = "first"
    #: The dtype of the computation. "auto" is bfloat16 on TPUs, on GPUs from Ampere on and on CPUs with
    #: AVX-512 BF16, and float32 elsewhere.
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    #: The number of steps between the training metrics sent to TensorBoard and Weights & Biases.
    log_every: int = 10
    #: The number of steps between checkpoints. One is also saved at each validation.
    save_every: int = 500
    #: A checkpoint is also saved this many minutes after the last one, which limits the work that is lost if
    #: a machine fails. None turns this off.
    save_minutes: float | None = 10.0
    #: The number of latest checkpoints that are kept, besides the best one.
    keep_checkpoints: int = 2
    #: The number of steps between validations. The last step is always validated.
    validate_every: int = 500
    #: The validation loss is computed on this many examples from the start of the split. None uses all of
    #: them, or at most 2,000 if `prepare` sized the split as a percentage of the corpus.
    validation_examples: int | None = None
    #: Each validation also decodes and scores this many articles from the start of the split. 0 decodes none.
    decode_examples: int = 0
    #: The logged loss or score that decides the best checkpoint, `patience` and `Schedule.halve_after`.
    best_metric: str = "validation_loss"
    #: Whether the lowest or the highest `best_metric` is best. "auto" means the lowest if its name ends in
    #: "loss" or "nll", and otherwise the highest.
    best_mode: Literal["auto", "min", "max"] = "auto"
    #: Training stops early after this many validations in a row without a new best. None never stops early.
    patience: int | None = None
    #: A step whose loss or gradient is not finite is skipped, and this many in a row stop the run.
    max_bad_steps: int = 10
    #: The Weights & Biases project to log to. "" turns that off.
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
        """1 if the lowest `best_metric` is best, and -1 if the highest is."""
        lower_is_better = (
            self.best_metric.endswith(("loss", "nll"))
            if self.best_mode == "auto"
            else self.best_mode == "min"
        )
        return 1 if lower_is_better else -1

    def rows(self, length: int) -> int:
        """Returns the batch size when the longer of the source and the target is padded to `length`."""
        if self.batch_tokens is None:
            return self.batch_size
        return self.row_multiple * max(1, self.batch_tokens // length // self.row_multiple)


@dataclass(frozen=True)
class Evaluation:
    """Custom metrics that are computed besides the built-in ones."""

    #: Metric functions. As in seqio, each takes `targets` and `predictions`, and returns a dictionary of
    #: numbers.
    metrics: tuple[Reference, ...] = ()


@dataclass(frozen=True)
class Config:
    """All the settings of one run."""

    model: ModelConfig
    #: None for a model with a backbone, which uses the backbone's tokenizer.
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
    #: The class of `model` if it is the user's own, and None for a built-in model.
    custom_model: Reference | None = None

    @property
    def backbone(self) -> Backbone | None:
        return getattr(self.model, "backbone", None)

    @property
    def width(self) -> int:
        """The model's hidden size. It is 0 until `resolve` has read a backbone's sizes."""
        return getattr(self.backbone or self.model, "width", 0)
