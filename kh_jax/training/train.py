"""Trains a new run, or resumes one.

`train` goes through these stages once, in order: resolve the config (run_setup.py), lock the run's folder,
build the model's compiled programs (engine.py), load the data (training_data.py), write the run's description
(run_folder.py), restore or initialise the state, and run the training loop (loop.py). Everything that can
refuse the run comes before the run is written, so a mistake leaves no half-made run behind.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Collection

import numpy as np

from kh_jax import storage
from kh_jax.config.bindings import from_json, to_json
from kh_jax.config.resolve import vocabulary_of
from kh_jax.config.sections import Config
from kh_jax.corpus.store import Corpus
from kh_jax.data.dataset import Dataset
from kh_jax.data.loading import run_keeps_cache_copy
from kh_jax.devices import compiling, hosts, process
from kh_jax.errors import UserError
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.storage.file_names import PROGRAMS, RUN_MANIFEST
from kh_jax.storage.locks import LockHeld
from kh_jax.training import run_folder, run_lock, wandb_log
from kh_jax.training.checkpoint_folder import Progress
from kh_jax.training.checkpoints import Checkpoints
from kh_jax.training.engine import Engine, make_engine
from kh_jax.training.frozen_weights import restore_frozen, save_frozen
from kh_jax.training.heartbeat import Heartbeat
from kh_jax.training.logs import RunLog
from kh_jax.training.loop import Loop, StopReason
from kh_jax.training.messages import report_end, report_start
from kh_jax.training.optimizers import warn_of_unused_settings
from kh_jax.training.pretrained_weights import pretrained_weights
from kh_jax.training.run_setup import choose_tokenizer, resolve_run, with_steps
from kh_jax.training.schedules import learning_rate
from kh_jax.training.step import State
from kh_jax.training.throughput import describe
from kh_jax.training.tracing import check_uses_example_weights
from kh_jax.training.training_data import TrainingData, load_training_data
from kh_jax.training.validation import Scorer, Validation
from kh_jax.training.warm_start import (
    LazySourceModel,
    first_step,
    warm_start_weights,
    with_moments,
)

log = logging.getLogger(__name__)

# The batch shapes of this many coming steps are compiled before the first step.
_STEPS_COMPILED_AHEAD = 200


def train(
    config: Config,
    out: storage.PathLike,
    data: Dataset,
    *,
    minutes: float | None = None,
    fraction: float = 1.0,
    profile: int | None = None,
    start: LazySourceModel | None = None,
    teacher: LazySourceModel | None = None,
    imports: Collection[str] = (),
    make_scorer: Callable[[run_folder.Run, np.ndarray], Scorer] | None = None,
) -> StopReason:
    """Trains in the folder `out`, or resumes the run that is there, and returns why it stopped.

    Args:
        minutes: pause after this much training time.
        fraction: pause after this share of the steps, as a sweep's trial does.
        profile: the step at which a profiler trace starts.
        start: the model of `--init-from`.
        teacher: the model of `--teacher`.
        imports: the user's modules that a stored teacher's config may use.
        make_scorer: takes the run and the hashes of its training articles. It returns the function that
            decodes and scores `Training.decode_examples` examples at each validation. It is passed in because
            this package may not import the inference code.
    """
    if config.training.wandb_project:
        wandb_log.require_wandb()
    process.start()
    corpus = Corpus.open(data.corpus) if data.corpus else None
    with contextlib.ExitStack() as stack, hosts.exit_on_failure():
        resuming = hosts.on_first(lambda: run_folder.is_run(out))
        if resuming:
            run_lock.check_all_hosts_see(out, RUN_MANIFEST)
        resolved = resolve_run(
            config, out, resuming, corpus, data.task, start and start.name, teacher and teacher.name
        )
        config, stored = resolved.config, resolved.stored

        check_lock = _lock_run(stack, out, resuming)
        heartbeat = stack.enter_context(Heartbeat(out, check_lock)) if hosts.is_first() else None
        # JAX's compilation cache goes in the remote cache if there is one. Otherwise it goes in the run's
        # folder, if that is in a bucket or the hosts have separate disks.
        if shared_cache := storage.remote_cache(PROGRAMS) or (
            run_keeps_cache_copy(out) and storage.path(out) / PROGRAMS
        ):
            stack.enter_context(compiling.shared_cache(shared_cache))

        if stored:
            tokenizer = stored.tokenizer
            teacher_config = from_json(stored.teacher_config, imports) if stored.teacher_config else None
        else:
            tokenizer = choose_tokenizer(config, corpus, start, teacher)
            teacher_config = teacher.read().config if teacher else None
        engine = make_engine(config, vocabulary_of(config, tokenizer), teacher=teacher_config)

        loaded = load_training_data(resolved, out, data, corpus, tokenizer, (start, teacher))
        steps = config.training.steps or math.ceil(config.training.epochs * loaded.batches.epoch_steps)
        run = run_folder.Run(
            with_steps(config, steps),
            tokenizer,
            loaded.provenance,
            to_json(teacher_config) if teacher_config else None,
        )
        _check_settings(run.config, engine, loaded)
        report_start(run.config, engine, loaded.tasks, loaded.batches, loaded.validation)
        scorer = (
            make_scorer(run, loaded.trained_articles)
            if make_scorer and config.training.decode_examples
            else None
        )
        validation = Validation(engine, loaded.validation, scorer)

        if stored:
            state = None
            hosts.on_first(lambda: run_folder.update_run(out, run, loaded.trained_articles))
        else:
            state = _initial_state(run, engine, out, start, teacher)
            idf = corpus.idf if corpus else Idf.empty
            hosts.on_first(lambda: run_folder.create_run(out, run, idf(), loaded.trained_articles))
        checkpoints = stack.enter_context(
            contextlib.closing(Checkpoints(out, config.training.keep_checkpoints))
        )
        if checkpoints.latest_step is None:
            if stored:
                _require_source_models(out, stored, start, teacher)
            state = state or _initial_state(run, engine, out, start, teacher)
            progress = Progress(step=first_step(start, run.config))
        else:
            state, progress = _restore(checkpoints, engine, out)

        until = steps if fraction == 1 else _pause_step(first_step(start, run.config), steps, fraction)
        if fraction < 1 and progress.step > until:
            raise UserError(f"{out} has trained past step {until}, where this trial is scored. Delete it.")
        if progress.step < until:
            # Compiling now keeps later steps from stalling, and lets `--minutes` count training time only.
            next_steps = range(progress.step, min(steps, progress.step + _STEPS_COMPILED_AHEAD))
            engine.compile_ahead(loaded.batches.array_shapes(next_steps), loaded.validation.array_shapes())
            log.info("Compiled in %.0f s.", engine.compile_seconds)

        run_log = None
        if heartbeat:
            run_log = RunLog(out, progress.step, run.config, check_lock, heartbeat.add)
            heartbeat.begin(run.config.training, progress)
            stack.callback(run_log.close)
        loop = Loop(run.config, engine, loaded.batches, validation, checkpoints, progress, run_log)
        stop_reason = loop.run(state, until, minutes, profile)
        if heartbeat:
            heartbeat.is_finished = stop_reason in (StopReason.FINISHED, StopReason.EARLY_STOPPING)
        if summary := loop.meter.summary():
            log.info(describe(summary))
    # The loop also returns PAUSED when it pauses at `fraction`. That pause is not reported.
    if fraction == 1 or stop_reason != StopReason.PAUSED:
        report_end(stop_reason, progress, steps, out)
    return stop_reason


def _lock_run(stack: contextlib.ExitStack, out: storage.PathLike, resuming: bool) -> Callable[[], None]:
    """The first host holds the run's lock until `stack` closes. Returns a function for that host to call
    before it writes, which raises if the lock has passed to another job."""
    checks = []

    def lock() -> None:
        if not resuming:
            run_folder.check_is_free(out)
        checks.append(stack.enter_context(run_lock.hold(out)))
        # Another job may have made or removed the run before this one got the lock.
        if run_folder.is_run(out) != resuming:
            raise LockHeld(storage.path(out))

    hosts.on_first(lock)
    run_lock.check_all_hosts_see(out)
    return checks[0] if checks else lambda: None


def _check_settings(config: Config, engine: Engine, loaded: TrainingData) -> None:
    """Runs the checks that need the data, or the number of steps that follows from the data."""
    if any(task.weights for task in loaded.tasks):
        check_uses_example_weights(engine.train_step)
    warn_of_unused_settings(config)
    engine.train_step.objective.warn_of_unused_settings()
    learning_rate(config, 0)  # Raises if the schedule cannot work.


def _require_source_models(
    out: storage.PathLike,
    stored: run_folder.Run,
    start: LazySourceModel | None,
    teacher: LazySourceModel | None,
) -> None:
    """Raises if a model of `--init-from` or `--teacher` is not given again. A run that was stopped before its
    first checkpoint has to read that model again."""
    for flag, key, model in (("--init-from", "init_from", start), ("--teacher", "teacher", teacher)):
        if stored.data[key] and not model:
            raise UserError(f"{out} has no checkpoint yet. Add {flag} {stored.data[key]} again.")


def _initial_state(
    run: run_folder.Run,
    engine: Engine,
    out: storage.PathLike,
    start: LazySourceModel | None,
    teacher: LazySourceModel | None,
) -> State:
    """Returns the state at the first step, with the weights of `start` or of the pretrained backbone. A
    Tensor2Tensor checkpoint also provides Adam's moments."""
    config, shapes = run.config, engine.abstract_model.shapes
    weights = (
        warm_start_weights(start, config, shapes, run.tokenizer)
        if start
        else pretrained_weights(config, shapes, run.tokenizer)
    )
    teacher_weights = teacher.read().weights.items() if teacher else ()
    continues_schedule = first_step(start, config) > 0
    state = engine.initial_state(weights, teacher_weights, functools.partial(save_frozen, out))
    if start and continues_schedule:
        return state._replace(optimizer=with_moments(state.optimizer, start.read()))
    return state


def _restore(checkpoints: Checkpoints, engine: Engine, out: storage.PathLike) -> tuple[State, Progress]:
    """Restores the latest checkpoint, and the frozen weights, which are stored once for the whole run."""
    state, progress = checkpoints.restore(engine.abstract_state)
    frozen = engine.place_frozen(restore_frozen(out, engine.abstract_stored_frozen))
    log.info("Resuming after step %d.", progress.step)
    return state._replace(frozen=frozen), progress


def _pause_step(first: int, last: int, fraction: float) -> int:
    """Returns the step that lies `fraction` of the way from `first` to `last`, rounded up. The inner rounding
    keeps a product such as 27.000000000000004 from counting as 28."""
    return first + math.ceil(round(fraction * (last - first), 6))
