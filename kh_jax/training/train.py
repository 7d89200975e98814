"""Sets a run up, new or resumed, and hands it to the loop."""

import contextlib
import dataclasses
import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax

from kh_jax import storage
from kh_jax.backbones import hub
from kh_jax.config.resolve import in_language, resolve, vocabulary_of
from kh_jax.config.sections import Config
from kh_jax.corpus.store import Corpus
from kh_jax.data.batches import Batches, ValidationBatches
from kh_jax.data.cache_files import CacheRequest, Examples, task_fingerprint
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.loading import check_corpus, new_tokenizer, shared_examples
from kh_jax.devices import hosts, process
from kh_jax.errors import UserError
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.stored import RUN_MANIFEST
from kh_jax.text.languages import ENGLISH
from kh_jax.text.stand_ins import lacking_message
from kh_jax.training import run_folder, run_lock, wandb_log
from kh_jax.training.checkpoint_folder import Progress
from kh_jax.training.checkpoints import Checkpoints
from kh_jax.training.engine import Engine, make_engine
from kh_jax.training.given_weights import given_weights
from kh_jax.training.logs import RunLog
from kh_jax.training.loop import Ending, Loop
from kh_jax.training.optimizers import warn_of_unread
from kh_jax.training.schedules import learning_rate, warmup_steps
from kh_jax.training.step import State
from kh_jax.training.throughput import describe
from kh_jax.training.validation import Scorer, Validation
from kh_jax.training.warm_start import WarmStart, donor_tokenizer, warm_weights

log = logging.getLogger(__name__)

_COUNTS = {
    "cut_sources": "%d articles are longer than Features.source_length, and are read up to it.",
    "cut_targets": "%d headlines are longer than Features.target_length, and are cut.",
    "unwritable_targets": "%d headlines hold a character or word that the tokenizer cannot write.",
    "lost_spans": "%d rows are left out: their keyphrase is not within Features.source_length.",
    "unsupported": "%d rows are left out: what is read of the article does not support their headline.",
    "no_target": "%d rows are left out: they have nothing to predict.",
}


def train(
    config: Config,
    out: storage.PathLike,
    data: storage.PathLike | None,
    *,
    minutes: float | None = None,
    time_is_final: bool = False,
    profile: int | None = None,
    task: str = CORPUS_TASK,
    task_module: str | None = None,
    start: WarmStart | None = None,
    make_scorer: Callable[[run_folder.Run], Scorer] | None = None,
) -> Ending:
    """Trains in the folder `out`, or resumes the run that is there. A trace starts at step `profile`.
    `make_scorer` is for `Training.decode_examples`: decoding belongs to a floor above this one.
    If `time_is_final`, the user is not asked to go on after `minutes`."""
    if config.training.wandb_project:
        wandb_log.require_wandb()
    process.start()
    corpus = Corpus.open(data) if data else None
    with contextlib.ExitStack() as stack, hosts.leaving_on_failure():
        resuming = hosts.on_first(lambda: run_folder.is_run(out))
        if resuming:
            run_lock.check_all_hosts_see(out, RUN_MANIFEST)
        config, stored, described = settled(
            config, out, resuming, corpus, task, start.name if start else None
        )
        check_lock: Any = None

        def claim() -> None:
            nonlocal check_lock
            if not resuming:
                run_folder.check_is_free(out)
            check_lock = stack.enter_context(run_lock.hold(out))
            if run_folder.is_run(out) != resuming:
                raise run_lock.Taken(storage.path(out))

        hosts.on_first(claim)
        run_lock.check_all_hosts_see(out)
        if stored:
            tokenizer = stored.tokenizer
        else:
            tokenizer = donor_tokenizer(start, config) if start else new_tokenizer(config, corpus)
        engine = make_engine(config, vocabulary_of(config, tokenizer))

        request = CacheRequest(
            config.features, tokenizer, corpus.location if corpus else None, task, task_module
        )
        splits = shared_examples(request, out)
        _check_script(config, splits.get("train", []), resuming)
        batches = Batches(splits.get("train", []), config)
        validation = ValidationBatches(splits.get("validation", []), config)
        described |= {"examples": batches.examples, "task_fingerprint": task_fingerprint(splits)}
        if stored:
            run_folder.check_task_data(out, stored, described)
        if config.training.steps is None:
            steps = math.ceil(config.training.epochs * batches.epoch_steps)
            engine.config = config = _with_steps(config, steps)
        warn_of_unread(config)
        learning_rate(config, 0)  # A schedule that cannot work is refused before the run is written.
        _report(config, splits["train"], batches, validation, engine)

        run = run_folder.Run(config, tokenizer, described)
        scorer = make_scorer(run) if make_scorer and config.training.decode_examples else None
        validator = Validation(engine, validation, scorer)

        def first_state() -> State:
            shapes = engine.blueprint.shapes
            if start:
                return engine.initial_state(warm_weights(start, config, shapes, tokenizer))
            if stored and stored.data["init_from"]:
                raise UserError(
                    f"{out} has no checkpoint yet. Add --init-from {stored.data['init_from']} again."
                )
            return engine.initial_state(given_weights(config, shapes, tokenizer))

        # The weights are read before the run is written, so that a mistake there leaves no run to clear away.
        fresh = None if stored else first_state()
        if stored:
            hosts.on_first(lambda: run_folder.update_run(out, dataclasses.replace(stored, config=config)))
        else:
            run.data["revision"] = config.backbone and hub.revision(config.backbone.name)
            hosts.on_first(lambda: run_folder.write_run(out, run, corpus.idf() if corpus else Idf.empty()))
        if config.decoding.check and not stored:
            hosts.on_first(lambda: run_folder.copy_checker(out, config.decoding.checker))
        checkpoints = stack.enter_context(
            contextlib.closing(Checkpoints(out, config.training.keep_checkpoints))
        )
        if checkpoints.latest_step is None:
            state, progress = fresh or first_state(), Progress()
        else:
            state, progress = checkpoints.restore(engine.abstract_state)
            log.info("Resuming after step %d.", progress.step)

        steps = config.training.steps or 0
        if progress.step < steps:
            # Up front, so that no step stalls later and `--minutes` counts training alone.
            coming = range(progress.step, min(steps, progress.step + 200))
            engine.compile_ahead(batches.array_shapes(coming), validation.array_shapes())
            log.info("Compiled in %.0f s.", engine.compile_seconds)
        run_log = None
        if hosts.is_first():
            run_log = RunLog(out, progress.step, config, check_lock)
            stack.callback(run_log.close)
        loop = Loop(engine, batches, validator, checkpoints, progress, run_log)
        ending = loop.run(state, minutes, profile)
        if summary := loop.meter.summary():
            log.info(describe(summary))
    _report_end(ending, progress, steps, out, time_is_final)
    return ending


def settled(
    config: Config,
    out: storage.PathLike,
    resuming: bool,
    corpus: Corpus | None,
    task: str,
    init_from: str | None,
) -> tuple[Config, run_folder.Run | None, dict[str, Any]]:
    """The config as it will be trained, the run that it resumes, and what describes its data. It raises if
    they do not agree, and writes nothing."""
    stored = run_folder.read_to_resume(out, config) if resuming else None
    language = config.features.language
    config = resolve(config, stored.config if stored else None)
    config = in_language(config, corpus.language if corpus and language == ENGLISH else language)
    check_corpus(config, corpus)
    described = {
        "corpus": corpus and storage.path(corpus.location).name,
        "fingerprint": corpus and corpus.fingerprint,
        "keyphrase_source": corpus and corpus.keyphrase_source,
        "task": task,
        "init_from": init_from,
        "teacher": None,
    }
    if stored:
        if config.training.steps is None:
            config = _with_steps(config, stored.config.training.steps)
        run_folder.check_resume(out, stored, config, described)
    return config, stored, described


def _with_steps(config: Config, steps: int | None) -> Config:
    return dataclasses.replace(config, training=dataclasses.replace(config.training, steps=steps))


def _check_script(config: Config, tasks: Sequence[Examples], resuming: bool) -> None:
    rows, lacking = (sum(task.counts.get(name, 0) for task in tasks) for name in ("rows", "unwritable_rows"))
    if lacking and config.backbone:
        message = lacking_message(config.backbone.name, f"{lacking:,} of the {rows:,} training articles")
        if 2 * lacking > rows and not resuming:
            raise UserError(message)
        log.warning(message)


def _report(
    config: Config, tasks: Sequence[Examples], batches: Batches, validation: ValidationBatches, engine: Engine
) -> None:
    steps, shapes = config.training.steps or 0, engine.blueprint.shapes
    log.info(
        "Training %s of %s weights for %d steps of %s, on %d examples, in %s on %d x %s.",
        f"{sum(shape.size for shape in engine.update.trained(shapes).values()):,}",
        f"{sum(shape.size for shape in shapes.values()):,}",
        steps,
        f"{tokens} tokens" if (tokens := config.training.batch_tokens) else config.training.batch_size,
        batches.examples,
        engine.blueprint.execution.dtype,
        engine.mesh.size,
        jax.devices()[0].device_kind,
    )
    counts = sum((Counter(task.counts) for task in tasks), Counter())
    for name, message in _COUNTS.items():
        if counts[name]:
            log.info(message, counts[name])
    if len(tasks) > 1:
        log.info("The Mixture's Tasks take these shares of the steps: %s.", batches.describe_shares())
    if not validation.examples:
        log.warning("There is no validation split, so the latest checkpoint counts as the best.")
    if not config.schedule.function and (warmup := warmup_steps(config.schedule, steps)) > steps:
        log.warning(
            "The warm-up of %d steps outlasts the run, so the learning rate never reaches its peak. Lower "
            "Schedule.warmup_steps, or raise --steps.",
            warmup,
        )


def _report_end(
    ending: Ending, progress: Progress, steps: int, out: storage.PathLike, time_is_final: bool
) -> None:
    if progress.skipped:
        log.warning("%d steps were skipped because their loss or gradient was not finite.", progress.skipped)
    if ending == Ending.OUT_OF_PATIENCE:
        log.info("Stopped at step %d: %d validations brought no new best.", progress.step, progress.stalls)
    elif ending == Ending.OUT_OF_TIME and time_is_final:
        log.info("Stopped at the time limit, after step %d of %d.", progress.step, steps)
    elif ending != Ending.FINISHED:
        log.info("Saved at step %d of %d. Run the same command to go on.", progress.step, steps)
    best = f" Its best step is {progress.best_step}." if progress.best_step is not None else ""
    log.info("The run is in %s.%s", storage.path(out), best)
