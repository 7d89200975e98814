"""Computes the log-likelihood of given headlines under a model, with teacher forcing."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kh_jax.data.features import pad_rows
from kh_jax.inference.memory_estimate import encoder_bytes
from kh_jax.inference.runner import Runner
from kh_jax.inference.shapes import MIN_BATCHED_ARTICLES
from kh_jax.models.interface import Generator, ModelInputs
from kh_jax.reading.record import Record


def _sequence_log_probs(model: Generator, batch: ModelInputs) -> jax.Array:
    targets = batch["targets"]
    per_token = jnp.take_along_axis(model.log_probs(batch), jnp.maximum(targets, 0)[..., None], -1)[..., 0]
    return jnp.where(targets >= 0, per_token, 0).sum(-1)


class Likelihood:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._sequence_log_probs = runner, runner.jit(_sequence_log_probs)

    def __call__(self, records: Sequence[Record], length: int | None = None) -> list[float]:
        """Returns the log probability of each record's headline and end token, given its first keyphrase.

        Headlines are truncated to `length` tokens, which defaults to the target length of training.
        """
        runner, featurizer, features = self._runner, self._runner.featurizer, self._runner.features
        sources, log_probs = featurizer.sources(records), np.zeros(len(records))
        length = length or features.target_length

        def bytes_per_article() -> int:
            # 8 bytes are a float32 logit and its log probability.
            return encoder_bytes(runner.abstract_model, features) + 8 * length * runner.vocabulary.size

        # A few records are run one to a device, so that no program has to be compiled for their number.
        for indices, inputs in runner.batches(
            sources, length, bytes_per_article, unbatched=len(records) < MIN_BATCHED_ARTICLES
        ):
            targets = [
                featurizer.with_end_token(featurizer.encode_target(records[n].headline, sources[n]), length)
                for n in indices
            ]
            batch: dict[str, Any] = {
                "inputs": inputs,
                "targets": pad_rows(targets, (len(inputs), length)),
            }
            if runner.saved.config.model.reads_keyphrase:
                phrases = featurizer.keyphrases([next(iter(records[n].keyphrases), "") for n in indices])
                batch["keyphrases"] = pad_rows(phrases, (len(inputs), features.keyphrase_length))
            log_probs[indices] = self._sequence_log_probs(runner.shard_batch(batch))[: len(indices)]
        return log_probs.tolist()
