import jax
import numpy as np
import pytest
from flax import nnx

from kh_jax.layers.dropout import Dropout
from kh_jax.layers.execution import Execution
from kh_jax.layers.lstm import LSTM
from kh_jax.layers.lstm_stack import run_stack


def stack(inputs, peepholes=True):
    options = {"init": nnx.initializers.normal(0.5), "execution": Execution(), "rngs": nnx.Rngs(0)}
    return [LSTM(5 if n else inputs, 5, peepholes=peepholes, **options) for n in range(3)]


@pytest.mark.parametrize(("inputs", "peepholes"), [(3, True), (7, False)])
def test_the_wavefront_gives_the_results_and_gradients_of_the_layers_in_turn(inputs, peepholes):
    random = np.random.default_rng(0)
    x, mask = random.normal(size=(9, 2, 3, inputs)).astype("float32"), random.random((9, 2, 3)) < 0.7
    states = [tuple(random.normal(size=(2, 2, 3, 5)).astype("float32")) for _ in range(3)]

    def in_turn(cells, x, mask, states, *_):
        last = []
        for cell, state in zip(cells, states, strict=True):
            x, state = cell(x, mask, state)
            last.append(state)
        return x, last

    def traced(run):
        def loss(cells, x, states):
            results = run(cells, x, mask, states, Dropout(), 0.0)
            return sum((leaf**2).sum() for leaf in jax.tree.leaves(results)), results

        arguments = stack(inputs, peepholes), x, states
        program = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True)).trace(*arguments)
        loops = sum(each.primitive.name == "scan" for each in program.jaxpr.eqns)
        return loops, jax.tree.leaves(program.lower().compile()(*arguments))

    (loops, actual), (usual_loops, expected) = traced(run_stack), traced(in_turn)
    assert (loops, usual_loops) == (2, 6)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_each_step_of_the_wavefront_has_a_dropout_mask_of_its_own():
    cells = stack(5)
    zeros = [cell.zeros((64,)) for cell in cells]

    def total(x):
        return run_stack(cells, x, None, zeros, Dropout(np.uint32(1)), 0.25)[0].sum()

    dropped = np.asarray(jax.jit(jax.grad(total))(np.ones((6, 64, 5), "float32"))) == 0
    assert dropped.mean() == pytest.approx(0.25, abs=0.04) and len({step.tobytes() for step in dropped}) == 6
