import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kh_jax.layers.dropout import Noise
from kh_jax.layers.linear import add_to_each, contract, tracing_for


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize(
    ("spec", "left", "right"),
    [("ni,io->no", (64, 48), (48, 40)), ("nw,vw->nv", (64, 48), (40, 48)), ("ni,io->no", (3, 48), (48, 40))],
)
def test_bfloat16_products_and_gradients_are_near_float32s(spec, left, right, platform):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype("float32") for shape in (left, right))

    def gradients(product):
        return jax.jit(jax.grad(lambda a, b: jnp.square(product(a, b)).sum(), (0, 1)))

    if platform == "tpu":  # Its form is checked without being run.
        with tracing_for(platform):
            text = gradients(lambda a, b: contract(spec, a, b, "bfloat16")).lower(a, b).as_text()
        dots = [line for line in text.splitlines() if "dot_general" in line]
        assert (
            len(dots) == 3 and all(line.count("xbf16>") == 2 for line in dots) and "custom_call" not in text
        )
        return
    expected = gradients(lambda a, b: jnp.einsum(spec, a, b))(a, b)
    for found, wanted in zip(
        gradients(lambda a, b: contract(spec, a, b, "bfloat16"))(a, b), expected, strict=True
    ):
        assert found.dtype == "float32"
        assert np.linalg.norm(found - wanted) < 0.01 * np.linalg.norm(wanted)


def test_dropout_keeps_the_mean_and_its_masks_are_independent():
    noise, ones = Noise(jnp.uint32(7)), jnp.ones((300, 300))
    first, second = (np.asarray(noise.fold(label).dropout(ones, 0.25)) for label in ("a", "b"))
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.01)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02
    assert Noise().dropout(ones, 0.25) is ones


@pytest.mark.parametrize("shape", [(4, 5), (1, 5), (3, 4, 5)])
def test_adding_to_each_row_has_the_gradient_of_plain_addition(shape):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(each, np.float32) for each in ((3, 4, 5), shape)]
    found, wanted = (
        jax.value_and_grad(lambda a, b, add=add: jnp.sin(add(a, b)).sum(), (0, 1))(*arrays)
        for add in (add_to_each, jnp.add)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, wanted)
