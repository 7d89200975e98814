"""An entailment model that says whether a passage entails a headline."""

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
from kh_jax.backbones.tokenizers import definition_of
from kh_jax.backbones.weights import read_weights, stored_name
from kh_jax.data.features import pad_rows
from kh_jax.devices import compiling
from kh_jax.devices.sharding import RULES
from kh_jax.errors import UserError
from kh_jax.inference.runner import local_mesh
from kh_jax.layers.platforms import execution_for
from kh_jax.models.interface import Vocabulary
from kh_jax.models.parameters import AbstractModel, Weights
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.models.transformer.deberta import DebertaClassifier
from kh_jax.models.transformer.entailment import Classifier, Entailment
from kh_jax.storage import checksums

# Each length is compiled once. A longer pair loses the end of its passage.
_LENGTHS = (64, 128, 160, 256)
# What one device takes at once. A CPU gains nothing from a batch, and would pay for its empty rows.
_CPU_PAIRS, _ACCELERATOR_PAIRS = 1, 64


class Checker:
    """`place` is a folder, or a model on the Hub. Each of this host's devices takes a share of the pairs."""

    def __init__(self, place: str, dtype: str = "auto") -> None:
        place = _local(place)
        config = hub.read_json(place, "config.json") or {}
        labels, is_deberta = config.get("id2label", {}), config.get("model_type") in Deberta.model_types
        self._label = next((int(n) for n, label in labels.items() if label.lower().startswith("entail")), -1)
        backbone = families.resolve(Backbone(place, family=Deberta() if is_deberta else None))
        if self._label < 0 or not stored_name(backbone, "classify/kernel"):
            raise UserError(
                "Decoding.checker must be a DeBERTa-v3, RoBERTa or XLM-R with the label 'entailment'. "
                f"{place} is not."
            )
        devices = jax.local_devices()
        mesh = local_mesh(devices)
        execution = execution_for(mesh, dtype, fused_attention=False, transposed_kernels=True)
        model = Entailment(backbone, len(labels), DebertaClassifier if is_deberta else Classifier)
        abstract_model = AbstractModel(model, Vocabulary(backbone.vocabulary_size, 0, 0, 0), execution)
        self._weights = jax.device_put(
            abstract_model.transposed(
                abstract_model.for_inference(dict(read_weights(backbone, abstract_model.shapes)))
            ),
            NamedSharding(mesh, PartitionSpec()),
        )
        self._by_row = NamedSharding(mesh, PartitionSpec(RULES["batch"]))

        def bind(weights: Weights) -> Any:
            return abstract_model.bind(abstract_model.transposed(weights))

        self._constants = jax.jit(lambda weights: bind(weights).constants())(self._weights)
        self._classify = jax.jit(
            lambda weights, *arguments: bind(weights)(*arguments),
            compiler_options=compiling.options(devices),
        )
        self._size = len(devices) * (_CPU_PAIRS if devices[0].platform == "cpu" else _ACCELERATOR_PAIRS)
        self._tokenizer = tokenizers.Tokenizer.from_str(definition_of(place))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_LENGTHS[-1])
        self._tokenizer.encode_special_tokens = True

    def warm_up(self) -> None:
        for length in _LENGTHS:
            self._probabilities([], length)

    def _probabilities(self, rows: Sequence[Sequence[int]], length: int) -> np.ndarray:
        ids = jax.device_put(pad_rows(rows, (self._size, length)), self._by_row)
        return np.asarray(self._classify(self._weights, ids, self._constants))[: len(rows), self._label]

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        """For each passage and headline, the probability that the first entails the second."""
        rows, found = (
            [each.ids for each in self._tokenizer.encode_batch_fast(list(pairs))],
            np.zeros(len(pairs)),
        )
        buckets = np.searchsorted(_LENGTHS, list(map(len, rows)))
        for bucket, length in enumerate(_LENGTHS):
            own = np.flatnonzero(buckets == bucket)
            for first in range(0, len(own), self._size):
                numbers = own[first : first + self._size]
                found[numbers] = self._probabilities([rows[number] for number in numbers], length)
        return found


def _local(place: str) -> str:
    if not storage.is_remote(place):
        checksums.verify(place)
        return place
    weights = (storage.path(place) / "model.safetensors").stat()
    version = checksums.read(place), weights.length, weights.mtime  # S3's client reports no time.
    copy = storage.cache_folder("checkers") / hashlib.sha256(f"{place} {version}".encode()).hexdigest()[:24]
    with filelock.FileLock(f"{copy}.lock"):
        if not checksums.is_sound(copy):
            hub.copy_model(place, copy)
    return str(copy)
