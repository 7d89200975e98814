import jax
import numpy as np
import pytest
from flax import nnx

from kh_jax.layers.execution import Execution
from kh_jax.layers.gru import GRU
from kh_jax.layers.lstm import LSTM
from kh_jax.layers.recurrence import Bidirectional


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def projections(layer, x, h, gates):
    from_x = x @ layer.input.kernel[...] + layer.input.bias[...]
    return np.split(from_x, gates), np.split(h @ layer.recurrent.kernel[...], gates)


def plain_lstm(layer, sequence):
    h = c = np.zeros(layer.width)
    p_i, p_f, p_o = layer.peepholes[...]
    for x in sequence:
        i, f, g, o = np.add(*projections(layer, x, h, 4))
        c = sigmoid(f + p_f * c) * c + sigmoid(i + p_i * c) * np.tanh(g)
        h = sigmoid(o + p_o * c) * np.tanh(c)
        yield h


def plain_gru(layer, sequence):
    h = np.zeros(layer.width)
    for x in sequence:
        (x_r, x_z, x_n), (h_r, h_z, h_n) = projections(layer, x, h, 3)
        z = sigmoid(x_z + h_z)
        h = z * h + (1 - z) * np.tanh(x_n + sigmoid(x_r + h_r) * h_n)
        yield h


@pytest.mark.parametrize(
    ("cell", "options", "plain"), [(LSTM, {"peepholes": True}, plain_lstm), (GRU, {}, plain_gru)]
)
def test_both_directions_follow_the_equations_and_skip_padding(cell, options, plain):
    def build():
        return cell(3, 4, init=nnx.initializers.zeros, execution=Execution(), rngs=nnx.Rngs(0), **options)

    random = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: Bidirectional(build(), build()))
    layer = jax.tree.map(lambda x: random.normal(size=x.shape).astype(x.dtype), shapes)
    x = random.normal(size=(2, 5, 3)).astype(np.float32)
    mask = np.array([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0]], bool)

    outputs, forward_state, backward_state = jax.device_get(jax.jit(lambda layer: layer(x, mask))(layer))
    for row, is_token in enumerate(mask):
        forward = list(plain(layer.forward, x[row, is_token]))
        backward = list(plain(layer.backward, x[row, is_token][::-1]))[::-1]
        np.testing.assert_allclose(outputs[row, is_token], np.hstack([forward, backward]), atol=1e-5)
        np.testing.assert_allclose(forward_state[0][row], forward[-1], atol=1e-5)
        np.testing.assert_allclose(backward_state[0][row], backward[0], atol=1e-5)


@pytest.mark.parametrize("rematerialize", [False, True])
@pytest.mark.parametrize("cell", [LSTM, GRU])
def test_a_weights_gradient_is_one_product_after_the_loop_and_equals_that_of_each_step(cell, rematerialize):
    init = nnx.initializers.normal(0.5)
    layer = cell(3, 5, init=init, execution=Execution(rematerialize=rematerialize), rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(11, 2, 3)).astype(np.float32)

    def step_by_step(layer):
        state, total = layer.zeros((2,)), 0
        for projected in layer.input(x):
            state = layer.advance(projected, layer.recurrent(state[0]), state)
            total += state[0].sum()
        return total

    looped = jax.jit(jax.grad(lambda layer: layer(x, np.ones((11, 2), bool))[0].sum()))
    actual, expected = (jax.tree.leaves(each(layer)) for each in (looped, jax.jit(jax.grad(step_by_step))))
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)
    loops = [each for each in looped.trace(layer).jaxpr.eqns if each.primitive.name == "scan"]
    results = {result.aval.shape for loop in loops for result in loop.outvars}
    assert len(loops) == 2 and layer.recurrent.kernel.shape not in results
