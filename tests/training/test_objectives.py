"""The shipped objectives and LoRA, through the commands. test_objectives_in_pytorch.py checks their
numbers."""

import json
import math
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from kh_jax.config.gin_files import load_config
from kh_jax.config.resolve import resolve
from kh_jax.config.sections import Lora
from kh_jax.errors import UserError
from kh_jax.extend import Dropout, Execution, Vocabulary, requires
from kh_jax.inference.saved_model import read_model
from kh_jax.models.parameters import AbstractModel
from kh_jax.sweeps.preflight import check_buildable
from kh_jax.training import lora
from kh_jax.training.logs import read_metrics
from kh_jax.training.step import State, TrainStep
from kh_jax.training.tracing import batch_shapes, forward_passes
from tests import toy
from tests.models.transformer.test_generator import random_weights

RATE = "--gin=Schedule.learning_rate=1e-3"


def step_of(tiny, *items, execution=Execution()):  # noqa: B008
    configs, bindings = (
        [x for x in items if "=" not in x and " " not in x],
        [x for x in items if "=" in x or " " in x],
    )
    config = resolve(load_config(["models/base", *configs], [*tiny[1::2], *bindings]))
    return TrainStep(
        AbstractModel(config.model, Vocabulary(config.backbone.vocabulary_size, 2, 3, 1), execution), config
    )


def test_a_weight_of_two_is_the_row_twice_and_zero_is_no_row(tiny):
    step, random = step_of(tiny), np.random.default_rng(0)
    rows = {name: random.integers(4, 90, (3, 5), "int32") for name in ("inputs", "targets")}
    rows["targets"][0, 2:] = -1
    state = State(random_weights(step.abstract_model), ())
    weighted = {name: x[None] for name, x in (rows | {"weight": np.float32([0.02, 0.01, 0])}).items()}
    repeated = {name: x[None, [0, 0, 1]] for name, x in rows.items()}
    (actual, sums), (expected, plain) = (
        jax.jit(step.gradients)(state, x, Dropout()) for x in (weighted, repeated)
    )
    np.testing.assert_allclose(np.divide(*sums["loss"]), np.divide(*plain["loss"]), rtol=1e-5)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)


def test_preference_starts_at_the_reference_learns_and_resumes_without_it(
    kh, pairs, tiny, trained_run, tmp_path
):
    donor, run = shutil.copytree(trained_run, tmp_path / "donor"), tmp_path / "run"
    train = [
        "train",
        "models/add_fuse_key",
        "objectives/preference",
        *tiny,
        RATE,
        "--data",
        pairs,
        "--out",
        run,
    ]
    assert "Add --init-from" in kh(*train, status=2).err
    assert "weighted, from 1 to 3" in kh(*train, "--init-from", donor, "--steps", 15).err
    first, *_, last = read_metrics(run)
    assert first["preference_loss"] == first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert last["validation_preference_accuracy"] == 1 and last["validation_loss"] < 0.6

    shutil.rmtree(donor)
    kh("train", run / "config.gin", *train[-4:], "--steps", 16)
    assert (
        list(read_metrics(run))[-1]["preference_loss"] < 0.6
    )  # So the reference is not the model as it resumed.
    shutil.rmtree(run / "frozen")
    assert (
        "frozen/reference is missing"
        in kh("train", run / "config.gin", *train[-4:], "--steps", 17, status=2).err
    )


@pytest.mark.slow
def test_a_student_nears_its_teacher_and_resumes_without_it(kh, corpus, tiny, trained_run, tmp_path):
    teacher, run = tmp_path / "big", tmp_path / "run"
    kh("export", trained_run, "--out", teacher)
    train = ["train", "models/key", "objectives/distillation", *tiny, "--data", corpus, "--out", run]
    kh(*train, "--teacher", teacher, "--steps", 30)
    first, *_, last = read_metrics(run)
    assert last["distillation_loss"] < 0.5 * first["distillation_loss"] and last["nll"] < 0.5 * first["nll"]
    shutil.rmtree(teacher)
    assert "its teacher was big" in kh(*train, "--teacher", trained_run, status=2).err
    kh(*train, "--steps", 31)
    assert list(read_metrics(run))[-1]["distillation_loss"] < 0.5 * first["distillation_loss"]
    kh("export", run, "--out", tmp_path / "export")
    assert "| Teacher | big |" in (tmp_path / "export" / "README.md").read_text()


def test_mistakes_are_refused_before_a_run_is_written(kh, corpus, tiny, tiny_t5, trained_run, tmp_path):
    teacher, distil = ["--teacher", trained_run], "objectives/distillation"
    mistakes = {
        "Add --teacher RUN": ["models/key", distil, *tiny],
        "reads no teacher": ["models/key", *tiny, *teacher],
        "has another vocabulary": ["models/key", distil, *toy.size_arguments(tiny_t5), *teacher],
        "it reads a keyphrase": ["models/base", distil, *tiny, *teacher],
        "its Features.keyphrase_template is": ["models/prompt", distil, *tiny, *teacher],
        "--weight-column NAME": ["models/base", "objectives/weighted", *tiny],
        "--rejected-column NAME": ["models/base", "objectives/preference", *tiny, "--init-from", trained_run],
        "a Seass has none": ["models/seass", "--gin=Lora.rank=2"],
        "until Lora.rank is above 0": ["models/base", *tiny, "--gin=Lora.alpha=2"],
        "no kernel matches": ["models/base", *tiny, "--gin=Lora.rank=2", "--gin=Lora.targets=['q_proj']"],
        "give the masked text away": ["models/summ_hieratt", "objectives/denoising"],
        "this one finds keyphrases": ["models/slot", "objectives/denoising", *tiny],
    }
    for message, arguments in mistakes.items():
        assert message in kh("train", *arguments, "--data", corpus, "--out", tmp_path / "run", status=2).err
        assert not (tmp_path / "run" / "run.json").exists()


def undeclared(model, frozen, batch, dropout):
    return batch["clicks"].sum(), 1, {}


def no_teacher(model, frozen, batch, dropout):
    return frozen["teacher"]


def unsummed(model, frozen, batch, dropout):
    return batch.weights, 1, {}


def only_a_loss(model, frozen, batch, dropout):
    return batch.weights.sum()


def takes_a_name(model, frozen, batch, dropout):
    return 1.0, 1, {"step": 1}


def unweighted(model, frozen, batch, dropout):
    loss = model.loss(batch, dropout)
    return loss.objective, loss.count, {"weight": batch.weights.sum()}


def test_an_objective_that_ignores_the_weights_is_refused(kh, pairs, tiny, tmp_path):
    bindings = [f"--gin=import {__name__}", f"--gin=Training.objective=@{__name__}.unweighted"]
    stderr = kh(
        "train", "models/base", *tiny, *bindings, "--data", pairs, "--out", tmp_path / "run", status=2
    ).err
    assert "does not read them" in stderr


def too_few(model, batch):
    return 1.0, 1, {}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("undeclared", r"no feature 'clicks'.*@requires\(floats"),
        ("no_teacher", "no frozen model 'teacher'"),
        ("unsummed", "must sum its loss"),
        ("only_a_loss", "a loss sum, its weight, and a dict"),
        ("takes_a_name", "has a metric 'step'"),
        ("too_few", r"called with \(model, frozen, batch, dropout\)"),
    ],
)
def test_a_faulty_objective_is_named_before_there_is_data(tiny, name, message):
    bindings = [*tiny[1::2], f"import {__name__}", f"Training.objective=@{__name__}.{name}"]
    with pytest.raises(UserError, match=message):
        check_buildable(resolve(load_config(["models/base"], bindings)))


def test_requires_refuses_what_a_run_cannot_give():
    with pytest.raises(UserError, match="not 'critic'"):
        requires(frozen="critic")
    with pytest.raises(UserError, match="already has a feature named 'inputs'"):
        requires(tokens=["inputs"])


def test_lora_stores_its_base_once_and_both_exports_merge_it(kh, corpus, tiny_t5, tmp_path):
    run = tmp_path / "run"
    train = ["train", "models/prompt", *toy.size_arguments(tiny_t5), "--gin=Transformer.copy=False"]
    train += ["--gin=Lora.rank=2", "--gin=Training.validate_every=10", "--data", corpus, "--out", run]
    kh(*train, "--steps", 10)
    base = {file: file.stat().st_mtime_ns for file in (run / "frozen").rglob("*")}
    kh(*train, "--steps", 20)
    assert base and base == {file: file.stat().st_mtime_ns for file in (run / "frozen").rglob("*")}
    assert list(read_metrics(run))[-1]["loss"] < 0.9 * next(read_metrics(run))["loss"]
    for item in ("weights", "optimizer"):
        stored = json.loads((run / "checkpoints" / "20" / item / "_METADATA").read_text())["tree_metadata"]
        assert all("lora_" in name or "count" in name for name in stored)

    early, late, mean = (
        read_model(run, **which).weights for which in ({"step": 10}, {"step": 20}, {"average": 2})
    )
    for name in late:
        np.testing.assert_allclose(mean[name], (early[name] + late[name]) / 2, atol=1e-6)
        assert name.endswith("/kernel") != np.array_equal(early[name], late[name])
    kh("export", run, "--out", tmp_path / "ours", "--step", 20)
    np.testing.assert_equal(read_model(tmp_path / "ours").weights, late)
    kh("export", run, "--out", tmp_path / "theirs", "--step", 20, "--format", "transformers")
    tensors = safetensors.numpy.load_file(tmp_path / "theirs" / "model.safetensors")
    query = tensors["encoder.block.0.layer.0.SelfAttention.q.weight"]
    assert not any("lora" in name for name in tensors) and np.array_equal(
        query.T, late["encoder/blocks/0/attention/query/kernel"]
    )
    for export in ("ours", "theirs"):  # Neither holds the path of the local backbone.
        assert not any(tiny_t5.encode() in file.read_bytes() for file in (tmp_path / export).iterdir())


@pytest.mark.parametrize("family", ["bert", "roberta", "bart", "t5"])
def test_lora_adapts_every_backbone_and_holds_its_base_in_bfloat16(tmp_path, family):
    write = {"bert": toy.write_bert, "t5": toy.write_t5}.get(
        family, lambda x: toy.write_byte_level(x, family)
    )
    step = step_of(
        toy.size_arguments(write(tmp_path)),
        "objectives/preference",
        "Lora.rank=4",
        execution=Execution("bfloat16"),
    )
    state = step.abstract_state()
    for name in ("attention/query", "attention/output", "feed_forward/expand"):
        kernel = f"encoder/blocks/0/{name}/kernel"
        assert (
            state.frozen["base"][kernel].dtype == "bfloat16"
            and state.weights[f"{kernel}/lora_b"].shape[0] == 4
        )
    assert not state.frozen["base"].keys() & (state.weights.keys() | state.frozen["reference"].keys())
    # A new decoder is trained in full.
    assert ("decoder/blocks/0/attention/query/kernel" in state.weights) == (family in ("bert", "roberta"))


def test_an_update_far_below_bfloat16s_precision_survives_on_average():
    base = np.random.default_rng(0).normal(0, 0.3, (256, 256)).astype(jax.numpy.bfloat16)
    base[0, :3] = 0, 1, -0.5

    def change(update):
        adapters = {
            "k/lora_a": np.ones((256, 1), "float32"),
            "k/lora_b": np.full((1, 256), update, "float32"),
        }
        merged = lora.merge(Lora(rank=1, alpha=1), adapters, {"k": base})["k"]
        return np.float32(merged.astype(base.dtype)) - np.float32(base)

    assert not change(0).any() and change(2e-5).mean() == pytest.approx(2e-5, rel=0.15)


def test_flops_count_the_work_that_is_done(tiny):
    def passes(*items):
        step = step_of(tiny, *items)
        return forward_passes(step, batch_shapes(step))

    assert passes() == 3 and passes("objectives/distillation") == pytest.approx(4, abs=0.3)
    assert 1 < passes("Optimizer.frozen=['embeddings/*', 'encoder/*']", "Training.microbatches=2") < 2.6
    # Two headlines, for the model and the reference, but each reads the article once.
    assert 4 < passes("objectives/preference") < 7.5


def test_plan_counts_frozen_models_and_adapters(kh, tiny, trained_run):
    def plan(*more):
        return kh("plan", "models/key", *more, *tiny, "--hardware", "h100-1", "--json").rows[0]

    plain, adapted, taught = (
        plan(),
        plan("--gin=Lora.rank=2"),
        plan("objectives/distillation", "--teacher", trained_run),
    )
    assert (
        plain["frozen_bytes"] == 0 < adapted["frozen_bytes"] and adapted["state_bytes"] < plain["state_bytes"]
    )
    assert adapted["trained_weights"] < adapted["weights"] == plain["trained_weights"]
    teacher = sum(weight.nbytes for weight in read_model(trained_run).weights.values())
    assert taught["state_bytes"] - plain["state_bytes"] == taught["frozen_bytes"] == teacher
    assert taught["flops"] > 1.25 * plain["flops"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["pt_gen", "summ_hieratt"])
def test_recurrent_models_take_every_objective(kh, pairs, tmp_path, model):
    def train(name, *more):
        size = [
            "sizes/recurrent_small",
            *more,
            "--gin=Training.batch_size=8",
            "--gin=Training.length_buckets=1",
            RATE,
        ]
        kh("train", f"models/{model}", *size, "--data", pairs, "--out", tmp_path / name, "--steps", 24)
        losses = [row["loss"] for row in read_metrics(tmp_path / name)]
        assert np.mean(losses[-6:]) < 0.95 * np.mean(losses[:6])

    source = "--gin=Features.source='sentences'" if model == "summ_hieratt" else RATE
    train("denoised", "objectives/denoising", source)
    train("weighted", "objectives/weighted", "--init-from", tmp_path / "denoised")
    train("preferred", "objectives/preference", "--init-from", tmp_path / "weighted")
    train("student", "objectives/distillation", "--teacher", tmp_path / "weighted")


@pytest.mark.slow
def test_a_sweep_compares_objectives(kh, pairs, tiny, trained_run, tmp_path):
    variants = {name: [f"objectives/{name}"] for name in ("weighted", "preference", "distillation")}
    lines = [f"Sweep.variants = {variants}", "Sweep.common = ['models/add_fuse_key', 'Training.steps = 2']"]
    (tmp_path / "a.gin").write_text("\n".join([*lines, f"Sweep.init_from = {trained_run!r}", "Sweep.k = 1"]))
    sweep = ["sweep", tmp_path / "a.gin", *tiny, "--data", pairs, "--out", tmp_path / "sweep"]
    assert "bind Sweep.teacher" in kh(*sweep, "--dry-run", status=2).err
    table = kh(*sweep, "--gin", f"Sweep.teacher={trained_run!r}").out
    assert all(name in table for name in variants)
