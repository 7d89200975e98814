"""What only a device can show. `make test-gpu` runs this on one, with no network, gin or TensorFlow.
`make test-slow` runs it on the CPU, where there is no fused kernel, so that it stays in working order."""

import concurrent.futures
import functools

import jax
import numpy as np
import pytest
from paper_sizes import invented_tokenizer, sized

from kh_jax.data.features import Source
from kh_jax.decoding.settings import Decoding
from kh_jax.devices import process
from kh_jax.inference.saved_model import SavedModel
from kh_jax.inference.searcher import Job, Searcher
from kh_jax.keyphrases.tfidf import Idf
from kh_jax.layers.platforms import kernel_failure
from kh_jax.models.interface import Vocabulary
from kh_jax.training.engine import make_engine
from kh_jax.training.step import StepScalars

pytestmark = pytest.mark.slow

WORDS, ROWS, STEPS = 50, 16, 200
KERNEL = {"gpu": "cudnn", "tpu": "pallas"}.get(jax.default_backend(), "plain")
# The TPU kernel takes no shorter source.
SOURCE = 128 if KERNEL == "pallas" else 24
_BACKBONE = {
    "width": 64,
    "heads": 2,
    "head_width": 32,
    "mlp_width": 128,
    "encoder_layers": 1,
    "decoder_layers": 2,
}
_BACKBONE = {f"Backbone.{name}": value for name, value in (_BACKBONE | {"vocabulary_size": WORDS}).items()}
_LSTM = {"width": 64, "key_width": 16, "encoder_layers": 1, "decoder_layers": 1, "initialize_state": True}
_LSTM = {f"CoarseToFine.{name}": value for name, value in _LSTM.items()} | {"WordVocabulary.size": WORDS}
MODELS = {"bert_base": _BACKBONE, "flan_t5_base": _BACKBONE, "summ_hieratt": _LSTM | {"Features.segments": 1}}
# Dropout is off where runs are compared, since a fused kernel draws its masks in its own way.
STILL = {"Backbone.dropout": 0.0, "Backbone.attention_dropout": 0.0}
WAYS = {
    "bfloat16": {},
    "float32": {"Training.dtype": "float32"},
    "deterministic": {"Mesh.deterministic": True},
}


def engine_of(model, changes, devices=1):
    small = {"Training.batch_size": ROWS, "Features.source_length": SOURCE, "Training.dtype": "bfloat16"}
    small |= {"Training.label_smoothing": 0.0, "Features.keyphrase_length": 4}
    return make_engine(
        sized(model, small | MODELS[model] | changes), Vocabulary(WORDS, 1, 2, 0), jax.devices()[:devices]
    )


def batch_of(step):
    """The headline is the article's first word twice, then its end. All are padded, and one is empty.

    First words have their own half of the vocabulary, since T5 is slow to learn which position is the first.
    """
    random = np.random.default_rng(step)
    inputs = random.integers(WORDS // 2, WORDS, (ROWS, SOURCE), np.int32)
    inputs[:, 0] = random.integers(3, WORDS // 2, ROWS)
    inputs[np.arange(SOURCE) >= random.integers(2, 5, (ROWS, 1))] = -1
    targets = np.concatenate([inputs[:, :1], inputs[:, :1], np.full((ROWS, 2), [2, -1], np.int32)], 1)
    inputs[-1] = targets[-1] = -1
    return {"inputs": inputs, "keyphrases": np.where(np.arange(4) < 1, inputs[:, :4], -1), "targets": targets}


def on_devices(engine, step):
    batch = batch_of(step)
    if engine.config.features.hierarchical:
        batch = {"inputs": batch["inputs"][:, None], "targets": batch["targets"]}
    return engine.layout.to_devices(batch)


def train(engine, steps):
    engine.compile(on_devices(engine, 0))
    state, reports = engine.initial_state(), []
    for step in range(steps):
        with jax.transfer_guard("disallow"):
            rate = 1e-2 if engine.config.features.hierarchical else 3e-3
            state, report, _ = engine.step(state, on_devices(engine, step), StepScalars.at(0, step, rate))
        reports.append(report)
    return jax.device_get((state.weights, reports))


@pytest.fixture(scope="module")
def engines():
    process.start()

    def build(model, way):
        return engine_of(
            model, WAYS[way] | (STILL if way != "deterministic" and MODELS[model] is _BACKBONE else {})
        )

    # Building an engine runs the kernel's check, and a GPU must get its programs from one thread.
    built = {(model, way): build(model, way) for model in MODELS for way in WAYS}
    batches = [on_devices(engine, 0) for engine in built.values()]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda engine, batch: engine.compile(batch), built.values(), batches))
    return built


@pytest.fixture(scope="module")
def trained(engines):
    return functools.cache(lambda model: train(engines[model, "bfloat16"], STEPS))


@pytest.mark.skipif(KERNEL == "plain", reason="a CPU has no fused kernel")
def test_the_fused_kernel_equals_plain_attention_and_is_used(engines):
    assert kernel_failure(KERNEL) == kernel_failure(KERNEL, biased=True) == ""
    assert engines["bert_base", "bfloat16"].abstract_model.execution.attention == KERNEL


@pytest.mark.parametrize("model", MODELS)
def test_bfloat16_follows_float32(engines, model):
    narrow, wide = (train(engines[model, way], 5)[1] for way in ("bfloat16", "float32"))
    assert [float(r.loss) for r in narrow] == pytest.approx([float(r.loss) for r in wide], rel=0.02)
    assert narrow[0].gradient_norm == pytest.approx(float(wide[0].gradient_norm), rel=0.03)
    # The first loss alone can be equal in both, since an untrained model's predictions are almost uniform.
    assert [float(r.loss) for r in narrow] != [float(r.loss) for r in wide]


@pytest.mark.parametrize("model", MODELS)
def test_it_learns(trained, model):
    reports = trained(model)[1]
    assert all(report.finite for report in reports)
    assert np.mean([report.metrics["nll"] for report in reports[-10:]]) < 0.15 * reports[0].metrics["nll"]


@pytest.mark.parametrize("model", MODELS)
def test_with_the_switch_one_seed_gives_the_same_bits_twice(engines, model):
    first, second = (train(engines[model, "deterministic"], 20)[0] for _ in range(2))
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)


@pytest.mark.parametrize("model", ["bert_base", "flan_t5_base"])
def test_a_search_writes_what_was_learnt(engines, trained, model):
    config = engines[model, "bfloat16"].config
    tokenizer, inputs = invented_tokenizer(config), batch_of(STEPS)["inputs"][:-1]
    # Training gave the keyphrase bare, with no opening or closing token.
    config = sized(model, MODELS[model] | {"Features.source_length": SOURCE, "Features.keyphrase_length": 2})
    searcher = Searcher(SavedModel(config, tokenizer, Idf.empty(), trained(model)[0], {}, None))
    jobs = [
        Job("", Source(ids[ids >= 0].tolist(), [], [], [], False), [tokenizer.decode(ids[:1])])
        for ids in inputs
    ]
    found = searcher.run(jobs, Decoding(max_tokens=6), 4, 4)
    right = [own[0][0].tokens == (ids[0], ids[0], 2) for own, ids in zip(found, inputs, strict=True)]
    assert sum(right) >= len(right) - 1


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("layout", [{"Mesh.tensor": 2}, {"Mesh.fsdp": 2}, {"Mesh.pmap": True}], ids=str)
def test_two_devices_follow_one(engines, layout):
    one, two = (
        train(engines["flan_t5_base", "bfloat16"], 5),
        train(engine_of("flan_t5_base", layout | STILL, 2), 5),
    )
    assert [float(r.loss) for r in two[1]] == pytest.approx([float(r.loss) for r in one[1]], rel=0.02)
