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
from kh_jax.models.transformer.generator import TransformerGenerator
from kh_jax.reading.record import Record

_MAX_ROWS = 40


def _replay(
    model: Generator, inputs: jax.Array, keyphrases: jax.Array, previous: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Decodes with `previous` [token] as the decoder's inputs.

    Returns the attention [token, source], and the ids [source] that it attends to. These are not always the
    article's: a prompt, for example, puts the keyphrase before the article.
    """
    memory = model.condition(model.encode(inputs), keyphrases)
    ids = memory.ids[model.config.fusion.main] if isinstance(model, TransformerGenerator) else inputs

    def decode_step(cache: Any, position: jax.Array) -> tuple[Any, jax.Array]:
        step = model.step(memory, cache, jnp.full((len(inputs), 1, 1), previous[position]), position)
        return step.cache, step.attention[0, 0, 0]

    _, weights = jax.lax.scan(
        decode_step, model.start(memory, 1, 1, len(previous)), jnp.arange(len(previous))
    )
    return weights.T, ids[0]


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
    # A single article needs no batch sizing, so the beam count and the memory estimate are placeholders.
    _, inputs = next(runner.batches([source], 1, lambda: 1))
    keyphrases = searcher.keyphrase_ids([[headline.keyphrase]], (len(inputs), 1))
    tokens = headline._tokens[:-1]  # Without the end token.
    previous = np.array([tokenizer.start, *tokens[:-1]], np.int32)
    weights, ids = runner.jit(_replay)(inputs, keyphrases, previous)

    def label(id_: int) -> str:
        return tokenizer.decode([id_], source.extra_words) or tokenizer.piece(id_).strip()

    columns = [label(id_) for id_ in tokens]
    if not runner.features.hierarchical:
        rows = np.sort(np.argsort(-weights[ids >= 0].max(1))[:_MAX_ROWS])
        return [label(int(ids[row])) for row in rows], columns, weights[rows]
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
