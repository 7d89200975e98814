"""Properties that every recurrent model must have."""

import functools
import math
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from kh_jax.config import bindings
from kh_jax.errors import UserError
from kh_jax.layers import lstm_stack
from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import PAD, Execution, Vocabulary
from kh_jax.models.recurrent.abs import Abs
from kh_jax.models.recurrent.coarse_to_fine import CoarseToFine
from kh_jax.models.recurrent.distraction import Distraction
from kh_jax.models.recurrent.pt_gen import PointerGenerator
from kh_jax.models.recurrent.ras_elman import RasElman
from kh_jax.models.recurrent.seass import Seass
from kh_jax.training.tracing import matrix_flops

VOCABULARY = Vocabulary(size=14, start=1, end=2, unknown=0)
SMALL = CoarseToFine(embedding_width=10, width=16, key_width=4, encoder_layers=1, decoder_layers=1)
QUICK = {
    "hierarchical": replace(SMALL, encoder_layers=2, decoder_layers=2, dropout=0.1),
    "segments": replace(SMALL, attention="segments", tie_embeddings=True, peepholes=False),
    "none": replace(SMALL, attention="none", initialize_state=True),
    "flat": replace(SMALL, attention="flat"),
    "pt_gen_coverage": PointerGenerator(embedding_width=10, width=8, coverage=True),
    "seass": Seass(embedding_width=10, width=16, dropout=0.1),
    "abs": Abs(embedding_width=6, width=8, encoder_width=10, context=2, window=3),
    "ras_elman": RasElman(width=16, positions=5),
    "distraction": Distraction(embedding_width=10, width=8, attention_width=6),
}
MODELS = QUICK | {"pt_gen": PointerGenerator(embedding_width=10, width=8)}
each_model = pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]
)
GROUPS, BEAMS = 2, 3
_ = PAD


def examples(name):
    """Three articles and an empty row. Ids from 14 up are PT-GEN's unknown words."""
    config = MODELS[name]
    a, b = (14, 15) if isinstance(config, PointerGenerator) else (12, 13)
    inputs = [[3, a, 5, b, a, 2], [6, 7, 2, _, _, _], [a, 9, 10, 2, _, _], [_] * 6]
    if isinstance(config, CoarseToFine) and config.attention != "flat":
        inputs = [
            [[3, a, 5, 2], [b, 2, _, _], [a, 4, 2, _]],
            [[6, 7, 2, _], [_] * 4, [_] * 4],
            [[a, 9, 10, 2], [2, _, _, _], [_] * 4],
            [[_] * 4] * 3,
        ]
    targets = [[b, 5, a, 2], [7, 11, 2, _], [a, 2, _, _], [_] * 4]
    return {"inputs": np.int32(inputs), "targets": np.int32(targets)}


def abstract(name, execution=Execution()):  # noqa: B008
    return jax.eval_shape(lambda: MODELS[name].build(VOCABULARY, execution, nnx.Rngs(0)))


def random_model(name, execution=Execution()):  # noqa: B008
    """Large weights and biases, so that a leak shows. NumPy draws them, as that needs no compiling."""
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: random.normal(0, 0.4, x.shape).astype(x.dtype), abstract(name, execution))


def run(function, *args):
    """Compiling is nearly all of these tests' time, so it is done without optimisation."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*args)


@functools.cache
def forward(name):
    """The forward pass on every beam's own words, compiled once for several tests."""
    batch = examples(name)
    targets = np.random.default_rng(1).integers(3, 14, (4, GROUPS * BEAMS, 4), dtype=np.int32)
    targets[:, 0] = batch["targets"]
    rows = {"inputs": batch["inputs"].repeat(GROUPS * BEAMS, 0), "targets": targets.reshape(-1, 4)}
    log_probs = np.asarray(run(lambda model: model.log_probs(rows), random_model(name)))
    log_probs = log_probs.reshape(4, GROUPS, BEAMS, 4, -1)
    return SimpleNamespace(targets=targets.reshape(4, GROUPS, BEAMS, 4), log_probs=log_probs)


def loss_and_gradient(model, batch):
    def objective(model):
        loss = model.loss(batch, Dropout())
        return loss.objective, loss

    (_, loss), gradient = run(jax.value_and_grad(objective, has_aux=True), model)
    return loss, gradient


def test_every_config_is_tested():
    assert {type(config) for config in QUICK.values()} == {
        model for model in bindings.MODELS.values() if ".recurrent." in model.__module__
    }


@each_model
def test_the_distribution_sums_to_one(name):
    np.testing.assert_allclose(np.exp(forward(name).log_probs[:3]).sum(-1), 1, atol=1e-5)


@each_model
def test_an_articles_candidates_score_as_they_do_alone(name):
    expected = forward(name)
    batch = examples(name) | {"targets": expected.targets.reshape(4, -1, 4)}
    scores = run(lambda model: model.score(batch, Dropout(), full_distribution=True), random_model(name))
    np.testing.assert_allclose(scores.log_probs[:3], expected.log_probs.reshape(4, 6, 4, -1)[:3], atol=1e-4)
    picked = np.take_along_axis(np.asarray(scores.log_probs), batch["targets"][..., None], -1)[..., 0]
    np.testing.assert_allclose(scores.target_log_probs[:3], (picked * (batch["targets"] >= 0))[:3], atol=1e-4)


@each_model
def test_cached_decoding_equals_the_forward_pass(name):
    inputs, expected = examples(name)["inputs"], forward(name)
    tokens = np.insert(np.moveaxis(expected.targets, -1, 0)[:-1], 0, VOCABULARY.start, axis=0)

    def decode(model):
        memory = model.condition(model.encode(jnp.asarray(inputs)), jnp.full((4, GROUPS, 1), PAD))

        def advance(cache, step_inputs):
            step = model.step(memory, cache, *step_inputs)
            assert all(leaf.shape[:3] == (4, GROUPS, BEAMS) for leaf in jax.tree.leaves(step.cache))
            return step.cache, (step.log_probs, step.attention)

        return jax.lax.scan(advance, model.start(memory, GROUPS, BEAMS, 4), (tokens, jnp.arange(4)))[1]

    log_probs, attention = map(np.asarray, run(decode, random_model(name)))
    np.testing.assert_allclose(np.moveaxis(log_probs, 0, -2), expected.log_probs, atol=1e-4)
    real = (inputs >= 0).reshape(*inputs.shape[:2], -1).any(-1)
    assert not np.where(real[:, None, None], 0, attention).any()
    np.testing.assert_allclose(attention[:, :3].sum(-1), 0 if name == "none" else 1, atol=1e-5)


@each_model
def test_padding_changes_no_loss_and_every_gradient_is_finite(name):
    batch, expected = examples(name), forward(name)
    real = batch["targets"] >= 0
    nll = -np.take_along_axis(expected.log_probs[:, 0, 0], batch["targets"][..., None], -1)[real].sum()
    padded = {key: np.pad(ids, (0, 2), constant_values=PAD) for key, ids in batch.items()}
    if padded["inputs"].ndim == 3:
        padded["inputs"] = np.insert(padded["inputs"], 1, PAD, axis=1)

    loss, gradient = loss_and_gradient(random_model(name), padded)
    assert loss.count == real.sum()
    assert float(loss.nll) == pytest.approx(nll, rel=1e-5)
    for path, leaf in jax.tree.leaves_with_path(gradient):
        assert np.isfinite(leaf).all() and np.any(leaf), path


@each_model
def test_flops_equal_those_of_the_traced_loss(name, monkeypatch):
    # The wavefront's idle steps are not work that the model needs.
    monkeypatch.setattr(lstm_stack, "_run_wavefront", lstm_stack._run_sequentially)
    model, batch = abstract(name), examples(name)
    traced = matrix_flops(jax.make_jaxpr(lambda model: model.loss(batch, Dropout()))(model))
    # The loss pads the vocabulary to 64, which is not work the model needs.
    traced -= (
        2 * batch["targets"].size * len(jax.eval_shape(lambda m: m.output_weights()[0], model)) * (64 - 14)
    )
    assert model.flops({key: ids.shape for key, ids in batch.items()}) == traced


@each_model
def test_word_tables_are_named_for_glove(name):
    variables = nnx.to_flat_state(nnx.state(abstract(name)))
    assert all(type(variable) is nnx.Param for _, variable in variables)
    tables = {path for path, variable in variables if len(variable.shape) == 2 and variable.shape[0] == 14}
    assert tables and tables == {path for path, _ in variables if path[-1] == "embedding"}


@pytest.mark.parametrize("name", ["hierarchical", "seass"])
def test_dropout_follows_the_seed(name):
    def losses(model):
        return jax.lax.map(lambda seed: model.loss(examples(name), Dropout(seed)).nll, jnp.uint32([1, 1, 2]))

    first, again, other = np.asarray(run(losses, random_model(name)))
    assert first == again != other


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_execution_settings_keep_the_gradient(name):
    def gradient(execution):
        _, tree = loss_and_gradient(random_model(name, execution), examples(name))
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])

    plain = gradient(Execution())
    np.testing.assert_allclose(gradient(Execution(rematerialize=True)), plain, atol=1e-4)
    assert 0 < np.linalg.norm(gradient(Execution(dtype="bfloat16")) - plain) < 0.1 * np.linalg.norm(plain)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_memorises_a_few_examples(name):
    batch, optimizer = examples(name), optax.adam(0.02)

    def train():
        def update(carry, seed):
            model, state = carry
            gradient = jax.grad(lambda model: model.loss(batch, Dropout(seed)).objective)(model)
            updates, state = optimizer.update(gradient, state)
            return (optax.apply_updates(model, updates), state), None

        model = MODELS[name].build(VOCABULARY, Execution(), nnx.Rngs(0))
        (model, _), _ = jax.lax.scan(update, (model, optimizer.init(model)), jnp.arange(300, dtype="uint32"))
        return model.log_probs(batch)

    chosen = np.take_along_axis(np.asarray(run(train)), batch["targets"][..., None], -1)
    assert np.exp(chosen[batch["targets"] >= 0]).min() > 0.9


def test_pt_gen_can_write_only_its_own_articles_unknown_words():
    beyond = np.exp(forward("pt_gen_coverage").log_probs[:3, 0, 0, :, VOCABULARY.size :])
    assert beyond.shape[-1] == examples("pt_gen_coverage")["inputs"].shape[1]
    assert (beyond > 0).sum(-1).tolist() == [[2] * 4, [0] * 4, [1] * 4]


def test_pt_gen_objective_adds_coverage_to_the_smoothed_loss():
    name, smoothing = "pt_gen_coverage", 0.1
    batch = examples(name)

    def both(model):
        return model.loss(batch, Dropout(), smoothing), model.teacher_force(batch, Dropout())[1].attention

    loss, attention = run(both, random_model(name))
    attention, expected = np.asarray(attention)[:, :, 0], 0
    for row, time in np.argwhere(batch["targets"] >= 0):
        target, log_probs = batch["targets"][row, time], forward(name).log_probs[row, 0, 0, time]
        others = [word for word in range(VOCABULARY.size) if word != target]
        wanted = {target: 1 - smoothing} | dict.fromkeys(others, smoothing / len(others))
        expected += sum(share * (math.log(share) - log_probs[word]) for word, share in wanted.items())
        expected += np.minimum(attention[time, row], attention[:time, row].sum(0)).sum()
    assert float(loss.objective) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (CoarseToFine, {"attention": "both"}, "Choose one of"),
        (CoarseToFine, {"width": 32}, "Lower key_width"),
        (CoarseToFine, {"encoder_layers": 0}, "CoarseToFine.encoder_layers is 0"),
        (Seass, {"width": 15}, "Make it even"),
        (Seass, {"dropout": 1.0}, "less than 1"),
    ],
)
def test_bad_settings_are_refused(config, settings, message):
    with pytest.raises(UserError, match=message):
        config(**settings)
