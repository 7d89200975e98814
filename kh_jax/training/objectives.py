"""The losses that training minimises. `Training.objective` binds one of these functions, or your own:

    def objective(model, frozen, batch, dropout):
        ...
        return loss_sum, weight, metrics

`frozen` holds the frozen models that the function declares with `requires`. The trainer sums `loss_sum` and
`weight` over microbatches and devices, and takes the gradient of their quotient, so the result does not
depend on how a batch is split. Each metric is either a sum, which is divided by the same weight, or a pair of
a sum and its own weight. A function with a `label_smoothing` parameter is passed `Training.label_smoothing`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from kh_jax.data.batch import Batch, ExtraFeatures
from kh_jax.errors import UserError
from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Generator, Scores, Trainable
from kh_jax.reading.record import REJECTED, WEIGHT

# The names of the frozen models: the model as `--init-from` initialised it, and the model of `--teacher`.
REFERENCE, TEACHER = "reference", "teacher"

Frozen = Mapping[str, Trainable]
Metric = jax.Array | tuple[jax.Array, jax.Array]
Function = TypeVar("Function", bound=Callable[..., Any])


class Output(NamedTuple):
    """What an objective returns. `loss_sum` and `weight` are scalars, and the loss is their quotient."""

    loss_sum: jax.Array
    weight: jax.Array
    metrics: Mapping[str, Metric]


class Requirements(NamedTuple):
    """The extra batch features and the frozen models that an objective has declared with `requires`."""

    features: ExtraFeatures = ExtraFeatures()
    frozen: tuple[str, ...] = ()


def requires(
    *, tokens: Sequence[str] = (), floats: Sequence[str] = (), frozen: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Returns a decorator that declares the extra features and the frozen models that an objective needs.

    Args:
        tokens: text columns of the corpus, or text features of the Task. Each is tokenised like the targets,
            and arrives in the batch as int32 [row, length].
        floats: columns or features that hold one number per example. Each arrives as float32 [row].
        frozen: the models to pass in the objective's `frozen` argument: "reference" for the model as
            `--init-from` initialised it, and "teacher" for the model of `--teacher`.
    """
    tokens, floats, frozen = ((x,) if isinstance(x, str) else tuple(x) for x in (tokens, floats, frozen))
    for name in set(frozen) - {REFERENCE, TEACHER}:
        raise UserError(f"@requires: a frozen model is {REFERENCE!r} or {TEACHER!r}, not {name!r}.")
    for name in ({"inputs", "targets", "keyphrases"} & {*tokens, *floats}) | ({*tokens} & {WEIGHT, *floats}):
        raise UserError(f"@requires: the batch already has a feature named {name!r}.")

    def declare(function: Function) -> Function:
        function.requirements = Requirements(ExtraFeatures(tokens, floats), frozen)  # type: ignore[attr-defined]
        return function

    return declare


def cross_entropy(
    model: Trainable, frozen: Frozen, batch: Batch, dropout: Dropout, label_smoothing: float = 0.0
) -> Output:
    """Cross-entropy, as a mean over target tokens. This is the default objective.

    Args:
        model: the model that is being trained.
        frozen: not used.
        batch: one microbatch, with "targets" [row, target length]. If it has example weights [row], a row of
            weight 2 counts twice.
        dropout: the dropout of this microbatch. It is off during validation.
        label_smoothing: the trainer passes `Training.label_smoothing`, or 0 during validation.

    Returns:
        The scalar loss sum, the weighted number of target tokens, and the metric "nll", which is the negative
            log-likelihood without smoothing.
    """
    if WEIGHT not in batch.floats:
        loss = model.loss(batch, dropout, label_smoothing)
        return Output(loss.objective, loss.count, {"nll": loss.nll})
    scores = model.score(batch, dropout, label_smoothing)
    nll, tokens = _nll(scores, batch)
    return Output(_weighted_sum(scores.losses, batch), tokens, {"nll": nll})


@requires(floats=[WEIGHT])
def weighted(
    model: Trainable, frozen: Frozen, batch: Batch, dropout: Dropout, label_smoothing: float = 0.0
) -> Output:
    """Computes `cross_entropy`. The decorator makes it an error to train on data without example weights."""
    return cross_entropy(model, frozen, batch, dropout, label_smoothing)


@requires(tokens=[REJECTED], frozen=[REFERENCE])
def preference(
    model: Trainable,
    frozen: Frozen,
    batch: Batch,
    dropout: Dropout,
    label_smoothing: float = 0.0,
    beta: float = 0.1,
    cross_entropy_weight: float = 0.0,
    use_dropout: bool = False,
) -> Output:
    """Direct preference optimisation (Rafailov et al., 2023), as a mean over pairs of headlines.

    Args:
        model: the model that is being trained. It must be a `Generator`.
        frozen: holds "reference", the model as `--init-from` initialised it.
        batch: one microbatch, with the chosen headline in "targets" and the other in "rejected", both [row,
            target length].
        dropout: the dropout of this microbatch. It applies only with `use_dropout`.
        label_smoothing: the trainer passes `Training.label_smoothing`. It affects only the cross-entropy
            term.
        beta: scales the margin between the two headlines. A higher value keeps the model nearer to the
            reference.
        cross_entropy_weight: the weight of an added term, the chosen headline's cross-entropy per token.
        use_dropout: whether the model runs with dropout. The reference never does, so the noise of dropout
            would count as a preference.

    Returns:
        The scalar loss sum, the sum of the example weights, and the metrics "preference_loss",
            "preference_accuracy" and the chosen headline's "nll".
    """
    if not isinstance(model, Generator):
        raise UserError("objectives/preference compares two headlines, and this model writes none.")
    pairs = batch.replace(targets=jnp.stack([batch["targets"], batch[REJECTED]], 1))
    scores = model.score(pairs, dropout if use_dropout else Dropout(), label_smoothing)
    reference = frozen[REFERENCE].score(pairs, Dropout())
    log_ratios = (scores.target_log_probs - reference.target_log_probs).sum(-1)  # [row, 2]
    margins = beta * (log_ratios[:, 0] - log_ratios[:, 1])
    loss = preference_loss = _weighted_sum(-jax.nn.log_sigmoid(margins), batch)
    chosen = Scores(scores.target_log_probs[:, 0], scores.losses[:, 0])
    if cross_entropy_weight:
        per_token = chosen.losses.sum(-1) / jnp.maximum(batch.mask("targets").sum(-1), 1)
        loss += cross_entropy_weight * _weighted_sum(per_token, batch)
    metrics = {"preference_loss": preference_loss, "preference_accuracy": _weighted_sum(margins > 0, batch)}
    return Output(loss, batch.weights.sum(), {**metrics, "nll": _nll(chosen, batch)})


@requires(frozen=[TEACHER])
def distillation(
    model: Trainable,
    frozen: Frozen,
    batch: Batch,
    dropout: Dropout,
    label_smoothing: float = 0.0,
    temperature: float = 1.0,
    cross_entropy_weight: float = 0.0,
) -> Output:
    """KL(teacher || model) at each target position, as a mean over target tokens (Hinton et al., 2015).

    Args:
        model: the student, which is being trained.
        frozen: holds "teacher", the model of `--teacher`. It runs without dropout.
        batch: one microbatch, with "targets" [row, target length]. Both models score these targets, and their
            [row, target length, vocabulary] distributions are compared.
        dropout: the student's dropout for this microbatch.
        label_smoothing: the trainer passes `Training.label_smoothing`. It affects only the cross-entropy
            term.
        temperature: softens both distributions. The divergence is multiplied by its square.
        cross_entropy_weight: the weight of an added term, the student's cross-entropy on the targets.

    Returns:
        The scalar loss sum, the weighted number of target tokens, and the metrics "distillation_loss" and
            "nll".
    """
    if not temperature > 0:
        raise UserError(f"The temperature of distillation must be above 0, not {temperature}.")
    scores = model.score(batch, dropout, label_smoothing, full_distribution=True)
    student: Any = scores.log_probs
    teacher: Any = frozen[TEACHER].score(batch, Dropout(), full_distribution=True).log_probs
    if temperature != 1:
        student, teacher = (jax.nn.log_softmax(x / temperature) for x in (student, teacher))
    divergences = (jnp.exp(teacher) * (teacher - student)).sum(-1)
    loss = divergence = temperature**2 * _weighted_sum(
        jnp.where(batch.mask("targets"), divergences, 0), batch
    )
    if cross_entropy_weight:
        loss += cross_entropy_weight * _weighted_sum(scores.losses, batch)
    nll, tokens = _nll(scores, batch)
    return Output(loss, tokens, {"distillation_loss": divergence, "nll": nll})


def _weighted_sum(x: jax.Array, batch: Batch) -> jax.Array:
    """Sums x [row, ...] over all axes, with each row multiplied by its example weight."""
    return (batch.weights * x.reshape(len(x), -1).sum(-1)).sum()


def _nll(scores: Scores, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """Returns the weighted sums of the targets' negative log-likelihood and of their number of tokens."""
    return -_weighted_sum(scores.target_log_probs, batch), _weighted_sum(batch.mask("targets"), batch)
