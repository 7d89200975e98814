"""Trains and scores one `Row` of a sweep: a training run, together with one way of scoring it."""

import contextlib
import dataclasses

from kh_jax import storage
from kh_jax.config.sections import Config, Evaluation
from kh_jax.config.sweep_plan import Plan, Row
from kh_jax.config.sweeps import Sweep
from kh_jax.data.dataset import Dataset, Split
from kh_jax.devices import hosts, process
from kh_jax.errors import UserError
from kh_jax.evaluation import training_curves
from kh_jax.evaluation.evaluator import evaluate_model
from kh_jax.evaluation.held_out import without_training_articles
from kh_jax.inference.saved_model import read_model
from kh_jax.metrics.rouge import Variant
from kh_jax.storage.file_names import CHECKPOINTS
from kh_jax.sweeps.folder import SweepFolder
from kh_jax.sweeps.workers import Stopped
from kh_jax.training import run_folder
from kh_jax.training.checkpoint_folder import complete_steps
from kh_jax.training.heartbeat import heartbeat_in
from kh_jax.training.loop import StopReason
from kh_jax.training.teacher import needs_teacher
from kh_jax.workflows.training import train_on


def teacher_of(plan: Plan, config: Config) -> str | None:
    return plan.sweep.teacher if plan.sweep.teacher and needs_teacher(config) else None


def scored_split(sweep: Sweep, data: Dataset, name: str) -> Split:
    """Returns the records of the split `name` that the sweep scores: the first ones that are long enough."""
    if not sweep.least_words:
        return data.split([name], sweep.examples)
    if data.is_task:
        raise UserError("Sweep.least_words is for a corpus. A Task can filter its own examples.")
    split = data.split([name])
    records = [record for record in split.records if len(record.article.split()) >= sweep.least_words]
    if len(records) < 2:
        raise UserError(
            f"Fewer than two {name} articles have {sweep.least_words} words. Lower Sweep.least_words."
        )
    return dataclasses.replace(split, records=records[: sweep.examples])


def train_row(plan: Plan, row: Row, data: Dataset, folder: SweepFolder) -> None:
    config, run = row.config, folder.run(row)
    if not config.training.decode_examples:
        # Training does not use the `Evaluation` settings. They are kept out of the run's stored config, so
        # that a user can add metrics to a sweep that is already trained.
        config = dataclasses.replace(config, evaluation=Evaluation())
    process.start()
    if hosts.on_first(lambda: run_folder.is_run(run)):
        # Rows that differ only in scoring share a run, so another row may have started this one. The digest
        # in the run's name guarantees that the settings which affect training are the same. So the stored
        # config is kept, except for the settings that a resume may change.
        config = run_folder.with_changeable_settings(run_folder.read_run(run, plan.imports).config, config)
    ending = train_on(
        config,
        run,
        data,
        # The only row without a variant is the keyphrase model's, which is not warm-started.
        init_from=plan.sweep.init_from if row.variant else None,
        teacher=teacher_of(plan, config),
        imports=plan.imports,
        fraction=row.fraction,
    )
    if ending >= StopReason.INTERRUPTED:  # INTERRUPTED or TERMINATED
        raise Stopped


def train_and_score(plan: Plan, row: Row, data: Dataset, folder: SweepFolder) -> None:
    train_row(plan, row, data, folder)
    with heartbeat_in(folder.heartbeat(row.name)) if hosts.is_first() else contextlib.nullcontext():
        _score(plan, row, data, folder)


def _score(plan: Plan, row: Row, data: Dataset, folder: SweepFolder) -> None:
    sweep, run = plan.sweep, folder.run(row)
    # A tuning trial may pause after `row.fraction` of its steps. It is then scored at its latest checkpoint,
    # and not at its best one.
    step = complete_steps(storage.path(run) / CHECKPOINTS)[-1] if row.fraction < 1 else None
    saved = read_model(run, imports=plan.imports, step=step)
    config = dataclasses.replace(saved.config, decoding=row.config.decoding, evaluation=row.config.evaluation)
    saved = dataclasses.replace(saved, config=config)
    keyphrases = folder.run(plan.keyphrase_model) if plan.keyphrase_model else sweep.keyphrases
    rouge_variant = Variant(
        stem=True, limit_words=sweep.limit_words, limit_bytes=sweep.limit_bytes, unicode=sweep.unicode
    )
    # Every row leaves out the teacher's training articles, so that all rows are scored on the same articles.
    split = without_training_articles(scored_split(sweep, data, row.split), run, keyphrases, sweep.teacher)
    evaluation = evaluate_model(
        saved,
        split,
        sweep.k,
        keyphrases=keyphrases,
        variant=rouge_variant,
        imports=plan.imports,
        heat_map=True,
    )
    result = {"scores": evaluation.scores, **evaluation.details}
    hosts.on_first(
        lambda: folder.write_result(row, training_curves.training_summary(row.system, config, run) | result)
    )
