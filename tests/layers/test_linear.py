import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kh_jax.layers.cpu import CpuExecution
from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.layers.linear import add_broadcast, einsum, fan_out

PRODUCTS = [
    ("ni,io->no", (64, 48), (48, 40)),
    ("abi,io->abo", (4, 16, 48), (48, 40)),
    ("nw,vw->nv", (64, 48), (40, 48)),
    ("ni,io->no", (3, 48), (48, 40)),
    ("bhqd,bhkd->bhqk", (2, 3, 4, 8), (2, 3, 5, 8)),
]


def gradients(product):
    return jax.jit(jax.grad(lambda a, b: jnp.square(product(a, b).astype("float32")).sum(), (0, 1)))


@pytest.mark.parametrize("kind", [Execution, CpuExecution])
@pytest.mark.parametrize(("spec", "left", "right"), PRODUCTS)
def test_bfloat16_products_and_gradients_are_near_float32s(spec, left, right, kind):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype("float32") for shape in (left, right))
    expected = gradients(lambda a, b: jnp.einsum(spec, a, b))(a, b)
    for dtype, error in (("float32", 1e-5), ("bfloat16", 1e-2)):
        actual = gradients(lambda a, b, dtype=dtype: einsum(spec, a, b, kind(dtype)))(a, b)
        for one, wanted in zip(actual, expected, strict=True):
            assert np.linalg.norm(one - wanted) < error * np.linalg.norm(wanted)


def test_products_take_bfloat16_and_only_a_weights_gradient_is_float32():
    x, weight = jnp.ones((8, 4), "bfloat16"), jnp.ones((4, 2))
    text = gradients(lambda a, b: einsum("ni,io->no", a, b, Execution("bfloat16"))).lower(x, weight).as_text()
    dots = [line.split(" : ")[-1] for line in text.splitlines() if "dot_general" in line]
    assert all(dot.split("->")[0].count("bf16") == 2 for dot in dots)
    assert sorted("f32" in dot for dot in dots) == [False, False, True]


@pytest.mark.parametrize("kind", [Execution, CpuExecution])
def test_gradients_of_weights_and_biases_are_summed_in_float32(kind):
    """bfloat16 cannot count to 1,001."""

    def total(weight, bias):
        y = einsum("ni,io->no", jnp.ones((1001, 32), "bfloat16"), weight, kind("bfloat16"))
        return add_broadcast(y, bias, kind("bfloat16")).sum()

    assert all((x == 1001).all() for x in jax.jit(jax.grad(total, (0, 1)))(jnp.ones((32, 32)), jnp.ones(32)))


def test_fanning_out_adds_the_copies_gradients():
    assert (
        jax.grad(lambda x: sum(n * copy for n, copy in enumerate(fan_out(x, 4, Execution()), 1)))(1.0) == 10
    )


def test_dropouts_gradient_has_the_same_mask():
    ones = jnp.ones((30, 30))
    dropped, pull = jax.vjp(lambda x: Dropout(jnp.uint32(7))(x, 0.25), ones)
    assert 0 < (dropped == 0).sum() < 450 and (pull(ones)[0] == dropped).all()


def test_dropout_keeps_the_mean_and_its_masks_are_independent():
    dropout, ones = Dropout(jnp.uint32(7)), jnp.ones((300, 300))
    first, second = (np.asarray(dropout.fold(label)(ones, 0.25)) for label in ("a", "b"))
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.01)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.02
    assert Dropout()(ones, 0.25) is ones


@pytest.mark.parametrize("shape", [(4, 5), (5,), (3, 4, 5)])
def test_adding_to_each_row_has_the_gradient_of_plain_addition(shape):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(each, np.float32) for each in ((3, 4, 5), shape)]
    actual, wanted = (
        jax.value_and_grad(lambda a, b, add=add: jnp.sin(add(a, b)).sum(), (0, 1))(*arrays)
        for add in (lambda a, b: add_broadcast(a, b, CpuExecution()), jnp.add)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, wanted)
