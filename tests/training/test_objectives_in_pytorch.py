"""Each objective's loss and gradient, against transformers' T5 and a computation written out in PyTorch."""

import json

import jax
import numpy as np
import pytest

from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.backbones.weights import pretrained_name, read_weights
from kh_jax.config.gin_files import load_config
from kh_jax.config.resolve import resolve, vocabulary_of
from kh_jax.data.denoising import Masker
from kh_jax.data.features import pad_rows
from kh_jax.extend import Dropout, Execution
from kh_jax.models.parameters import AbstractModel
from kh_jax.training.step import State, TrainStep
from tests import toy

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
F = torch.nn.functional


def ragged(random, lengths, width):
    return pad_rows([random.integers(3, 90, n) for n in lengths], (len(lengths), width))


RANDOM = np.random.default_rng(0)
BATCH = {
    "inputs": ragged(RANDOM, [12, 7, 9, 0], 12),
    "targets": ragged(RANDOM, [6, 2, 4, 0], 6),
    "rejected": ragged(RANDOM, [3, 6, 4, 0], 6),
    "weight": np.float32([0.5, 2, 1, 0]),
}


@pytest.fixture
def t5(tmp_path):
    """Makes a T5 of transformers with random weights, and the folder that holds it."""

    def make(seed, **sizes):
        folder = tmp_path / str(seed)
        folder.mkdir()
        toy.write_t5(folder)
        settings = json.loads((folder / "config.json").read_text()) | sizes
        torch.manual_seed(seed)
        config = transformers.T5Config(**settings, dropout_rate=0.0, decoder_start_token_id=0, pad_token_id=0)
        model = transformers.T5ForConditionalGeneration(config)
        model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.lm_head.weight))
        model.save_pretrained(folder)
        return model.double(), folder

    return make


def config_of(folder, *items):
    bindings = [f"Backbone.name='{folder}'", "Transformer.copy=False", "Training.label_smoothing=0.0"]
    configs = ["models/base", *(item for item in items if "=" not in item)]
    return resolve(load_config(configs, [*bindings, *(item for item in items if "=" in item)]))


def step_and_weights(folder, *items, teacher=None):
    config = config_of(folder, *items)
    abstract_model = AbstractModel(
        config.model, vocabulary_of(config, read_tokenizer(str(folder))), Execution()
    )
    return TrainStep(abstract_model, config, teacher), dict(
        read_weights(config.backbone, abstract_model.shapes)
    )


def log_probs(model, batch, name="targets"):
    """The whole distribution, that of the targets, and their mask, without the row of padding."""
    inputs, targets = (torch.tensor(batch[each][:3]).long() for each in ("inputs", name))
    previous = F.pad(targets[:, :-1].clamp(min=0), (1, 0))
    logits = model(
        input_ids=inputs.clamp(min=0), attention_mask=inputs >= 0, decoder_input_ids=previous
    ).logits
    whole = logits.log_softmax(-1)
    return whole, whole.gather(-1, targets.clamp(min=0)[..., None])[..., 0] * (targets >= 0), targets >= 0


def assert_same(step, state, batch, loss, gradient_of):
    loss.backward()
    for microbatches in (1, 4):
        parts = {name: x.reshape(microbatches, -1, *x.shape[1:]) for name, x in batch.items()}
        gradients, sums = jax.device_get(jax.jit(step.gradients)(state, parts, Dropout()))
        assert sums["loss"][0] / sums["loss"][1] == pytest.approx(loss.item(), rel=2e-5)
        for name, actual in gradients.items():
            expected = gradient_of(name)
            assert np.linalg.norm(actual - expected) < 2e-4 * np.linalg.norm(expected), name
    return {name: total / weight for name, (total, weight) in sums.items()}


def gradients_of(model, step):
    def gradient(name):
        actual = model.get_parameter(pretrained_name(step.config.backbone, name)).grad.numpy()
        return actual.T if name.endswith("/kernel") else actual

    return gradient


WEIGHTS = torch.tensor(BATCH["weight"][:3]).double()


def test_example_weights(t5):
    model, folder = t5(0)
    step, weights = step_and_weights(folder, "objectives/weighted")
    _, chosen, mask = log_probs(model, BATCH)
    loss = -(WEIGHTS @ chosen.sum(1)) / (WEIGHTS * mask.sum(1)).sum()
    assert_same(step, State(weights, ()), BATCH, loss, gradients_of(model, step))


@pytest.mark.parametrize("term", [0.0, 0.3])
def test_preference(t5, term):
    (model, folder), (reference, other) = t5(0), t5(1)
    settings = ["objectives.preference.beta=0.2", f"objectives.preference.cross_entropy_weight={term}"]
    step, weights = step_and_weights(folder, "objectives/preference", *settings)
    (_, chosen, mask), (_, rejected, _) = (log_probs(model, BATCH, name) for name in ("targets", "rejected"))
    with torch.no_grad():
        before = log_probs(reference, BATCH)[1].sum(1) - log_probs(reference, BATCH, "rejected")[1].sum(1)
    margins = 0.2 * (chosen.sum(1) - rejected.sum(1) - before)
    dpo = WEIGHTS @ -F.logsigmoid(margins) / WEIGHTS.sum()
    loss = dpo + term * WEIGHTS @ (-chosen.sum(1) / mask.sum(1)) / WEIGHTS.sum()
    state = State(weights, (), {"reference": step_and_weights(other)[1]})
    metrics = assert_same(step, state, BATCH, loss, gradients_of(model, step))
    assert metrics["preference_loss"] == pytest.approx(dpo.item(), rel=2e-5)
    assert metrics["preference_accuracy"] == pytest.approx(WEIGHTS[margins > 0].sum().item() / 3.5)


@pytest.mark.parametrize(("temperature", "term"), [(1.0, 0.0), (2.0, 0.5)])
def test_distillation(t5, temperature, term):
    (model, folder), (teacher, other) = t5(0), t5(1, d_model=48, num_layers=2)
    settings = [
        f"objectives.distillation.{x}" for x in (f"temperature={temperature}", f"cross_entropy_weight={term}")
    ]
    step, weights = step_and_weights(folder, "objectives/distillation", *settings, teacher=config_of(other))
    student, chosen, mask = log_probs(model, BATCH)
    softened = [(x / temperature).log_softmax(-1) for x in (student, log_probs(teacher, BATCH)[0].detach())]
    each = temperature**2 * F.kl_div(*softened, log_target=True, reduction="none").sum(-1) * mask
    tokens = (WEIGHTS * mask.sum(1)).sum()
    divergence = WEIGHTS @ each.sum(1) / tokens
    loss = divergence - term * WEIGHTS @ chosen.sum(1) / tokens
    state = State(weights, (), {"teacher": step_and_weights(other)[1]})
    metrics = assert_same(step, state, BATCH, loss, gradients_of(model, step))
    assert metrics["distillation_loss"] == pytest.approx(divergence.item(), rel=2e-5)


@pytest.mark.parametrize("method", ["spans", "lead_sentence"])
def test_denoising(t5, method):
    model, folder = t5(0)
    step, weights = step_and_weights(folder, "objectives/denoising", f"Denoising.method='{method}'")
    mask = Masker(step.config, read_tokenizer(str(folder)))
    masked = [mask(ids[ids >= 0], np.array([0, 6]), seed) for seed, ids in enumerate(BATCH["inputs"][:3])]
    batch = {
        name: pad_rows(rows, (4, 12))
        for name, rows in zip(("inputs", "targets"), zip(*masked, strict=True), strict=True)
    }
    inputs, labels = (torch.tensor(x[:3]).long() for x in batch.values())
    loss = model(inputs.clamp(min=0), inputs >= 0, labels=labels.masked_fill(labels < 0, -100)).loss
    assert_same(step, State(weights, ()), batch, loss, gradients_of(model, step))


def test_lora_equals_adapters_beside_the_layers(t5):
    model, folder = t5(0)
    step, base = step_and_weights(folder, "Lora.rank=3", "Lora.alpha=6")
    adapters = {
        name: RANDOM.normal(0, 0.1, x.shape).astype("float32") for name, x in step.weight_split.shapes.items()
    }
    theirs = {name: torch.tensor(x).double().requires_grad_() for name, x in adapters.items()}
    for kernel in {name.rpartition("/")[0] for name in adapters}:
        layer = model.get_submodule(pretrained_name(step.config.backbone, kernel).removesuffix(".weight"))
        a, b = theirs[f"{kernel}/lora_a"], theirs[f"{kernel}/lora_b"]
        layer.register_forward_hook(lambda _, inputs, output, a=a, b=b: output + 2 * (inputs[0] @ a) @ b)
    _, chosen, mask = log_probs(model, BATCH)
    batch, state = {name: BATCH[name] for name in ("inputs", "targets")}, State(adapters, (), {"base": base})
    assert_same(step, state, batch, -chosen.sum() / mask.sum(), lambda name: theirs[name].grad.numpy())
