"""Resolves a run's config, chooses its tokenizer and checks its teacher, before anything is written."""

import dataclasses
from typing import Any, NamedTuple

from kh_jax import storage
from kh_jax.config.resolve import resolve, with_language
from kh_jax.config.sections import Config
from kh_jax.corpus.store import Corpus
from kh_jax.data.dataset import CORPUS_TASK
from kh_jax.data.loading import (
    check_columns,
    check_corpus,
    new_tokenizer,
)
from kh_jax.data.sampler import ORDER_VERSION
from kh_jax.text.languages import ENGLISH
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.training import run_folder
from kh_jax.training.bound_objective import BoundObjective
from kh_jax.training.teacher import check_frozen_models, check_teacher_compatible, check_tokenizer
from kh_jax.training.warm_start import (
    LazySourceModel,
    describe_vocabulary,
    warm_start_tokenizer,
)


class ResolvedRun(NamedTuple):
    """What is known about a run before its data is read.

    Args:
        config: the config with its backbone's sizes and the corpus's language filled in.
        stored: the run that is being resumed, or None for a new one.
        provenance: the corpus, Task and models that the run trains from. It becomes "data" in `run.json`.
            Its key "order" is the version of the code that decides which examples each batch holds.
    """

    config: Config
    stored: run_folder.Run | None
    provenance: dict[str, Any]


def resolve_run(
    config: Config,
    out: storage.PathLike,
    resuming: bool,
    corpus: Corpus | None,
    task: str,
    init_from: str | None,
    teacher: str | None,
) -> ResolvedRun:
    """Resolves the config, and raises a UserError if it does not agree with the data or with the run stored
    in `out`. It writes nothing, so the preflight checks call it too."""
    stored = run_folder.read_to_resume(out, config) if resuming else None
    config = resolve_for_corpus(config, corpus, task, stored.config if stored else None)
    provenance = {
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
            config = with_steps(config, stored.config.training.steps)
        run_folder.check_resume(out, stored, config, provenance)
    else:
        check_frozen_models(config, init_from, teacher)
    return ResolvedRun(config, stored, provenance)


def resolve_for_corpus(
    config: Config, corpus: Corpus | None, task: str, stored_config: Config | None = None
) -> Config:
    """Returns the config with its backbone's sizes and the corpus's language filled in, and raises if the
    corpus does not suit it. `stored_config` is that of the run that is being resumed, if any."""
    # English is the default of `Features.language`, so only another value overrides the corpus's language.
    language = config.features.language
    config = with_language(
        resolve(config, stored_config), corpus.language if corpus and language == ENGLISH else language
    )
    check_corpus(config, corpus)
    if corpus and task == CORPUS_TASK:
        check_columns(BoundObjective(config).requirements.features, corpus)
    return config


def choose_tokenizer(
    config: Config, corpus: Corpus | None, warm_start: LazySourceModel | None, teacher: LazySourceModel | None
) -> Tokenizer:
    """Returns the tokenizer of a new run: that of the model it starts from, or else a new one as the config
    describes. A student whose word vocabulary would be built from the corpus takes its teacher's instead, if
    their settings agree.
    """
    teacher_model = teacher.read() if teacher else None
    if warm_start:
        tokenizer = warm_start_tokenizer(warm_start, config)
    elif (
        teacher_model
        and config.words
        and describe_vocabulary(config) == describe_vocabulary(teacher_model.config)
    ):
        tokenizer = teacher_model.tokenizer
    else:
        tokenizer = new_tokenizer(config, corpus)
    if teacher and teacher_model:
        check_tokenizer(teacher.name, teacher_model.config, teacher_model.tokenizer, config, tokenizer)
        check_teacher_compatible(teacher.name, teacher_model.config, config)
    return tokenizer


def with_steps(config: Config, steps: int | None) -> Config:
    return dataclasses.replace(config, training=dataclasses.replace(config.training, steps=steps))
