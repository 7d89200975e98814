"""Sets up a run's data: checks the corpus, makes the tokenizer, and opens the token cache on all hosts."""

import dataclasses
import logging
import os
import tempfile

import jax

from kh_jax import storage
from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.resolve import special_tokens
from kh_jax.config.sections import Config
from kh_jax.corpus.store import Corpus
from kh_jax.data.batch import ExtraFeatures
from kh_jax.data.cache_request import CacheRequest
from kh_jax.data.dataset import CORPUS_TASK, Dataset
from kh_jax.data.token_cache import Splits, is_cached, open_cache
from kh_jax.devices import hosts, task_process
from kh_jax.errors import UserError, did_you_mean
from kh_jax.reading.record import REJECTED, WEIGHT
from kh_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def check_corpus(config: Config, corpus: Corpus | None) -> None:
    """Raises an error if the corpus has no training split, and logs any way in which it suits the model
    poorly. Extracts are the articles' extractive summaries, which some models read."""
    if corpus is None:
        return
    corpus.records("train")
    features = config.features
    if features.needs_extracts and not corpus.has_extracts:
        log.info(
            "The corpus has no extracts, so they are made now. `prepare --extracts` does it on all cores."
        )
    if (features.needs_extracts or features.hierarchical) and corpus.one_sentence_share > 0.5:
        log.warning(
            "This model reads whole documents, and %.0f%% of the articles are one sentence. It needs full "
            "articles to do better than a first-sentence model.",
            100 * corpus.one_sentence_share,
        )


def check_columns(extra: ExtraFeatures, corpus: Corpus) -> None:
    """Checks that the corpus has the features that the objective asks for."""
    for name in sorted({*extra.tokens, *extra.floats} - set(corpus.columns)):
        flag = f"--{name}-column NAME" if name in (WEIGHT, REJECTED) else f"--keep {name}"
        raise UserError(
            f"The objective reads the feature {name!r}, which the corpus {corpus.location} does not have. "
            f"Prepare it with `{flag}`.{did_you_mean(name, corpus.columns)}"
        )


def new_tokenizer(config: Config, corpus: Corpus | None) -> Tokenizer:
    """Returns the backbone's tokenizer, or builds a word vocabulary from the corpus if there is no
    backbone."""
    if config.words is None:
        return read_tokenizer(config.backbone.name, special_tokens(config))  # type: ignore[union-attr]
    if corpus is None:
        raise UserError("This model builds its vocabulary from a corpus. Give one with --data.")
    from kh_jax.text.word_vocabulary import build_word_tokenizer

    words = config.words
    texts = (text for record in corpus.records("train") for text in (record.article, record.headline))
    return Tokenizer(
        hosts.on_first(lambda: build_word_tokenizer(texts, words.size, words.mask_digits).to_str())
    )


def with_current_revision(request: CacheRequest) -> CacheRequest:
    """Returns the request that a new run should use, with a `revision` if the cached Task is out of date.

    A Task that reads through a function or from a bucket has no local file that would show a change. If such
    a Task is already cached, it is read again, and its fingerprints are compared with the cache's. If they
    differ, the new fingerprints become the `revision`, which is part of the cache's key.
    """

    def revision() -> str | None:
        if not is_cached(request):
            return None
        splits = open_cache(request)
        untracked = [(task, split) for split in splits for task in splits[split] if not task.tracks_changes]
        if not untracked:
            return None
        task_splits = [(task.name, split) for task, split in untracked]
        current = task_process.call(
            "write_cache.fingerprints", request.task, request.corpus, request, task_splits
        )
        return (
            None
            if current == [task.fingerprint for task, _ in untracked]
            else "-".join(fingerprint[:16] for fingerprint in current)
        )

    return (
        request
        if request.task == CORPUS_TASK
        else dataclasses.replace(request, revision=hosts.on_first(revision))
    )


def open_cache_on_all_hosts(request: CacheRequest, out: storage.PathLike) -> Splits:
    """Opens the token cache of the run in the folder `out`. Every host must call this."""
    return open_cache(
        request, storage.path(out) / "tokens" if run_keeps_cache_copy(out) else None, all_hosts=True
    )


def run_keeps_cache_copy(out: storage.PathLike) -> bool:
    """Returns whether the run in the folder `out` keeps a copy of its caches there.

    It does if its hosts have separate disks. It always does in an object store, since the run may be resumed
    on new machines.
    """
    return storage.is_remote(out) or not hosts_share_cache()


def hosts_share_cache() -> bool:
    """Returns whether all hosts can see a file that the first host creates in its cache folder."""
    if jax.process_count() == 1:
        return True
    with tempfile.NamedTemporaryFile(dir=storage.cache_folder("tokens")) as probe:
        name = hosts.gather(os.path.basename(probe.name))[0]
        return all(hosts.gather((storage.cache_folder("tokens") / name).exists()))


def cache_request(config: Config, tokenizer: Tokenizer, data: Dataset, extra: ExtraFeatures) -> CacheRequest:
    """Returns the request for a run's token cache. `extra` are the features that the objective needs."""
    corpus = data.corpus and str(storage.path(data.corpus))
    return CacheRequest(
        config.features, tokenizer, corpus, data.task, data.task_module, extra, config.denoising
    )
