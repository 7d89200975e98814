"""Trains and scores the rows of a sweep that are not finished."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import signal
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from kh_jax import signals
from kh_jax.config.resolve import resolve
from kh_jax.config.sections import Config, Evaluation
from kh_jax.config.sweeps import Plan, Row, Sweep
from kh_jax.corpus.store import Corpus
from kh_jax.data.dataset import Dataset, Split
from kh_jax.data.loading import check_columns
from kh_jax.devices import hosts, process
from kh_jax.errors import UserError
from kh_jax.experiments import results
from kh_jax.experiments.held_out import unseen_by
from kh_jax.experiments.own_metrics import check_metrics
from kh_jax.experiments.sweep_folder import SweepFolder
from kh_jax.experiments.training import train_on, warm_start
from kh_jax.experiments.workers import Stopped, Workers
from kh_jax.inference.finders import model_finder
from kh_jax.inference.pipeline import MAX_K
from kh_jax.inference.saved_model import read_model, read_settings
from kh_jax.metrics.rouge import Variant
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.training import run_folder, run_lock
from kh_jax.training.bound_objective import BoundObjective
from kh_jax.training.checking import check_buildable, check_keyphrases
from kh_jax.training.engine import make_engine
from kh_jax.training.given_weights import check_given_weights
from kh_jax.training.loop import Ending
from kh_jax.training.teacher import check_fit, check_frozen_models, needs_teacher
from kh_jax.training.warm_start import donor_tokenizer

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """The rows that failed, with why, and the signal that ended the sweep early."""

    failed: dict[str, str]
    signal: int | None


def run_sweep(plan: Plan, data: Dataset, out: str, jobs: int = 1) -> Outcome:
    """`jobs` runs go at once, each in its own process. In a launched job, every host takes part in each run,
    so they go in turn, in this process."""
    folder, workers, launched = SweepFolder(out), Workers(jobs), process.is_launched()
    if launched and jobs > 1:
        raise UserError("A launched sweep gives each run all its hosts. Leave --jobs out.")
    if launched:
        process.start()
    # Asking which host this is would take hold of the accelerator that the workers need.
    on_first: Callable[[Callable[[], Any]], Any] = hosts.on_first if launched else lambda action: action()
    call = call_here if launched else workers.call
    failed: dict[str, str] = {}

    def finish(rows: list[Row], finder: concurrent.futures.Future | None) -> None:
        """The rows share a run. It can train while the keyphrase model does, but is scored after."""
        for row in rows:
            try:
                if finder and plan.keyphrase_model and not finder.done():
                    call(row.run, train_row, plan, row, data, folder)
                if finder:
                    finder.result()
                call(row.name, train_and_score, plan, row, data, folder)
                log.info("%s is finished.", row.name)
            except UserError as error:
                failed[row.name] = str(error)
                log.error("%s failed, and the sweep goes on: %s", row.name, error)
                on_first(functools.partial(folder.write_result, row, {"error": str(error)}))

    with contextlib.ExitStack() as stack:
        on_first(folder.check_is_free)
        try:
            if not launched:
                stack.enter_context(workers.passing_signals_on())
            call("check", check, plan, data, folder, True)
            on_first(lambda: bool(stack.enter_context(run_lock.hold(out))))
            on_first(lambda: folder.write_manifest(plan, data.name))
            by_run: dict[str, list[Row]] = {}
            finished = on_first(lambda: [folder.is_finished(row) for row in plan.rows])
            for row, done in zip(plan.rows, finished, strict=True):
                if not done:
                    by_run.setdefault(row.run, []).append(row)
            log.info("%d of %d rows are finished already.", sum(finished), len(plan.rows))

            def train_finder() -> None:
                if plan.keyphrase_model and by_run:
                    call(plan.keyphrase_model.run, train_row, plan, plan.keyphrase_model, data, folder)

            if launched:
                train_finder()
                for rows in by_run.values():
                    finish(rows, None)
            else:
                with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
                    finder = pool.submit(train_finder)
                    list(pool.map(lambda rows: finish(rows, finder), by_run.values()))
        except Stopped:
            return Outcome(failed, workers.signal or signal.SIGTERM)
    return Outcome(failed, None)


def call_here(label: str, function: Callable[..., None], *arguments: Any) -> None:
    log.info("[%s]", label)
    try:
        function(*arguments)
    except UserError:
        hosts.recover()
        raise
    except signals.Terminated:
        raise Stopped from None
    finally:
        jax.clear_caches()


def check_settings(plan: Plan) -> None:
    Variant(stem=True, limit_words=plan.sweep.limit_words, limit_bytes=plan.sweep.limit_bytes)
    if plan.sweep.teacher and not any(needs_teacher(row.config) for row in plan.rows):
        raise UserError("Sweep.teacher is bound, but no variant has objectives/distillation.")
    if plan.sweep.k > MAX_K:
        raise UserError(f"Sweep.k must be at most {MAX_K}.")
    if plan.keyphrase_model and plan.keyphrase_model.config.features.target == "headline":
        raise UserError("Sweep.keyphrase_model must find keyphrases, as models/slot does.")


def teacher_of(plan: Plan, config: Config) -> str | None:
    return plan.sweep.teacher or None if needs_teacher(config) else None


def check(plan: Plan, data: Dataset, folder: SweepFolder, on_these_devices: bool = False) -> None:
    """Builds every model without weights, and names all the rows that could not run on this data. A dry run
    leaves the devices out, since it may be for other ones. A run that has begun needs no files again."""
    if on_these_devices:
        process.start()
    sweep, faults = plan.sweep, {}
    has_keyphrases = data.is_task or Corpus.open(data.corpus or "").keyphrase_source != "none"
    start = warm_start(sweep.init_from, plan.imports) if sweep.init_from else None
    fitting: set[Backbone | None] = set()
    _scored_split(sweep, data)
    check_settings(plan)
    if sweep.keyphrases not in ("tfidf", "gold", "model"):
        model_finder(read_model(sweep.keyphrases, imports=plan.imports))
    # The hosts of a job build an engine together, so they must agree on which runs have begun.
    begun = hosts.on_first(folder.begun) if on_these_devices else folder.begun()
    for row in {
        row.system: row for row in filter(None, (plan.keyphrase_model, *plan.rows)) if row.run not in begun
    }.values():
        try:
            config = resolve(row.config)
            blueprint = check_buildable(config)
            check_metrics(config.evaluation)
            teacher = teacher_of(plan, config)
            check_frozen_models(config, sweep.init_from if row.variant else None, teacher)
            if teacher:
                check_fit(teacher, read_settings(teacher, plan.imports)[0], config)
            if not data.is_task:
                check_columns(BoundObjective(config).requirements.features, Corpus.open(data.corpus or ""))
            if start and row.variant:
                donor_tokenizer(start, config)
            if config.words and not data.corpus:
                raise UserError("It builds its vocabulary from a corpus. Give one with --data.")
            if on_these_devices:
                make_engine(config, blueprint.vocabulary)
            if config.backbone is None or config.backbone not in fitting:
                check_given_weights(config, blueprint.shapes, blueprint.vocabulary.size)
                fitting.add(config.backbone)
            check_keyphrases(config, has_keyphrases)
        except UserError as error:
            faults[row.system] = f"{row.system}: {error}"
    if faults:
        raise UserError("Nothing was run.\n" + "\n".join(faults.values()))


def _scored_split(sweep: Sweep, data: Dataset) -> Split:
    if not sweep.least_words:
        return data.split([sweep.split], sweep.examples)
    if data.is_task:
        raise UserError("Sweep.least_words is for a corpus. A Task can filter its own examples.")
    split = data.split([sweep.split])
    records = [record for record in split.records if len(record.article.split()) >= sweep.least_words]
    if len(records) < 2:
        raise UserError(
            f"Fewer than two {sweep.split} articles have {sweep.least_words} words. Lower Sweep.least_words."
        )
    return dataclasses.replace(split, records=records[: sweep.examples])


def train_row(plan: Plan, row: Row, data: Dataset, folder: SweepFolder) -> None:
    config, run = row.config, folder.run(row)
    if not config.training.decode_examples:  # Then metrics can be added to a sweep that is trained.
        config = dataclasses.replace(config, evaluation=Evaluation())
    process.start()
    if hosts.on_first(lambda: run_folder.is_run(run)):
        # The run may have begun under another row, which is scored in another way. Its name's digest says
        # that the bindings which shape its training are the same.
        config = run_folder.with_free_settings(run_folder.read_run(run, plan.imports).config, config)
    init_from = plan.sweep.init_from if row.variant else None
    ending = train_on(
        config, run, data, init_from=init_from, teacher=teacher_of(plan, config), imports=plan.imports
    )
    if ending >= Ending.INTERRUPTED:
        raise Stopped


def train_and_score(plan: Plan, row: Row, data: Dataset, folder: SweepFolder) -> None:
    train_row(plan, row, data, folder)
    sweep, saved = plan.sweep, read_model(folder.run(row), imports=plan.imports)
    config = dataclasses.replace(saved.config, decoding=row.config.decoding, evaluation=row.config.evaluation)
    saved = dataclasses.replace(saved, config=config)
    keyphrases = folder.run(plan.keyphrase_model) if plan.keyphrase_model else sweep.keyphrases
    variant = Variant(
        stem=True, limit_words=sweep.limit_words, limit_bytes=sweep.limit_bytes, unicode=sweep.unicode
    )
    # Every row leaves out the teacher's articles, so that all are scored on the same ones.
    split = unseen_by(_scored_split(sweep, data), folder.run(row), keyphrases, sweep.teacher)
    found = results.scored(saved, split, sweep.k, keyphrases, variant, plan.imports)
    hosts.on_first(
        lambda: folder.write_result(row, results.described(row.system, saved.config, folder.run(row)) | found)
    )
