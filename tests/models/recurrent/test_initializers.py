import numpy as np
import pytest
from flax import nnx

from kh_jax.errors import UserError
from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Execution, Vocabulary
from kh_jax.models.recurrent.abs import Abs
from kh_jax.models.recurrent.ras_elman import RasElman
from kh_jax.models.recurrent.seass import Seass


@pytest.mark.parametrize("kind", [Abs, RasElman])
def test_a_copying_start_already_prefers_the_articles_words(kind):
    words = np.arange(3, 35, dtype=np.int32)[:, None]
    batch = {"inputs": words.repeat(5, 1), "targets": words}

    def loss(initializer):
        model = kind(initializer=initializer).build(Vocabulary(200, 1, 2, 0), Execution(), nnx.Rngs(0))
        return model.loss(batch, Dropout())[0] / len(words)

    assert loss("copying") < 0.5 * np.log(200) < loss("wide")


def test_a_model_whose_context_holds_no_word_vectors_cannot_start_so():
    with pytest.raises(UserError, match="cannot start as"):
        Seass(initializer="copying")


def test_scaling_spreads_ras_elmans_attention():
    inputs = np.arange(3, 43, dtype=np.int32).reshape(2, 20)

    def peak(scale):
        config = RasElman(initializer="wide", scale_attention=scale)
        model = config.build(Vocabulary(200, 1, 2, 0), Execution(), nnx.Rngs(0))
        memory = model.run_encoder(inputs, Dropout())
        state = np.full((2, 1, config.width), 0.5, np.float32)
        return model.decode(memory, state, np.ones((1, 2, 1), np.int32), Dropout()).attention.max(-1).mean()

    assert peak(True) < 0.1 and peak(False) > 0.3
