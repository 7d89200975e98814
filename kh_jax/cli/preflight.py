"""What `launch` checks for each command that it may be given."""

import argparse
import functools
import logging
from typing import Any

import jax

from kh_jax import storage
from kh_jax.cli.configuring import read_config
from kh_jax.cli.data_flags import read_data
from kh_jax.cli.table_files import kind_of
from kh_jax.cli.train import config_of
from kh_jax.config.gin_files import read_statements
from kh_jax.config.sweeps import load_sweep
from kh_jax.data.loading import check_columns
from kh_jax.errors import UserError
from kh_jax.experiments.own_metrics import check_metrics
from kh_jax.experiments.sweep import check_settings, teacher_of
from kh_jax.experiments.sweep_folder import SweepFolder
from kh_jax.launch.preflight import Preflight
from kh_jax.own_code import import_named
from kh_jax.reading.locations import find_sources
from kh_jax.training.bound_objective import BoundObjective
from kh_jax.training.checking import check_keyphrases
from kh_jax.training.teacher import check_frozen_models

log = logging.getLogger(__name__)


def check(command: str, job: argparse.Namespace, checks: Preflight) -> None:
    # The accelerators are for the job. A variable would be handed on to it.
    jax.config.update("jax_platforms", "cpu")
    named = [*getattr(job, "configs", ()), *filter(None, [getattr(job, "sweep", None)])]
    if not all(checks.at(name, lambda: True) for name in named if name.endswith(".gin")):
        return
    job.imports = import_named(getattr(job, "imports", ()))
    if command in ("train", "sweep", "benchmark") and checks.devices is None:
        log.warning("Not checked: the batch and the mesh, since the number of devices is not known here.")
    if getattr(job, "task", None):
        log.warning("Not checked: the Task %r, which only the job will run.", job.task)
    if "configs" in job:
        checks.gin_files(read_statements(job.configs, job.gin).files)
    if command == "train":
        data, config = read_data(job), config_of(job)
        check_metrics(config.evaluation)
        checks.training(config, job.out, data.corpus, data.task, job.init_from, job.teacher, job.imports)
    elif command == "sweep":
        _sweep(job, checks)
    elif command == "cache":
        checks.corpus(read_data(job).corpus)
        checks.config(read_config(job))
    elif command == "benchmark":
        checks.config(read_config(job))
    else:
        _other(command, job, checks)


def _sweep(job: argparse.Namespace, checks: Preflight) -> None:
    data, plan = read_data(job), load_sweep(job.sweep, job.gin)
    check_settings(plan)
    checks.gin_files(plan.files)
    models = [
        name
        for name in (plan.sweep.init_from, plan.sweep.teacher, plan.sweep.keyphrases)
        if name not in ("", "tfidf", "gold", "model")
    ]
    checks.sent(models)
    systems = {row.system: row.config for row in filter(None, (plan.keyphrase_model, *plan.rows))}
    corpus, resolved = checks.corpus(data.corpus), []
    for system, config in systems.items():
        try:
            resolved.append(checks.config(config))
            check_frozen_models(config, plan.sweep.init_from, teacher_of(plan, config))
            if corpus and not data.is_task:
                check_columns(BoundObjective(config).requirements.features, corpus)
            check_keyphrases(config, data.is_task or not corpus or corpus.keyphrase_source != "none")
        except UserError as error:
            raise UserError(f"{system}: {error}") from None
    if corpus and not data.is_task:
        corpus.records(plan.sweep.split)
    for model in models:
        checks.model(model)
    checks.at(job.out, lambda: SweepFolder(job.out).check_is_free())
    checks.at(job.out, lambda: storage.check_writable(job.out))
    for config in list(filter(None, resolved))[
        -1:
    ]:  # An estimate takes seconds, and a table's last row is often its largest.
        teacher = teacher_of(plan, config)
        checks.memory(config, checks.teacher(teacher, config, plan.imports) if teacher else None)


def _other(command: str, job: Any, checks: Preflight) -> None:
    for model in (
        getattr(job, "run", None),
        getattr(job, "keyphrases", None) if command != "prepare" else None,
    ):
        if model not in (None, "tfidf", "gold"):
            checks.model(model)
    if (
        command == "evaluate"
        and (corpus := checks.corpus(read_data(job).corpus))
        and job.split
        and not job.task
    ):
        corpus.records(job.split)
    for file in (*getattr(job, "files", ()), getattr(job, "file", None) if command != "show" else None):
        if file and file != "-":
            checks.at(file, functools.partial(find_sources, [file], getattr(job, "file_format", None)))
    if command in ("prepare", "export"):
        checks.at(job.out, lambda: storage.check_new_folder(job.out))
    elif command in ("generate", "check", "pairs") and job.out:
        kind_of(job.out)
        checks.at(job.out, lambda: storage.check_file("--out", job.out))
