"""How likely a model finds a given headline."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kh_jax.data.features import pad_rows
from kh_jax.inference.footprint import reading_bytes
from kh_jax.inference.runner import Runner
from kh_jax.inference.shapes import FEW
from kh_jax.models.interface import Batch, Generator
from kh_jax.reading.record import Record


def _summed(model: Generator, batch: Batch) -> jax.Array:
    targets = batch["targets"]
    each = jnp.take_along_axis(model.log_probs(batch), jnp.maximum(targets, 0)[..., None], -1)[..., 0]
    return jnp.where(targets >= 0, each, 0).sum(-1)


class Likelihood:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._summed = runner, runner.jit(_summed)

    def __call__(self, records: Sequence[Record], length: int | None = None) -> list[float]:
        """The log probability of each record's headline, end token included, given its first keyphrase.
        It is cut at `length` tokens, or else as in training."""
        runner, featurizer, features = self._runner, self._runner.featurizer, self._runner.features
        sources, found = featurizer.sources(records), np.zeros(len(records))
        length = length or features.target_length

        def size() -> int:
            return reading_bytes(runner.abstract_model, features) + 8 * length * runner.vocabulary.size

        for numbers, inputs in runner.batches(sources, length, size, len(records) < FEW):
            targets = [
                featurizer.closed(featurizer.written(records[n].headline, sources[n]), length)
                for n in numbers
            ]
            batch: dict[str, Any] = {
                "inputs": inputs,
                "targets": pad_rows(targets, (len(inputs), length)),
            }
            if runner.saved.config.model.reads_keyphrase:
                phrases = featurizer.keyphrases([next(iter(records[n].keyphrases), "") for n in numbers])
                batch["keyphrases"] = pad_rows(phrases, (len(inputs), features.keyphrase_length))
            found[numbers] = self._summed(runner.split(batch))[: len(numbers)]
        return found.tolist()
