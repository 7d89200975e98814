"""Training and cached decoding for any model whose decoder has a state of fixed size.

A model implements its decoder once, in `decode`, for tokens [time, batch, beam]. Training calls it on all
time steps, and the beam axis then holds an article's target headlines, of which there is usually one. Beam
search calls it on one time step and all beams.
"""

import abc
import dataclasses
import math
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from kh_jax.devices.precision import to_float32
from kh_jax.errors import UserError
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.linear import Linear, embedding_table, lookup
from kh_jax.layers.output import vocabulary_logits, vocabulary_scores
from kh_jax.models.interface import (
    Execution,
    Generator,
    ModelConfig,
    ModelInputs,
    Scores,
    Step,
    Tree,
    Vocabulary,
)

GLOROT = nnx.initializers.glorot_uniform()
OUTPUT_AXES = ("width", "vocabulary")
# An initialiser for output layers. Glorot's scale shrinks as the vocabulary grows. A tanh below the output
# layer then saturates just to reproduce the word frequencies, and the model learns nothing more.
FAN_IN_UNIFORM = nnx.initializers.variance_scaling(3.0, "fan_in", "uniform")


class RecurrentConfig(ModelConfig):
    """The base of the recurrent models' configs. It rejects sizes below 1 and dropout rates outside
    [0, 1).
    """

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            value, name = getattr(self, field.name), f"{type(self).__name__}.{field.name}"
            if field.type is int and (not isinstance(value, int) or value < 1):
                raise UserError(f"{name} is {value!r}. Set it to a whole number, 1 or more.")
            if field.name == "dropout" and not 0 <= value < 1:
                raise UserError(f"{name} is {value!r}. Set it to at least 0 and less than 1.")


@dataclasses.dataclass(frozen=True)
class BaselineConfig(RecurrentConfig):
    """The base of the configs of the baselines, such as ABS and SEASS. It adds a choice of initialisation."""

    #: How the weights are initialised. "usual" suits millions of examples. "wide" suits small corpora: word
    #: embeddings start larger, and the output layer is scaled by its fan-in alone. "copying" is like "wide",
    #: and also starts the output layer as the transposed source embeddings. Only Abs and RasElman support
    #: "copying", because their attention output is a weighted mean of those embeddings.
    initializer: Literal["usual", "wide", "copying"] = "usual"
    supports_copying_init: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.initializer == "copying" and not self.supports_copying_init:
            raise UserError(
                f'A {type(self).__name__} cannot start as "copying". Its context holds no word vectors.'
            )

    @property
    def embedding_init_range(self) -> float:
        return 0.1 if self.initializer == "usual" else 0.5

    @property
    def output_init(self) -> nnx.Initializer:
        return GLOROT if self.initializer == "usual" else FAN_IN_UNIFORM


class Decoded(NamedTuple):
    """The result of `RecurrentGenerator.decode`.

    Args:
        features: [time, batch, beam, width], the input of the output layer.
        attention: [time, batch, beam, n], the attention weights over source positions or segments.
        state: The decoder's final state. Its arrays are [batch, beam, ...].
    """

    features: Tree
    attention: jax.Array
    state: Tree


class WordEmbedding(nnx.Module):
    """A word embedding table. GloVe initialisation finds it by its parameter's name, `embedding`."""

    def __init__(self, size: int, width: int, execution: Execution, rngs: nnx.Rngs, limit: float) -> None:
        self.execution = execution
        self.embedding = embedding_table(uniform(limit)(rngs.params(), (size, width), jnp.float32))

    def __call__(self, ids: jax.Array) -> jax.Array:
        return lookup(self.embedding, ids, self.execution)


class RecurrentGenerator(Generator):
    output: Linear

    def __init__(self, vocabulary: Vocabulary, execution: Execution) -> None:
        self.vocabulary = vocabulary
        self.execution = execution

    @abc.abstractmethod
    def run_encoder(self, inputs: jax.Array, dropout: Dropout) -> Tree:
        """Encodes a batch of articles, and returns the memory that the decoder reads."""

    @abc.abstractmethod
    def initial_state(self, memory: Tree) -> Tree:
        """Returns the decoder's state before its first word. Every array is [batch, ...]."""

    @abc.abstractmethod
    def decode(self, memory: Tree, state: Tree, tokens: jax.Array, dropout: Dropout) -> Decoded:
        """Runs the decoder over `tokens` [time, batch, beam], from a state of arrays [batch, beam, ...]."""

    def output_weights(self) -> tuple[jax.Array, jax.Array | None]:
        """Returns the output layer's kernel [width, vocabulary] and bias."""
        return self.output.arrays()

    def distribution(self, memory: Tree, decoded: Decoded) -> jax.Array:
        """Returns the log-probabilities [time, batch, beam, vocabulary]."""
        kernel, bias = self.output_weights()
        *leading, width = decoded.features.shape
        # False says that the kernel is not transposed.
        logits = vocabulary_logits(decoded.features.reshape(-1, width), kernel, False, self.execution)
        logits = logits.reshape(*leading, -1)
        return jax.nn.log_softmax(logits if bias is None else logits + bias)

    def teacher_force(self, batch: ModelInputs, dropout: Dropout) -> tuple[Tree, Decoded]:
        memory = self.run_encoder(batch["inputs"], dropout.fold("encoder"))
        targets = batch["targets"].reshape(len(batch["inputs"]), -1, batch["targets"].shape[-1])
        previous = jnp.pad(targets[..., :-1], ((0, 0), (0, 0), (1, 0)), constant_values=self.vocabulary.start)
        state = jax.tree.map(
            lambda x: jnp.repeat(x[:, None], targets.shape[1], 1), self.initial_state(memory)
        )
        return memory, self.decode(memory, state, jnp.moveaxis(previous, 2, 0), dropout.fold("decoder"))

    def score(
        self,
        batch: ModelInputs,
        dropout: Dropout,
        label_smoothing: float = 0.0,
        full_distribution: bool = False,
    ) -> Scores:
        _, decoded = self.teacher_force(batch, dropout)
        return vocabulary_scores(
            batch_major(decoded.features),
            *self.output_weights(),
            batch["targets"],
            label_smoothing,
            self.execution,
            full_distribution=full_distribution,
        )

    def encode(self, inputs: jax.Array) -> Tree:
        return self.run_encoder(inputs, Dropout())

    def start(self, memory: Tree, groups: int, beams: int, length: int) -> Tree:
        return jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf[:, None, None], (len(leaf), groups, beams, *leaf.shape[1:])),
            to_float32(self.initial_state(memory)),
        )

    def step(self, memory: Tree, cache: Tree, tokens: jax.Array, position: jax.Array) -> Step:
        # An article has one group of beams for each keyphrase. No recurrent model reads a keyphrase, so the
        # groups are merged into the beam axis.
        batch, groups, beams = tokens.shape

        def merge(x: jax.Array) -> jax.Array:
            return x.reshape(batch, groups * beams, *x.shape[3:])

        decoded = self.decode(memory, jax.tree.map(merge, cache), merge(tokens)[None], Dropout())
        merged = Step(self.distribution(memory, decoded)[0], decoded.attention[0], decoded.state)
        return jax.tree.map(lambda x: x.reshape(batch, groups, beams, *x.shape[2:]), merged)


def batch_major(x: jax.Array) -> jax.Array:
    """Rearranges [time, batch, beam, ...] to [batch, beam * time, ...]."""
    return jnp.moveaxis(x, 0, 2).reshape(x.shape[1], -1, *x.shape[3:])


def join(*vectors: jax.Array) -> jax.Array:
    return jnp.concatenate(vectors, axis=-1)


def uniform(limit: float) -> nnx.Initializer:
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(key, shape, dtype, -limit, limit)


def multiply_adds(*layers: Any) -> int:
    """Returns the multiply-adds for one input row, summed over all dense kernels of these layers."""
    return sum(
        math.prod(variable.shape)
        for layer in layers
        if layer is not None
        for path, variable in nnx.to_flat_state(nnx.state(layer))
        if path[-1] == "kernel"
    )
