"""The accelerators' kernels, as far as a CPU can check them."""

import dataclasses
import functools
import re
import types

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.pallas import tpu as pallas_tpu

from kh_jax.devices import compiling
from kh_jax.layers import attention_kernels, platforms
from kh_jax.layers.attention_kernels import AttentionConfig, AttentionMask, attend
from kh_jax.layers.dropout import Dropout
from kh_jax.models.interface import Execution
from tests.models.transformer.test_generator import (
    BACKBONES,
    INPUTS,
    KEYPHRASES,
    TARGETS,
    abstract_model_of,
    one_row_per_beam,
    random_weights,
)

GPU = types.SimpleNamespace(platform="gpu")


@pytest.fixture(autouse=True)
def fresh_check():
    yield
    platforms.kernel_failure.cache_clear()


@pytest.fixture
def xla_for_cudnn(monkeypatch):
    """JAX's reference takes the same arguments, so all but cuDNN's own arithmetic runs."""
    original = jax.nn.dot_product_attention

    def reference(*arrays, implementation, **options):
        float32_arrays = (None if x is None else x.astype("float32") for x in arrays)
        return original(*float32_arrays, implementation="xla", **options).astype(arrays[0].dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", reference)


def fusable_model(family, execution):
    narrow = abstract_model_of("add_fuse_key", family)
    backbone = dataclasses.replace(BACKBONES[family], head_width=8)
    return type(narrow)(dataclasses.replace(narrow.config, backbone=backbone), narrow.vocabulary, execution)


def batch():
    ids = np.random.default_rng(0).integers(0, 24, (3, 8))
    ids[1, 3:] = ids[2] = -1
    return {"inputs": ids, "keyphrases": ids[:, :4], "targets": ids[:, :6]}


def gradient(abstract_model, dropout=Dropout()):  # noqa: B008
    return jax.jit(
        jax.value_and_grad(lambda weights: abstract_model.bind(weights).loss(batch(), dropout).objective)
    )


@pytest.mark.slow
def test_the_tpu_kernel_equals_plain_attention_in_interpret_mode():
    with pallas_tpu.force_tpu_interpret_mode():
        assert platforms.kernel_failure("pallas") == ""


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_the_gpu_path_gives_the_plain_loss_and_gradients(family, xla_for_cudnn):
    plain, fused = (fusable_model(family, Execution(attention=kernel)) for kernel in ("plain", "cudnn"))
    expected, actual = (gradient(each)(random_weights(plain)) for each in (plain, fused))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-3, rtol=1e-3), actual, expected)


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_lowered_for_cuda_all_attention_but_the_copied_one_is_cudnn(family, monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False)
    abstract_model = fusable_model(family, Execution("bfloat16", attention="cudnn"))
    traced = gradient(abstract_model, Dropout(np.uint32(1))).trace(abstract_model.shapes)
    # One in the encoder, the filter, and three in each of two decoder blocks, less one.
    assert len(re.findall(r"= dot_product_attention_fwd_wrapper", str(traced.jaxpr))) == 7
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmha" in text and "SoftmaxBackward" in text


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_decoding_through_the_gpu_path_equals_the_full_pass(family, xla_for_cudnn):
    abstract_model = fusable_model(family, Execution(attention="cudnn"))

    def both(weights):
        model = abstract_model.bind(weights)
        memory = model.condition(model.encode(INPUTS), KEYPHRASES)
        cache, steps = model.start(memory, 2, 2, 3), []
        for position, tokens in enumerate(
            [np.ones((2, 2, 2), int), *np.moveaxis(TARGETS[:, :, :2, :2], -1, 0)]
        ):
            log_probs, _, cache = model.step(memory, cache, tokens, jax.numpy.int32(position))
            steps.append(log_probs)
        return jax.numpy.stack(steps, 3), model.log_probs(one_row_per_beam()).reshape(2, 2, 3, 4, -1)[
            :, :, :2, :3
        ]

    np.testing.assert_allclose(*jax.jit(both)(random_weights(abstract_model)), atol=1e-4)


def test_fused_dropout_has_the_mean_and_spread_of_plain_dropout(xla_for_cudnn):
    arrays = np.random.default_rng(0).normal(size=(3, 1, 1, 6, 8)).astype("float32")

    def both(seed):
        return [
            attend(
                AttentionConfig(1.0, 0.3, Execution(attention=kernel)),
                *arrays,
                AttentionMask(),
                Dropout(seed).fold(0),
            )[0]
            for kernel in ("cudnn", "plain")
        ]

    fused, plain = jax.jit(jax.vmap(both))(np.arange(20_000, dtype="uint32"))
    np.testing.assert_allclose(fused.mean(0), plain.mean(0), atol=0.04)
    np.testing.assert_allclose(fused.std(0), plain.std(0), rtol=0.05)


def test_a_kernel_that_fails_on_the_device_gives_way_to_plain_attention(monkeypatch, caplog):
    mesh = types.SimpleNamespace(devices=np.array([GPU]), is_multi_process=False)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert platforms.execution_for(mesh).attention == "plain" and "failed its check" in caplog.text
    monkeypatch.setattr(platforms, "kernel_failure", functools.cache(lambda *_: ""))
    assert platforms.execution_for(mesh) == Execution("bfloat16", attention="cudnn")
    assert platforms.execution_for(mesh, fused_attention=False).attention == "plain"


def test_a_kernel_with_no_deterministic_bias_gradient_is_still_used_without_a_bias(monkeypatch):
    mesh = types.SimpleNamespace(devices=np.array([GPU]), is_multi_process=False)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    fault = functools.cache(lambda _, biased, deterministic: "refused" if biased and deterministic else "")
    monkeypatch.setattr(platforms, "kernel_failure", fault)
    assert platforms.execution_for(mesh).fuses_bias
    execution, x = platforms.execution_for(mesh, deterministic=True), np.zeros((1, 2, 8, 8))
    assert attention_kernels._can_fuse(execution, x, x, AttentionMask())
    assert not attention_kernels._can_fuse(execution, x, x, AttentionMask(bias=x[0]))


def test_the_check_passes_a_sound_kernel_and_finds_one_that_looks_ahead(xla_for_cudnn, monkeypatch):
    assert platforms.kernel_failure("cudnn") == platforms.kernel_failure("cudnn", biased=True) == ""
    platforms.kernel_failure.cache_clear()
    sound = attention_kernels._cudnn
    monkeypatch.setattr(
        attention_kernels, "_cudnn", lambda *arrays, causal, scale: sound(*arrays, False, scale)
    )
    assert platforms.kernel_failure("cudnn").startswith("with a causal mask,")


@pytest.mark.parametrize(("length", "padded"), [(128, 128), (136, 256), (328, 384), (512, 512), (520, 768)])
def test_every_bucket_from_128_tokens_on_gets_the_tpu_kernel(length, padded):
    scoring = AttentionConfig(0.125, 0.0, Execution("bfloat16", attention="pallas"))

    def total(x):
        return attend(scoring, x, x, x, AttentionMask(np.ones((2, length), bool)), Dropout())[0].sum()

    traced = jax.jit(jax.grad(total)).trace(jax.ShapeDtypeStruct((2, 4, length, 64), "bfloat16"))
    calls = [
        line
        for line in traced.lower(lowering_platforms=("tpu",)).as_text().splitlines()
        if "tpu_custom" in line
    ]
    assert len(calls) == 3 and all(f"2x4x{padded}x64" in call for call in calls)


def test_xla_knows_the_gpu_options_and_a_users_flag_wins(monkeypatch):
    options = compiling.xla_options([GPU, GPU], deterministic=True)
    assert options["xla_gpu_deterministic_ops"] and "xla_gpu_deterministic_ops" not in compiling.xla_options(
        [GPU]
    )
    assert jax.jit(lambda x: x + 1).lower(1).compile(options)(1) == 2
    monkeypatch.setenv("XLA_FLAGS", " ".join(f"--{name}=false" for name in options))
    assert compiling.xla_options([GPU, GPU], deterministic=True) is None
