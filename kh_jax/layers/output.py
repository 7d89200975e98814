"""The output distribution and its loss: a softmax over the vocabulary, alone or mixed with copying.

    P(v) = g * softmax(v) + (1 - g) * (attention on the source positions that hold v)

The mixture is taken in log space and float32, so that no probability rounds to zero.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kh_jax.devices.precision import optimization_barrier
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import einsum

# Products run fastest on sides that are a multiple of this, and such a side splits over any tensor axis.
_VOCABULARY_MULTIPLE = 64


class Loss(NamedTuple):
    """Float32 sums over a batch's real targets. `objective` is what training lowers; `nll` is unsmoothed."""

    objective: jax.Array
    nll: jax.Array
    count: jax.Array  # type: ignore[assignment]  # It hides tuple.count.


class Scores(NamedTuple):
    """What a model makes of given targets, in float32. The first two have the targets' shape, and are 0 at
    padding. `target_log_probs` is the log probability of each target token. `losses` is each token's
    cross-entropy with label smoothing, plus any term of the model's own, such as PT-GEN's coverage.
    `log_probs` has a last axis for the whole vocabulary, and is None unless it was asked for."""

    target_log_probs: jax.Array
    losses: jax.Array
    log_probs: jax.Array | None = None

    @classmethod
    def masked(
        cls, targets: jax.Array, nll: jax.Array, losses: jax.Array, log_probs: jax.Array | None
    ) -> "Scores":
        """From arrays that have a number, or a distribution, for each of `targets` in any shape."""
        nll, losses = (jnp.where(targets >= 0, x.reshape(targets.shape), 0) for x in (nll, losses))
        return cls(-nll, losses, None if log_probs is None else log_probs.reshape(*targets.shape, -1))


class Copy(NamedTuple):
    """`gate` [batch, target] is the logit of g. `weights` [batch, target, source] sum to one over the
    positions of `source` [batch, source] that are not padding."""

    gate: jax.Array
    weights: jax.Array
    source: jax.Array


def padded_vocabulary(weight: jax.Array, axis: int = 0) -> jax.Array:
    """The output layer's weight as its product wants it. What is stored stays the vocabulary's own size."""
    more = -weight.shape[axis] % _VOCABULARY_MULTIPLE
    return jnp.pad(weight, [(0, more * (each == axis)) for each in range(weight.ndim)])


def vocabulary_logits(
    states: jax.Array, kernel: jax.Array, transposed: bool, execution: Execution
) -> jax.Array:
    """Float32 [row, vocabulary], from states [row, width] and a kernel as in `vocabulary_scores`."""
    spec, axes = (
        ("nw,vw->nv", ("vocabulary", "width")) if transposed else ("nw,wv->nv", ("width", "vocabulary"))
    )
    logits = einsum(
        spec,
        execution.with_logical_constraint(states, "batch", "width"),
        kernel,
        execution,
        axes=axes,
        wide=True,
    )
    return execution.with_logical_constraint(logits, "batch", "vocabulary")


def _log(probability: jax.Array) -> jax.Array:
    return jnp.where(probability > 1e-30, jnp.log(jnp.maximum(probability, 1e-30)), -1e9)


def output_log_probs(
    logits: jax.Array, copy: Copy | None, size: int | None = None, one_step: bool = False
) -> jax.Array:
    """log P for logits [batch, target, vocabulary], of which the first `size` are not padding."""
    shift = -jax.nn.logsumexp(logits[..., :size], -1, keepdims=True)
    if copy is not None:
        # Copying changes a few logits in place. The shift then fuses into whatever reads the result.
        shift += jax.nn.log_sigmoid(copy.gate)[..., None]
        ids = jnp.broadcast_to(copy.source[:, None], copy.weights.shape)
        if one_step:  # For a step's few beams this is one small kernel, which never writes the matrix out.
            total = jnp.where(_same(copy.source)[:, None], copy.weights[:, :, None], 0).sum(-1)
        else:
            total = _by_token(copy)
        mixed = jnp.logaddexp(jnp.take_along_axis(logits, ids, -1), _copied(copy, total) - shift)
        ids = jnp.where(ids >= 0, ids, logits.shape[-1])
        logits = optimization_barrier(
            jnp.put_along_axis(logits, ids, optimization_barrier(mixed), -1, inplace=False, mode="drop")
        )
    return logits[..., :size] + shift


def _same(source: jax.Array) -> jax.Array:
    """[batch, source, source]: whether two positions hold the same token."""
    return source[:, :, None] == source[:, None, :]


def _by_token(copy: Copy) -> jax.Array:
    """[batch, target, source]: the weight of each position's token, from all positions."""
    same = _same(copy.source).astype(jnp.float32)
    return jnp.einsum("bts,bsr->btr", copy.weights, same, precision="highest")


def _copied(copy: Copy, total: jax.Array) -> jax.Array:
    """The log probability of copying a token that has this `total` weight [batch, target, source]."""
    return jax.nn.log_sigmoid(-copy.gate)[..., None] + _log(total)


def vocabulary_scores(
    states: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    targets: jax.Array,
    label_smoothing: float,
    execution: Execution,
    *,
    copy: Copy | None = None,
    transposed: bool = False,
    full_distribution: bool = False,
) -> Scores:
    """Scores `targets` [batch, ...] given `states` [batch, target, width], which has a state for each. The
    mixed distribution is built only for `full_distribution`: the cross-entropy does not need it.

    `kernel` is [width, vocabulary], or [vocabulary, width] if `transposed`. Smoothing spreads its mass over
    the other tokens, and its constant entropy is taken off, so that a perfect model scores zero.
    """
    axis = 0 if transposed else 1
    size, rows = kernel.shape[axis], states.reshape(-1, states.shape[-1])
    given, targets = targets, targets.reshape(states.shape[:2])
    logits = vocabulary_logits(rows, padded_vocabulary(kernel, axis), transposed, execution)
    logits = (logits if bias is None else logits + padded_vocabulary(bias)).reshape(*targets.shape, -1)
    shift = -jax.nn.logsumexp(jnp.where(jnp.arange(logits.shape[-1]) < size, logits, -jnp.inf), -1)
    if copy is not None:
        shift += jax.nn.log_sigmoid(copy.gate)
    # A masked sum fuses with the softmax in both passes. A gather's gradient would be a scatter of its own.
    generated = jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(-1) + shift

    nll = -generated
    if copy is not None:
        on_target = jnp.where(copy.source[:, None] == targets[..., None], copy.weights, 0).sum(
            -1, keepdims=True
        )
        nll = -jnp.logaddexp(generated, _copied(copy, on_target)[..., 0])

    objective = nll
    if smoothing := label_smoothing:
        # The sum of log P over the vocabulary. Copying changes it at the source's distinct tokens only.
        everything = logits.sum(-1) + size * shift  # The padding's logits are zero.
        if copy is not None:
            distinct = (copy.source >= 0) & ~jnp.tril(_same(copy.source), -1).any(-1)
            ids = jnp.broadcast_to(jnp.maximum(copy.source, 0)[:, None], copy.weights.shape)
            at_source = (
                optimization_barrier(jnp.take_along_axis(logits, ids, -1, mode="clip")) + shift[..., None]
            )
            gain = jax.nn.softplus(_copied(copy, _by_token(copy)) - at_source)
            everything += jnp.where(distinct[:, None], gain, 0).sum(-1)
        low = smoothing / (size - 1)
        entropy = -(1 - smoothing) * math.log(1 - smoothing) - smoothing * math.log(low)
        objective = (1 - smoothing - low) * nll - low * everything - entropy
    log_probs = output_log_probs(logits, copy, size) if full_distribution else None
    return Scores.masked(given, nll, objective, log_probs)
