"""The output distribution and its loss: a softmax over the vocabulary, alone or mixed with copying.

    P(v) = g * softmax(v) + (1 - g) * (attention on the source positions that hold v)

Here g is the probability of generating a token instead of copying one. The mixture is computed in log space
and in float32, so that no probability rounds to zero.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import einsum, pad_axis

# The vocabulary is padded to a multiple of this. Such a dimension gives the fastest products, and can be
# sharded over any tensor axis.
_VOCABULARY_MULTIPLE = 64


class Loss(NamedTuple):
    """A batch's loss, as float32 scalars that are summed over its non-padding target tokens.

    Args:
        objective: The sum that training minimises, including label smoothing.
        nll: The negative log-likelihood, without label smoothing.
        count: The number of non-padding target tokens.
    """

    objective: jax.Array
    nll: jax.Array
    count: jax.Array  # type: ignore[assignment]  # It hides tuple.count.


class Scores(NamedTuple):
    """A model's scores for given target tokens, in float32.

    Args:
        target_log_probs: [batch, ..., target], the log-probability of each target token. It is 0 at padding.
        losses: [batch, ..., target], each token's cross-entropy with label smoothing, plus any term that the
            model adds, such as PT-GEN's coverage loss. It is 0 at padding.
        log_probs: [batch, ..., target, vocabulary], the full distribution. It is None unless `score` was
            called with `full_distribution=True`.
    """

    target_log_probs: jax.Array
    losses: jax.Array
    log_probs: jax.Array | None = None

    @classmethod
    def masked(
        cls, targets: jax.Array, nll: jax.Array, losses: jax.Array, log_probs: jax.Array | None
    ) -> "Scores":
        """Returns `Scores` in the shape of `targets`, with the token scores set to 0 at padding.

        Args:
            targets: [batch, ..., target], the target ids, in which padding is -1.
            nll: Each target's negative log-likelihood, in any shape that can be reshaped to that of
                `targets`.
            losses: Each target's loss, likewise in any such shape.
            log_probs: A distribution [..., vocabulary] for each target, or None.
        """
        nll, losses = (jnp.where(targets >= 0, x.reshape(targets.shape), 0) for x in (nll, losses))
        return cls(-nll, losses, None if log_probs is None else log_probs.reshape(*targets.shape, -1))


class Copy(NamedTuple):
    """The inputs of the copy distribution.

    Args:
        gate: [batch, target], the logit of g, the probability of generating.
        weights: [batch, target, source], attention weights that sum to one over the non-padding positions.
        source: [batch, source], the ids that can be copied.
    """

    gate: jax.Array
    weights: jax.Array
    source: jax.Array


def pad_vocabulary(weight: jax.Array, axis: int = 0) -> jax.Array:
    """Pads an output weight's vocabulary axis with zeros for the product. Checkpoints keep it unpadded."""
    return pad_axis(weight, axis, -weight.shape[axis] % _VOCABULARY_MULTIPLE)


def vocabulary_logits(
    states: jax.Array, kernel: jax.Array, transposed: bool, execution: Execution
) -> jax.Array:
    """Returns float32 logits [row, vocabulary] for `states` [row, width].

    `kernel` is [width, vocabulary], or [vocabulary, width] if `transposed`.
    """
    spec, axes = (
        ("nw,vw->nv", ("vocabulary", "width")) if transposed else ("nw,wv->nv", ("width", "vocabulary"))
    )
    logits = einsum(
        spec,
        execution.with_logical_constraint(states, "batch", "width"),
        kernel,
        execution,
        axes=axes,
        float32_output=True,
    )
    return execution.with_logical_constraint(logits, "batch", "vocabulary")


def _safe_log(probability: jax.Array) -> jax.Array:
    return jnp.where(probability > 1e-30, jnp.log(jnp.maximum(probability, 1e-30)), -1e9)


def output_log_probs(
    logits: jax.Array, copy: Copy | None, size: int | None = None, one_step: bool = False
) -> jax.Array:
    """Returns log P [batch, target, size] for `logits` [batch, target, vocabulary].

    `size` is the vocabulary's size without padding, or None if it has no padding. `one_step` selects the
    implementation that is faster for a single decoding step.
    """
    shift = -jax.nn.logsumexp(logits[..., :size], -1, keepdims=True)
    if copy is not None:
        # Copying updates only the logits of the source's tokens, in place. XLA then fuses the addition of
        # `shift`, which normalises all logits, into the consumer of the result.
        shift += jax.nn.log_sigmoid(copy.gate)[..., None]
        ids = jnp.broadcast_to(copy.source[:, None], copy.weights.shape)
        if one_step:
            # For a few beams this is one small kernel, which never materialises [source, source].
            token_weight = jnp.where(_same_token(copy.source)[:, None], copy.weights[:, :, None], 0).sum(-1)
        else:
            token_weight = _weight_by_token(copy)
        mixed = jnp.logaddexp(
            jnp.take_along_axis(logits, ids, -1), _copy_log_prob(copy, token_weight) - shift
        )
        ids = jnp.where(ids >= 0, ids, logits.shape[-1])
        logits = jax.lax.optimization_barrier(
            jnp.put_along_axis(
                logits, ids, jax.lax.optimization_barrier(mixed), -1, inplace=False, mode="drop"
            )
        )
    return logits[..., :size] + shift


def _same_token(source: jax.Array) -> jax.Array:
    """Returns [batch, source, source]: whether two positions hold the same token."""
    return source[:, :, None] == source[:, None, :]


def _weight_by_token(copy: Copy) -> jax.Array:
    """Returns [batch, target, source]: the total attention on all occurrences of each position's token."""
    same = _same_token(copy.source).astype(jnp.float32)
    return jnp.einsum("bts,bsr->btr", copy.weights, same, precision="highest")


def _copy_log_prob(copy: Copy, token_weight: jax.Array) -> jax.Array:
    """Returns the log-probability of copying tokens that have `token_weight` [batch, target, source]."""
    return jax.nn.log_sigmoid(-copy.gate)[..., None] + _safe_log(token_weight)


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
    """Applies the output layer to decoder states, and scores the targets.

    Args:
        states: [batch, target, width], one state for each target token.
        kernel: [width, vocabulary], or [vocabulary, width] if `transposed`.
        bias: [vocabulary], or None.
        targets: [batch, ...], the target ids.
        label_smoothing: The probability that is spread over the other tokens. The entropy of the smoothed
            labels is subtracted from the loss, so that a perfect model scores zero.
        execution: Gives the compute dtype and the mesh.
        copy: The copy distribution to mix in, or None.
        transposed: Whether the kernel's first axis is the vocabulary.
        full_distribution: Whether to build the mixed distribution too. The loss does not need it.
    """
    axis = 0 if transposed else 1
    size, rows = kernel.shape[axis], states.reshape(-1, states.shape[-1])
    original_targets, targets = targets, targets.reshape(states.shape[:2])
    logits = vocabulary_logits(rows, pad_vocabulary(kernel, axis), transposed, execution)
    logits = (logits if bias is None else logits + pad_vocabulary(bias)).reshape(*targets.shape, -1)
    shift = -jax.nn.logsumexp(jnp.where(jnp.arange(logits.shape[-1]) < size, logits, -jnp.inf), -1)
    if copy is not None:
        shift += jax.nn.log_sigmoid(copy.gate)
    # A masked sum fuses with the softmax in both passes, whereas a gather's gradient needs a scatter kernel.
    generate_log_prob = (
        jnp.where(jnp.arange(logits.shape[-1]) == targets[..., None], logits, 0).sum(-1) + shift
    )

    nll = -generate_log_prob
    if copy is not None:
        target_weight = jnp.where(copy.source[:, None] == targets[..., None], copy.weights, 0).sum(
            -1, keepdims=True
        )
        nll = -jnp.logaddexp(generate_log_prob, _copy_log_prob(copy, target_weight)[..., 0])

    objective = nll
    if label_smoothing:
        # Smoothing needs the sum of log P over the vocabulary. Copying changes log P only at the source's
        # distinct tokens.
        log_prob_sum = logits.sum(-1) + size * shift  # The padding's logits are zero.
        if copy is not None:
            is_first_occurrence = (copy.source >= 0) & ~jnp.tril(_same_token(copy.source), -1).any(-1)
            ids = jnp.broadcast_to(jnp.maximum(copy.source, 0)[:, None], copy.weights.shape)
            source_log_probs = (
                jax.lax.optimization_barrier(jnp.take_along_axis(logits, ids, -1, mode="clip"))
                + shift[..., None]
            )
            copy_gain = jax.nn.softplus(_copy_log_prob(copy, _weight_by_token(copy)) - source_log_probs)
            log_prob_sum += jnp.where(is_first_occurrence[:, None], copy_gain, 0).sum(-1)
        low_confidence = label_smoothing / (size - 1)
        entropy = -(1 - label_smoothing) * math.log(1 - label_smoothing) - label_smoothing * math.log(
            low_confidence
        )
        objective = (1 - label_smoothing - low_confidence) * nll - low_confidence * log_prob_sum - entropy
    log_probs = output_log_probs(logits, copy, size) if full_distribution else None
    return Scores.masked(original_targets, nll, objective, log_probs)
