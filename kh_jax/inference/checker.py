"""The checker: a pretrained entailment (NLI) model that scores whether a passage supports a headline."""

import hashlib
from collections.abc import Sequence
from typing import Any

import filelock
import jax
import numpy as np
import tokenizers
from jax.sharding import NamedSharding, PartitionSpec

from kh_jax import storage
from kh_jax.backbones import families, hub
from kh_jax.backbones.deberta import Deberta
from kh_jax.backbones.tokenizers import read_tokenizer_json
from kh_jax.backbones.weights import pretrained_name, read_weights
from kh_jax.data.features import pad_rows
from kh_jax.devices import compiling
from kh_jax.devices.sharding import LOGICAL_AXIS_RULES
from kh_jax.errors import UserError
from kh_jax.inference.runner import local_mesh
from kh_jax.layers.platforms import execution_for
from kh_jax.models.interface import Vocabulary
from kh_jax.models.parameters import AbstractModel, Weights
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.models.transformer.deberta import DebertaClassifier
from kh_jax.models.transformer.entailment import Classifier, Entailment
from kh_jax.storage import checksums

# Pairs are padded to these lengths, each of which is compiled once. A longer pair loses the end of its
# passage.
_BUCKET_LENGTHS = (64, 128, 160, 256)
# Pairs per device. A CPU gains nothing from batching, and would spend time on the padding rows.
_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 1, 64


class Checker:
    """An entailment model, replicated on this host's devices. `location` is a folder or a name on the Hub."""

    def __init__(self, location: str, dtype: str = "auto") -> None:
        location = _local_copy(location)
        config = hub.read_json(location, "config.json") or {}
        labels, is_deberta = config.get("id2label", {}), config.get("model_type") in Deberta.model_types
        self._entailment_index = next(
            (int(n) for n, label in labels.items() if label.lower().startswith("entail")), -1
        )
        backbone = families.resolve(Backbone(location, family=Deberta() if is_deberta else None))
        if self._entailment_index < 0 or not pretrained_name(backbone, "classify/kernel"):
            raise UserError(
                "Decoding.checker must be a DeBERTa-v3, RoBERTa or XLM-R with the label 'entailment'. "
                f"{location} is not."
            )
        devices = jax.local_devices()
        mesh = local_mesh(devices)
        execution = execution_for(mesh, dtype, fused_attention=False, transposed_kernels=True)
        model = Entailment(backbone, len(labels), DebertaClassifier if is_deberta else Classifier)
        # A classifier does not use the ids of the start, end and unknown tokens, so they are given as 0.
        abstract_model = AbstractModel(model, Vocabulary(backbone.vocabulary_size, 0, 0, 0), execution)
        self._weights = jax.device_put(
            abstract_model.transposed(
                abstract_model.for_inference(dict(read_weights(backbone, abstract_model.shapes)))
            ),
            NamedSharding(mesh, PartitionSpec()),
        )
        self._batch_sharding = NamedSharding(mesh, PartitionSpec(LOGICAL_AXIS_RULES["batch"]))

        def bind(weights: Weights) -> Any:
            return abstract_model.bind(abstract_model.transposed(weights))

        # DeBERTa's projected position embeddings do not depend on the input, so they are computed once.
        self._constants = jax.jit(lambda weights: bind(weights).constants())(self._weights)
        self._classify = jax.jit(
            lambda weights, *arguments: bind(weights)(*arguments),
            compiler_options=compiling.xla_options(devices),
        )
        self._batch_size = len(devices) * (
            _CPU_BATCH_SIZE if devices[0].platform == "cpu" else _ACCELERATOR_BATCH_SIZE
        )
        self._tokenizer = tokenizers.Tokenizer.from_str(read_tokenizer_json(location))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_BUCKET_LENGTHS[-1])
        self._tokenizer.encode_special_tokens = True

    def warm_up(self) -> None:
        for length in _BUCKET_LENGTHS:
            self._probabilities([], length)

    def _probabilities(self, rows: Sequence[Sequence[int]], length: int) -> np.ndarray:
        ids = jax.device_put(pad_rows(rows, (self._batch_size, length)), self._batch_sharding)
        return np.asarray(self._classify(self._weights, ids, self._constants))[
            : len(rows), self._entailment_index
        ]

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """Returns, for each passage and headline, the probability that the passage entails the headline."""
        rows = [each.ids for each in self._tokenizer.encode_batch_fast(list(pairs))]
        probabilities = np.zeros(len(pairs))
        buckets = np.searchsorted(_BUCKET_LENGTHS, list(map(len, rows)))
        for bucket, length in enumerate(_BUCKET_LENGTHS):
            in_bucket = np.flatnonzero(buckets == bucket)
            for start in range(0, len(in_bucket), self._batch_size):
                indices = in_bucket[start : start + self._batch_size]
                probabilities[indices] = self._probabilities([rows[index] for index in indices], length)
        return probabilities


def _local_copy(location: str) -> str:
    """Returns a local location of the model. One in a bucket is first downloaded to the cache."""
    if not storage.is_remote(location):
        checksums.verify(location)
        return location
    weights = (storage.path(location) / "model.safetensors").stat()
    version = checksums.read(location), weights.length, weights.mtime  # S3's client reports no mtime.
    copy = (
        storage.cache_folder("checkers") / hashlib.sha256(f"{location} {version}".encode()).hexdigest()[:24]
    )
    with filelock.FileLock(f"{copy}.lock"):
        if not checksums.is_intact(copy):
            hub.copy_model(location, copy)
    return str(copy)
