"""The search's shortcuts change no headline."""

import functools

import jax
import numpy as np
import pytest

from kh_jax.decoding.beam_search import Request
from kh_jax.decoding.constraints import Rules, pack_phrases
from kh_jax.decoding.settings import Decoding
from kh_jax.inference import shapes
from kh_jax.inference.searcher import search_articles
from kh_jax.layers import cpu
from kh_jax.layers.execution import Execution
from tests.decoding.test_beam_search import TABLE
from tests.models.transformer.test_generator import VOCABULARY, abstract_model_of, random_weights


@pytest.mark.parametrize("variant", ["prompt", "add_fuse_key"])
def test_leaving_finished_rows_and_transposing_kernels_change_nothing(variant, monkeypatch):
    random, batch_shape = np.random.default_rng(0), (6, 2)
    inputs, keyphrases = random.integers(4, 24, (6, 9)), random.integers(4, 24, (*batch_shape, 3))
    table = TABLE._replace(content_word=np.full_like(TABLE.content_word, -1))
    banned = np.tile(table.banned, (6, 1))
    # Half of the rows are finished from the start, and lie between the others.
    active = np.array([[0, 0], [1, 1], [0, 0], [1, 0], [0, 0], [1, 1]], bool)
    request = Request(
        pack_phrases([], batch_shape, 8, table), active, banned, np.zeros(batch_shape, "uint32"), banned
    )

    def search(execution, min_rows, request):
        monkeypatch.setattr(shapes, "MIN_BATCHED_ARTICLES", min_rows)
        abstract_model = abstract_model_of(variant, "t5", execution)
        run = functools.partial(search_articles, vocabulary=VOCABULARY, shape=shapes.Shape(2, 3, 8))
        arguments = inputs, keyphrases, request, table, Rules.of(Decoding(max_tokens=8), 3, 1)
        weights = abstract_model.transposed(random_weights(abstract_model))
        program = jax.jit(
            lambda weights, *rest: run(lambda: abstract_model.bind(abstract_model.transposed(weights)), *rest)
        ).trace(weights, *arguments)
        assert str(program.jaxpr).count("while[") == (2 if min_rows <= 6 else 1)
        return functools.partial(program.lower().compile(), weights, inputs, keyphrases), arguments[3:]

    plain, rest = search(Execution(), 99, request)
    monkeypatch.setattr(cpu, "_MIN_MEMORY_BOUND_SIZE", 0)
    monkeypatch.setattr(cpu, "_MAX_MEMORY_BOUND_ROWS", 18)
    quick, _ = search(cpu.CpuExecution(transposed_kernels=True), 6, request)
    for asked in (request, request._replace(active=np.ones(batch_shape, bool))):
        wanted, found = plain(asked, *rest), quick(asked, *rest)
        assert (np.asarray(wanted.scores)[asked.active][:, 0] > -100).all()
        np.testing.assert_array_equal(found.tokens[asked.active, 0], wanted.tokens[asked.active, 0])
        np.testing.assert_allclose(found.scores[asked.active, 0], wanted.scores[asked.active, 0], atol=1e-4)
