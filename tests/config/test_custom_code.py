import json
import pickle
import sys

import pytest

from kh_jax.config.bindings import from_json, to_json
from kh_jax.config.gin_files import load_config, read_stored_config, to_gin
from kh_jax.config.sweep_plan import load_sweep
from kh_jax.errors import UserError
from kh_jax.training.optimizers import Optimizer
from kh_jax.training.schedules import learning_rate

LION = ["import optax", "Optimizer.factory = @optax.lion", "optax.lion.b1 = 0.95"]
STEPS = ["from optax import schedules as s", "Schedule.function = @s.piecewise_constant_schedule()"]
STEPS += ["s.piecewise_constant_schedule.init_value = 1.0"]
STEPS += ["s.piecewise_constant_schedule.boundaries_and_scales = {10: 0.5}"]


def test_a_config_with_references_is_one_value_that_survives_gin_json_and_pickle(tmp_path):
    config = load_config(["models/base"], [*LION, *STEPS])
    (tmp_path / "config.gin").write_text(to_gin(config))
    copies = [
        load_config([str(tmp_path / "config.gin")]),
        from_json(json.loads(json.dumps(to_json(config))), ["optax"]),
        pickle.loads(pickle.dumps(config)),
    ]
    assert {config, *copies} == {config} and config != load_config(["models/base"], [*LION[:2], *STEPS])
    assert all([learning_rate(each, step) for step in (0, 20)] == [1, 0.5] for each in copies)


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["Optimizer.factory = @optax.lion"], "needs `import optax`"),
        (["optax.lion.b1 = 0.9"], "begin with `import optax`"),
        (["import optax", "optax.lion.b1 = 0.9"], "no setting refers to @optax.lion"),
        (["import optax", "Optimizer.factory = @optax.lino"], "Did you mean 'lion'"),
        ([*LION, "optax.lion.beta1 = 0.9"], "has no parameter 'beta1'"),
        ([*LION, "optax.lion.learning_rate = 0.9"], "the Schedule's"),
        ([*LION, "optax.lion.mask = @optax.lion"], "its own parameters"),
        (["import optax", "Optimizer.factory = @optax.scale_by_lion"], "is called with .learning_rate."),
        (["import optax", "Optimizer.factory = @a/optax.lion"], "scopes do not work"),
        (["Optimizer.factory = 'lion'"], "must be a @reference"),
        (["import optax", "Config.model = @optax.lion"], "extends kh_jax.extend.ModelConfig"),
        (["import optax", "Schedule.function = @optax.constant_schedule"], r"constant_schedule\(\)"),
        (["import optax", "Schedule.function = @optax.constant_schedule()"], "Bind it"),
        (["import shutil", "Optimizer.factory = @shutil.os.getcwd"], "leads out of shutil"),
        (["import optax as a", "import jax as a"], "already stands for optax"),
        (["Backbone.dropout = 1.5"], "between 0 and 0.99"),
        (["Backbone.attention_dropout = -0.1"], "between 0 and 0.99"),
        (["Backbone.family = 'gpt'"], "one of 'bart'"),
    ],
)
def test_a_mistake_is_named(bindings, message):
    with pytest.raises(UserError, match=message):
        config = load_config(["models/base"], bindings)
        Optimizer(config.optimizer, {})
        learning_rate(config, 0)


def test_a_stored_config_imports_only_what_the_user_names(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "loud.py").write_text("def f(x): return x")
    (tmp_path / "config.gin").write_text(
        "import loud\nConfig.model = @Transformer()\nBackbone.activation = @loud.f"
    )
    for imports in ([], ["lou"], ["optax"]):
        config = read_stored_config(str(tmp_path / "config.gin"), imports)
        for each in (config, from_json(to_json(config), imports)):
            with pytest.raises(UserError, match="--import loud"):
                each.backbone.activation(1)
    assert "loud" not in sys.modules
    assert read_stored_config(str(tmp_path / "config.gin"), ["loud"]).backbone.activation(1) == 1
    del sys.modules["loud"]


def sweep(tmp_path, text, *bindings):
    (tmp_path / "sweep.gin").write_text(f"Sweep.variants = {{'a': ['models/base']}}\n{text}")
    return load_sweep(str(tmp_path / "sweep.gin"), bindings).rows


def test_a_grid_holds_references(tmp_path):
    rows = sweep(tmp_path, "import optax as o\nSweep.grid = {'Optimizer.factory': [@o.lion, @o.adam]}")
    assert [row.config.optimizer.factory.name for row in rows] == ["optax.lion", "optax.adam"]
    assert rows[0].run != rows[1].run


def test_rows_that_differ_in_their_mesh_have_their_own_runs_and_a_sweep_may_still_move(tmp_path):
    grid = "Sweep.grid = {'Mesh.fused_attention': [True, False]}"
    runs = [row.run for row in sweep(tmp_path, grid)]
    assert len(set(runs)) == 2 and runs == [row.run for row in sweep(tmp_path, grid, "Mesh.fsdp = 2")]


@pytest.mark.parametrize(("decoded", "runs"), [(0, 1), (5, 2)])
def test_decoding_shapes_a_run_only_if_its_validation_decodes(tmp_path, decoded, runs):
    rows = sweep(tmp_path, "Sweep.grid = {'Decoding.beam': [1, 4]}", f"Training.decode_examples = {decoded}")
    assert len({row.run for row in rows}) == runs
