import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from kh_jax.layers.attention_kernels import Visible
from kh_jax.layers.blocks import Attention, Style
from kh_jax.layers.dropout import Noise


@pytest.mark.parametrize("t5", [False, True])
def test_reading_an_unprojected_memory_is_cheaper_and_gives_the_same_results_and_gradients(t5):
    style = Style(32, 2, 16, 8, "relu", False, t5, 1e-6, 0.0, 0.3, 0.0, "float32")
    graph, weights = nnx.split(Attention(style, nnx.Rngs(0)))
    random = np.random.default_rng(0)
    weights = jax.tree.map(lambda w: 0.3 * random.standard_normal(w.shape, np.float32), weights)
    x, memory = (random.standard_normal((2, length, 32), np.float32) for length in (3, 40))
    visible = Visible(np.arange(40) < np.array([[40], [25]]))

    def total(weights, x, memory, project):
        attention = nnx.merge(graph, weights)
        memory = attention.keys_values(memory) if project else memory
        y, mean = attention(x, memory, visible, Noise(jnp.uint32(1)), explicit=True)
        return jnp.sin(y).sum() + jnp.square(mean).sum(), (y, mean)

    both = jax.jit(jax.value_and_grad(total, (0, 1, 2), has_aux=True), static_argnums=3)
    short, plain = (both.lower(weights, x, memory, project) for project in (False, True))
    assert short.cost_analysis()["flops"] < 0.5 * plain.cost_analysis()["flops"]
    found, wanted = (jax.tree.leaves(each.compile()(weights, x, memory)) for each in (short, plain))
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4, rtol=1e-4)
