import jax
import numpy as np
import pytest

from kh_jax.config.gin_files import load_config
from kh_jax.config.resolve import resolve
from kh_jax.models.interface import Execution, Vocabulary
from kh_jax.models.parameters import AbstractModel


def abstract_model_of(size, tiny_bert, *bindings):
    config = resolve(
        load_config(["models/base", f"sizes/{size}"], [f"Backbone.name={tiny_bert!r}", *bindings])
    )
    return AbstractModel(config.model, Vocabulary(config.backbone.vocabulary_size, 2, 3, 1), Execution())


@pytest.mark.parametrize(
    ("size", "width", "closing_norms"), [("transformer_base_v1", 512, 0), ("transformer_big", 1024, 2)]
)
def test_the_weights_are_those_of_tensor2tensor(tiny_bert, size, width, closing_norms):
    """Attention has no biases, and a stack whose norms come last needs no closing one."""
    shapes = abstract_model_of(size, tiny_bert).shapes
    attention, feed_forward, norm = 4 * width**2, 8 * width**2 + 5 * width, 2 * width
    expected = 6 * (3 * attention + 2 * feed_forward + 5 * norm) + closing_norms * norm
    assert sum(x.size for name, x in shapes.items() if name.startswith(("encoder", "decoder"))) == expected


def test_first_weights_and_embeddings(tiny_bert):
    small = [
        "Backbone.width=64",
        "Backbone.mlp_width=256",
        "Backbone.encoder_layers=1",
        "Backbone.decoder_layers=1",
    ]
    abstract_model = abstract_model_of("transformer_base", tiny_bert, *small)
    weights = jax.jit(abstract_model.initial_weights)(jax.random.key(0))
    words = np.asarray(weights["embeddings/words"])
    assert words.std() == pytest.approx(1 / 8, rel=0.05)
    for name in (
        "encoder/blocks/0/feed_forward/expand/kernel",
        "decoder/blocks/0/feed_forward/output/kernel",
    ):
        assert np.abs(weights[name]).max() == pytest.approx((6 / 320) ** 0.5, rel=0.01)
    angles = 7 * np.exp(-np.log(1e4) * np.arange(32) / 31)
    embeddings, ids = abstract_model.bind(weights).embeddings, np.array([[5, 5]])
    expected = 8 * words[5] + np.concatenate([np.sin(angles), np.cos(angles)])
    start, later = embeddings.for_decoder(ids, np.array([0, 7]))[0]
    np.testing.assert_allclose(later, expected, atol=1e-5)
    np.testing.assert_array_equal(start, [0] * 32 + [1] * 32)
    actual = embeddings(ids, np.array([0, 7]))[0, 1]
    np.testing.assert_allclose(actual, expected + weights["embeddings/target_space"], atol=1e-5)
