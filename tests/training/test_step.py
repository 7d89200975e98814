import jax
import numpy as np
import pytest

from kh_jax.config.gin_files import load_config
from kh_jax.config.resolve import resolve
from kh_jax.config.sections import Optimizer
from kh_jax.errors import UserError
from kh_jax.models.interface import Vocabulary
from kh_jax.training.engine import make_engine
from kh_jax.training.optimizers import update_direction
from kh_jax.training.step import StepScalars


def engine_of(tiny, *bindings):
    config = resolve(load_config(["models/base"], [*tiny[1::2], "Backbone.dropout=0.0", *bindings]))
    return make_engine(config, Vocabulary(config.backbone.vocabulary_size, 2, 3, 1))


def copying_batch(random, rows, low, high):
    """The target is the first three source tokens."""
    inputs = random.integers(low, high, (rows, 6), dtype="int32")
    return {"inputs": inputs, "targets": np.concatenate([inputs[:, :3], np.full((rows, 1), 3, "int32")], 1)}


@pytest.mark.parametrize("copy", [True, False])
def test_only_copying_writes_tokens_that_were_never_a_target(tiny, copy):
    engine = engine_of(
        tiny, f"Transformer.copy={copy}", "Training.batch_size=32", "Training.label_smoothing=0.0"
    )
    random, state = np.random.default_rng(0), engine.initial_state()
    for step in range(250):
        batch = engine.layout.to_devices(copying_batch(random, 32, 4, 90))
        state, _, _ = engine.step(state, batch, StepScalars.at(0, step, 3e-3))
    unseen = copying_batch(random, 64, 90, 110)
    written = jax.jit(lambda weights: engine.abstract_model.bind(weights).log_probs(unseen))(
        state.weights
    ).argmax(-1)
    accuracy = (written == unseen["targets"])[:, :3].mean()
    assert accuracy > 0.9 if copy else accuracy < 0.1


def test_accumulation_equals_one_large_batch_and_applies_the_given_rate(tiny):
    batch = copying_batch(np.random.default_rng(0), 8, 4, 90)
    batch["targets"][:3, 1:] = -1  # So that the microbatches weigh differently.
    plain = [
        "Optimizer.name='sgd'",
        "Optimizer.beta1=0",
        "Optimizer.weight_decay=0",
        "Optimizer.clip_norm=None",
    ]
    moves = []
    for microbatches in (1, 4):
        engine = engine_of(
            tiny, *plain, f"Training.microbatches={microbatches}", "Optimizer.frozen=['embeddings/*']"
        )
        state = engine.initial_state()
        before = jax.tree.map(np.array, state.weights)
        state, metrics, _ = engine.step(state, engine.layout.to_devices(batch), StepScalars.at(0, 1, 0.25))
        assert np.array_equal(state.weights["embeddings/words"], before["embeddings/words"])
        moves.append(np.concatenate([(state.weights[name] - before[name]).ravel() for name in before]))
        assert np.linalg.norm(moves[-1]) == pytest.approx(0.25 * float(metrics.gradient_norm), rel=1e-3)
    np.testing.assert_allclose(*moves, atol=1e-5)


def test_a_frozen_pattern_that_matches_nothing_is_refused(tiny):
    with pytest.raises(UserError, match="no weight matches 'encodr"):
        engine_of(tiny, "Optimizer.frozen=['encodr/*']")


@pytest.mark.parametrize(
    ("name", "first_update"), [("adamw", 1.0), ("bert_adam", 0.1 / 0.001**0.5), ("adagrad", 1.0)]
)
def test_first_updates_and_decay_that_spares_vectors(name, first_update):
    rule = update_direction(Optimizer(name=name, weight_decay=0.5))
    weights = {"matrix": np.ones((2, 2), "float32"), "bias": np.ones(2, "float32")}
    updates, _ = rule.update(weights, rule.init(weights), weights)
    np.testing.assert_allclose(updates["bias"], first_update, rtol=1e-4)
    np.testing.assert_allclose(updates["matrix"], first_update + 0.5, rtol=1e-4)


def test_pretrained_weights_get_their_own_rate(tiny):
    plain = ["Optimizer.name='sgd'", "Optimizer.weight_decay=0", "Schedule.pretrained_scale=0.0"]
    with pytest.raises(UserError, match="no weight that is trained is pretrained"):
        engine_of(tiny, *plain)
    engine = engine_of(tiny, *plain, "Backbone.pretrained=True")
    state, batch = engine.initial_state(), copying_batch(np.random.default_rng(0), 8, 4, 90)
    before = jax.tree.map(np.array, state.weights)
    state, _, _ = engine.step(state, engine.layout.to_devices(batch), StepScalars.at(0, 1, 0.25))
    moved = {name.split("/")[0] for name in before if not np.array_equal(state.weights[name], before[name])}
    assert moved == {"decoder", "gate_weights", "gate_bias"}
