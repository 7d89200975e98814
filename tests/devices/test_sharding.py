import math

import jax
import pytest
from jax.sharding import PartitionSpec as P
from paper_sizes import sized

from kh_jax.config.gin_files import load_config
from kh_jax.devices import sharding
from kh_jax.devices.mesh import state_specs
from kh_jax.models.interface import Execution, Vocabulary
from kh_jax.models.parameters import AbstractModel
from kh_jax.training.step import TrainStep

AXIS_SIZES = {"data": 1, "fsdp": 2, "tensor": 4}
RECURRENT = ["summ_hieratt", "pt_gen", "seass", "abs", "ras_elman", "doc_distraction"]


def test_a_layer_is_split_by_its_outputs_and_then_by_its_inputs():
    assert sharding.weight_spec(("width", "heads"), (768, 768), AXIS_SIZES) == P("fsdp", "tensor")
    assert sharding.weight_spec(("heads", "width"), (768, 768), AXIS_SIZES) == P("tensor", "fsdp")
    assert sharding.gathered_weight_spec(("heads", "width"), (768, 768), AXIS_SIZES) == P("tensor", None)


def test_a_mesh_axis_that_does_not_divide_its_dimension_shards_another():
    assert sharding.weight_spec(("vocabulary", "width"), (30522, 768), AXIS_SIZES) == P(
        None, ("fsdp", "tensor")
    )
    assert sharding.gathered_weight_spec(("vocabulary", "width"), (30528, 768), AXIS_SIZES) == P(
        "tensor", None
    )
    assert sharding.weight_spec(("vocabulary", "width"), (7, 9), AXIS_SIZES) == P(None, None)


def test_the_width_of_activations_is_not_sharded():
    spec = sharding.activation_spec(("batch", "heads", "width"), (8, 12, 64), AXIS_SIZES)
    assert spec == P(("data", "fsdp"), "tensor", None)
    assert sharding.activation_spec(("batch", "heads"), (1, 6), AXIS_SIZES) == P(None, None)


@pytest.mark.parametrize("name", ["bert_base", "flan_t5_base", *RECURRENT])
def test_every_large_weight_and_its_optimiser_state_have_eight_shards(name):
    config = load_config([f"models/{name}"]) if name in RECURRENT else sized(name)
    size = config.backbone.vocabulary_size if config.backbone else config.words.size
    abstract_model = AbstractModel(config.model, Vocabulary(size, 1, 2, 0), Execution())
    state = (
        abstract_model.shapes,
        jax.eval_shape(TrainStep(abstract_model, config).initial_optimizer, abstract_model.shapes),
    )
    mesh = jax.sharding.AbstractMesh(tuple(AXIS_SIZES.values()), tuple(AXIS_SIZES))
    pieces = {
        array.size // math.prod(jax.NamedSharding(mesh, spec).shard_shape(array.shape))
        for array, spec in zip(
            *map(
                jax.tree.leaves,
                (state, state_specs(state, abstract_model.shapes, abstract_model.axes, AXIS_SIZES)),
            ),
            strict=True,
        )
        if array.size > 500_000
    }
    assert pieces == {8}
