"""What speed.py times: each case's settings and real batches, stored so that they travel to any machine."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from paper_sizes import HEADLINES

from kh_jax.config.bindings import from_json, to_json
from kh_jax.config.sections import Config
from kh_jax.data.features import Featurizer, pad_rows
from kh_jax.models.interface import Execution, Vocabulary
from kh_jax.models.parameters import AbstractModel
from kh_jax.text.tokenizer import Tokenizer

# Configs, source tokens, rows in a batch, and batches in a round.
_CASES = {
    "train-bert_tiny": ("models/add_fuse_key sizes/bert_tiny", 256, 32, 6),
    "train-bert_base": ("models/add_fuse_key sizes/bert_base", 512, 4, 1),
    "train-flan_t5_small": ("models/prompt sizes/flan_t5_small", 256, 8, 2),
    "train-summ_hieratt": ("models/summ_hieratt", 80, 64, 1),
    "generate-bert_base": ("models/add_fuse_key sizes/bert_base", 512, 4, 1),
    "generate-flan_t5_small": ("models/add_fuse_key sizes/flan_t5_small", 256, 6, 1),
}
NAMES = tuple(_CASES)


@dataclass(frozen=True)
class Case:
    """A batch to generate from has `inputs`, and each article's keyphrases as text (`phrases`) and ids."""

    config: Config
    tokenizer: Tokenizer
    batches: list[dict[str, Any]]

    @property
    def trains(self) -> bool:
        return "targets" in self.batches[0]

    @property
    def vocabulary(self) -> Vocabulary:
        config, tokenizer = self.config, self.tokenizer
        size = config.words.size if config.words else config.backbone.vocabulary_size  # type: ignore[union-attr]
        return Vocabulary(size, tokenizer.start, tokenizer.end, tokenizer.unknown)

    @property
    def flops_per_example(self) -> float:
        from kh_jax.training.throughput import forward_flops

        abstract_model, batch = (
            AbstractModel(self.config.model, self.vocabulary, Execution()),
            self.batches[0],
        )
        shapes = {name: ids.shape for name, ids in batch.items()}
        real = {name: int((ids >= 0).sum()) for name, ids in batch.items()}
        return (
            3 * forward_flops(abstract_model.bind(abstract_model.shapes), shapes, real) / len(batch["inputs"])
        )


def read_case(folder: Path, name: str) -> Case:
    described = json.loads((folder / f"{name}.json").read_text())
    with np.load(folder / f"{name}.npz") as stored:
        batches = [dict(zip(stored, each, strict=True)) for each in zip(*stored.values(), strict=True)]
    return Case(from_json(described["config"]), Tokenizer(described["tokenizer"]), batches)


def write_case(folder: Path, name: str, case: Case) -> None:
    described = {"config": to_json(case.config), "tokenizer": case.tokenizer.definition}
    (folder / f"{name}.json").write_text(json.dumps(described))
    arrays: dict[str, Any] = {
        key: np.stack([batch[key] for batch in case.batches]) for key in case.batches[0]
    }
    np.savez(folder / f"{name}.npz", **arrays)


def write_cases(location: str, folder: Path, names: Iterable[str], scale: int) -> None:
    from kh_jax.config.gin_files import load_config
    from kh_jax.config.resolve import resolve
    from kh_jax.corpus.store import Corpus
    from kh_jax.data.loading import new_tokenizer

    corpus = Corpus.open(location)
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        configs, source, rows, count = _CASES[name]
        bindings = [f"Features.source_length={source}", f"Training.batch_size={rows * scale}"]
        bindings += ["Features.target_length=24", "Training.length_buckets=6"]
        config = resolve(load_config(configs.split(), bindings))
        tokenizer = new_tokenizer(config, corpus)
        make = _training_batches if name.startswith("train") else _articles
        write_case(folder, name, Case(config, tokenizer, make(config, tokenizer, corpus, count)))


def _training_batches(config: Config, tokenizer: Tokenizer, corpus: Any, count: int) -> list[dict[str, Any]]:
    """The trainer's own length-grouped batches, of their most common shape."""
    from kh_jax.data.batches import Batches
    from kh_jax.data.cache_request import CacheRequest
    from kh_jax.data.token_cache import open_cache

    cache = open_cache(CacheRequest(config.features, tokenizer, corpus.location))
    batches, by_shape = Batches(cache["train"], config), dict[Any, list]()
    for batch in map(batches.batch, range(100)):
        by_shape.setdefault(tuple(ids.shape for ids in batch.values()), []).append(batch)
    return max(by_shape.values(), key=len)[:count]


def _articles(config: Config, tokenizer: Tokenizer, corpus: Any, count: int) -> list[dict[str, Any]]:
    """The first articles that fill the source length, each with its five best TF-IDF phrases."""
    from kh_jax.keyphrases.tfidf import rank_phrases

    featurizer, features, size = (
        Featurizer(config.features, tokenizer),
        config.features,
        config.training.batch_size,
    )
    records, idf = corpus.records("train")[: 10 * size * count + 100], corpus.idf()
    full = [pair for pair in zip(records, featurizer.sources(records), strict=True) if pair[1].cut]
    batches = []
    for first in range(0, size * count, size):
        phrases = [rank_phrases(record.article, idf)[:HEADLINES] for record, _ in full[first : first + size]]
        ids = [
            pad_rows(featurizer.keyphrases(own), (HEADLINES, features.keyphrase_length)) for own in phrases
        ]
        inputs = np.array([source.ids for _, source in full[first : first + size]], np.int32)
        batches.append({"inputs": inputs, "phrases": np.array(phrases), "keyphrases": np.array(ids)})
    return batches
