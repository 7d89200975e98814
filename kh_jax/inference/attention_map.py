"""Computes a model's attention over the source for each headline token (Tan et al., 2017, Figure 3)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kh_jax.extractive.methods import METHODS
from kh_jax.inference.candidates import Headline
from kh_jax.inference.pipeline import Pipeline
from kh_jax.models.interface import Generator
from kh_jax.reading.record import Record

_MAX_ROWS = 40


def _replay(model: Generator, inputs: jax.Array, keyphrases: jax.Array, previous: jax.Array) -> jax.Array:
    """Decodes with `previous` [token] as the decoder's inputs, and returns the attention [token, source]."""
    memory = model.condition(model.encode(inputs), keyphrases)

    def decode_step(cache: Any, position: jax.Array) -> tuple[Any, jax.Array]:
        step = model.step(memory, cache, jnp.full((len(inputs), 1, 1), previous[position]), position)
        return step.cache, step.attention[0, 0, 0]

    return jax.lax.scan(decode_step, model.start(memory, 1, 1, len(previous)), jnp.arange(len(previous)))[1]


def attention(
    pipeline: Pipeline, record: Record, headline: Headline
) -> tuple[list[str], list[str], np.ndarray]:
    """Returns the row labels, the headline's tokens, and the attention weights [row, token].

    For a hierarchical model the rows are the source's sentences or extractive summaries, with identical ones
    merged. For a flat model they are the source tokens that get the most attention.
    """
    searcher, tokenizer = pipeline.searcher, pipeline.saved.tokenizer
    runner = searcher.runner
    (source,) = runner.featurizer.sources(
        [dataclasses.replace(record, keyphrases=(headline.keyphrase or "",))]
    )
    _, inputs = next(runner.batches([source], 1, lambda: 1))
    keyphrases = searcher.keyphrase_ids([[headline.keyphrase]], (len(inputs), 1))
    tokens = headline._tokens[:-1]
    weights = runner.jit(_replay)(inputs, keyphrases, np.array([tokenizer.start, *tokens[:-1]], np.int32)).T

    def label(id_: int) -> str:
        return tokenizer.decode([id_], source.extra_words) or tokenizer.piece(id_).strip()

    columns = [label(id_) for id_ in tokens]
    if not runner.features.hierarchical:
        rows = np.sort(np.argsort(-weights[: len(source.ids)].max(1))[:_MAX_ROWS])
        return [label(source.ids[row]) for row in rows], columns, weights[rows]
    names = (
        METHODS if runner.features.needs_extracts else [f"sentence {n + 1}" for n in range(len(source.texts))]
    )
    indices_by_text = {
        text: [n for n, other in enumerate(source.texts) if other == text] for text in source.texts
    }
    labels = [
        f"{', '.join(names[n] for n in indices)}\n{text[:45]}..." for text, indices in indices_by_text.items()
    ]
    return labels, columns, np.stack([weights[indices].sum(0) for indices in indices_by_text.values()])
