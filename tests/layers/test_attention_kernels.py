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

from kh_jax.config.sections import Mesh
from kh_jax.layers import attention_kernels
from kh_jax.layers.attention_kernels import Visible
from kh_jax.layers.dropout import Noise
from kh_jax.models.interface import Execution
from kh_jax.training import accelerators
from tests.models.transformer.test_generator import BACKBONES, blueprint_of, random_weights

GPU = types.SimpleNamespace(platform="gpu")


@pytest.fixture(autouse=True)
def fresh_check():
    yield
    accelerators.kernel_fault.cache_clear()


@pytest.fixture
def xla_for_cudnn(monkeypatch):
    """JAX's reference takes the same arguments, so all but cuDNN's own arithmetic runs."""
    real = jax.nn.dot_product_attention

    def reference(*arrays, implementation, **options):
        arrays = (None if x is None else x.astype("float32") for x in arrays)
        return real(*arrays, implementation="xla", **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", reference)


def wide(family, execution):
    narrow = blueprint_of("add_fuse_key", family)
    backbone = dataclasses.replace(BACKBONES[family], head_width=8)
    return type(narrow)(dataclasses.replace(narrow.config, backbone=backbone), narrow.vocabulary, execution)


def batch():
    ids = np.random.default_rng(0).integers(0, 24, (3, 8))
    ids[1, 3:] = ids[2] = -1
    return {"inputs": ids, "keyphrases": ids[:, :4], "targets": ids[:, :6]}


def gradient(blueprint, noise=Noise()):  # noqa: B008
    return jax.jit(jax.value_and_grad(lambda weights: blueprint.bind(weights).loss(batch(), noise).objective))


@pytest.mark.slow
def test_the_tpu_kernel_equals_plain_attention_in_interpret_mode():
    with pallas_tpu.force_tpu_interpret_mode():
        assert accelerators.kernel_fault("pallas") == ""


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_the_gpu_path_gives_the_plain_loss_and_gradients(family, xla_for_cudnn):
    plain, fused = (wide(family, Execution(attention=kernel)) for kernel in ("plain", "cudnn"))
    wanted, found = (gradient(each)(random_weights(plain)) for each in (plain, fused))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-3, rtol=1e-3), found, wanted)


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_lowered_for_cuda_all_attention_but_the_copied_one_is_cudnn(family, monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False)
    blueprint = wide(family, Execution("bfloat16", attention="cudnn"))
    traced = gradient(blueprint, Noise(np.uint32(1))).trace(blueprint.shapes)
    # One in the encoder, the filter, and three in each of two decoder blocks, less one.
    assert len(re.findall(r"= dot_product_attention_fwd_wrapper", str(traced.jaxpr))) == 7
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmha" in text and "SoftmaxBackward" in text


def test_fused_dropout_has_the_mean_and_spread_of_plain_dropout(xla_for_cudnn):
    arrays = np.random.default_rng(0).normal(size=(3, 1, 1, 6, 8)).astype("float32")

    def both(seed):
        arguments = *arrays, Visible(None), Noise(seed).fold(0), 0.3, "float32"
        return attention_kernels.fused("cudnn", *arguments), attention_kernels.plain(*arguments)[0]

    fused, plain = jax.jit(jax.vmap(both))(np.arange(20_000, dtype="uint32"))
    np.testing.assert_allclose(fused.mean(0), plain.mean(0), atol=0.04)
    np.testing.assert_allclose(fused.std(0), plain.std(0), rtol=0.05)


def test_a_kernel_that_fails_on_the_device_gives_way_to_plain_attention(monkeypatch, caplog):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert accelerators.attention_kernel(Mesh(), "bfloat16", [GPU]) == "plain"
    assert "cuDNN is not detected" in caplog.text
    monkeypatch.setattr(accelerators, "kernel_fault", functools.cache(lambda _: ""))
    assert accelerators.attention_kernel(Mesh(), "bfloat16", [GPU]) == "cudnn"
    assert accelerators.attention_kernel(Mesh(fused_attention=False), "bfloat16", [GPU]) == "plain"


def test_xla_knows_the_gpu_options_and_a_users_flag_wins(monkeypatch):
    options = accelerators.compiler_options([GPU, GPU])
    assert jax.jit(lambda x: x + 1).lower(1).compile(options)(1) == 2
    monkeypatch.setenv("XLA_FLAGS", " ".join(f"--{name}=false" for name in options))
    assert options and accelerators.compiler_options([GPU, GPU]) is None
