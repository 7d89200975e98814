import json

import numpy as np
import pytest

from kh_jax.config.gin_files import load_config
from kh_jax.config.hparams import hparams_bindings
from kh_jax.inference.saved_model import read_model
from kh_jax.training.schedules import learning_rate

BASE = {0: 0, 1000: 1.235264711e-04, 8000: 9.882117688e-04, 16000: 6.987712430e-04, 100000: 2.795084972e-04}
V1 = {
    0: 1.746928107e-07,
    1000: 1.748675036e-04,
    3999: 6.987712430e-04,
    16000: 3.493747037e-04,
    100000: 1.397535498e-04,
}


def rates(*bindings, at):
    config = load_config(["models/base"], ["Schedule.learning_rate=1.0", *bindings])
    return [learning_rate(config, step) for step in at]


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        ("schedules/transformer_base", BASE),
        ("schedules/transformer_base_v1", V1),
        ("schedules/transformer_base_v2", {7999: BASE[8000]}),
        ("schedules/transformer_big", {8000: BASE[8000] / 2**0.5}),
        ("models/key sizes/transformer_big schedules/transformer_base", {8000: BASE[8000] / 2**0.5}),
        ("schedules/vaswani", {4000: (512 * 4000) ** -0.5}),
    ],
)
def test_presets_give_tensor2tensors_rates(kh, configs, expected):
    (actual,) = kh("schedule", *configs.split(), "--at", ",".join(map(str, expected)), "--json").rows
    assert actual == pytest.approx({str(step): rate for step, rate in expected.items()}, rel=1e-6)


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear_warmup", [0.5, 1, 1, 1]),
        ("linear_decay", [1, 1, 0.625, 0]),
        ("rsqrt_decay", [0.5, 0.5, 1 / 3, 14**-0.5]),
        ("rsqrt_normalized_decay", [1, 1, 2 / 3, 2 * 14**-0.5]),
        ("rsqrt_hidden_size", [0.25] * 4),
        ("cosdecay", [1, 1, 0.03806, 0.85355]),
        ("single_cycle_cos_decay", [1, 1, 0.5, 0]),
        ("multi_cycle_cos_decay", [1, 1, 0.30866, 0.14645]),
        (" exp_decay * constant", [1, 1, 0.5**0.625, 0.5**1.25]),
    ],
)
def test_each_factor(factors, expected):
    fixed = [
        "Training.steps=14",
        "Schedule.warmup_steps=4",
        "Schedule.decay_steps=8",
        "Schedule.decay_rate=0.5",
    ]
    actual = rates(*fixed, "Backbone.width=16", f"Schedule.factors={factors!r}", at=(2, 4, 9, 14))
    assert actual == pytest.approx(expected, abs=1e-5)
    assert rates(*fixed, "Schedule.factors='exp_decay'", "Schedule.staircase=True", at=(9, 14)) == [1, 0.5]


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.5, 0.125]),
        ("cosine", [0.5, 1, 1, 0.5, 0.0381]),
        ("rsqrt", [0.5, 1, 0.8165, 0.5345, 0.4472]),
        ("constant", [0.5, 1, 1, 1, 1]),
    ],
)
def test_plain_schedules(decay, expected):
    actual = rates(
        "Training.steps=10", "Schedule.warmup_share=0.2", f"Schedule.decay={decay!r}", at=(0, 1, 2, 6, 9)
    )
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["schedules/bert"], "--steps"),
        (["schedules/vaswani", "--at", "-1"], "whole numbers"),
        (["schedules/vaswani", "--gin", "Schedule.factors='rsqrt'"], "no factor 'rsqrt'"),
        (
            ["schedules/vaswani", "--steps", "9", "--gin", "Schedule.factors='single_cycle_cos_decay'"],
            "longer than",
        ),
        (["schedules/vaswani", "--hparams", "moe_k=2"], "moe_k is not supported"),
        (["schedules/vaswani", "--hparams", "learning_rate=0.1"], "Set learning_rate_constant"),
        (["schedules/vaswani", "--hparams", "batch_size"], "NAME=VALUE"),
        (["schedules/vaswani", "--hparams", "learning_rate_schedule=legacy"], "Set learning_rate too"),
        (["schedules/vaswani", "--hparams", "learning_rate_decay_rate=10"], "between 0 and 1"),
        (["schedules/vaswani", "sizes/bert_tiny"], "Name the size first"),
    ],
)
def test_mistakes_are_named(kh, arguments, message):
    assert message in kh("schedule", *arguments, status=2).err


def test_every_hparams_flag_counts(kh):
    flags = ["--hparams", "learning_rate_warmup_steps=100", "--hparams", "hidden_size=16,num_heads=2"]
    (rates,) = kh("schedule", "schedules/transformer_base", *flags, "--at", 100, "--json").rows
    assert rates["100"] == pytest.approx(2 / 10 / 4)


def test_a_schedule_finds_its_size_with_or_without_the_ending(kh):
    (rates,) = kh("schedule", "schedules/transformer_big.gin", "--at", 8000, "--json").rows
    assert rates["8000"] == pytest.approx(2 / (8000 * 1024) ** 0.5)


def test_hparams_read_lengths_and_zeros_as_tensor2tensor_does():
    configs = ["models/base", "sizes/transformer_base"]
    text = "max_length=32,max_input_seq_length=0,num_hidden_layers=2,num_encoder_layers=0"
    config = load_config(configs, hparams_bindings(text, load_config(configs)))
    assert (config.features.source_length, config.features.target_length) == (32, 32)
    assert config.backbone.encoder_layers == config.backbone.decoder_layers == 2


def test_the_plot_is_written(kh, tmp_path):
    kh("schedule", "schedules/bert", "--steps", 100, "--plot", tmp_path / "rate.png")
    assert (tmp_path / "rate.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_run_applies_the_rate_that_it_logs_and_averages_its_checkpoints(
    kh, corpus, tiny_bert, tmp_path, microbatches
):
    """Under plain SGD, a step moves the weights by the rate times the gradient's norm."""
    from kh_jax.training.stored_weights import _read_arrays

    run = tmp_path / "run"
    hparams = "hidden_size=16,filter_size=32,num_heads=2,num_hidden_layers=1,max_length=40,batch_size=40"
    gin = [
        f"Backbone.name={tiny_bert!r}",
        "Optimizer.name='sgd'",
        "Optimizer.beta1=0",
        "Training.save_every=1",
    ]
    gin += [f"Training.microbatches={microbatches}", "Training.length_buckets=1"]
    result = kh(
        *["train", "models/base", "sizes/transformer_base_v1", "schedules/transformer_base"],
        *[
            "--data",
            corpus,
            "--out",
            run,
            "--steps",
            4,
            "--hparams",
            f"{hparams},learning_rate_warmup_steps=5",
        ],
        *(part for binding in gin for part in ("--gin", binding)),
    )
    assert "makes 320 tokens a step" in result.err and "warm-up of 5 steps outlasts" in result.err
    logged = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [row["learning_rate"] for row in logged] == pytest.approx(
        [2 * s / 5 * (5 * 16) ** -0.5 for s in range(4)]
    )
    averaged = read_model(run, average=3).weights
    saved = [_read_arrays(run / "checkpoints" / str(step), averaged) for step in (1, 2, 3, 4)]
    flat = [np.concatenate([weights[name].ravel() for name in averaged]) for weights in (*saved, averaged)]
    for row, before, after in zip(logged[1:], flat, flat[1:], strict=False):
        assert np.linalg.norm(after - before) == pytest.approx(
            row["learning_rate"] * row["gradient_norm"], rel=1e-3
        )
    np.testing.assert_allclose(flat[4], np.mean(flat[1:4], 0), atol=1e-6)

    kh("export", run, "--average", 3, "--out", tmp_path / "model")
    np.testing.assert_array_equal(read_model(tmp_path / "model").weights["gate_bias"], averaged["gate_bias"])
    assert "keep_checkpoints" in kh("evaluate", run, "--data", corpus, "--average", 5, status=2).err
