"""Training and cached decoding for any model whose decoder carries a state of fixed size.

A model writes its decoder once, for tokens [time, batch, beam]. Training runs it on all of time, with a beam
for each candidate headline; the beam search runs it on all beams and one step.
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
from kh_jax.layers.linear import Linear, lookup, table
from kh_jax.layers.output import vocabulary_logits, vocabulary_scores
from kh_jax.models.interface import Batch, Execution, Generator, ModelConfig, Scores, Step, Tree, Vocabulary

GLOROT = nnx.initializers.glorot_uniform()
OUTPUT_AXES = ("width", "vocabulary")
# Glorot's scale shrinks as the vocabulary grows. A tanh below the output layer then saturates to give the
# words' frequencies, and the model learns nothing more.
BY_FAN_IN = nnx.initializers.variance_scaling(3.0, "fan_in", "uniform")


class RecurrentConfig(ModelConfig):
    """Refuses a size below 1, or a dropout rate outside [0, 1)."""

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            value, name = getattr(self, field.name), f"{type(self).__name__}.{field.name}"
            if field.type is int and (not isinstance(value, int) or value < 1):
                raise UserError(f"{name} is {value!r}. Set it to a whole number, 1 or more.")
            if field.name == "dropout" and not 0 <= value < 1:
                raise UserError(f"{name} is {value!r}. Set it to at least 0 and less than 1.")


@dataclasses.dataclass(frozen=True)
class BaselineConfig(RecurrentConfig):
    """The "usual" `initializer` is made for millions of examples. "wide" starts the word vectors larger, and
    scales the output layer by its inputs alone. "copying" also starts the output layer as the transpose of
    the source's vectors, in a model whose context is a mean of those."""

    initializer: Literal["usual", "wide", "copying"] = "usual"
    can_start_copying: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.initializer == "copying" and not self.can_start_copying:
            raise UserError(
                f'A {type(self).__name__} cannot start as "copying". Its context holds no word vectors.'
            )

    @property
    def word_range(self) -> float:
        return 0.1 if self.initializer == "usual" else 0.5

    @property
    def output_init(self) -> nnx.Initializer:
        return GLOROT if self.initializer == "usual" else BY_FAN_IN


class Decoded(NamedTuple):
    """`features` [time, batch, beam, width] feed the output layer. `attention` is [time, batch, beam, n].
    The leaves of `state` are [batch, beam, ...]."""

    features: Tree
    attention: jax.Array
    state: Tree


class Words(nnx.Module):
    """A table of word vectors. GloVe initialisation finds it by the parameter's name."""

    def __init__(
        self, size: int, width: int, execution: Execution, rngs: nnx.Rngs, limit: float = 0.1
    ) -> None:
        self.execution = execution
        self.embedding = table(uniform(limit)(rngs.params(), (size, width), jnp.float32))

    def __call__(self, ids: jax.Array) -> jax.Array:
        return lookup(self.embedding, ids, self.execution)


class RecurrentGenerator(Generator):
    output: Linear

    def __init__(self, vocabulary: Vocabulary, execution: Execution) -> None:
        self.vocabulary = vocabulary
        self.execution = execution

    @abc.abstractmethod
    def read(self, inputs: jax.Array, dropout: Dropout) -> Tree:
        """The memory of a batch of articles."""

    @abc.abstractmethod
    def first_state(self, memory: Tree) -> Tree:
        """The decoder's state before its first word. Every leaf is [batch, ...]."""

    @abc.abstractmethod
    def decode(self, memory: Tree, state: Tree, tokens: jax.Array, dropout: Dropout) -> Decoded:
        """Reads tokens [time, batch, beam], from a state whose leaves are [batch, beam, ...]."""

    def output_weights(self) -> tuple[jax.Array, jax.Array | None]:
        """The softmax layer's kernel [width, vocabulary] and bias."""
        return self.output.kernel[...], None if self.output.bias is None else self.output.bias[...]

    def distribution(self, memory: Tree, decoded: Decoded) -> jax.Array:
        """Log-probabilities [time, batch, beam, vocabulary]."""
        kernel, bias = self.output_weights()
        *leading, width = decoded.features.shape
        logits = vocabulary_logits(decoded.features.reshape(-1, width), kernel, False, self.execution)
        logits = logits.reshape(*leading, -1)
        return jax.nn.log_softmax(logits if bias is None else logits + bias)

    def teacher_force(self, batch: Batch, dropout: Dropout) -> tuple[Tree, Decoded]:
        memory = self.read(batch["inputs"], dropout.fold("encoder"))
        targets = batch["targets"].reshape(len(batch["inputs"]), -1, batch["targets"].shape[-1])
        previous = jnp.pad(targets[..., :-1], ((0, 0), (0, 0), (1, 0)), constant_values=self.vocabulary.start)
        state = jax.tree.map(lambda x: jnp.repeat(x[:, None], targets.shape[1], 1), self.first_state(memory))
        return memory, self.decode(memory, state, jnp.moveaxis(previous, 2, 0), dropout.fold("decoder"))

    def score(
        self, batch: Batch, dropout: Dropout, label_smoothing: float = 0.0, full_distribution: bool = False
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
        return self.read(inputs, Dropout())

    def start(self, memory: Tree, groups: int, beams: int, length: int) -> Tree:
        return jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf[:, None, None], (len(leaf), groups, beams, *leaf.shape[1:])),
            to_float32(self.first_state(memory)),
        )

    def step(self, memory: Tree, cache: Tree, tokens: jax.Array, position: jax.Array) -> Step:
        # No model here reads a keyphrase, so an article's groups are only more beams.
        batch, groups, beams = tokens.shape

        def merge(x: jax.Array) -> jax.Array:
            return x.reshape(batch, groups * beams, *x.shape[3:])

        decoded = self.decode(memory, jax.tree.map(merge, cache), merge(tokens)[None], Dropout())
        merged = Step(self.distribution(memory, decoded)[0], decoded.attention[0], decoded.state)
        return jax.tree.map(lambda x: x.reshape(batch, groups, beams, *x.shape[2:]), merged)


def batch_major(x: jax.Array) -> jax.Array:
    """[time, batch, beam, ...] as [batch, beam * time, ...]."""
    return jnp.moveaxis(x, 0, 2).reshape(x.shape[1], -1, *x.shape[3:])


def join(*vectors: jax.Array) -> jax.Array:
    return jnp.concatenate(vectors, axis=-1)


def uniform(limit: float) -> nnx.Initializer:
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(key, shape, dtype, -limit, limit)


def multiply_adds(*layers: Any) -> int:
    """What one row costs in all the kernels of these layers."""
    return sum(
        math.prod(variable.shape)
        for layer in layers
        if layer is not None
        for path, variable in nnx.to_flat_state(nnx.state(layer))
        if path[-1] == "kernel"
    )
