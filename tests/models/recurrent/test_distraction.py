import jax
import numpy as np
import optax
import scipy.stats
from flax import nnx

from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Execution, Vocabulary
from kh_jax.models.recurrent.distraction import Distraction


def test_it_learns_more_than_how_common_words_are_from_a_large_vocabulary():
    """Each headline repeats one word, drawn as by Zipf's law, so all but its first can be known."""
    config = Distraction(embedding_width=100, width=64, attention_width=8)
    graph, weights = nnx.split(config.build(Vocabulary(8000, 1, 2, 0), Execution(), nnx.Rngs(0)))
    shares = 1 / np.arange(1, 301)
    words = 3 + np.random.default_rng(0).choice(300, (60, 16, 1), p=shares / shares.sum()).astype(np.int32)
    adam = optax.adam(5e-3)

    @jax.jit
    def step(weights, state, words):
        batch = {"inputs": np.full((16, 2), 5, np.int32), "targets": words.repeat(6, 1)}
        loss, gradient = jax.value_and_grad(lambda w: nnx.merge(graph, w).loss(batch, Dropout())[0] / 96)(
            weights
        )
        change, state = adam.update(gradient, state)
        return optax.apply_updates(weights, change), state, loss

    state, losses = adam.init(weights), []
    for batch in words:
        weights, state, loss = step(weights, state, batch)
        losses.append(loss)
    assert np.mean(losses[-10:]) < scipy.stats.entropy(shares)
