"""Finds mistakes in a run or a sweep before any work is done. `launch` and `sweep` both use these checks.

In a sweep's `Plan`, a system is one entry in the results table, and a row is one run that it scores.
"""

import functools
import logging
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kh_jax import storage
from kh_jax.backbones.tensor2tensor_folder import is_tensor2tensor_folder
from kh_jax.config.bindings import from_json
from kh_jax.config.resolve import placeholder_vocabulary, resolve
from kh_jax.config.sections import Config
from kh_jax.config.sweep_plan import Plan
from kh_jax.corpus.store import Corpus
from kh_jax.data.dataset import Dataset
from kh_jax.devices import hosts
from kh_jax.devices.hardware import Hardware
from kh_jax.devices.mesh import check_microbatch_divides, mesh_shape
from kh_jax.errors import UserError, did_you_mean
from kh_jax.evaluation.article_scores import score_names
from kh_jax.evaluation.custom_metrics import check_metrics
from kh_jax.inference.pipeline import MAX_K
from kh_jax.inference.saved_model import read_model, read_settings
from kh_jax.metrics.rouge import Variant
from kh_jax.models.interface import Execution
from kh_jax.models.parameters import AbstractModel
from kh_jax.storage.file_names import EXPORT_MANIFEST, RUN_MANIFEST
from kh_jax.sweeps.folder import SweepFolder
from kh_jax.sweeps.rows import scored_split, teacher_of
from kh_jax.training import run_folder
from kh_jax.training.engine import make_engine
from kh_jax.training.plan import memory_warning
from kh_jax.training.pretrained_weights import check_pretrained_weights
from kh_jax.training.run_setup import resolve_run
from kh_jax.training.schedules import learning_rate
from kh_jax.training.step import TrainStep
from kh_jax.training.teacher import check_frozen_models, check_teacher_compatible, needs_teacher
from kh_jax.training.tracing import metric_names
from kh_jax.training.warm_start import first_step, warm_start_tokenizer
from kh_jax.workflows.training import warm_start

Result = TypeVar("Result")

log = logging.getLogger(__name__)


def check_buildable(config: Config) -> AbstractModel:
    """Builds a resolved config's model, objective, optimiser and schedule from shapes alone."""
    abstract_model = AbstractModel(config.model, placeholder_vocabulary(config), Execution())
    metric_names(TrainStep(abstract_model, config))  # Raises any error in tracing the objective.
    if config.training.steps:
        learning_rate(config, 0)
    return abstract_model


@dataclass
class Preflight:
    """The checks for a job that can read whatever this machine can.

    launch/preflight.py overrides `check_at`, `on_hub` and `check_job_has` for jobs on other machines.

    Args:
        devices: the job's number of devices over all hosts, or None if it is not known.
        hosts: the job's number of hosts.
        slices: the job's number of accelerator slices.
        hardware: the hardware of one slice. If given, a run that may not fit its memory gets a warning.
        reads_weights: whether to also read the pretrained and warm-start weights, which may be a large
            download.
        is_the_job: whether this process is the job itself, on the devices that it will train on.
    """

    devices: int | None = None
    hosts: int = 1
    slices: int = 1
    hardware: Hardware | None = None
    reads_weights: bool = False
    is_the_job: bool = False
    _memo: dict[Any, Any] = field(default_factory=dict)

    def check_at(self, location: str, check: Callable[[], Result]) -> Result | None:
        """Runs a check that reads `location`. Returns None if that cannot be read from here."""
        return check()

    def on_hub(self, check: Callable[[], Result]) -> Result | None:
        """Runs a check that may contact the Hugging Face Hub. Returns None if the Hub cannot be reached."""
        return check()

    def check_job_has(self, locations: Iterable[str]) -> None:
        """Checks that these local files will be available to the job. A job on this machine has them all."""

    def _memoized(self, key: Any, compute: Callable[[], Result]) -> Result:
        """Calls `compute` once for each key. A sweep's rows share data and weights that are slow to read."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def model(self, location: str) -> None:
        """Checks that `location` holds a run or an export."""

        def check() -> None:
            if not storage.names_in(location) & {RUN_MANIFEST, EXPORT_MANIFEST}:
                raise UserError(f"There is no run or export at {storage.path(location)}.")

        self.check_job_has([location])
        self.check_at(location, check)

    def corpus(self, location: str | None) -> Corpus | None:
        """Opens the corpus. Returns None if there is no location, or if it cannot be read from here."""
        if not location:
            return None
        return self._memoized(
            ("corpus", location), lambda: self.check_at(location, lambda: Corpus.open(location))
        )

    def config(self, config: Config, stored: Config | None = None) -> Config | None:
        """Checks a config and returns it resolved, or returns None if its backbone cannot be read from here.

        `stored` is the config of the run that is being resumed, if any.
        """
        self._check_devices(config)
        name = config.backbone.name if config.backbone else ""
        glove, checker = config.words.glove if config.words else "", config.decoding.checker
        self.check_job_has(filter(os.path.exists, [name, glove, checker if config.decoding.check else ""]))
        if name.startswith((".", "/", "~")):
            resolved = self.check_at(name, lambda: resolve(config, stored))
        else:
            resolved = self.on_hub(lambda: resolve(config, stored)) if name else resolve(config)
        if resolved:
            abstract_model = check_buildable(resolved)
            if self.is_the_job:
                # Building the engine (the mesh, shardings and jitted steps) checks the real devices.
                make_engine(resolved, abstract_model.vocabulary)
            if self.reads_weights:
                self._memoized(
                    resolved.backbone or (resolved.model, resolved.words),
                    lambda: check_pretrained_weights(
                        resolved, abstract_model.shapes, abstract_model.vocabulary.size
                    ),
                )
        return resolved

    def _check_devices(self, config: Config) -> None:
        training = config.training
        if config.mesh.pmap and self.hosts > 1:
            raise UserError("Mesh.pmap runs on one host. Leave it out to train on several.")
        if self.devices:
            setting = "row_multiple" if training.batch_tokens else "batch_size"
            mesh_shape(config.mesh, self.devices, self.slices)
            rows = getattr(training, setting) // training.microbatches
            check_microbatch_divides(self.devices // config.mesh.tensor, training.microbatches, rows, setting)

    def run(
        self,
        config: Config,
        data: Dataset,
        out: str | None,
        init_from: str | None,
        teacher: str | None,
        imports: Collection[str],
    ) -> bool:
        """Checks one run, and returns whether it resumes. `out` is None for a sweep's new run."""
        self._check_devices(config)
        check_metrics(config.evaluation)
        if config.backbone and not config.backbone.name:
            resolve(config)  # Reports the missing name before any slow read from a bucket.
        stored = self._stored_run(out, config) if out else None
        resolved, corpus = self.config(config, stored.config if stored else None), self.corpus(data.corpus)
        if config.words and not (data.corpus or stored or init_from or teacher):
            raise UserError("This model builds its vocabulary from a corpus. Give one with --data.")
        # Only a new run needs the teacher or reference model of its objective. A run with an `out` may be
        # resuming, even if that folder cannot be read from here.
        if not out:
            check_frozen_models(config, init_from, teacher)
        for model in filter(None, () if stored else (init_from, teacher)):
            if model == init_from and is_tensor2tensor_folder(model):
                self.check_job_has([model])
            else:
                self.model(model)
        if not resolved:
            return bool(stored)
        if corpus or not data.corpus:
            init_name, teacher_name = (
                storage.path(path).name if path else None for path in (init_from, teacher)
            )
            resolve_on_data = functools.partial(
                resolve_run, resolved, out or "", bool(stored), corpus, data.task, init_name, teacher_name
            )
            if out:
                self.check_at(out, resolve_on_data)
            else:
                resolve_on_data()
        needs_keyphrases = resolved.model.reads_keyphrase or resolved.features.target != "headline"
        lacks_keyphrases = corpus and not data.is_task and corpus.keyphrase_source == "none"
        if needs_keyphrases and lacks_keyphrases and not resolved.denoising.enabled:
            raise UserError("This model needs keyphrases. Prepare the corpus with `--keyphrases headline`.")
        if init_from and not stored and self.reads_weights:
            start = self._memoized(("donor", init_from), lambda: warm_start(init_from, imports))
            warm_start_tokenizer(start, resolved)
            if resolved.training.steps:
                first_step(start, resolved)
        if stored:
            teacher_config = from_json(stored.teacher_config, imports) if stored.teacher_config else None
        else:
            teacher_config = self._checked_teacher_config(teacher, resolved, imports) if teacher else None
        if self.hardware and (
            warning := memory_warning(resolved, self.hardware, self.slices, teacher_config)
        ):
            log.warning("The run may not fit in memory. %s", warning)
        return bool(stored)

    def _stored_run(self, out: str, config: Config) -> run_folder.Run | None:
        stored = self.check_at(
            out, lambda: run_folder.read_to_resume(out, config) if run_folder.is_run(out) else None
        )
        if not stored:
            self.check_at(out, lambda: run_folder.check_is_free(out))
        self.check_at(out, lambda: storage.check_writable(out))
        return stored

    def _checked_teacher_config(
        self, location: str, student: Config, imports: Collection[str]
    ) -> Config | None:
        # `read_settings` returns (config, tokenizer).
        if (settings := self.check_at(location, lambda: read_settings(location, imports))) is None:
            return None
        check_teacher_compatible(storage.path(location).name, settings[0], student)
        return settings[0]

    def sweep(self, plan: Plan, data: Dataset, out: str) -> None:
        """Checks a sweep, and raises one error that names every system that could not run on this data.

        Runs that have started are skipped, since they no longer need the files that they started from.
        """
        sweep = plan.sweep
        _check_sweep_settings(plan, data)
        self.check_at(out, lambda: SweepFolder(out).check_is_free())
        self.check_at(out, lambda: storage.check_writable(out))
        can_read_splits = self.reads_weights if data.is_task else self.corpus(data.corpus)
        if can_read_splits:
            for split in {row.split for row in plan.rows}:
                self.check_at(data.corpus or "", functools.partial(scored_split, sweep, data, split))
        if sweep.keyphrases not in ("tfidf", "gold", "model"):
            self.model(sweep.keyphrases)
            if self.reads_weights:
                read_model(sweep.keyphrases, imports=plan.imports)
            # `finder` is the keyphrase model's (config, tokenizer).
            finder = self.check_at(sweep.keyphrases, lambda: read_settings(sweep.keyphrases, plan.imports))
            if finder and finder[0].features.target == "headline":
                raise UserError(
                    f"Sweep.keyphrases: {sweep.keyphrases} writes headlines, and finds no keyphrases."
                )
        # All hosts of a job build each engine together, so they must agree on which runs have started.
        on_first: Any = hosts.on_first if self.is_the_job else lambda action: action()
        started = on_first(lambda: self.check_at(out, lambda: SweepFolder(out).started_runs())) or []
        rows = {
            row.system: row
            for row in filter(None, (plan.keyphrase_model, *plan.rows))
            if row.run not in started
        }
        errors = []
        for system, row in rows.items():
            init_from = sweep.init_from if row.variant else None  # The keyphrase model has no variant.
            try:
                self.run(row.config, data, None, init_from, teacher_of(plan, row.config), plan.imports)
            except UserError as error:
                errors.append(f"{system}: {error}")
        if errors:
            raise UserError("\n".join(["Nothing was run.", *errors]))


def _check_sweep_settings(plan: Plan, data: Dataset) -> None:
    metric, known = plan.sweep.metric, score_names(plan.sweep.k)
    has_custom_metrics = data.is_task or any(row.config.evaluation.metrics for row in plan.rows)
    if metric and metric not in known and not (has_custom_metrics and metric.startswith("own.")):
        raise UserError(
            f"Sweep.metric: there is no score {metric!r}.{did_you_mean(metric, known)} Your own are named "
            f"'own.NAME', and the others are: {', '.join(known)}."
        )
    # The constructor validates the length limits.
    Variant(stem=True, limit_words=plan.sweep.limit_words, limit_bytes=plan.sweep.limit_bytes)
    if plan.sweep.teacher and not any(needs_teacher(row.config) for row in plan.rows):
        raise UserError("Sweep.teacher is bound, but no variant has objectives/distillation.")
    if plan.sweep.k > MAX_K:
        raise UserError(f"Sweep.k must be at most {MAX_K}.")
    if plan.keyphrase_model and plan.keyphrase_model.config.features.target == "headline":
        raise UserError("Sweep.keyphrase_model must find keyphrases, as models/slot does.")
