"""What the trainer tells the user before the first step and after the last."""

import logging
from collections import Counter
from collections.abc import Sequence

import jax

from kh_jax import storage
from kh_jax.config.sections import Config
from kh_jax.data.batches import Batches, ValidationBatches
from kh_jax.data.cached_split import CachedSplit
from kh_jax.training.checkpoint_folder import Progress
from kh_jax.training.engine import Engine
from kh_jax.training.loop import StopReason
from kh_jax.training.schedules import warmup_steps

log = logging.getLogger(__name__)

_MESSAGE_BY_COUNT = {
    "cut_sources": "%d articles are longer than Features.source_length, and are read up to it.",
    "cut_targets": "%d headlines are longer than Features.target_length, and are learnt up to it.",
    "unwritable_targets": "%d headlines hold a character or word that the tokenizer cannot write.",
    "unread_keyphrases": "%d rows are trained without a keyphrase: theirs are not in the model's input.",
    "lost_spans": "%d rows are left out: their keyphrase is not within Features.source_length.",
    "unsupported": "%d rows are left out: the model's input does not support their headline.",
    "no_target": "%d rows are left out: they have nothing to predict.",
    "nothing_to_mask": "%d rows are left out: the model's input is too short to mask.",
    "zero_weight": "%d rows are left out: their weight is 0.",
}


def report_start(
    config: Config,
    engine: Engine,
    tasks: Sequence[CachedSplit],
    batches: Batches,
    validation: ValidationBatches,
) -> None:
    """Logs the size of the run, what preprocessing cut or dropped, and any warnings about the set-up."""
    weight_split = engine.weight_split  # Divides the model's weights into trained and frozen ones.
    steps = config.training.steps or 0
    log.info(
        "Training %s of %s weights for %d steps of %s, on %d examples, in %s on %d x %s.",
        f"{sum(shape.size for shape in weight_split.trained(weight_split.shapes).values()):,}",
        f"{sum(shape.size for shape in engine.abstract_model.shapes.values()):,}",
        steps,
        f"{tokens} tokens" if (tokens := config.training.batch_tokens) else config.training.batch_size,
        batches.examples,
        engine.abstract_model.execution.dtype,
        engine.mesh.size,
        jax.devices()[0].device_kind,
    )
    counts = sum((Counter(task.counts) for task in tasks), Counter())
    for name, message in _MESSAGE_BY_COUNT.items():
        if counts[name]:
            log.info(message, counts[name])
    for task in tasks:
        if task.weights:  # The minimum and maximum example weight.
            log.info("Examples are weighted, from %g to %g.", *task.weights)
        if task.unread:
            log.info(
                "Training does not read these features of the Task %r: %s.", task.name, ", ".join(task.unread)
            )
    if len(tasks) > 1:
        log.info("The Mixture's Tasks take these shares of the steps: %s.", batches.describe_shares())
    if validation.left_out:
        log.info("Validation leaves out %d examples whose articles are also trained on.", validation.left_out)
    if not validation.examples:
        log.warning("There is no validation example, so the latest checkpoint counts as the best.")
    if not config.schedule.function and (warmup := warmup_steps(config.schedule, steps)) > steps:
        log.warning(
            "The warm-up of %d steps outlasts the run, so the learning rate never reaches its peak. Lower "
            "Schedule.warmup_steps, or raise --steps.",
            warmup,
        )


def report_end(ending: StopReason, progress: Progress, steps: int, out: storage.PathLike) -> None:
    if progress.skipped:
        log.warning("%d steps were skipped because their loss or gradient was not finite.", progress.skipped)
    if ending == StopReason.EARLY_STOPPING:
        log.info("Stopped at step %d: %d validations brought no new best.", progress.step, progress.stalls)
    elif ending != StopReason.FINISHED:
        log.info("Saved at step %d of %d. Run the same command to go on.", progress.step, steps)
    best = f" Its best step is {progress.best_step}." if progress.best_step is not None else ""
    log.info("The run is in %s.%s", storage.path(out), best)
