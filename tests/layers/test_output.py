import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kh_jax.layers.execution import Execution
from kh_jax.layers.output import Copy, output_log_probs, vocabulary_scores

random = np.random.default_rng(0)
SOURCE = np.array([[3, 0, 3, 7], [5, 1, -1, -1]])
TARGETS = np.array([[3, 8, 0, -1, -1], [5, -1, -1, -1, -1]])
ARRAYS = {
    "states": random.normal(size=(2, 5, 6)).astype("float32"),
    "kernel": random.normal(size=(6, 9)).astype("float32"),
    "gate": random.normal(size=(2, 5)).astype("float32"),
    "scores": random.normal(size=(2, 5, 4)).astype("float32"),
}


def copy_of(arrays):
    return Copy(arrays["gate"], jax.nn.softmax(arrays["scores"], where=SOURCE[:, None] >= 0), SOURCE)


def plain_probabilities(arrays):
    gate = jax.nn.sigmoid(arrays["gate"])[..., None]
    copied = copy_of(arrays).weights @ jax.nn.one_hot(SOURCE, 9)
    return gate * jax.nn.softmax(arrays["states"] @ arrays["kernel"]) + (1 - gate) * copied


def test_the_mixture_is_the_pointer_generators():
    actual = output_log_probs(ARRAYS["states"] @ ARRAYS["kernel"], copy_of(ARRAYS))
    np.testing.assert_allclose(np.exp(actual), plain_probabilities(ARRAYS), atol=1e-6)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_loss_and_its_gradient_equal_a_plain_kl_divergence(smoothing):
    def plain(arrays):
        wanted = jnp.where(jax.nn.one_hot(TARGETS, 9), 1 - smoothing, smoothing / 8)
        each = jax.scipy.special.xlogy(wanted, wanted) - wanted * jnp.log(plain_probabilities(arrays))
        return 0.5 * (each.sum(-1) * (TARGETS >= 0)).sum()

    def ours(arrays):
        loss = vocabulary_scores(
            arrays["states"], arrays["kernel"], None, TARGETS, smoothing, Execution(), copy=copy_of(arrays)
        )
        return 0.5 * loss.losses.sum()

    for actual, expected in zip(
        *(jax.tree.leaves(jax.jit(jax.value_and_grad(f))(ARRAYS)) for f in (ours, plain)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("gate", [-200.0, 200.0])
def test_a_saturated_gate_gives_no_nan(gate):
    def loss(arrays):
        return vocabulary_scores(
            100 * arrays["states"], arrays["kernel"], None, TARGETS, 0.1, Execution(), copy=copy_of(arrays)
        ).losses.sum()

    actual = jax.jit(jax.value_and_grad(loss))(
        ARRAYS | {"gate": np.full((2, 5), gate), "scores": 200 * ARRAYS["scores"]}
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(actual))
