"""Sets a run up, new or resumed, and hands it to the loop."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from kh_jax import storage
from kh_jax.backbones import hub
from kh_jax.config.bindings import from_json, to_json
from kh_jax.config.resolve import in_language, resolve, vocabulary_of
from kh_jax.config.sections import Config
from kh_jax.corpus.store import Corpus
from kh_jax.data.batches import Batches, ValidationBatches
from kh_jax.data.cached_split import CachedSplit
from kh_jax.data.dataset import CORPUS_TASK, Dataset
from kh_jax.data.features import OTHER_LANGUAGE
from kh_jax.data.loading import (
    cache_request,
    check_columns,
    check_corpus,
    keeps_caches,
    new_tokenizer,
    shared_examples,
    up_to_date,
)
from kh_jax.data.sampler import ORDER_VERSION, has_first_order
from kh_jax.data.token_cache import task_fingerprint
from kh_jax.data.trained_articles import read_digest, union
from kh_jax.devices import compiling, hosts, process
from kh_jax.errors import UserError
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.stored import PROGRAMS, RUN_MANIFEST
from kh_jax.text.languages import ENGLISH, language_name
from kh_jax.text.stand_ins import lacking_message
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.training import run_folder, run_lock, wandb_log
from kh_jax.training.bound_objective import BoundObjective
from kh_jax.training.checkpoint_folder import Progress
from kh_jax.training.checkpoints import Checkpoints
from kh_jax.training.engine import make_engine
from kh_jax.training.frozen_weights import restore_frozen, save_frozen
from kh_jax.training.given_weights import given_weights
from kh_jax.training.heartbeat import Heartbeat
from kh_jax.training.logs import RunLog
from kh_jax.training.loop import Ending, Loop
from kh_jax.training.messages import report_end, report_start
from kh_jax.training.optimizers import warn_of_unread
from kh_jax.training.schedules import learning_rate
from kh_jax.training.step import State
from kh_jax.training.teacher import check_fit, check_frozen_models, check_tokenizer
from kh_jax.training.throughput import describe
from kh_jax.training.tracing import check_reads_weights
from kh_jax.training.validation import Scorer, Validation
from kh_jax.training.warm_start import (
    WarmStart,
    describe_vocabulary,
    donor_tokenizer,
    first_step,
    warm_weights,
    with_moments,
)

log = logging.getLogger(__name__)


def train(
    config: Config,
    out: storage.PathLike,
    data: storage.PathLike | None,
    *,
    minutes: float | None = None,
    fraction: float = 1.0,
    profile: int | None = None,
    task: str = CORPUS_TASK,
    task_module: str | None = None,
    start: WarmStart | None = None,
    teacher: WarmStart | None = None,
    imports: Collection[str] = (),
    make_scorer: Callable[[run_folder.Run, np.ndarray], Scorer] | None = None,
) -> Ending:
    """Trains in the folder `out`, or resumes the run that is there. It pauses after `minutes`, or after this
    `fraction` of its steps. A trace starts at step `profile`.

    `make_scorer` is for `Training.decode_examples`, since decoding belongs to a layer above this one; it also
    gets the digest of the training articles. `imports` are the modules that a stored teacher may use."""
    if config.training.wandb_project:
        wandb_log.require_wandb()
    process.start()
    corpus = Corpus.open(data) if data else None
    with contextlib.ExitStack() as stack, hosts.leaving_on_failure():
        resuming = hosts.on_first(lambda: run_folder.is_run(out))
        if resuming:
            run_lock.check_all_hosts_see(out, RUN_MANIFEST)
        config, stored, described = settled(
            config, out, resuming, corpus, task, start and start.name, teacher and teacher.name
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
        heartbeat = stack.enter_context(Heartbeat(out, check_lock)) if hosts.is_first() else None
        if programs := storage.remote_cache(PROGRAMS) or (keeps_caches(out) and storage.path(out) / PROGRAMS):
            stack.enter_context(compiling.sharing_cache(programs))
        if stored:
            tokenizer = stored.tokenizer
            teacher_config = from_json(stored.teacher_config, imports) if stored.teacher_config else None
        else:
            tokenizer = _first_tokenizer(config, corpus, start, teacher)
            teacher_config = teacher.read().config if teacher else None
        engine = make_engine(config, vocabulary_of(config, tokenizer), teacher=teacher_config)

        extra = engine.train_step.objective.requirements.features
        request = cache_request(
            config, tokenizer, Dataset(corpus.location if corpus else None, task, task_module), extra
        )
        request = (
            dataclasses.replace(request, revision=stored.data["task_revision"])
            if stored
            else up_to_date(request)
        )
        described["task_revision"] = request.revision
        splits = shared_examples(request, out)
        if not resuming:
            _check_language(config, splits.get("train", []))
        _check_script(config, splits.get("train", []), resuming)
        batches = Batches(splits.get("train", []), config, tokenizer)
        trained = _trained_articles(out if stored else None, (start, teacher), splits["train"])
        limit = corpus.evaluation_limit("validation") if corpus else None
        validation = ValidationBatches(splits.get("validation", []), config, tokenizer, trained, limit)
        described |= {"examples": batches.examples, "task_fingerprint": task_fingerprint(splits)}
        if stored:
            run_folder.check_task_data(out, stored, described)
            if stored.data.get("order") != ORDER_VERSION and not has_first_order(splits["train"], config):
                log.warning(
                    "This run began with another order of examples. In the epoch that it is in, some may "
                    "come twice and others not at all."
                )
        if config.training.steps is None:
            steps = math.ceil(config.training.epochs * batches.epoch_steps)
            engine.config = config = _with_steps(config, steps)
        if any(each.weights for each in splits["train"]):
            check_reads_weights(engine.train_step)
        warn_of_unread(config)
        engine.train_step.objective.warn_of_unread()
        learning_rate(config, 0)  # A schedule that cannot work is refused before the run is written.
        report_start(engine, splits["train"], batches, validation)

        run = run_folder.Run(
            config, tokenizer, described, to_json(teacher_config) if teacher_config else None
        )
        scorer = make_scorer(run, trained) if make_scorer and config.training.decode_examples else None
        validator = Validation(engine, validation, scorer)

        def first_state() -> State:
            for flag, key, model in (("--init-from", "init_from", start), ("--teacher", "teacher", teacher)):
                if stored and stored.data[key] and not model:
                    raise UserError(f"{out} has no checkpoint yet. Add {flag} {stored.data[key]} again.")
            shapes = engine.blueprint.shapes
            given = (
                warm_weights(start, config, shapes, tokenizer)
                if start
                else given_weights(config, shapes, tokenizer)
            )
            taught = teacher.read().weights.items() if teacher else ()
            goes_on = first_step(start, config) > 0
            state = engine.initial_state(given, taught, functools.partial(save_frozen, out))
            return (
                state._replace(optimizer=with_moments(state.optimizer, start.read()))
                if start and goes_on
                else state
            )

        # The weights are read before the run is written, so that a mistake there leaves no run to clear away.
        fresh = None if stored else first_state()
        if stored:
            hosts.on_first(lambda: run_folder.update_run(out, run, trained))
        else:
            run.data["revision"] = config.backbone and hub.revision(config.backbone.name)
            hosts.on_first(
                lambda: run_folder.write_run(out, run, corpus.idf() if corpus else Idf.empty(), trained)
            )
        if config.decoding.check and not stored:
            hosts.on_first(lambda: run_folder.copy_checker(out, config.decoding.checker))
        checkpoints = stack.enter_context(
            contextlib.closing(Checkpoints(out, config.training.keep_checkpoints))
        )
        if checkpoints.latest_step is None:
            state, progress = fresh or first_state(), Progress(step=first_step(start, config))
        else:
            state, progress = checkpoints.restore(engine.abstract_state)
            state = state._replace(
                frozen=engine.place_frozen(restore_frozen(out, engine.abstract_stored_frozen))
            )
            log.info("Resuming after step %d.", progress.step)

        steps = config.training.steps or 0
        until = steps
        if fraction < 1:
            first = first_step(start, config)
            until = first + math.ceil(round(fraction * (steps - first), 6))
            if progress.step > until:
                raise UserError(
                    f"{out} has trained past step {until}, where this trial is scored. Delete it."
                )
        if progress.step < until:
            # Up front, so that no step stalls later and `--minutes` counts training alone.
            coming = range(progress.step, min(steps, progress.step + 200))
            engine.compile_ahead(batches.array_shapes(coming), validation.array_shapes())
            log.info("Compiled in %.0f s.", engine.compile_seconds)
        run_log = None
        if heartbeat:
            run_log = RunLog(out, progress.step, config, check_lock, heartbeat.add)
            heartbeat.begin(config.training, progress)
            stack.callback(run_log.close)
        loop = Loop(engine, batches, validator, checkpoints, progress, run_log)
        ending = loop.run(state, until, minutes, profile)
        if heartbeat:
            heartbeat.is_finished = ending in (Ending.FINISHED, Ending.OUT_OF_PATIENCE)
        if summary := loop.meter.summary():
            log.info(describe(summary))
    if fraction == 1 or ending != Ending.OUT_OF_TIME:
        report_end(ending, progress, steps, out)
    return ending


def settled(
    config: Config,
    out: storage.PathLike,
    resuming: bool,
    corpus: Corpus | None,
    task: str,
    init_from: str | None,
    teacher: str | None,
) -> tuple[Config, run_folder.Run | None, dict[str, Any]]:
    """The config as it will be trained, the run that it resumes, and what describes its data. It raises if
    they do not agree, and writes nothing."""
    stored = run_folder.read_to_resume(out, config) if resuming else None
    config = for_corpus(config, corpus, task, stored.config if stored else None)
    described = {
        "corpus": corpus and storage.path(corpus.location).name,
        "fingerprint": corpus and corpus.fingerprint,
        "keyphrase_source": corpus and corpus.keyphrase_source,
        "task": task,
        "init_from": init_from,
        "teacher": teacher,
        "order": ORDER_VERSION,
    }
    if stored:
        if config.training.steps is None:
            config = _with_steps(config, stored.config.training.steps)
        run_folder.check_resume(out, stored, config, described)
    else:
        check_frozen_models(config, init_from, teacher)
    return config, stored, described


def for_corpus(config: Config, corpus: Corpus | None, task: str, before: Config | None = None) -> Config:
    """The config with its backbone's sizes and the corpus's language. It raises if the corpus does not suit
    it."""
    language = config.features.language
    config = in_language(
        resolve(config, before), corpus.language if corpus and language == ENGLISH else language
    )
    check_corpus(config, corpus)
    if corpus and task == CORPUS_TASK:
        check_columns(BoundObjective(config).requirements.features, corpus)
    return config


def _first_tokenizer(
    config: Config, corpus: Corpus | None, start: WarmStart | None, teacher: WarmStart | None
) -> Tokenizer:
    """A student whose vocabulary would be built from the corpus takes its teacher's, if the settings
    agree."""
    taught = teacher.read() if teacher else None
    if start:
        tokenizer = donor_tokenizer(start, config)
    elif taught and config.words and describe_vocabulary(config) == describe_vocabulary(taught.config):
        tokenizer = taught.tokenizer
    else:
        tokenizer = new_tokenizer(config, corpus)
    if teacher and taught:
        check_tokenizer(teacher.name, taught.config, taught.tokenizer, config, tokenizer)
        check_fit(teacher.name, taught.config, config)
    return tokenizer


def _trained_articles(
    resumed: storage.PathLike | None, models: Sequence[WarmStart | None], tasks: Sequence[CachedSplit]
) -> np.ndarray:
    """The run's digest. A run that resumes has it already, and no longer needs the `models` it came from."""
    if resumed and len(digest := read_digest(resumed)):
        return digest
    inherited = [] if resumed else [read_digest(model.location) for model in models if model]
    digests = [*inherited, *(task.digest() for task in tasks if task.rate)]
    return digests[0] if len(digests) == 1 else union(digests)


def _with_steps(config: Config, steps: int | None) -> Config:
    return dataclasses.replace(config, training=dataclasses.replace(config.training, steps=steps))


def _check_language(config: Config, tasks: Sequence[CachedSplit]) -> None:
    counts = sum((Counter(task.counts) for task in tasks), Counter())
    for name, count in counts.items():
        if name.startswith(OTHER_LANGUAGE) and 2 * count > counts["rows"]:
            found = name.removeprefix(OTHER_LANGUAGE)
            raise UserError(
                f"Most training articles are in {language_name(found)}, not "
                f"{language_name(config.features.language)}. Bind Features.language = {found!r}."
            )


def _check_script(config: Config, tasks: Sequence[CachedSplit], resuming: bool) -> None:
    rows, lacking = (sum(task.counts.get(name, 0) for task in tasks) for name in ("rows", "unwritable_rows"))
    if lacking and config.backbone:
        message = lacking_message(config.backbone.name, f"{lacking:,} of the {rows:,} training articles")
        if 2 * lacking > rows and not resuming:
            raise UserError(message)
        log.warning(message)
