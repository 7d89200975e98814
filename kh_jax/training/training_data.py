"""Opens a run's token cache as training and validation batches, and checks that the data suits the run."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kh_jax import storage
from kh_jax.config.sections import Config
from kh_jax.corpus.store import Corpus
from kh_jax.data.batches import Batches, ValidationBatches
from kh_jax.data.cached_split import CachedSplit
from kh_jax.data.dataset import Dataset
from kh_jax.data.examples import OTHER_LANGUAGE_PREFIX
from kh_jax.data.loading import (
    cache_request,
    open_cache_on_all_hosts,
    with_current_revision,
)
from kh_jax.data.sampler import ORDER_VERSION, matches_unversioned_order
from kh_jax.data.token_cache import task_fingerprint
from kh_jax.data.trained_articles import read_training_hashes, union
from kh_jax.errors import UserError
from kh_jax.text.languages import language_name
from kh_jax.text.stand_ins import unencodable_message
from kh_jax.text.tokenizer import Tokenizer
from kh_jax.training import run_folder
from kh_jax.training.bound_objective import BoundObjective
from kh_jax.training.run_setup import ResolvedRun
from kh_jax.training.warm_start import LazySourceModel

log = logging.getLogger(__name__)


class TrainingData(NamedTuple):
    """The batches of a run, and what the run records about its data.

    Args:
        tasks: the cached training split of each Task. A corpus has one.
        trained_articles: hashes of the articles that this run, and the models it starts from, train on.
            Validation and evaluation leave these articles out.
        provenance: what the run trains from, for `run.json`: `ResolvedRun.provenance`, plus the number of
            examples, and the Task's fingerprint and revision. The fingerprint is a hash of the Task's data.
            The revision is None unless a Task that reads no local file has changed since it was cached. It
            is then a hash of the new data, which selects a separate token cache.
    """

    tasks: Sequence[CachedSplit]
    batches: Batches
    validation: ValidationBatches
    trained_articles: np.ndarray
    provenance: dict[str, Any]


def load_training_data(
    resolved: ResolvedRun,
    out: storage.PathLike,
    data: Dataset,
    corpus: Corpus | None,
    tokenizer: Tokenizer,
    source_models: Sequence[LazySourceModel | None],
) -> TrainingData:
    """Opens the token cache, tokenising the data first if it is not cached. `source_models` are the models of
    `--init-from` and `--teacher`."""
    # `stored` is the run that is being resumed, or None for a new run.
    config, stored = resolved.config, resolved.stored
    request = cache_request(config, tokenizer, data, BoundObjective(config).requirements.features)
    if stored:
        request = dataclasses.replace(request, revision=stored.data["task_revision"])
    else:
        request = with_current_revision(request)
    splits = open_cache_on_all_hosts(request, out)
    tasks = splits.get("train", [])
    counts = sum((Counter(task.counts) for task in tasks), Counter())
    if not stored:
        _check_language(config, counts)
    _check_writing_system(config, counts, resuming=stored is not None)

    batches = Batches(tasks, config, tokenizer)
    trained = _trained_articles(out if stored else None, source_models, tasks)
    limit = corpus.evaluation_limit("validation") if corpus else None
    validation = ValidationBatches(splits.get("validation", []), config, tokenizer, trained, limit)
    provenance = resolved.provenance | {
        "task_revision": request.revision,
        "examples": batches.examples,
        "task_fingerprint": task_fingerprint(splits),
    }
    if stored:
        run_folder.check_task_data(out, stored, provenance)
        if stored.data.get("order") != ORDER_VERSION and not matches_unversioned_order(tasks, config):
            log.warning(
                "This run was started by a version of kh_jax that ordered the examples differently. In the "
                "current epoch, some examples may be seen twice and others not at all."
            )
    return TrainingData(tasks, batches, validation, trained, provenance)


def _trained_articles(
    resumed: storage.PathLike | None, models: Sequence[LazySourceModel | None], tasks: Sequence[CachedSplit]
) -> np.ndarray:
    """Returns the hashes of the articles that this run and its source `models` train on. `resumed` is the
    folder of a run that is being resumed. The hashes are stored there, so those models are not needed."""
    if resumed and len(stored_hashes := read_training_hashes(resumed)):
        return stored_hashes
    inherited = [] if resumed else [read_training_hashes(model.location) for model in models if model]
    hashes = [*inherited, *(task.article_hashes() for task in tasks if task.rate)]
    return hashes[0] if len(hashes) == 1 else union(hashes)


def _check_language(config: Config, counts: Counter[str]) -> None:
    """Raises if most training articles are in another language than `Features.language`."""
    for name, count in counts.items():
        if name.startswith(OTHER_LANGUAGE_PREFIX) and 2 * count > counts["rows"]:
            detected = name.removeprefix(OTHER_LANGUAGE_PREFIX)
            raise UserError(
                f"Most training articles are in {language_name(detected)}, not "
                f"{language_name(config.features.language)}. Bind Features.language = {detected!r}."
            )


def _check_writing_system(config: Config, counts: Counter[str], resuming: bool) -> None:
    """Warns if some training articles are "unwritable": the tokenizer cannot encode most of their characters.
    Raises instead if that affects most articles of a new run."""
    rows, unwritable = counts["rows"], counts["unwritable_rows"]
    if unwritable and config.backbone:
        message = unencodable_message(
            config.backbone.name, f"{unwritable:,} of the {rows:,} training articles"
        )
        if 2 * unwritable > rows and not resuming:
            raise UserError(message)
        log.warning(message)
