import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kh_jax.layers.norm import normalize


def textbook(x, scale, bias, epsilon):
    x = x if bias is None else x - x.mean(-1, keepdims=True)
    return x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * scale + (
        0 if bias is None else bias
    )


@pytest.mark.parametrize("rms", [False, True])
def test_the_norm_and_its_gradients_are_the_textbooks(rms):
    random = np.random.default_rng(0)
    x, scale, bias = (random.normal(1, 2, shape).astype("float32") for shape in ((3, 4, 16), 16, 16))

    def both(norm):
        total = jax.value_and_grad(lambda *arrays: jnp.sin(norm(*arrays, 1e-6)).sum(), (0, 1, 2))
        return jax.tree.leaves(jax.jit(total)(x, scale, None if rms else bias))

    for actual, expected in zip(both(normalize), both(textbook), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_constant_row_gives_no_nan():
    assert np.isfinite(normalize(jnp.full((1, 768), 1234.567), jnp.ones(768), jnp.zeros(768), 1e-12)).all()
