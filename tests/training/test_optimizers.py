import jax
import numpy as np
import optax
import pytest

from kh_jax.config.gin_files import load_config
from kh_jax.training.optimizers import Optimizer, warn_of_unused_settings

RANDOM = np.random.default_rng(0)
WEIGHTS, *GRADIENTS = ({"w": RANDOM.normal(size=(130, 140)).astype("float32")} for _ in range(4))


@pytest.mark.parametrize(
    ("bindings", "reference"),
    [
        (["Optimizer.name='adafactor'", "Optimizer.weight_decay=0"], optax.adafactor(0.1)),
        (["Optimizer.beta2=0.9"], optax.adamw(0.1, b2=0.9, weight_decay=0.01)),
        (
            ["import optax", "Optimizer.factory=@optax.adafactor", "optax.adafactor.momentum=0.5"],
            optax.adafactor(0.1, momentum=0.5),
        ),
    ],
)
def test_steps_equal_optaxs(bindings, reference):
    optimizer = Optimizer(load_config(["models/base"], bindings).optimizer, {"w": 1.0})
    ours, state, theirs, their_state = WEIGHTS, optimizer.init(WEIGHTS), WEIGHTS, reference.init(WEIGHTS)
    for gradients in GRADIENTS:
        ours, state = jax.jit(optimizer.apply)(gradients, state, ours, 0.1)
        updates, their_state = jax.jit(reference.update)(gradients, their_state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    np.testing.assert_allclose(ours["w"], theirs["w"], atol=1e-5)


@pytest.mark.parametrize("name", ["adamw", "bert_adam", "adafactor", "adagrad", "adadelta", "rmsprop", "sgd"])
def test_a_setting_either_changes_the_steps_or_draws_a_warning(name, caplog):
    def stepped(*bindings):
        config = load_config(["models/base"], [f"Optimizer.name={name!r}", *bindings])
        warn_of_unused_settings(config)
        optimizer, weights = Optimizer(config.optimizer, {"w": 1.0}), WEIGHTS
        state = optimizer.init(weights)
        for gradients in GRADIENTS[:2]:
            weights, state = optimizer.apply(gradients, state, weights, 0.1)
        return weights["w"]

    usual = stepped()
    for binding in ("beta1=0.5", "beta2=0.5", "epsilon=0.5", "initial_accumulator=0.5", "centered=True"):
        caplog.clear()
        same = np.array_equal(usual, stepped(f"Optimizer.{binding}"))
        assert same == (f"Optimizer.{binding.partition('=')[0]}: no effect" in caplog.text), binding
