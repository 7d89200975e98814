"""`kh-jax cache`: tokenises a corpus into the token cache, ahead of training."""

import argparse
import logging

from kh_jax import storage
from kh_jax.cli.common_flags import add_config_arguments, add_data_arguments, read_config, read_data
from kh_jax.errors import UserError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    add_data_arguments(parser)
    parser.epilog = (
        "Give the configs that you will train with. The cache is written to $KH_JAX_CACHE. To tokenise on "
        "one machine and train on others, set that to a folder in a bucket, both here and for the training "
        "job."
    )


def run(args: argparse.Namespace) -> None:
    data, config = read_data(args), read_config(args)
    args.resumable = True  # On SIGTERM, `main` then exits with the status that makes a launcher retry.

    from kh_jax.corpus.store import Corpus
    from kh_jax.data import loading
    from kh_jax.data.token_cache import open_cache
    from kh_jax.devices import hosts, process
    from kh_jax.training.bound_objective import BoundObjective
    from kh_jax.training.run_setup import resolve_for_corpus

    process.start()
    with hosts.exit_on_failure():
        if not (storage.remote_cache("tokens") or loading.hosts_share_cache()):
            raise UserError("These hosts have separate disks. Set KH_JAX_CACHE to a folder in a bucket.")
        corpus = Corpus.open(data.corpus) if data.corpus else None
        config = resolve_for_corpus(config, corpus, data.task)
        extra_features = BoundObjective(config).requirements.features
        # The request holds all that determines the cache's contents. Its key names the cache's folder.
        request = loading.cache_request(config, loading.new_tokenizer(config, corpus), data, extra_features)
        # If a Task's data has changed since it was cached, a new revision gives the request a new key.
        request = loading.with_current_revision(request)
        splits = open_cache(request, all_hosts=True)
    folder = storage.remote_cache("tokens") or storage.cache_folder("tokens")
    sizes = " and ".join(f"{sum(map(len, tasks)):,} {split}" for split, tasks in splits.items())
    log.info("%s holds %s examples.", folder / request.key(), sizes)
