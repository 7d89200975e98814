"""Chooses the preflight checks for the command that `kh-jax launch` is about to start.

The checks themselves are in launch/preflight.py and sweeps/preflight.py.
"""

import argparse
import functools
import logging

import jax

from kh_jax import storage
from kh_jax.cli.common_flags import read_config, read_data
from kh_jax.cli.table_files import format_of
from kh_jax.cli.train import read_train_config
from kh_jax.config.gin_files import read_statements
from kh_jax.config.sweep_plan import load_sweep
from kh_jax.launch.preflight import LaunchPreflight
from kh_jax.models.custom_code import import_user_modules
from kh_jax.reading.locations import find_sources

log = logging.getLogger(__name__)


def check(command: str, job: argparse.Namespace, checks: LaunchPreflight) -> None:
    """Raises `UserError` if `command` would fail with the parsed arguments `job`."""
    # Leave the accelerators free for the job. This is not set through JAX_PLATFORMS, because the job would
    # inherit that.
    jax.config.update("jax_platforms", "cpu")
    config_names = [*getattr(job, "configs", ()), *filter(None, [getattr(job, "sweep", None)])]
    # `check_at` returns the result of the function that it is given, or None if this machine cannot read the
    # location. Nothing can be checked if one of the gin files is in such a location.
    if not all(checks.check_at(name, lambda: True) for name in config_names if name.endswith(".gin")):
        return
    job.imports = import_user_modules(getattr(job, "imports", ()))
    if command in ("train", "sweep", "benchmark") and checks.devices is None:
        log.warning("Not checked: the batch and the mesh, since the number of devices is not known here.")
    if getattr(job, "task", None):
        log.warning("Not checked: the Task %r, which only the job will run.", job.task)
    if "configs" in job:
        checks.gin_files(read_statements(job.configs, job.gin).files)
    if command == "train":
        data, config = read_data(job), read_train_config(job)
        # `checks.run` checks the training run, and returns whether it resumes an existing one.
        if not checks.run(config, data, job.out, job.init_from, job.teacher, job.imports):
            checks.advise_cache(data)
    elif command == "sweep":
        plan = load_sweep(job.sweep, job.gin)
        checks.gin_files(plan.files)
        checks.sweep(plan, read_data(job), job.out)
    elif command == "cache":
        checks.corpus(read_data(job).corpus)
        checks.config(read_config(job))
    elif command == "benchmark":
        checks.config(read_config(job))
    else:
        _check_other_command(command, job, checks)


def _check_other_command(command: str, job: argparse.Namespace, checks: LaunchPreflight) -> None:
    # For `prepare`, --keyphrases names a method and never a model.
    keyphrases = None if command == "prepare" else getattr(job, "keyphrases", None)
    for model in (getattr(job, "run", None), keyphrases):
        if model not in (None, "tfidf", "gold"):
            checks.model(model)
    if (
        command == "evaluate"
        and (corpus := checks.corpus(read_data(job).corpus))
        and job.split
        and not job.task
    ):
        corpus.records(job.split)  # Raises if the corpus has no such split.
    for file in (*getattr(job, "files", ()), getattr(job, "file", None) if command != "show" else None):
        if file and file != "-":
            checks.check_at(file, functools.partial(find_sources, [file], getattr(job, "file_format", None)))
    if command in ("prepare", "export"):
        checks.check_at(job.out, lambda: storage.check_new_folder(job.out))
    elif command in ("generate", "check", "pairs") and job.out:
        format_of(job.out)
        checks.check_at(job.out, lambda: storage.check_output_file("--out", job.out))
