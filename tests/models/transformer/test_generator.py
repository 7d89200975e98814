import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kh_jax.backbones.families import FAMILIES
from kh_jax.config.gin_files import load_config
from kh_jax.decoding.beam_search import reorder_cache
from kh_jax.errors import UserError
from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Execution, Vocabulary
from kh_jax.models.parameters import AbstractModel
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.models.transformer.fusion import Fusion
from tests import toy

VARIANTS = ["base", "key", "filter", "add_fuse", "stack_fuse", "parallel_fuse"]
VARIANTS += ["add_fuse_key", "stack_fuse_key", "parallel_fuse_key", "prompt"]
VOCABULARY = Vocabulary(size=24, start=1, end=2, unknown=3)
SHAPES = {
    "vocabulary_size": 24,
    "width": 8,
    "heads": 2,
    "head_width": 4,
    "mlp_width": 16,
    "norm_epsilon": 1e-6,
}
SHAPES |= {"encoder_layers": 1, "decoder_layers": 2, "dropout": 0.1, "attention_dropout": 0.1}
BACKBONES = {
    "bert": Backbone(
        family=FAMILIES["bert"], activation="gelu", positions=32, token_types=2, tied_output=True, **SHAPES
    ),
    "bart": Backbone(family=FAMILIES["bart"], activation="gelu", positions=32, tied_output=True, **SHAPES),
    "t5": Backbone(
        family=FAMILIES["t5"],
        activation="gated-gelu_new",
        relative_buckets=8,
        relative_distance=16,
        tied_output=False,
        **SHAPES,
    ),
    "tensor2tensor": Backbone(
        family=FAMILIES["tensor2tensor"], activation="relu", tied_output=True, norm_after=True, **SHAPES
    ),
}
INPUTS = np.array([[5, 0, 7, 5, 9, 2], [11, 12, 2, -1, -1, -1]])
# [batch, group, phrase] and [batch, group, beam, target]
KEYPHRASES = np.array([[[7, 5, -1], [9, 0, 4]], [[12, 4, -1], [11, 13, -1]]])
TARGETS = np.random.default_rng(0).integers(0, 24, (2, 2, 3, 4))


def abstract_model_of(variant, family, execution=Execution(), **changes):  # noqa: B008
    model = dataclasses.replace(
        load_config([f"models/{variant}"]).model, backbone=BACKBONES[family], **changes
    )
    return AbstractModel(model, VOCABULARY, execution)


def random_weights(abstract_model):
    """Returns weights of which none is zero, unlike a new model's, so that every path affects the output."""
    random = np.random.default_rng(1)
    return {
        name: random.normal(0, 0.5, x.shape).astype("float32") for name, x in abstract_model.shapes.items()
    }


def one_row_per_beam(padding=0):
    batch = {
        "inputs": np.repeat(INPUTS, 6, 0),
        "keyphrases": np.repeat(KEYPHRASES.reshape(4, 3), 3, 0),
        "targets": TARGETS.reshape(12, 4),
    }
    return {name: np.pad(x, ((0, padding), (0, padding)), constant_values=-1) for name, x in batch.items()}


def decode(model):
    memory = model.condition(model.encode(INPUTS), KEYPHRASES)
    previous = np.concatenate([np.full((2, 2, 3, 1), VOCABULARY.start), TARGETS[..., :-1]], -1)

    def read(cache, position):
        """Rotates the beams by one at each step, as beam search might reorder them."""
        step = model.step(
            memory, cache, jnp.roll(jnp.asarray(previous)[..., position], position, 2), position
        )
        return reorder_cache(step.cache, jnp.tile(jnp.array([2, 0, 1]), (2, 2, 1))), jnp.roll(
            step.log_probs, -position, 2
        )

    return jnp.moveaxis(jax.lax.scan(read, model.start(memory, 2, 3, 5), jnp.arange(4))[1], 0, 3).reshape(
        12, 4, -1
    )


CASES = [(variant, family, {}) for family in ("bert", "t5") for variant in VARIANTS]
CASES += [("parallel_fuse_key", "bart", {})]
CASES += [("parallel_fuse_key", "tensor2tensor", {})]
CASES += [
    (
        "parallel_fuse_key",
        "bert",
        {"fusion": Fusion((("keyphrase", "filtered"), ("article",)), ("keyphrase",))},
    ),
    (
        "stack_fuse",
        "bert",
        {"fusion": Fusion((("filtered",), ("article",)), printed_filter=True), "copy": False},
    ),
]


@pytest.fixture(
    scope="module", params=CASES, ids=lambda case: f"{case[0]}-{case[1]}{'-ablated' if case[2] else ''}"
)
def results(request):
    variant, family, changes = request.param
    abstract_model = abstract_model_of(variant, family, **changes)

    @jax.jit
    def compute(weights):
        model, batch, padded = abstract_model.bind(weights), one_row_per_beam(), one_row_per_beam(2)
        other = batch | {"keyphrases": batch["keyphrases"][::-1]}
        both = model.log_probs({name: np.concatenate([batch[name], other[name]]) for name in batch})
        return {
            "full": both[:12],
            "other": both[12:],
            "cached": decode(model),
            "padded": model.log_probs(padded)[:12, :4],
        }

    return {"variant": variant, **jax.device_get(compute(random_weights(abstract_model)))}


def test_cached_decoding_equals_the_full_pass(results):
    np.testing.assert_allclose(results["cached"], results["full"], atol=2e-5)


def test_the_output_sums_to_one(results):
    np.testing.assert_allclose(np.exp(results["full"]).sum(-1), 1, atol=1e-5)


def test_padding_changes_nothing(results):
    np.testing.assert_allclose(results["padded"], results["full"], atol=2e-5)


def test_the_keyphrase_changes_all_but_base(results):
    change = np.abs(results["other"] - results["full"]).max((1, 2))
    assert change.max() < 1e-6 if results["variant"] == "base" else change.min() > 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("family", BACKBONES)
def test_rematerialising_changes_no_gradient_and_empty_rows_add_no_nan(family):
    def gradients(execution):
        abstract_model = abstract_model_of("stack_fuse_key", family, execution)

        def loss(weights):
            return (
                abstract_model.bind(weights).loss(one_row_per_beam(1), Dropout(jnp.uint32(3)), 0.1).objective
            )

        return jax.jit(jax.grad(loss))(random_weights(abstract_model))

    plain, again = gradients(Execution()), gradients(Execution(rematerialize=True))
    for name, gradient in plain.items():
        assert np.isfinite(gradient).all()
        np.testing.assert_allclose(again[name], gradient, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", BACKBONES)
def test_in_bfloat16_the_backward_pass_keeps_no_float32_activation_and_cast_weights_change_nothing(family):
    abstract_model = abstract_model_of("add_fuse_key", family, Execution("bfloat16"), copy=False)
    batch, weights = one_row_per_beam(), random_weights(abstract_model)

    def residuals(weights):
        return jax.vjp(
            lambda w: abstract_model.bind(w).loss(batch, Dropout(jnp.uint32(3))).objective, weights
        )[1]

    # Activations are [12 rows, position, width or units].
    arrays = [x for x in jax.tree.leaves(jax.eval_shape(residuals, weights)) if x.ndim == 3 and len(x) == 12]
    assert {str(x.dtype) for x in arrays if x.shape[2] in (8, 16)} == {"bfloat16"}

    cast = abstract_model.for_inference(weights)
    assert cast["embeddings/words"].dtype == cast["decoder/blocks/0/attention/key/kernel"].dtype == "bfloat16"
    exactly = jax.jit(
        lambda w: toy.logits(abstract_model.bind(w), batch),
        compiler_options={"xla_allow_excess_precision": False},
    )
    np.testing.assert_array_equal(exactly(cast), exactly(weights))


def test_the_flop_count_is_near_the_compilers():
    wide = dataclasses.replace(
        BACKBONES["bert"], width=256, head_width=128, mlp_width=512, vocabulary_size=1000
    )
    abstract_model = AbstractModel(
        dataclasses.replace(load_config(["models/stack_fuse_key"]).model, backbone=wide),
        VOCABULARY,
        Execution(),
    )
    shapes = {"inputs": (4, 32), "keyphrases": (4, 4), "targets": (4, 8)}
    batch = {name: jax.ShapeDtypeStruct(shape, "int32") for name, shape in shapes.items()}
    lowered = jax.jit(lambda weights, batch: toy.logits(abstract_model.bind(weights), batch)).lower(
        abstract_model.shapes, batch
    )
    assert abstract_model.bind(abstract_model.shapes).flops(shapes) == pytest.approx(
        lowered.cost_analysis()["flops"], rel=0.05
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"stages": ()},
        {"stages": (("article",), ("keyphrase",))},
        {"stages": (("sum",),), "printed_filter": True},
        {"deferred": ("keyphrase",)},
    ],
)
def test_impossible_wirings_are_refused(settings):
    with pytest.raises(UserError, match="Fusion"):
        Fusion(**settings)
