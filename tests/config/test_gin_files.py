import json

import pytest

from kh_jax.config.bindings import from_json, to_json
from kh_jax.config.gin_files import load_config, shipped_configs, to_gin
from kh_jax.config.resolve import resolve
from kh_jax.errors import UserError


@pytest.mark.parametrize("name", [name for name in shipped_configs() if not name.startswith("sweeps/")])
def test_every_shipped_config_loads_and_survives_both_stored_forms(name, tmp_path):
    recurrent = name in ("sizes/recurrent_small", "runs/paper_coarse_to_fine")
    config = load_config(
        [name]
        if name.startswith("models/") or name == "runs/keyphrases"
        else ["models/summ_hieratt" if recurrent else "models/base", name]
    )
    (tmp_path / "config.gin").write_text(to_gin(config))
    assert load_config([str(tmp_path / "config.gin")]) == config
    assert from_json(json.loads(json.dumps(to_json(config)))) == config


def test_later_files_bindings_includes_and_macros(tmp_path):
    (tmp_path / "shared.gin").write_text(
        "RATE = 0.5\nSchedule.learning_rate = %RATE\nTraining:\n  seed = 4\n"
    )
    (tmp_path / "mine.gin").write_text('include "models/key.gin"\ninclude "shared.gin"\n')
    config = load_config(["sizes/bert_tiny", str(tmp_path / "mine.gin")], ["RATE = 2"])
    assert (config.schedule.learning_rate, config.training.seed, config.model.fusion.memories) == (
        2.0,
        4,
        ("keyphrase", "article"),
    )


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("Training.batchsize = 8", "Did you mean 'Training.batch_size'"),
        ("Trainer.batch_size = 8", "Did you mean 'Training.batch_size'"),
        ("Optimizer.learning_rate = 1", "Did you mean 'Schedule.learning_rate'"),
        ("batch_size = 8", "Did you mean 'Training.batch_size'"),
        ("eval/Training.batch_size = 8", "no setting"),
        ("WordVocabulary.size = 100", "a Transformer does not use it"),
        ("Training.batch_size = 'big'", "must be a whole number"),
        ("Training.batch_size = True", "must be a whole number"),
        ("Training.batch_size = 0", "at least 1"),
        ("Optimizer.name = 'adam'", "one of 'adamw'"),
        ("Optimizer.name = adamw", "quotes around a string"),
        ("Optimizer.frozen = 'encoder/*'", "must be a list"),
        ("Training.steps = %STEPS", "has no value"),
        ("Config.model = @Transformr()", "Did you mean 'Transformer'"),
        ("import no_such_module", "There is no module"),
        ("Training.steps = (", "not valid gin"),
    ],
)
def test_a_bad_binding_is_named(binding, message):
    with pytest.raises(UserError, match=message):
        load_config(["models/base"], [binding])


def test_missing_parts_are_named(tiny_bert):
    with pytest.raises(UserError, match="Did you mean 'models/add_fuse_key'"):
        load_config(["models/addfuse_key"])
    with pytest.raises(UserError, match="No model"):
        load_config(["sizes/bert_tiny"])
    with pytest.raises(UserError, match="No size"):
        resolve(load_config(["models/base"]))
    with pytest.raises(UserError, match="128 positions"):
        resolve(load_config(["models/base"], [f"Backbone.name={tiny_bert!r}"]))
    with pytest.raises(UserError, match="does not exist"):
        resolve(load_config(["models/base"], ["Backbone.name='./nowhere'"]))
