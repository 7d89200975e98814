import functools

import jax
import numpy as np
import pytest

from kh_jax.layers import cpu
from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Execution, Vocabulary
from kh_jax.models.parameters import AbstractModel
from kh_jax.models.recurrent import coarse_to_fine


@pytest.mark.parametrize("attention", ["hierarchical", "flat"])
def test_reading_sorted_rows_changes_neither_loss_nor_gradients(attention, monkeypatch):
    monkeypatch.setattr(cpu, "_MIN_UNITS_TO_SKIP_PADDING", 0)
    config = coarse_to_fine.CoarseToFine(attention, 4, 6, 2, encoder_layers=2, decoder_layers=1)
    random = np.random.default_rng(0)
    inputs = np.where(np.arange(6) < random.integers(0, 7, (4, 3, 1)), random.integers(0, 9, (4, 3, 6)), -1)
    inputs[0, 2], inputs[3] = inputs[0, 0], -1
    batch = {
        "inputs": inputs[:, 0] if attention == "flat" else inputs,
        "targets": random.integers(0, 9, (4, 3)),
    }

    def gradient(sorted_):
        abstract_model = AbstractModel(
            config, Vocabulary(9, 1, 2, 0), cpu.CpuExecution() if sorted_ else Execution()
        )
        drawn = np.random.default_rng(1)
        weights = {
            name: drawn.normal(0, 0.5, x.shape).astype("float32") for name, x in abstract_model.shapes.items()
        }
        traced = jax.jit(
            jax.value_and_grad(lambda w: abstract_model.bind(w).loss(batch, Dropout()).objective)
        ).trace(weights)
        assert ("cond[" in str(traced.jaxpr)) == sorted_
        return traced.lower().compile()(weights)

    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), gradient(True), gradient(False))
